"""Conversion of trained float weights to INT8, in PyTorch and before any export.

`qat.quantize_weights` is the entry point, and runs the stages in this order:

1. `equalization` changes the channel basis of residual streams to reduce their rounding noise.
2. `range_calibration` selects the 8-bit range of each activation.
3. `qat` fine-tunes the network with rounded activations (quantization-aware training).
4. `gptq` rounds the kernels.
5. `mixed_precision` optionally keeps some layers in int16, ranked by `sensitivity`.

The ranges are stored with the weights, so every export format gets the same ones.
"""
