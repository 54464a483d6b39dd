"""A network's signature: its purpose, its input and output tensors, and the sizes that it accepts.

The signature is the contract between training, export and inference. It needs no torch, and is stored as JSON in
every exported file, so the field names and the tensor names are part of the file format.
"""

from dataclasses import dataclass, field
from math import ceil
from typing import Literal

from ..core.geometry import Size
from .quantization_params import QuantizationParams

Purpose = Literal["image_restoration", "raw_restoration", "face_refinement", "degradation"]
"""A network's task: RGB capture to RGB, Bayer raw to RGB, aligned face to face, or clean image to capture."""

_BOX_COUNT = 4
_BAYER_CELL_SIDE = 2


@dataclass(frozen=True)
class TensorSpec:
    """An input or output tensor of an exported file.

    A float file holds it as float32 within `range`, and an INT8 file maps that range to uint8. Boxes are float32 in
    every file.

    Attributes:
        name: The tensor's name in the file.
        kind: What it holds: "picture" (an RGB image), "raw" (Bayer cells), "noise" or "boxes".
        layout: The order of the axes. "NKC" is batch, box, coordinate.
        channels: The length of the C axis.
        range: The lowest and highest real value.
    """

    name: str
    kind: Literal["picture", "raw", "noise", "boxes"] = "picture"
    layout: Literal["NHWC", "NCHW", "NKC"] = "NHWC"
    channels: int = 3
    range: tuple[float, float] = (0.0, 1.0)

    def get_shape(self, frame: Size) -> tuple[int, ...]:
        """Return the tensor's channels-last shape, with a batch of 1, for an image of size `frame`."""
        if self.kind == "boxes":
            return 1, _BOX_COUNT, self.channels
        stride = _BAYER_CELL_SIDE if self.kind == "raw" else 1
        return 1, ceil(frame.height / stride), ceil(frame.width / stride), self.channels

    @property
    def quantization_params(self) -> QuantizationParams:
        """The scale and zero point that map `range` to uint8."""
        minimum, maximum = self.range
        scale = (maximum - minimum) / 255
        return QuantizationParams(scale, round(-minimum / scale))


CAPTURE = TensorSpec("capture")
"""An image that was taken through the panel."""
RESTORED = TensorSpec("restored")
"""A restoration network's output."""
CLEAN = TensorSpec("clean")
"""A degradation network's input: an image without the panel's effects."""
COARSE_OUTPUT = TensorSpec("draft")
"""The output of the network that this one `refines`."""
RAW = TensorSpec("raw", "raw", channels=4)
"""Each 2x2 cell of an RGGB mosaic as four channels."""
NOISE = TensorSpec("noise", "noise", range=(-4.0, 127 / 32))
"""White noise with mean 0 and variance 1."""
BOXES = TensorSpec("boxes", "boxes", "NKC", 4, (0.0, 512.0))
"""Left, top, right and bottom in pixels, of the eye on the left, the other eye, the nose and the mouth."""


@dataclass(frozen=True)
class Signature:
    """The interface of one network.

    Attributes:
        inputs: The input tensors, in the order of the arguments of `forward`.
        outputs: The output tensors.
        multiple: The network accepts any size, and pads it internally to a multiple of this.
        baseline: The name of the input that the network's residual is measured from. A raw input is first
            demosaiced bilinearly.
        fields: The names of the conditioning maps (see `FlatField`) that follow the inputs in `forward`. In an
            exported file they are constants.
        size: The only width and height that an exported file can have, or None if it can have any.
        refines: The network whose output is this one's input `draft`.
        scale_range: The lowest and highest ratio of frame size to sensor size that the weights were trained on.
        purpose: The task that the network performs.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    multiple: int
    baseline: str
    fields: tuple[str, ...] = ()
    size: tuple[int, int] | None = None
    refines: str | None = None
    scale_range: tuple[float, float] = (0.5, 1.0)
    purpose: Purpose = field(kw_only=True)

    @property
    def restores(self) -> bool:
        """True for a network that restores images, False for one that degrades them."""
        return self.purpose != "degradation"
