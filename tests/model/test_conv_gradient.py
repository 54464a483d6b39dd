"""The convolution whose kernel gradient is computed by matrix products, against PyTorch's."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from underglass.model.layers.conv_gradient import convolve_with_matmul_gradient


@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.integers(1, 3))
def test_output_and_gradients_match_pytorch(batch_size, height, width, dilation):
    torch.manual_seed(0)
    shapes = [(batch_size, 4, height, width), (5, 4, 3, 3), (5,)]
    arguments = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    actual = convolve_with_matmul_gradient(*arguments, dilation)
    expected = F.conv2d(*arguments, padding=dilation, dilation=dilation)
    torch.testing.assert_close(actual, expected)
    gradient = torch.randn_like(expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, arguments, gradient), torch.autograd.grad(expected, arguments, gradient)
    )
