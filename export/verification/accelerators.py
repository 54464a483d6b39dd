"""Check a file with the vendors' tools: LiteRT's GPU delegate, and Qualcomm's compiler and simulator for Hexagon.

Hexagon is the NPU of Snapdragon chips. All tools run on the host, each in its own process. An operator that a tool
leaves to the CPU is a "fallback". This module does not import torch.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from platformdirs import user_cache_path

from ...artifacts.model_metadata import ModelMetadata
from ...core.errors import ModelError
from ...runtime.tflite.graph import Graph
from ..backends.onnx_writer import translate_to_onnx
from . import accelerator_worker
from .runners.base import Inputs, ModelRunner
from .runners.onnx_runner import QDQ_OPERATORS, OnnxRunner
from .runners.tflite_runner import TfliteRunner

HEXAGON_COMPILER_REQUIREMENT = "ai-edge-litert==2.2.0"
"""The package with LiteRT's Qualcomm plug-in, which `make targets` installs. The plug-in of later versions needs a
library that onnxruntime-qnn lacks."""
_SOC_MODEL = "SM8650"
_COMPILED_PARTITION_CODE = b"DISPATCH_OP"
"""The custom operator that replaces each part of a graph that the Qualcomm plug-in has compiled."""
_MAX_ERROR_LENGTH = 300

# The GPU delegate has no API for the following facts, and states them only in its log.
_GPU_LOG_NO_DRIVER = "No adapters found"
_GPU_LOG_STARTED = "WebGPU-based API"
_GPU_LOG_PARTITION = re.compile(
    r"not supported by GPU delegate:\n(?P<operators>.*?)\n(?P<offloaded_count>\d+|No) operations will run", re.DOTALL
)


class NotCheckedError(Exception):
    """A tool is missing, or does not take the file's format. The message gives the remedy."""


@dataclass(frozen=True)
class AcceleratorResult:
    """What a tool did with a file.

    Attributes:
        operator_count: The number of operators in the file.
        offloaded_count: The number of them that the accelerator takes.
        fallbacks: A description of each other operator.
        outputs: One (H, W, 3) image in 0..255 per test input. Empty if the tool did not execute the file.
    """

    operator_count: int
    offloaded_count: int
    fallbacks: list[str]
    outputs: list[np.ndarray] = field(default_factory=list)


@dataclass(frozen=True)
class AcceleratorCheck:
    """One tool, ready to be run on one file.

    Attributes:
        tool: A description of the tool.
        file_name: A description of the file that the tool gets.
        executes_file: Whether the tool executes the file. Otherwise it only compiles it.
        run: Takes the test inputs. It raises `NotCheckedError`, or `ModelError` if the tool rejects the file.
    """

    tool: str
    file_name: str
    executes_file: bool
    run: Callable[[Sequence[Inputs]], AcceleratorResult]


@dataclass(frozen=True)
class _WorkerResult:
    """What `accelerator_worker` wrote. `outputs` has one image per test input, or is empty if any is missing."""

    is_fully_delegated: bool
    cpu_nodes: list[tuple[str, str]]
    outputs: list[np.ndarray]
    log: str


def iter_accelerator_checks(
    target: str, runner: ModelRunner, file_name: str, metadata: ModelMetadata
) -> Iterator[AcceleratorCheck]:
    """Yield the checks of one file on one accelerator.

    Args:
        target: "gpu" or "hexagon".
        runner: Holds the file.
        file_name: The file's name in the results.
        metadata: The file's metadata.
    """
    if target == "gpu":
        yield AcceleratorCheck("LiteRT's GPU delegate, in FP16", file_name, True, partial(_run_on_gpu, runner))
        return
    # The simulator takes only ONNX, so it executes a translation of a .tflite file. The file itself is compiled.
    simulated_name = f"the ONNX translation of {file_name}" if isinstance(runner, TfliteRunner) else file_name
    simulator = f"Qualcomm's simulator of the {_SOC_MODEL}'s NPU"
    yield AcceleratorCheck(simulator, simulated_name, True, partial(_run_on_hexagon, runner, metadata))
    if isinstance(runner, TfliteRunner):
        compiler = f"LiteRT's Qualcomm compiler for the {_SOC_MODEL}"
        yield AcceleratorCheck(compiler, file_name, False, lambda _: compile_for_hexagon(runner))


