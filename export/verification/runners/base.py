"""The interface through which verification inspects and executes an exported file of any format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....artifacts.model_metadata import ModelMetadata
from ....artifacts.quantization_params import QuantizationParams
from ....artifacts.signature import TensorSpec
from ...backends.translator import UnsignedQuantization

Inputs = Mapping[TensorSpec, np.ndarray]
"""A file's inputs as real values without the batch axis, images as (H, W, C)."""

_MAX_LISTED_ITEMS = 3


@dataclass(frozen=True)
class Operation:
    """One operator in a file.

    Attributes:
        kind: The operator's name in the file's format.
        output_name: The name of its output tensor.
        input_names: The names of its inputs that are not constants.
        rank: The rank of its output.
        is_float: Whether its output is left unquantized.
        is_portable: Whether operators of its kind run on both the GPU delegate and Hexagon.
    """

    kind: str
    output_name: str
    input_names: tuple[str, ...]
    rank: int
    is_float: bool
    is_portable: bool = True


class FileActivation(NamedTuple):
    """The activation `name` in the file's layout. Its `values` are integers with `params`, or real if that is None."""

    name: str
    values: np.ndarray
    params: QuantizationParams | None = None


class ModelRunner(ABC):
    """An opened file. The methods that execute it raise `ModelError` if its runtime rejects it.

    Attributes:
        path: The file or package directory.
        metadata: Its metadata, or None if another converter wrote it.
        checksum_ok: False if its constants do not have the checksum in its metadata.
        format_errors: Violations of its format's specification that do not keep it from running here.
        runtime_name: A description of the runtime that executes it.
        computes_fp16_in_fp32: Whether that runtime computes an FP16 file in FP32. If so, the methods that take
            `simulate_fp16` can round each activation to FP16. Otherwise they ignore that argument.
        activation_itemsize: The bytes per element in which the runtime holds activations for `iter_activations`.
    """

    path: Path
    metadata: ModelMetadata | None
    checksum_ok = True
    format_errors: Sequence[str] = ()
    runtime_name: str
    computes_fp16_in_fp32 = False
    activation_itemsize = 4

    @abstractmethod
    def run(self, inputs: Inputs) -> np.ndarray:
        """Return the file's output for `inputs`, as (H, W, 3) float32 in 0..255."""

    @abstractmethod
    def run_with_activation_max(self, inputs: Inputs, simulate_fp16: bool) -> tuple[np.ndarray, dict[str, float]]:
        """Return the output for `inputs`, and each float activation's largest magnitude, in execution order.

        With `simulate_fp16`, each activation is rounded to FP16 after it is measured.
        """

    @abstractmethod
    def iter_activations(self, inputs: Inputs, names: set[str], simulate_fp16: bool) -> Iterator[FileActivation]:
        """Yield the activations among `names` for `inputs`, rounded to FP16 if `simulate_fp16`."""

    @abstractmethod
    def unload_runtime(self) -> None:
        """Free the memory that the runtime keeps between executions. The next execution loads the file again."""

    @abstractmethod
    def read_quantizations(self, names: set[str]) -> dict[str, UnsignedQuantization | None]:
        """Return the quantization of each tensor among `names` that the file has. None means float."""

    @abstractmethod
    def list_operations(self) -> list[Operation]:
        """Return the operators in execution order, without those that only quantize or dequantize."""

    @property
    def file_size(self) -> int:
        """The size in bytes of the file, or of all files in a package."""
        return sum(path.stat().st_size for path in (self.path, *self.path.rglob("*")) if path.is_file())


def to_code_values(output: np.ndarray) -> np.ndarray:
    """Return `output`, which is uint8 or float in 0..1, as float32 in 0..255."""
    return output.astype(np.float32) if output.dtype == np.uint8 else output * np.float32(255)


def dequantize_array(integers: np.ndarray, params: QuantizationParams) -> np.ndarray:
    """Return the real values that `integers` with `params` represent."""
    values = integers - np.float32(params.zero_point)
    values *= np.float32(params.scale)
    return values


def to_nchw_batch(values: np.ndarray) -> np.ndarray:
    """Return `values` with a batch axis, and an (H, W, C) image as contiguous (1, C, H, W)."""
    channels_first = values.transpose(2, 0, 1) if values.ndim == 3 else values
    return np.ascontiguousarray(channels_first[None])


def format_abbreviated_list(items: Sequence[str]) -> str:
    """Return the first few `items` and the count of the others, for a failure message."""
    text = ", ".join(items[:_MAX_LISTED_ITEMS])
    if len(items) > _MAX_LISTED_ITEMS:
        text += f" and {len(items) - _MAX_LISTED_ITEMS} more"
    return text
