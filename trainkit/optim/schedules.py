"""Values that change over a run. Each is a function of the update's number, counted from 1."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import TypeVar

from trainkit.config.schedules import ScheduleContext

Value = TypeVar("Value")


def value_at(step: int, values: Sequence[Value], starts: Sequence[int]) -> Value:
    """values[i] holds for step > starts[i]."""
    return values[bisect_left(starts, step) - 1]


class LearningRate(ScheduleContext):
    def __call__(self, step: int) -> float:
        rate = self.config.learning_rate * self.config.schedule.factor(self, step)
        is_warming_up = self.config.warms_up and step < self.warmup
        return rate if is_warming_up else max(rate, self.config.min_learning_rate)