def create_runtime_check(runtime: str, python: Path, runner: TfliteRunner) -> AcceleratorCheck:
    """Return a check that executes the file of `runner` in another TFLite runtime.

    Args:
        runtime: "tf.lite" or "tflite-runtime".
        python: The interpreter of an environment in which that runtime is installed.
        runner: Holds the file.
    """

    def run_in_runtime(test_inputs: Sequence[Inputs]) -> AcceleratorResult:
        result = _run_worker(runtime, runner.content, runner, test_inputs, os.environ, str(python))
        if not result.outputs:
            raise ModelError(f"{runtime} cannot run the file: {find_last_error(result.log)}")
        return AcceleratorResult(0, 0, [], result.outputs)

    return AcceleratorCheck(runtime, runner.path.name, True, run_in_runtime)


def get_tools_directory() -> Path:
    """Return the directory into which `make targets` installs the Vulkan driver and the Hexagon compiler."""
    return user_cache_path("underglass")


def _run_on_gpu(runner: ModelRunner, test_inputs: Sequence[Inputs]) -> AcceleratorResult:
    if not isinstance(runner, TfliteRunner):
        raise NotCheckedError("the GPU delegate takes only .tflite files")
    vulkan_directory = get_tools_directory() / "vulkan"
    driver_environment = {}
    for driver_path in vulkan_directory.glob("share/vulkan/icd.d/lvp_icd*.json"):
        driver_environment = {"VK_DRIVER_FILES": str(driver_path), "LD_LIBRARY_PATH": str(vulkan_directory / "lib")}
    result = _run_worker("gpu", runner.content, runner, test_inputs, driver_environment | dict(os.environ))
    if _GPU_LOG_NO_DRIVER in result.log:
        prefix = shlex.quote(str(vulkan_directory))
        command = f"micromamba create -y -p {prefix} -c conda-forge mesa-lavapipe libvulkan-loader"
        raise NotCheckedError(f"there is no Vulkan driver that the GPU delegate accepts; run `{command}`")

    operator_count = len(runner.graph.operators)
    offloaded_count = operator_count
    fallbacks = []
    if partition := _GPU_LOG_PARTITION.search(result.log):
        # Whenever the delegate lists any operator, it also lists the dequantization of FP16 kernels.
        lines = [line.strip() for line in partition["operators"].splitlines()]
        fallbacks = [line for line in lines if line != "DEQUANTIZE:"]
        offloaded_count = 0 if partition["offloaded_count"] == "No" else int(partition["offloaded_count"])
    elif not result.is_fully_delegated or _GPU_LOG_STARTED not in result.log:
        raise ModelError(f"the GPU delegate rejects the file: {find_last_error(result.log)}")
    if len(result.outputs) < len(test_inputs) and not fallbacks:
        raise ModelError(f"the GPU delegate fails to run the file: {find_last_error(result.log)}")
    return AcceleratorResult(operator_count, offloaded_count, fallbacks, result.outputs)


def _run_on_hexagon(runner: ModelRunner, metadata: ModelMetadata, test_inputs: Sequence[Inputs]) -> AcceleratorResult:
    if not isinstance(runner, TfliteRunner | OnnxRunner):
        raise NotCheckedError("Hexagon takes only .tflite and .onnx files")
    if isinstance(runner, TfliteRunner) and runner.metadata is None:
        raise NotCheckedError("a .tflite file from another converter cannot be translated to ONNX for the simulator")
    _find_qnn_directory()
    if isinstance(runner, TfliteRunner):
        runner = OnnxRunner(runner.path, translate_to_onnx(runner.graph, metadata))
    result = _run_worker("hexagon", runner.model.SerializeToString(), runner, test_inputs, os.environ)

    # The QDQ nodes around a fallback follow it to the CPU, so they are listed only if there is no other node.
    cpu_nodes = [(op_type, name) for op_type, name in result.cpu_nodes if op_type not in QDQ_OPERATORS]
    output_names = {node.name: node.output[0] for node in runner.model.graph.node}
    fallbacks = [f"{op_type} at {output_names.get(name, name)}" for op_type, name in cpu_nodes or result.cpu_nodes]
    if not fallbacks and (len(result.outputs) < len(test_inputs) or not result.is_fully_delegated):
        raise ModelError(f"Hexagon's runtime fails to run the file: {find_last_error(result.log)}")
    operator_count = len(runner.list_operations())
    return AcceleratorResult(operator_count, max(0, operator_count - len(fallbacks)), fallbacks, result.outputs)


