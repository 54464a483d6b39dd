"""Decoding and encoding overlap inference, and only a few frames are in memory at a time."""

import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import underglass
from underglass.imaging.video.reader import VideoReader
from underglass.imaging.video.writer import VideoWriter
from underglass.runtime import restore_files
from underglass.runtime.pipeline import IoPipeline
from underglass.tests.helpers import save_image
from underglass.tests.runtime.video_files import write_video

FRAMES = [np.full((64, 64, 3), value, np.uint8) for value in range(12)]


class StageMonitor:
    """Blocks the third read, the second inference and the first write until all three are in progress at once.

    If the stages do not overlap, the barrier times out and the run fails.
    """

    def __init__(self, monkeypatch, read_function, write_function):
        self.max_unwritten_count = 0
        self._monkeypatch = monkeypatch
        self._barrier = threading.Barrier(3, timeout=20)
        self._lock = threading.Lock()
        self._call_counts = Counter()
        self._patch_stage("read", *read_function, blocked_call=3)
        self._patch_stage("restore", underglass.Restorer, "restore_frame", blocked_call=2)
        self._patch_stage("write", *write_function, blocked_call=1)

    def _patch_stage(self, stage, owner, attribute, blocked_call):
        original = getattr(owner, attribute)

        def call_monitored(*arguments, **options):
            with self._lock:
                self._call_counts[stage] += 1
                unwritten_count = self._call_counts["read"] - self._call_counts["write"]
                self.max_unwritten_count = max(self.max_unwritten_count, unwritten_count)
            if self._call_counts[stage] == blocked_call:
                self._barrier.wait()
            return original(*arguments, **options)

        self._monkeypatch.setattr(owner, attribute, call_monitored)


def test_stages_overlap_for_a_directory_of_images(monkeypatch):
    for index, pixels in enumerate(FRAMES):
        save_image(Path("in", f"{index}.png"), pixels)
    monitor = StageMonitor(monkeypatch, (restore_files, "read_image_input"), (restore_files, "encode_image"))
    results = underglass.restore_files("in", "out", panel="toled", network="preview")
    assert [result.fault for result in results] == [None] * len(FRAMES)
    assert monitor.max_unwritten_count <= 3


def test_stages_overlap_for_a_video(monkeypatch):
    write_video("a.mp4", FRAMES)
    monitor = StageMonitor(monkeypatch, (VideoReader, "_convert_frame"), (VideoWriter, "write_frame"))
    (result,) = underglass.restore_files("a.mp4", "b.mp4", panel="toled", window=(0, 0))
    assert result.clip.frames == len(FRAMES)
    assert monitor.max_unwritten_count <= 3


def test_large_item_waits_for_the_previous_write():
    written = []

    def write_slowly(item):
        time.sleep(0.02)
        written.append(item)

    with IoPipeline(range(4), is_large=lambda item: item == 2) as pipeline:
        for item in pipeline:
            if item == 2:
                assert written == [0, 1]
            pipeline.submit_write(write_slowly, item)
    assert written == [0, 1, 2, 3]


def test_error_in_the_last_write_is_raised():
    def fail_write():
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"), IoPipeline(["item"]) as pipeline:
        for _ in pipeline:
            pipeline.submit_write(fail_write)
