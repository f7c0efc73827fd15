"""Values that change over a run. Each is a function of the update's number, counted from 1."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from trainkit.config.optimizer import OptimizerConfig

Value = TypeVar("Value")


def value_at(step: int, values: Sequence[Value], starts: Sequence[int]) -> Value:
    """values[i] holds for step > starts[i]."""
    return values[bisect_left(starts, step) - 1]


@dataclass(frozen=True)
class LearningRate:
    """`run_length` may be None if `config.needs_run_length` is false."""

    config: OptimizerConfig
    hidden_size: int
    run_length: int | None

    def __call__(self, step: int) -> float:
        rate = self.config.learning_rate * _SHAPES[self.config.decay_method](self, step)
        is_warming_up = self.config.warms_up and step < self.warmup
        return rate if is_warming_up else max(rate, self.config.min_learning_rate)

    @property
    def warmup(self) -> int:
        return self.config.warmup_for(self.run_length or 0)

    def progress(self, step: int, start: float) -> float:
        """The share of the way from `start` to the run's end. It stays 0 if there is no way to go."""
        assert self.run_length is not None
        return (
            min(1.0, max(0.0, (step - start) / (self.run_length - start))) if self.run_length > start else 0.0
        )


def _stairs(rate: LearningRate, step: int) -> float:
    config = rate.config
    taken = max(step - config.start_decay_steps + config.decay_steps, 0) // config.decay_steps
    return config.learning_rate_decay**taken


def _noam(rate: LearningRate, step: int) -> float:
    rise = step * rate.warmup**-1.5 if rate.warmup else math.inf
    return rate.hidden_size**-0.5 * min(step**-0.5, rise)


def _rise(rate: LearningRate, step: int) -> float:
    return step / rate.warmup if step < rate.warmup else 1.0


def _cosine(rate: LearningRate, step: int) -> float:
    return _rise(rate, step) * (1 + math.cos(math.pi * rate.progress(step, rate.warmup))) / 2


def _linear(rate: LearningRate, step: int) -> float:
    return _rise(rate, step) * (1 - rate.progress(step, rate.warmup))


def _warmup_stable_decay(rate: LearningRate, step: int) -> float:
    cooldown_start = (rate.run_length or 0) * (1 - rate.config.cooldown_ratio)
    return min(_rise(rate, step), 1 - rate.progress(step, cooldown_start))


_SHAPES: dict[str, Callable[[LearningRate, int], float]] = {
    "none": _stairs,
    "noam": _noam,
    "noamwd": lambda rate, step: _noam(rate, step) * _stairs(rate, step),
    "rsqrt": lambda rate, step: max(step, rate.warmup) ** -0.5,
    "cosine": _cosine,
    "linear": _linear,
    "wsd": _warmup_stable_decay,
}
