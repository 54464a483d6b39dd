"""Replay of recurring GPU work as CUDA graphs.

A training step of a small network launches about a thousand kernels, and launching them takes longer than running
them. A CUDA graph launches them all at once.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

WARMUP_CALL_COUNT = 10
"""The calls before a capture. They create the optimizer's state and cuDNN's plans, which a capture must not do."""
_MAX_GRAPH_COUNT = 16


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor | None


class GraphCache:
    """Runs functions of CUDA tensors, and replays a graph for each key that recurs."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._call_counts: Counter[Hashable] = Counter()
        self._captures: dict[Hashable, _Capture] = {}

    def run_function(
        self, key: Hashable, function: Callable[..., Tensor | None], inputs: Sequence[Tensor] = ()
    ) -> Tensor | None:
        """Return `function(*inputs)`, which runs exactly once on the GPU.

        Args:
            key: Equal for calls that launch the same kernels, so it must include the shapes of `inputs`.
            function: It must not synchronize with the host. A replay skips its Python code, and reuses the memory of
                every tensor that it reads or updates in place.
            inputs: The tensors that differ between calls.
        """
        self._call_counts[key] += 1
        is_recurring = self._call_counts[key] > WARMUP_CALL_COUNT
        if is_recurring and key not in self._captures and len(self._captures) < _MAX_GRAPH_COUNT:
            self._captures[key] = self._capture_function(function, inputs)
        capture = self._captures.get(key)
        if capture is None:
            return self._run_on_capture_stream(function, inputs)
        for destination, source in zip(capture.inputs, inputs, strict=True):
            destination.copy_(source)
        capture.graph.replay()
        # The graphs share their memory, so the next replay may overwrite this output.
        return None if capture.output is None else capture.output.clone()

    def _capture_function(self, function: Callable[..., Tensor | None], inputs: Sequence[Tensor]) -> _Capture:
        static_inputs = [tensor.clone() for tensor in inputs]
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, self._stream):
            output = function(*static_inputs)
        return _Capture(graph, static_inputs, output)

    def _run_on_capture_stream(self, function: Callable[..., Tensor | None], inputs: Sequence[Tensor]) -> Tensor | None:
        """Autograd remembers the stream of each parameter's first use, and a capture cannot wait for another stream."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output
