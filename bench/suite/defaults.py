"""The parts and default image sizes of `underglass measure`. The help text imports this, so keep it lightweight."""

from ...core.geometry import Size

PARTS = ("quality", "targets", "baselines", "networks", "calibrate", "synthesize", "train", "export")
SIZES = (Size(640, 480), Size(1920, 1080), Size(4032, 3024))
"""The sizes at which each network is timed."""
BASE_SIZE = Size(2048, 1024)
"""The size for the unit of time, the targets and the baselines."""
