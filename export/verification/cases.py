"""`VerificationCase`, one test input with its expected output, stored so that large frames take little memory."""

import numpy as np
import torch
from torch import Tensor

from ...artifacts.signature import RAW, TensorSpec
from ...core.spill import SpilledArray
from ...imaging.bayer import demosaic_bilinear
from ...synthesis.samples import Batch
from ..conversion.source import ExportSource


class CompactArray:
    """Holds float `values` without loss: as uint8 if each is a code value over `divisor`, and spilled if large."""

    def __init__(self, values: np.ndarray, divisor: int = 1) -> None:
        self._divisor = np.float32(divisor)
        with np.errstate(invalid="ignore", over="ignore"):
            code_values = (values * self._divisor).astype(np.uint8)
        self._is_8_bit = np.array_equal(code_values / self._divisor, values)
        self._array = SpilledArray(code_values if self._is_8_bit else values)

    def load(self) -> np.ndarray:
        """Return the values, which must not be modified."""
        array = self._array.load()
        return array / self._divisor if self._is_8_bit else array

    def load_code_values(self) -> np.ndarray:
        """Return the values times `divisor`, as floats."""
        return self._array.load().astype(np.float32) if self._is_8_bit else self._divisor * self._array.load()


class VerificationCase:
    """One test input with its expected output. Each access to a property loads it again.

    Args:
        source: The network and the frame.
        batch: The network's inputs and target, with a batch size of 1.
        output: The float network's output for `batch`, (1, 3, H, W) in 0..1.
        has_ground_truth: Whether the target of `batch` is meaningful. That of a stress pattern is not.
        shows_face: Whether the boxes of `batch` are known to hold the eyes, nose and mouth of a face.

    Attributes:
        face_mask: If `shows_face`, the (H, W) bool mask of those boxes, within which the case is scored against its
            ground truth. Otherwise None.
    """

    def __init__(
        self, source: ExportSource, batch: Batch, output: Tensor, has_ground_truth: bool, shows_face: bool = False
    ) -> None:
        self._source = source
        self.face_mask = batch.compute_component_mask()[0].numpy() if shows_face else None
        # The conditioning maps follow the signature's inputs. In a file they are constants.
        inputs = zip(source.signature.inputs, batch.inputs, strict=False)
        self._inputs = {spec: CompactArray(_to_array(tensor), 255) for spec, tensor in inputs}
        self._expected = SpilledArray(255 * self._crop_to_frame(_to_array(output)))
        self._ground_truth = CompactArray(_to_array(batch.target), 255) if has_ground_truth else None

    @property
    def inputs(self) -> dict[TensorSpec, np.ndarray]:
        """The inputs for an exported file: real values without the batch axis, images as (H, W, C)."""
        return {spec: values.load() for spec, values in self._inputs.items()}

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        """The arguments of the network's `forward`."""
        return (*map(_to_tensor, self.inputs.values()), *self._source.conditioning_maps)

    @property
    def baseline(self) -> np.ndarray:
        """The input from which the network's residual is measured, (H, W, 3) in 0..255."""
        name = self._source.signature.baseline
        values = next(values for spec, values in self._inputs.items() if spec.name == name)
        image = 255 * demosaic_bilinear(values.load()) if name == RAW.name else values.load_code_values()
        return self._crop_to_frame(image)

    @property
    def expected(self) -> np.ndarray:
        """The float network's output, (H, W, 3) in 0..255."""
        return self._expected.load()

    @property
    def ground_truth(self) -> np.ndarray | None:
        """The target image, (H, W, 3) in 0..255. A stress pattern has none."""
        return None if self._ground_truth is None else self._crop_to_frame(self._ground_truth.load_code_values())

    def _crop_to_frame(self, image: np.ndarray) -> np.ndarray:
        size = self._source.size
        return image[: size.height, : size.width]


def _to_array(tensor: Tensor) -> np.ndarray:
    """Return the first item of the batch `tensor`, an image as (H, W, C)."""
    item = tensor[0].permute(1, 2, 0) if tensor.ndim == 4 else tensor[0]
    return item.contiguous().numpy()


def _to_tensor(values: np.ndarray) -> Tensor:
    """Return the inverse of `_to_array` for `values`."""
    item = torch.from_numpy(values)
    return (item.permute(2, 0, 1) if item.ndim == 3 else item)[None].contiguous()
