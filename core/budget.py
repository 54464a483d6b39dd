"""The step and time limit of an optimization loop, and the loop's progress towards it."""

import time
from typing import Annotated

from msgspec import Meta, Struct


class Budget(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The limit of an optimization loop. With both fields, the one that is reached first ends the loop.

    Attributes:
        steps: The maximum number of optimization steps.
        minutes: The maximum wall-clock time.
    """

    steps: Annotated[int, Meta(ge=0)] | None = None
    minutes: Annotated[float, Meta(gt=0, le=1e6)] | None = None

    def __post_init__(self) -> None:
        if self.steps is None and self.minutes is None:
            raise ValueError("a budget needs steps or minutes, and both are unset")

    def with_overrides(self, steps: int | None, minutes: float | None) -> "Budget":
        """Return a budget of only `steps` and `minutes`, or this budget if both are None."""
        if steps is None and minutes is None:
            return self
        return Budget(steps, minutes)


class BudgetClock:
    """Tracks how much of a budget is spent. It starts when it is created.

    Args:
        budget: The limit.
        step: The number of steps that a resumed run has already done.
        seconds: The time that a resumed run has already taken.

    Attributes:
        step: The number of completed steps. The loop increments it.
    """

    def __init__(self, budget: Budget, step: int = 0, seconds: float = 0) -> None:
        self.budget = budget
        self.step = step
        self._start_time = time.monotonic() - seconds

    @property
    def elapsed_seconds(self) -> float:
        """The wall-clock time so far, including that of the resumed run."""
        return time.monotonic() - self._start_time

    @property
    def progress(self) -> float:
        """The fraction of the budget that is spent, 0..1."""
        step_fraction: float = 0
        if self.budget.steps is not None:
            step_fraction = self.step / self.budget.steps if self.budget.steps else 1
        time_fraction: float = 0
        if self.budget.minutes is not None:
            time_fraction = self.elapsed_seconds / 60 / self.budget.minutes
        return min(1, max(step_fraction, time_fraction))
