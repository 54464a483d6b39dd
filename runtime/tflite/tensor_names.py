"""The tensor names by which graph passes recognize each other's tensors.

The prefixes and suffixes are stored in exported .tflite files, so their values are part of the file format.
An activation has the name of the layer that computes it.
"""

IO_OPS_PREFIX = "frame/"
"""Starts the name of each tensor that `io_ops.add_io_ops` adds around the network body."""
STRIPS_PREFIX = "strips/"
"""Starts the name of each tensor that `strips.split_into_strips` adds around an operator."""
REMATERIALIZED_PREFIX = "rematerialized/"
"""Precedes a tensor's name in the name of the copy that `rematerialization.rematerialize_packed_inputs` computes."""
CONDITIONING_MAP_PREFIX = "field/"
"""Starts the name of each conditioning map: a constant input that depends on the panel and the sensor ROI."""

KERNEL_SUFFIX = "/kernel"
"""Follows a layer's name in the name of its weights."""
BIAS_SUFFIX = "/bias"
"""Follows a layer's name in the name of its bias."""
CONVERTED_SUFFIX = "/as"
"""Follows an activation's name in the name of its copy with another dtype or other quantization parameters."""
POOL_KERNEL_SUFFIX = "/pool"
"""Ends the name of the kernel of a depthwise convolution that replaces an average pool."""

IO_TENSOR_SUFFIX = "#port"
"""Distinguishes a model's uint8 input or output from the int8 tensor of the same name. It is not stored."""
