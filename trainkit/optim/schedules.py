"""Values that change over a run: the learning rate, stepwise options and the fp16 loss scale."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from trainkit.config.sections.optimizer import ScheduleContext

_INITIAL_SCALE = 2.0**16
GROWTH_INTERVAL = 2000


@dataclass(frozen=True)
class LossScale:
    """Dynamic loss scaling for fp16: the scale, and the updates since it last changed.

    torch's GradScaler rejects gradients that are themselves 16-bit, and hides its state in device tensors.
    """

    value: float = _INITIAL_SCALE
    steady_steps: int = 0

    def after(self, *, overflowed: bool) -> "LossScale":
        if overflowed:
            return LossScale(max(self.value / 2, 1.0))
        if self.steady_steps + 1 >= GROWTH_INTERVAL:
            return LossScale(self.value * 2)
        return LossScale(self.value, self.steady_steps + 1)


Value = TypeVar("Value")


def value_at(step: int, values: Sequence[Value], starts: Sequence[int]) -> Value:
    """values[i] holds for step > starts[i]."""
    return values[bisect_left(starts, step) - 1]


class LearningRate(ScheduleContext):
    def __call__(self, step: int) -> float:
        rate = self.config.learning_rate * self.config.schedule.factor(self, step)
        is_warming_up = self.config.warms_up and step < self.warmup
        return rate if is_warming_up else max(rate, self.config.min_learning_rate)
