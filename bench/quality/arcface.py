"""Identity preservation: the angle between two images of a face in the embedding space of an ArcFace network.

ArcFace (Deng et al., CVPR 2019) is a face recognition network. The user supplies it as an ONNX file.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from ...core.errors import ModelError, format_exception_message
from ...imaging.face_alignment import Face, fit_similarity_transform
from ...runtime.faces.detector import warp_similarity

_INPUT_SIZE = 112
_LANDMARK_TEMPLATE = np.array([38.79 + 52.2j, 74.03 + 52j, 56.53 + 72.24j, 42.05 + 92.87j, 71.23 + 92.7j])
"""InsightFace's positions of the five landmarks in the input crop, as x + iy."""
_PREPROCESSING_NODE_COUNT = 8
_ONNX_RUNTIME_LOG_ERRORS_ONLY = 3


class IdentityAngleMetric:
    """The angle between the ArcFace embeddings of a face in two images."""

    def __init__(self, path: Path) -> None:
        """Load the ArcFace ONNX file at `path`.

        Raises:
            ModelError: The file is missing, cannot be loaded, or does not take one 112x112 RGB image.
        """
        import onnx
        import onnxruntime

        if not path.is_file():
            raise ModelError(f"{path}: no such file")
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ONNX_RUNTIME_LOG_ERRORS_ONLY
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            nodes = onnx.load(path, load_external_data=False).graph.node
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            raise ModelError(f"{path} is not an ONNX file that runs: {format_exception_message(error)}") from error
        # Files converted from MXNet start by normalizing 0..255 input; the others expect -1..1. The files do not
        # state which they are, so this inspects the first nodes, as InsightFace does.
        first_operators = {node.op_type for node in nodes[:_PREPROCESSING_NODE_COUNT]}
        self._normalizes_input = "Sub" in first_operators and bool(first_operators & {"Mul", "Div"})

        self._input, *other_inputs = self._session.get_inputs()
        image_shape = list(self._input.shape[1:])
        if other_inputs or image_shape not in ([3, _INPUT_SIZE, _INPUT_SIZE], [_INPUT_SIZE, _INPUT_SIZE, 3]):
            raise ModelError(
                f"{path} has {1 + len(other_inputs)} inputs, the first of shape {self._input.shape}; "
                f"expected an ArcFace model with one {_INPUT_SIZE}x{_INPUT_SIZE} RGB input"
            )

    def __call__(self, image: np.ndarray, reference: np.ndarray, face: Face) -> float:
        """Return the angle in degrees between `image` and `reference`, (H, W, 3) uint8, both aligned by `face`."""
        image_embedding = self._compute_embedding(image, face)
        reference_embedding = self._compute_embedding(reference, face)
        difference_norm = np.linalg.norm(image_embedding - reference_embedding)
        sum_norm = np.linalg.norm(image_embedding + reference_embedding)
        return float(np.degrees(2 * np.arctan2(difference_norm, sum_norm)))

    def _compute_embedding(self, pixels: np.ndarray, face: Face) -> np.ndarray:
        """Return the unit-length embedding of `face` in `pixels`."""
        rotation_scale, translation = fit_similarity_transform(face.points, _LANDMARK_TEMPLATE)
        image = Image.fromarray(pixels)
        aligned = warp_similarity(image, 1 / rotation_scale, -translation / rotation_scale, _INPUT_SIZE)
        batch = np.asarray(aligned, np.float32)[None]
        if not self._normalizes_input:
            batch = batch / 127.5 - 1
        if self._input.shape[1] == 3:
            batch = batch.transpose(0, 3, 1, 2)
        batch = batch.astype(np.float16 if "float16" in self._input.type else np.float32)
        embedding = np.ravel(self._session.run(None, {self._input.name: batch})[0]).astype(np.float64)
        return embedding / np.linalg.norm(embedding)
