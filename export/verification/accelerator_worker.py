"""Execute a model in a separate process, because the vendors' libraries log to stderr and may crash.

    python -P accelerator_worker.py TARGET DIRECTORY

TARGET is gpu, hexagon, tf.lite or tflite-runtime. DIRECTORY holds `MODEL_FILE`, and the inputs of each test case as
`N.npz`. The script adds each output as `N.npy`, and a `Delegation` as the JSON array `DELEGATION_FILE`.
Other Python environments run this script too, so it imports nothing from Underglass.
"""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

MODEL_FILE = "model"
DELEGATION_FILE = "delegation.json"
_QNN_SOC_MODEL = "57"
_QNN_HTP_ARCHITECTURE = "75"
"""QNN's identifiers of the SM8650 and of its Hexagon version."""


class Delegation(NamedTuple):
    """How much of a model the accelerator takes.

    Attributes:
        is_fully_delegated: Whether the model loads with the CPU fallback disabled.
        cpu_nodes: The operator type and name of each node that is left to the CPU. Only Hexagon reports them.
    """

    is_fully_delegated: bool
    cpu_nodes: Sequence[tuple[str, str]] = ()


_LoadedModel = tuple[Callable[[list[np.ndarray]], np.ndarray], Delegation]
"""A function from the model's inputs to its output, and the delegation."""


def _load_on_gpu(content: bytes) -> _LoadedModel:
    from ai_edge_litert.compiled_model import CompiledModel, HardwareAccelerator

    # `is_fully_accelerated` counts XNNPACK as an accelerator, so the test is whether it compiles without the CPU.
    try:
        model = CompiledModel.from_buffer(content, HardwareAccelerator.GPU)
        is_fully_delegated = True
    except RuntimeError:
        model = CompiledModel.from_buffer(content, HardwareAccelerator.GPU | HardwareAccelerator.CPU)
        is_fully_delegated = False
    input_buffers = model.create_input_buffers(0)
    output_buffers = model.create_output_buffers(0)
    signature_name = next(iter(model.get_signature_list()))
    (output_details,) = model.get_output_tensor_details(signature_name).values()
    output_shape = output_details["shape"]
    output_type = np.dtype(output_details["dtype"]).type

    def run_model(inputs: list[np.ndarray]) -> np.ndarray:
        for buffer, values in zip(input_buffers, inputs, strict=True):
            buffer.write(values)
        model.run_by_index(0, input_buffers, output_buffers)
        return np.reshape(output_buffers[0].read(int(np.prod(output_shape)), output_type), output_shape)

    return run_model, Delegation(is_fully_delegated)


def _load_on_hexagon(content: bytes) -> _LoadedModel:
    import onnxruntime
    import onnxruntime_qnn

    provider_name = onnxruntime_qnn.EP_NAME
    onnxruntime.register_execution_provider_library(provider_name, onnxruntime_qnn.get_library_path())
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == provider_name]
    provider_options = {
        "backend_path": onnxruntime_qnn.get_qnn_htp_path(),
        "soc_model": _QNN_SOC_MODEL,
        "htp_arch": _QNN_HTP_ARCHITECTURE,
        "offload_graph_io_quantization": "0",
    }

    def create_session(allow_cpu_fallback: bool) -> Any:
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "0" if allow_cpu_fallback else "1")
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        options.add_provider_for_devices(devices, provider_options)
        return onnxruntime.InferenceSession(content, options, enable_fallback=False)

    try:
        session = create_session(allow_cpu_fallback=False)
        is_fully_delegated = True
    except Exception:  # ONNX Runtime's exception types have no common base class.
        session = create_session(allow_cpu_fallback=True)
        is_fully_delegated = False
    cpu_nodes = [
        (node.op_type, node.name)
        for partition in session.get_provider_graph_assignment_info()
        if partition.ep_name != provider_name
        for node in partition.get_nodes()
    ]
    input_names = [model_input.name for model_input in session.get_inputs()]

    def run_model(inputs: list[np.ndarray]) -> np.ndarray:
        return np.asarray(session.run(None, dict(zip(input_names, inputs, strict=True)))[0])

    return run_model, Delegation(is_fully_delegated, cpu_nodes)


def _load_in_tensorflow(content: bytes) -> _LoadedModel:
    import tensorflow

    return _wrap_interpreter(tensorflow.lite.Interpreter(model_content=content))


def _load_in_tflite_runtime(content: bytes) -> _LoadedModel:
    from tflite_runtime.interpreter import Interpreter

    return _wrap_interpreter(Interpreter(model_content=content))


def _wrap_interpreter(interpreter: Any) -> _LoadedModel:
    interpreter.allocate_tensors()

    def run_model(inputs: list[np.ndarray]) -> np.ndarray:
        for details, values in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(details["index"], values)
        interpreter.invoke()
        return np.asarray(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))

    return run_model, Delegation(is_fully_delegated=True)


_LOADERS: dict[str, Callable[[bytes], _LoadedModel]] = {
    "gpu": _load_on_gpu,
    "hexagon": _load_on_hexagon,
    "tf.lite": _load_in_tensorflow,
    "tflite-runtime": _load_in_tflite_runtime,
}


def main(target: str, directory: Path) -> None:
    """Execute the model in `directory` on `target`, for each input file there."""
    run_model, delegation = _LOADERS[target]((directory / MODEL_FILE).read_bytes())
    (directory / DELEGATION_FILE).write_text(json.dumps(delegation))
    for input_path in directory.glob("*.npz"):
        with np.load(input_path) as arrays:
            np.save(input_path.with_suffix(".npy"), run_model(list(arrays.values())))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
