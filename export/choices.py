"""The precisions of each export format, and the verification targets.

This module loads no library, so that the command line can list them in its help without a slower start-up.
"""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ..artifacts.model_metadata import Precision

TARGETS = "cpu", "gpu", "hexagon"
"""The processors that a file can be verified for."""


class FormatSpec(NamedTuple):
    """What a user can select for one export format.

    Attributes:
        title: The name in messages and tables.
        suffix: The file name extension, with its dot.
        precisions: The precisions that the format supports.
        default_precisions: The precisions that are exported if none is requested.
    """

    title: str
    suffix: str
    precisions: "tuple[Precision, ...]"
    default_precisions: "tuple[Precision, ...]"


FORMAT_SPECS = {
    "tflite": FormatSpec("TFLite", ".tflite", ("int8", "fp16", "fp32", "w8a16"), ("int8", "fp16")),
    "coreml": FormatSpec("Core ML", ".mlpackage", ("fp16", "w8", "int8"), ("fp16", "int8")),
    "onnx": FormatSpec("ONNX", ".onnx", ("fp32", "int8", "w8a16"), ("fp32", "int8")),
}
"""By the name of the `export` subcommand. `exporter` has a function `export_NAME` for each."""

PRECISION_DESCRIPTIONS: "dict[Precision, str]" = {
    "int8": "8-bit weights and activations",
    "fp16": "16-bit floats",
    "fp32": "32-bit floats",
    "w8a16": "8-bit weights and 16-bit integer activations",
    "w8": "8-bit weights and 16-bit float activations",
}
