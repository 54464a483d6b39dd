"""Reading, editing and running the .tflite files that Underglass exports, without torch or the converter.

A file consists of a fully convolutional *body*, the panel's *conditioning maps* as constants, and *I/O ops* that pad,
crop and convert its inputs and outputs. So one file can be reshaped for any frame size and sensor position.

- `graph`, `operator_builder`, `tensor_names`: the editable graph, and what graph passes share.
- `io_ops`, `strips`, `rematerialization`, `reshape`, `dequantize`: the graph passes.
- `interpreter`, `tiling`: running a graph on LiteRT, in one piece or in tiles.
- `session`: applies those passes as each frame requires, and caches the interpreter.
"""
