"""Open, inspect and execute an exported file on the CPU.

`base` defines the interface, which `tflite_runner`, `onnx_runner` and `coreml_runner` implement. Apple's runtime needs
macOS, so a Core ML package is also read by `coreml_package`, validated by `coreml_rules` and evaluated by
`mil_interpreter`.
"""
