"""Translate a .tflite graph to ONNX or Core ML.

`translator` walks the graph and converts its layout. `onnx_writer` and `coreml_writer` emit each operator.
"""
