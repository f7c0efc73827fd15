"""The learning-rate schedules. Each gives a factor for an update's number, counted from 1."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainkit.config.optimizer import OptimizerConfig


@dataclass(frozen=True)
class ScheduleContext:
    """What a schedule knows of its run. `run_length` may be None if `config.needs_run_length` is false."""

    config: "OptimizerConfig"
    hidden_size: int
    run_length: int | None
    reaches_zero: bool = False

    @property
    def warmup(self) -> int:
        return self.config.warmup_for(self.run_length or 0)

    def rise(self, step: int) -> float:
        """Straight up to 1 over the warm-up."""
        return step / self.warmup if step < self.warmup else 1.0

    def progress(self, step: float, start: float) -> float:
        """The share of the way from `start` to the run's end. It stays 0 if there is no way to go."""
        assert self.run_length is not None, "this schedule must be registered with needs_run_length"
        if not self.reaches_zero:  # At the very end the rate is 0, and a run of one step would learn nothing.
            step = min(step, self.run_length - 0.5)
        return (
            min(1.0, max(0.0, (step - start) / (self.run_length - start))) if self.run_length > start else 0.0
        )


@dataclass(frozen=True)
class Schedule:
    """`keys` are the recipe's keys that it reads and that some other schedule does not, the warm-up aside."""

    factor: Callable[[ScheduleContext, int], float]
    keys: tuple[str, ...] = ()
    warms_up: bool = True
    needs_run_length: bool = False
    peaks_at_1: bool = True


def _stairs(course: ScheduleContext, step: int) -> float:
    config = course.config
    taken = max(step - config.start_decay_steps + config.decay_steps, 0) // config.decay_steps
    return config.learning_rate_decay**taken


def _noam(course: ScheduleContext, step: int) -> float:
    rise = step * course.warmup**-1.5 if course.warmup else math.inf
    return course.hidden_size**-0.5 * min(step**-0.5, rise)


def _noam_with_stairs(course: ScheduleContext, step: int) -> float:
    return _noam(course, step) * _stairs(course, step)


def _inverse_square_root(course: ScheduleContext, step: int) -> float:
    return max(step, course.warmup) ** -0.5


def _cosine(course: ScheduleContext, step: int) -> float:
    return course.rise(step) * (1 + math.cos(math.pi * course.progress(step, course.warmup))) / 2


def _linear(course: ScheduleContext, step: int) -> float:
    return course.rise(step) * (1 - course.progress(step, course.warmup))


def _warmup_stable_decay(course: ScheduleContext, step: int) -> float:
    cooldown_start = (course.run_length or 0) * (1 - course.config.cooldown_ratio)
    return min(course.rise(step), 1 - course.progress(step, cooldown_start))


_STAIR_KEYS = ("learning_rate_decay", "start_decay_steps", "decay_steps")

SCHEDULES = {
    "noam": Schedule(_noam, peaks_at_1=False),
    "noamwd": Schedule(_noam_with_stairs, _STAIR_KEYS, peaks_at_1=False),
    "cosine": Schedule(_cosine, needs_run_length=True),
    "rsqrt": Schedule(_inverse_square_root, peaks_at_1=False),
    "none": Schedule(_stairs, _STAIR_KEYS, warms_up=False),
    "linear": Schedule(_linear, needs_run_length=True),
    "wsd": Schedule(_warmup_stable_decay, ("cooldown_ratio",), needs_run_length=True),
}
