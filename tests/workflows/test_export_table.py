"""The table of every export format and precision."""

import pytest

from underglass.export.verification import accelerators
from underglass.workflows.export_table import EXPORT_TABLE_COLUMNS


@pytest.mark.slow
def test_table_lists_each_format_and_does_not_pass_a_missing_tool(run_cli, single_test_image, monkeypatch, tmp_path):
    monkeypatch.setattr(accelerators, "find_spec", lambda name: None)
    monkeypatch.setenv("VK_DRIVER_FILES", str(tmp_path / "none.json"))

    result = run_cli("export", "table", "--network", "rdunet", "--size", "543x337")

    rows = {}
    for line in result.stdout.splitlines()[2:]:
        row = dict(zip(EXPORT_TABLE_COLUMNS, map(str.strip, line.split("|")[1:-1]), strict=True))
        rows[row["Format"], row["Precision"]] = row
    assert result.exit_code == 1
    assert len(rows) == 10
    assert rows["TFLite", "INT8"]["GPU delegate"] == rows["TFLite", "INT8"]["Hexagon"] == "not checked"
    assert float(rows["ONNX", "FP32"]["MB"]) == pytest.approx(2 * float(rows["Core ML", "FP16"]["MB"]), rel=0.1)
    assert float(rows["TFLite", "W8A16"]["Agreement dB"]) > float(rows["TFLite", "INT8"]["Agreement dB"]) + 15