def compile_for_hexagon(runner: TfliteRunner) -> AcceleratorResult:
    """Compile the file of `runner` with LiteRT's Qualcomm plug-in, and return which operators it takes.

    Raises:
        NotCheckedError: The plug-in or Qualcomm's libraries are not installed.
        ModelError: The compiler fails.
    """
    qnn_directory = _find_qnn_directory()
    install_directory = get_tools_directory() / "hexagon-compiler"
    package_directory = install_directory / "ai_edge_litert"
    compiler_path = package_directory / "tools/apply_plugin_main"
    if not compiler_path.exists():
        pip_options = ["--no-deps", "--target", str(install_directory), HEXAGON_COMPILER_REQUIREMENT]
        install_command = shlex.join([sys.executable, "-m", "pip", "install", *pip_options])
        raise NotCheckedError(f"LiteRT's Qualcomm compiler is not installed; run `{install_command}`")
    command = [
        str(compiler_path),
        "--cmd=apply",
        "--model=model",
        "--o=compiled",
        "--soc_manufacturer=Qualcomm",
        f"--soc_model={_SOC_MODEL}",
        "--err=--",
        f"--libs={package_directory}/vendors/qualcomm/compiler",
    ]
    environment = {**os.environ, "LD_LIBRARY_PATH": f"{qnn_directory}:{package_directory}"}
    with TemporaryDirectory() as working_directory:
        Path(working_directory, "model").write_bytes(runner.content)
        log = _run_command(command, environment, working_directory)
        compiled_path = Path(working_directory, "compiled")
        if not compiled_path.exists() or compiled_path.stat().st_size == 0:
            raise ModelError(f"LiteRT's Qualcomm compiler fails to compile the file: {find_last_error(log)}")
        compiled = Graph(compiled_path.read_bytes())
    fallbacks = [
        f"{compiled.get_operator_name(operator)} at {compiled.get_tensor_name(operator.outputs[0])}"
        for operator in compiled.operators
        if compiled.model.operatorCodes[operator.opcodeIndex].customCode != _COMPILED_PARTITION_CODE
    ]
    operator_count = len(runner.graph.operators)
    return AcceleratorResult(operator_count, operator_count - len(fallbacks), fallbacks)


def _find_qnn_directory() -> Path:
    """Return the directory of Qualcomm's libraries. Raise `NotCheckedError` if they are not installed."""
    module_spec = find_spec("onnxruntime_qnn")
    if module_spec is None or module_spec.origin is None:
        raise NotCheckedError('Qualcomm\'s tools are not installed; run `pip install "underglass[npu]"`')
    return Path(module_spec.origin).parent


def _run_worker(
    target: str,
    model_content: bytes,
    runner: TfliteRunner | OnnxRunner,
    test_inputs: Sequence[Inputs],
    environment: Mapping[str, str],
    python: str = sys.executable,
) -> _WorkerResult:
    """Execute `model_content` in `accelerator_worker`. `runner` encodes the inputs and decodes the outputs."""
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / accelerator_worker.MODEL_FILE).write_bytes(model_content)
        for index, inputs in enumerate(test_inputs):
            np.savez(directory / f"{index}.npz", *runner.encode_inputs(inputs))
        log = _run_command([python, "-P", accelerator_worker.__file__, target, directory_name], environment)

        output_paths = [directory / f"{index}.npy" for index in range(len(test_inputs))]
        outputs = []
        if all(path.exists() for path in output_paths):
            outputs = [runner.decode_output(np.load(path)) for path in output_paths]
        delegation_path = directory / accelerator_worker.DELEGATION_FILE
        if not delegation_path.exists():
            return _WorkerResult(False, [], outputs, log)
        delegation = accelerator_worker.Delegation(*json.loads(delegation_path.read_text()))
        return _WorkerResult(delegation.is_fully_delegated, list(delegation.cpu_nodes), outputs, log)


def _run_command(command: Sequence[str], environment: Mapping[str, str], working_directory: str | None = None) -> str:
    """Run `command`, and return its stdout and stderr, with an error line if a signal ended it."""
    process = subprocess.run(
        command, cwd=working_directory, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    log = process.stdout.decode(errors="replace")
    if process.returncode < 0:
        log += f"\nerror: the process was terminated by signal {-process.returncode}"
    return log


def find_last_error(log: str) -> str:
    """Return the start of the last line in a tool's `log` that mentions an error or a failure."""
    error_lines = [line.strip() for line in log.splitlines() if re.search("error|fail", line, re.IGNORECASE)]
    return error_lines[-1][:_MAX_ERROR_LENGTH] if error_lines else "its log has no error message"
