"""Build the .tflite file of a network at any precision and frame size. The other formats are translated from it.

The operators come by one of two routes. They are "reused" from a packed file, which is the INT8 file in a panel
directory, if its graph fingerprint equals the network's. Otherwise they are "converted" by litert-torch. On both
routes, all weights and quantization parameters are then taken from the network.
"""

from dataclasses import replace
from itertools import chain

from ...artifacts.model_metadata import INTEGER_PRECISIONS, GraphRoute, ModelMetadata, Precision
from ...artifacts.panel import SHIPPED_PANELS_DIRECTORY, Panel, list_shipped_panels
from ...artifacts.signature import Signature
from ...core.errors import ModelError, PanelError
from ...core.geometry import Size
from ...core.stderr import suppress_stderr
from ...model.layers.traversal import get_fake_quantizers
from ...runtime.tflite.graph import Graph, read_graph
from ...runtime.tflite.io_ops import remove_io_ops
from ...runtime.tflite.reshape import reshape_model
from ...runtime.tflite.tensor_names import KERNEL_SUFFIX
from .fingerprint import compute_graph_fingerprint
from .precision import set_precision
from .source import ExportSource

_ALIGNED_FACE_PLACEMENT = "an aligned face"
"""The `placement` that is stored in the file of a face network."""
_CONVERSION_SIZE_FACTORS = Size(7, 5)
"""The frame size for the converter, in units of the signature's `multiple`. The converter drops a resize that happens
to change nothing, and rewrites operators on 1x1 feature maps. At this size it does neither."""

_converted_graphs: dict[str, bytes] = {}
"""The converter's results in this process, by graph fingerprint."""


def create_metadata(source: ExportSource, precision: Precision) -> ModelMetadata:
    """Return the metadata of the file that `source` gives at `precision`.

    Raises:
        PanelError: `precision` has integer activations, and the weights have not been quantized.
    """
    panel = source.panel
    if precision in INTEGER_PRECISIONS and not source.header.is_quantized:
        raise PanelError(
            f"network {source.network_name} of panel {panel.name} has no INT8 ranges, which precision {precision} "
            "requires; run `underglass quantize` first"
        )
    int16_layers: tuple[str, ...] = ()
    if precision == "int8":
        quantizers = get_fake_quantizers(source.network)
        int16_layers = tuple(name for name, quantizer in quantizers.items() if quantizer.is_int16)
    conversion_size = _get_conversion_size(source.signature)
    return ModelMetadata(
        panel=panel.name,
        panel_sha256=panel.sha256,
        network=source.network_name,
        weights_sha256=source.header.sha256,
        precision=precision,
        encoding=panel.encoding,
        licences=source.header.licences,
        signature=source.signature,
        size=source.size,
        placement=_ALIGNED_FACE_PLACEMENT if source.signature.size else source.sensor_roi.serialize(),
        sensor_roi=source.sensor_roi,
        wide=int16_layers,
        graph_fingerprint=compute_graph_fingerprint(source.folded_network, source.conditioning_maps, conversion_size),
    )


def build_tflite(source: ExportSource, metadata: ModelMetadata) -> bytes:
    """Return the content of the .tflite file for `source`. `metadata` is the result of `create_metadata`."""
    content, _ = build_tflite_with_route(source, metadata)
    return content


def build_tflite_with_route(source: ExportSource, metadata: ModelMetadata) -> tuple[bytes, GraphRoute]:
    """Return the result of `build_tflite(source, metadata)`, and the route by which its operators came."""
    fingerprint = metadata.graph_fingerprint
    assert fingerprint, "`create_metadata` sets the fingerprint"
    packed_graph = _find_packed_graph(source, fingerprint)
    route: GraphRoute = "reused" if packed_graph else "converted"
    graph, graph_size = packed_graph or _convert_graph(source, fingerprint)
    set_precision(graph, source.network, metadata.precision)
    graph.set_metadata(replace(metadata, size=graph_size, graph_route=route))
    return reshape_model(graph.to_bytes(), source.panel.flat_field, source.sensor_roi), route


def _find_packed_graph(source: ExportSource, fingerprint: str) -> tuple[Graph, Size] | None:
    """Return the network body and frame size of a reusable packed file: the panel's own, or else a shipped one."""
    shipped_panels = (Panel.open(SHIPPED_PANELS_DIRECTORY / name) for name in list_shipped_panels())
    for panel in chain([source.panel], shipped_panels):
        try:
            _, graph, metadata, checksum_ok = read_graph(panel.get_int8_path(source.network_name))
        except ModelError:
            continue
        if metadata is None or metadata.graph_fingerprint != fingerprint or not checksum_ok:
            continue
        # `set_precision` finds layers by name, and cannot undo the rewrites of int16 operators.
        has_layer_names = any(tensor.name.endswith(KERNEL_SUFFIX.encode()) for tensor in graph.tensors)
        if has_layer_names and metadata.precision == "int8" and not metadata.wide:
            remove_io_ops(graph)
            return graph, Size(*metadata.size)
    return None


def _convert_graph(source: ExportSource, fingerprint: str) -> tuple[Graph, Size]:
    """Return the network body from the converter, and its frame size."""
    size = _get_conversion_size(source.signature)
    if fingerprint not in _converted_graphs:
        # The converter takes seconds to import, so invalid input is rejected before it is loaded.
        with suppress_stderr():
            from .converter import convert_network
        _converted_graphs[fingerprint] = convert_network(source.network, source.conditioning_maps, size)
    return Graph(_converted_graphs[fingerprint]), size


def _get_conversion_size(signature: Signature) -> Size:
    if signature.size:
        return Size(*signature.size)
    factors = _CONVERSION_SIZE_FACTORS
    return Size(factors.width * signature.multiple, factors.height * signature.multiple)
