"""Workloads that call the Python API. Each imports what it needs, since a worker that restores must not load torch."""

from pathlib import Path
from typing import Any

from ...latency.workloads import Workload


def load_restorer(panel: str, restorer_options: dict[str, Any], image_path: str) -> Workload:
    """Return a workload that restores the image at `image_path` with `Restorer(panel, **restorer_options)`.

    If the option `faces` is true, its metadata holds the number of refined `faces`.
    """
    from ....imaging.image_io import read_image
    from ....runtime.restorer import Restorer

    restorer = Restorer(panel, **restorer_options)
    pixels = read_image(Path(image_path)).pixels
    metadata = {}

    def restore_image() -> None:
        restorer(pixels)
        if restorer_options["faces"]:
            metadata["faces"] = len(restorer.faces)

    return Workload(restore_image, metadata)


def load_simulator(panel: str, method: str, image_path: str) -> Workload:
    """Return a workload that degrades the image at `image_path` with `Simulator(panel, method=method)`."""
    from ....imaging.image_io import read_image
    from ....synthesis.simulator import Simulator

    simulator = Simulator(panel, method=method)
    pixels = read_image(Path(image_path)).pixels
    return Workload(lambda: simulator(pixels))
