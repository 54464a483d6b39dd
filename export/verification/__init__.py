"""Run an exported file on the CPU and on accelerators, and compare its output with the float network's in PyTorch.

`verify` is the public entry point, and `verifier` runs the checks in order:

- `inputs` and `reference` provide the test inputs and the expected outputs.
- `static_checks` inspects the operators and the quantization parameters.
- `runners` execute the file on the CPU, and `accelerators` in the vendors' tools, through `accelerator_worker`.
- `numerics` compares the outputs, with the limits in `thresholds`.
- `error_attribution` finds the layers that the error comes from.
"""
