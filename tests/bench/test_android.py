"""`bench --android` against a mock adb. Its replies were written by the app's own report code, on a simulated clock."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from underglass import Panel
from underglass.bench.android import benchmark
from underglass.core.geometry import Size, resolve_sensor_roi
from underglass.runtime.tflite.reshape import reshape_model

APP_DIRECTORY = Path(__file__).parents[2] / "android_demo"
REPLIES = json.loads((APP_DIRECTORY / "test_support/replies.json").read_text())
MODEL_FILE_NAME = "it's $(a) [b]; c.tflite"
SUCCESS_OUTPUT = "INSTRUMENTATION_CODE: -1\n"
CRASH_OUTPUT = "INSTRUMENTATION_RESULT: shortMsg=Process crashed.\nINSTRUMENTATION_CODE: 0\n"

# The first rule whose pattern matches the arguments gives the reply. Once `disconnected` exists, every call fails.
MOCK_ADB_SCRIPT = """#!/bin/sh
cd "$(dirname "$0")"
printf '%s\\n' "$*" >> calls
[ -e disconnected ] && { echo "error: device 'A1' not found" >&2; exit 1; }
[ "$3" = push ] && cp -r "$4" pushed
for rule in rule*; do
    case "$*" in $(cat "$rule/pattern")) cat "$rule/reply"; . "./$rule/action"; exit;; esac
done
"""


def format_statuses(scenario):
    """Return the instrumentation output for a scenario in replies.json."""
    phone_key, measurement_key = REPLIES["keys"]
    statuses = [(phone_key, REPLIES["phone"])] + [(measurement_key, line) for line in REPLIES[scenario]]
    return "".join(f"INSTRUMENTATION_STATUS: {key}={line}\nINSTRUMENTATION_STATUS_CODE: 0\n" for key, line in statuses)


class MockAdb:
    """An `adb` script in `directory`. By default the NPU is missing, the GPU is inaccurate and the CPU works."""

    def __init__(self, directory):
        self.directory = directory
        self._rule_number = 99
        directory.mkdir()
        (directory / "adb").write_text(MOCK_ADB_SCRIPT)
        (directory / "adb").chmod(0o755)
        self.set_devices("A1\tdevice")
        self.add_rule("*get-state", "device\n")
        self.add_rule("*accelerator NPU*", format_statuses("missing") + SUCCESS_OUTPUT)
        self.add_rule("*accelerator GPU*", format_statuses("wrong") + SUCCESS_OUTPUT)
        self.add_rule("*accelerator CPU*", format_statuses("timed") + SUCCESS_OUTPUT)
        self.add_rule("*accelerator CPU*runs 0*", format_statuses("sustained") + SUCCESS_OUTPUT)

    def add_rule(self, pattern, reply, action="true"):
        """Print `reply` and run the shell code `action` for calls that match `pattern`. Later rules take precedence."""
        self._rule_number -= 1
        rule_directory = self.directory / f"rule{self._rule_number}"
        rule_directory.mkdir()
        for name, text in (("pattern", pattern), ("reply", reply), ("action", action)):
            (rule_directory / name).write_text(text)

    def set_devices(self, *lines):
        header = "* daemon started successfully\nList of devices attached\n"
        self.add_rule("devices", header + "\n".join(lines) + "\n\n")

    @property
    def calls(self):
        return (self.directory / "calls").read_text().splitlines()


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    panel = Panel.open("toled")
    content = panel.get_int8_path("preview").read_bytes()
    path = tmp_path_factory.mktemp("model") / MODEL_FILE_NAME
    path.write_bytes(reshape_model(content, panel.flat_field, resolve_sensor_roi(Size(96, 64), panel.sensor)))
    return path


@pytest.fixture
def adb(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)
    monkeypatch.setattr(benchmark, "DEFAULT_APK_PATH", tmp_path / "app.apk")
    (tmp_path / "app.apk").touch()
    return MockAdb(tmp_path / "bin")


@pytest.fixture
def run_benchmark(run_cli, adb, model_path):
    """A function that runs `bench --android`, and returns the command's result and the timings by accelerator."""

    def run_command(*options):
        result = run_cli("bench", "--android", model_path, "--runs", 5, "--json", *options)
        report = json.loads(result.stdout)
        assert report["device"] == "host CPU"
        assert report["files"][0]["median_ms"] > 0
        return result, {timing["accelerator"]: timing for timing in report["android"]["timings"]}

    return run_command


@pytest.mark.slow
def test_report_has_each_accelerators_measurements_or_error(run_benchmark, model_path):
    result, timings = run_benchmark("--seconds", 10)
    cpu = timings["CPU"]
    assert (result.exit_code, cpu["file"], cpu["fault"]) == (0, str(model_path), None)
    assert [cpu[key] for key in ("start_ms", "median_ms", "p95_ms", "peak_mb", "steps")] == [350, 140, 158, 64, 3]
    assert cpu["agreement_db"] == pytest.approx(48.13, abs=0.01)
    thermal_states = [(interval["thermal"], interval["headroom"]) for interval in cpu["sustained"]]
    assert thermal_states == [("none", None), ("moderate", 0.875)]
    assert timings["GPU"]["median_ms"] is None
    assert timings["GPU"]["agreement_db"] < 38
    assert "on the NPU: this build has no Qualcomm delegate" in result.stderr
    assert "on the GPU: output PSNR against the host is 28.1 dB" in result.stderr


