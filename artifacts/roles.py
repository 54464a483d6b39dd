"""The default network for each task, and the default panel.

Code outside a network's own module and recipe takes its name from here. A network's name is also the stem of its
weights file in a panel directory, and the name of its default recipe.
"""

from typing import Final

IMAGE_NETWORK: Final = "photo"
"""Restores RGB images. It is the default wherever one network is selected."""

VIDEO_NETWORK: Final = "preview"
"""A smaller and faster restorer, for videos and the viewfinder."""

RAW_NETWORK: Final = "rdunet"
"""Restores Bayer raw frames to RGB."""

FACE_NETWORK: Final = "dgformer"
"""Refines the faces in the output of `IMAGE_NETWORK`."""

DEGRADATION_NETWORK: Final = "dmnet"
"""The learned simulator: it turns a clean image into a capture through the panel."""

PHYSICS_METHOD: Final = "physics"
"""Not a network: selects the fitted physical panel model wherever a degradation network could be named."""

DEFAULT_EXPORT_NETWORKS: Final = (IMAGE_NETWORK, FACE_NETWORK, DEGRADATION_NETWORK)
"""What `export` and `compat` convert without `--network`."""

ADAPTED_NETWORKS: Final = (IMAGE_NETWORK, VIDEO_NETWORK)
"""What `adapt` can train, in the order in which it trains them."""

DEFAULT_PANEL: Final = "toled"
"""The panel of the commands whose `--panel` is optional."""

DEFAULT_BUNDLE_PANELS: Final = (DEFAULT_PANEL, "poled")
"""The shipped panels in the Android app. The app starts with the first."""
