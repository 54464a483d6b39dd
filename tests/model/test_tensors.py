"""Converting NumPy images to tensors."""

import numpy as np
import pytest

from underglass.model.tensors import to_tensor


@pytest.mark.parametrize(("dtype", "max_value"), [(np.uint8, 255), (np.uint16, 65535)])
def test_to_tensor_keeps_every_bit(dtype, max_value):
    pixels = np.random.default_rng(0).integers(max_value, size=(5, 7, 3), dtype=dtype, endpoint=True)
    tensor = to_tensor(pixels)
    assert tensor.is_contiguous()
    np.testing.assert_allclose(tensor.numpy(), pixels.transpose(2, 0, 1)[None] / max_value, atol=1e-7)
