"""Export a panel's networks to TFLite, Core ML and ONNX, and verify each file against PyTorch.

A file is made in four steps, which `exporter` runs in order:

1. `conversion` turns the PyTorch network into a .tflite graph of the requested precision and size.
2. `backends` translates that graph to ONNX or Core ML, so that all formats have the same weights and ranges.
3. `verification` runs the saved file and compares its output with the float network's.
4. `reports` writes the result as JSON and HTML.

`choices` lists the formats and targets, and `formats` gives each format its writer and runner. `pack` writes the INT8
files of a panel directory. The `to_*.py` scripts are shortcuts for `underglass export`.
"""
