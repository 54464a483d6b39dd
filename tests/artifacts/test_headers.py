"""Typed headers of panel models and weights."""

import json

import pytest
from msgspec.structs import replace

from underglass import Panel
from underglass.artifacts import safetensors_io
from underglass.artifacts.headers import RunRecord, WeightsHeader
from underglass.artifacts.panel import list_shipped_panels
from underglass.core.errors import PanelError


def serialize_header(header):
    return json.loads(json.dumps(header.to_dict()))


@pytest.mark.parametrize("name", list_shipped_panels())
def test_shipped_headers_round_trip(name):
    panel = Panel.open(name)
    assert serialize_header(panel.model_header) == panel.header
    for network in panel.networks:
        assert serialize_header(panel.read_weights_header(network)) == panel.read_raw_weights_header(network)


def test_rewriting_keeps_unknown_and_null_keys():
    run = {"steps": 3, "extension": 2, "earlier": None, "data": {"faces": 0, "extension": 3}}
    header = WeightsHeader.from_dict({"extension": 1, "training": run})

    rewritten = serialize_header(replace(header, training=RunRecord(steps=4, earlier=header.training)))

    assert rewritten["extension"] == 1
    assert rewritten["training"]["steps"] == 4
    earlier = rewritten["training"]["earlier"]
    assert earlier.keys() >= run.keys()
    assert earlier["extension"] == 2
    assert earlier["data"].items() >= run["data"].items()


def test_runs_are_listed_oldest_first():
    header = WeightsHeader(training=RunRecord(steps=2, earlier=RunRecord(steps=1)))
    assert [run.steps for run in header.list_runs("training")] == [1, 2]
    assert header.list_runs("quantization") == []
    assert not header.is_quantized


def test_value_of_the_wrong_type_is_reported_with_its_file_and_key(toled_copy):
    path = toled_copy / "preview.safetensors"
    tensors, header = safetensors_io.read_file(path, "weights")
    header["training"]["steps"] = "many"
    safetensors_io.write_file(path, "weights", tensors, header)
    with pytest.raises(PanelError, match=r"preview\.safetensors.*training\.steps"):
        Panel.open(toled_copy).is_quantized("preview")
