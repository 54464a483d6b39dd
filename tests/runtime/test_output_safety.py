"""Concurrent, interrupted and failing runs of `restore`, and unusual file names."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import underglass
from underglass.core.errors import ModelError, OutputError
from underglass.runtime.restorer import Restorer
from underglass.tests.helpers import save_image
from underglass.tests.runtime.video_files import write_video

OPTIONS = {"panel": "toled", "network": "preview"}
RESTORE_COMMAND = ("restore", "--panel", "toled", "--network", "preview")
PIXEL_VALUES = {"a.png": 40, "b.png": 60, "c.png": 80}
"""Each input image is uniform, so its value identifies it."""
INPUT_NAMES = list(PIXEL_VALUES)
SIGNAL_SCRIPT = """
import os, signal, sys
from underglass.cli import main
from underglass.runtime import restore_files

# A shell's background job inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
encode_image = restore_files.encode_image

def encode_and_signal(path, image):
    dropped_content = encode_image(path, image)
    if path.name == "b.png":
        os.kill(os.getpid(), int(sys.argv[1]))
    return dropped_content

restore_files.encode_image = encode_and_signal
main(sys.argv[2:])
"""


def create_uniform_frame(value):
    return np.full((32, 66, 3), value, np.uint8)


@pytest.fixture(autouse=True)
def input_directory(working_directory):
    for name, value in PIXEL_VALUES.items():
        save_image(Path("in", name), create_uniform_frame(value))


def list_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def call_before_each_frame(monkeypatch, callback):
    restore_frame = Restorer.restore_frame

    def call_and_restore(restorer, pixels, *arguments):
        callback(pixels)
        return restore_frame(restorer, pixels, *arguments)

    monkeypatch.setattr(Restorer, "restore_frame", call_and_restore)


def interrupt_at_last_image(monkeypatch, **options):
    def interrupt(pixels):
        if pixels.max() == PIXEL_VALUES["c.png"]:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_before_each_frame(patch, interrupt)
        underglass.restore_files("in", "out", **OPTIONS, **options)


@pytest.mark.parametrize("name", ["a.png", "a-compare.png", "v.mp4", "v-compare.mp4"])
def test_output_that_appears_during_the_run_is_not_replaced(monkeypatch, name):
    source = Path("in", name.replace("-compare", ""))
    write_video("in/v.mp4", [create_uniform_frame(60)])
    Path("out").mkdir()
    call_before_each_frame(monkeypatch, lambda _: Path("out", name).write_text("other run"))
    (result,) = underglass.restore_files(source, "out", compare=True, **OPTIONS)
    assert result.fault == f"out/{name} exists; name another output or pass --overwrite"
    assert Path("out", name).read_text() == "other run"


def test_overwrite_keeps_the_mode_of_images_and_videos():
    write_video("in/v.mp4", [create_uniform_frame(60)])
    Path("out").mkdir()
    paths = [Path("out", name) for name in ("a.png", "v.mp4", "v-compare.mp4")]
    for path in paths:
        path.touch(0o600)
    underglass.restore_files(["in/a.png", "in/v.mp4"], "out", compare=True, overwrite=True, **OPTIONS)
    for path in paths:
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert path.stat().st_size > 0


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_same_command_resumes_after_a_signal(run_cli, signal_number):
    arguments = (*RESTORE_COMMAND, "in", "-o", "out", "--compare", "--json")
    command = [sys.executable, "-c", SIGNAL_SCRIPT, str(int(signal_number)), *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode != 0
    assert "Traceback" not in process.stderr
    assert any(Path("out").glob("*.tmp")) == (signal_number == signal.SIGKILL)
    inode = Path("out/a.png").stat().st_ino

    results = json.loads(run_cli(*arguments).stdout)
    assert (results[0]["kept"], Path("out/a.png").stat().st_ino) == (True, inode)
    assert [result["placement"] for result in results] == [results[2]["placement"]] * 3
    assert list_names("out") == sorted([*INPUT_NAMES, *(name.replace(".", "-compare.") for name in INPUT_NAMES)])
    run_cli(*arguments).assert_error("exists", "--overwrite")


@pytest.mark.parametrize(
    ("replaced_file", "changed_options", "expected_kept"),
    [
        ("in/b.png", {}, [True, False, False]),
        ("out/b.png", {}, [True, False, False]),
        (None, {"encoding": "srgb"}, [False, False, False]),
    ],
)
def test_resuming_keeps_only_unchanged_outputs(monkeypatch, replaced_file, changed_options, expected_kept):
    interrupt_at_last_image(monkeypatch)
    if replaced_file:
        shutil.copyfile("in/c.png", replaced_file)
    with pytest.raises(OutputError, match="exists"):
        underglass.restore_files("in", "out", **OPTIONS, **changed_options)
    results = underglass.restore_files("in", "out", overwrite=True, **OPTIONS, **changed_options)
    assert [result.kept for result in results] == expected_kept
    assert list_names("out") == INPUT_NAMES


def test_output_without_its_comparison_is_written_again(monkeypatch):
    interrupt_at_last_image(monkeypatch, compare=True)
    Path("out/b-compare.png").unlink()
    results = underglass.restore_files("in", "out", compare=True, **OPTIONS)
    assert [(result.kept, result.fault) for result in results] == [(True, None), (False, None), (False, None)]
    assert Image.open("out/b-compare.png").size == (132, 32)


def test_names_of_255_bytes_get_numbers_and_comparisons():
    stem = "猫" * 83 + "a"
    sources = [Path("in", f"{stem}1.png"), Path("in", f"{stem}2.png"), Path("other", f"{stem}1.png")]
    Path("other").mkdir()
    for source in sources:
        shutil.copyfile("in/a.png", source)
    results = underglass.restore_files(sources, "out", compare=True, **OPTIONS)
    assert [result.fault for result in results] == [None] * 3
    assert [result.output.name for result in results[:2]] == [source.name for source in sources[:2]]
    assert results[2].output.name.endswith("-2.png")
    assert [name.isprintable() for name in list_names("out")] == [True] * 6


def test_trailing_separator_denotes_a_directory(run_cli):
    run_cli(*RESTORE_COMMAND, "in/a.png", "-o", "my.photos").assert_error("my.photos/")
    assert run_cli(*RESTORE_COMMAND, "in/a.png", "-o", "my.photos/").exit_code == 0
    underglass.restore_files("in/a.png", "like.png/", **OPTIONS)
    assert list_names("my.photos") == list_names("like.png") == ["a.png"]


def test_name_that_is_not_utf8_is_restored_and_printed(run_cli):
    name = os.fsdecode(b"caf\xe9.png")
    Path("in/a.png").rename(Path("in", name))
    results = json.loads(run_cli(*RESTORE_COMMAND, "in", "-o", "out", "--json").stdout)
    assert [Path(result["output"]).name for result in results] == list_names("out") == ["b.png", "c.png", name]
    assert "caf\\udce9.png" in run_cli(*RESTORE_COMMAND, "in", "-o", "plain").stdout


def raise_litert_allocation_error(_size):
    """Raise the error that LiteRT 2.3 causes under `ulimit -v`."""
    raise ModelError("LiteRT cannot load the model") from RuntimeError("XNNPack delegate failed to reshape runtime")


@pytest.mark.parametrize(
    "allocate", [np.empty, torch.empty, raise_litert_allocation_error], ids=["numpy", "torch", "litert"]
)
def test_memory_exhaustion_is_reported_in_one_line(run_cli, monkeypatch, allocate):
    def exhaust_memory(pixels):
        if pixels.max() == PIXEL_VALUES["b.png"]:
            allocate(2**58)

    call_before_each_frame(monkeypatch, exhaust_memory)
    run_cli(*RESTORE_COMMAND, "in", "-o", "out").assert_error("in/b.png: out of memory")
    assert list_names("out") == ["a.png", "c.png"]
    for subdirectory in ("LQ", "HQ"):
        shutil.copytree("in", Path("pairs", subdirectory))
    run_cli("eval", "pairs", *RESTORE_COMMAND[1:]).assert_error("out of memory")
