"""Dividing the time budget of `adapt` among its stages."""

from types import SimpleNamespace

import pytest

from underglass.data.splits import PairSplit
from underglass.workflows.adaptation import stage_log
from underglass.workflows.adaptation.schedule import StageBudget, allocate_minutes, plan_main_stages

BUDGETS = {"first": StageBudget(1), "second": StageBudget(2, overhead_seconds=60), "third": StageBudget(1)}


def test_stages_divide_the_remaining_time_across_a_kill(tmp_path, monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(stage_log, "time", SimpleNamespace(monotonic=lambda: clock.seconds))

    def open_log():
        log = stage_log.StageLog(tmp_path / "log.json", {}, minutes=10, on_progress=None)
        log.budgets = BUDGETS
        return log

    def create_stage(seconds, is_killed=False):
        def run_stage(minutes, _):
            clock.seconds += seconds
            if is_killed:
                raise KeyboardInterrupt
            return minutes

        return run_stage

    log = open_log()
    assert log.run_stage("first", create_stage(180)) == 9 / 4
    with pytest.raises(KeyboardInterrupt):
        log.run_stage("second", create_stage(200, is_killed=True))
    clock.seconds += 10**6
    log = open_log()
    assert [log.run_stage(name, create_stage(40)) for name in BUDGETS] == [9 / 4, 6 * 2 / 3, 3]


def test_stage_gets_a_minimum_when_the_budget_is_spent():
    minutes = allocate_minutes("third", BUDGETS, {"first", "second"}, total_seconds=2400, elapsed_seconds=9000)
    assert minutes == 0.15 * 40 / 4


def test_overheads_grow_with_the_frame_time_and_the_pair_count():
    split = PairSplit(train=[None] * 5, validation=[None] * 2, validation_warnings=[])
    budgets = plan_main_stages(split, ["photo", "preview"], frame_seconds=2)
    assert budgets["calibrating"] == StageBudget(0.22, 83)
    assert budgets["quantizing photo"].overhead_seconds == 198
    assert budgets["verifying preview"] == StageBudget(0, pytest.approx(76))


def test_windows_leave_minutes_to_train_a_sensor_whose_frames_take_seconds():
    split = PairSplit([None] * 7, [None], [])
    budgets = plan_main_stages(split, ["photo", "preview"], frame_seconds=4, uses_windows=True)
    assert allocate_minutes("training photo", budgets, (), total_seconds=1200, elapsed_seconds=0) > 4