@pytest.mark.slow
def test_adb_calls_match_the_apps_interface(run_benchmark, adb, model_path):
    run_benchmark("--seconds", 10)
    assert (adb.directory / "pushed/0/model.tflite").read_bytes() == model_path.read_bytes()
    assert not any("$(a)" in call for call in adb.calls)
    assert "rm -rf" in adb.calls[-1]
    instrument_calls = [shlex.split(call) for call in adb.calls if "instrument" in call]
    assert len(instrument_calls) == 4  # Only the CPU gets a sustained run.
    arguments = instrument_calls[0]
    option_names = [arguments[index + 1] for index, argument in enumerate(arguments) if argument == "-e"]
    assert sorted(option_names) == REPLIES["arguments"]
    app_id, class_name = arguments[-1].split("/")
    manifest = (APP_DIRECTORY / "app/src/main/AndroidManifest.xml").read_text()
    assert f'<instrumentation android:name="{class_name}" android:targetPackage="{app_id}"' in manifest


@pytest.mark.slow
def test_tables_show_the_host_and_the_phone(run_cli, adb, model_path):
    host_output, phone_output = run_cli("bench", "--android", model_path, "--runs", 1).stdout.split("not a phone")
    assert MODEL_FILE_NAME in host_output
    assert json.loads(REPLIES["phone"])["runtime"] in phone_output
    (row,) = (line for line in phone_output.splitlines() if " CPU " in line)
    assert row.split()[-9:-2] == ["CPU", "350", "140.00", "158.00", "64", "48.13", "3"]
    assert "moderate" in row


@pytest.mark.parametrize(
    ("devices", "options", "expected_substring"),
    [
        ([], [], "no phone is connected"),
        (["A1\tdevice", "B2\tdevice"], [], "(A1, B2); select one with --serial"),
        (["A1\tunauthorized"], [], "allow USB debugging"),
        (["A1\tno permissions (missing udev rules?)"], [], "udev rule"),
        (["A1\tdevice", "B2\toffline"], ["--serial", "B2"], "B2 is offline"),
        (["A1\tdevice"], ["--serial", "C3"], "no phone with the serial number C3"),
        (["A1\tdevice"], ["--apk", "none.apk"], "make apk"),
    ],
)
def test_nothing_is_measured_without_one_phone_and_the_app(
    run_cli, adb, model_path, devices, options, expected_substring
):
    adb.set_devices(*devices)
    run_cli("bench", "--android", model_path, *options).assert_error(expected_substring)
    assert adb.calls == ["devices"]


def test_bad_input_is_rejected(run_cli, adb, model_path, tmp_path, monkeypatch):
    (tmp_path / "bad.tflite").write_bytes(b"junk" * 100)
    run_cli("bench", "--android", "bad.tflite").assert_error("bad.tflite does not run")
    run_cli("bench", "--android", shutil.copy(model_path, "c.onnx")).assert_error("only .tflite")
    run_cli("bench", "--serial", "A1").assert_error("--serial", "--android")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    run_cli("bench", "--android", model_path).assert_error("adb is not on the PATH")


@pytest.mark.slow
def test_crash_or_error_ends_only_its_own_measurement(run_benchmark, adb):
    adb.set_devices("B2\tunauthorized", "A1\tdevice")
    adb.add_rule("*accelerator NPU*", CRASH_OUTPUT)
    adb.add_rule("*accelerator CPU*runs 0*", format_statuses("failing") + SUCCESS_OUTPUT)
    result, timings = run_benchmark("--serial", "A1")
    assert result.exit_code == 0
    assert "crashed" in timings["NPU"]["fault"]
    assert (timings["CPU"]["median_ms"], timings["CPU"]["fault"]) == (140, "simulated driver error")
    assert len(timings["CPU"]["sustained"]) == 1


@pytest.mark.slow
def test_disconnect_keeps_earlier_measurements(run_benchmark, adb):
    truncated_output = format_statuses("sustained")[:-60]
    adb.add_rule("*accelerator CPU*runs 0*", truncated_output, action="touch disconnected; exit 255")
    result, timings = run_benchmark()
    assert result.exit_code == 1
    assert f"error: the phone A1 was disconnected while stress-testing {MODEL_FILE_NAME}" in result.stderr
    assert timings["CPU"]["median_ms"] == 140
    assert len(timings["CPU"]["sustained"]) == 1


@pytest.mark.slow
def test_file_that_runs_on_no_accelerator_fails(run_benchmark, adb, monkeypatch):
    monkeypatch.setattr(benchmark, "STARTUP_TIMEOUT_SECONDS", 2)
    monkeypatch.setattr(benchmark, "RUN_TIMEOUT_SECONDS", 0)
    adb.add_rule("*accelerator CPU*", "", action="exec sleep 60")
    result, timings = run_benchmark()
    assert result.exit_code == 1
    assert "runs on none of the phone's accelerators" in result.stderr
    assert timings["CPU"]["fault"] == "the app timed out"


@pytest.mark.slow
def test_app_with_another_signing_key_is_not_uninstalled(run_benchmark, adb):
    reply = "adb: failed to install: Failure [INSTALL_FAILED_UPDATE_INCOMPATIBLE: x]\n"
    adb.add_rule("*install*", reply, action="exit 1")
    result, timings = run_benchmark()
    assert (result.exit_code, timings) == (1, {})
    assert "another signing key" in result.stderr
    assert not any("uninstall" in call for call in adb.calls)
