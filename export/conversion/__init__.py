"""Convert a PyTorch network to a .tflite graph of any precision and frame size.

`source` loads the network, and `builder` runs the steps. `converter` calls litert-torch once, in float, with the
lowerings in `custom_ops`; `fingerprint` decides when an existing graph can replace that call. `precision` then
writes the weights and quantization parameters, and `integer_rewrites` replaces the integer operators that LiteRT lacks.
"""
