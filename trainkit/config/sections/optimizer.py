"""The optimizer and learning-rate keys of `training:`, with the optimizers and schedules that they name."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from trainkit.options import Count, Diagnostic, Positive, Rate, Section, option

# The learning-rate schedules. Each gives a factor for an update's number, counted from 1.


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


# The optimizers that a recipe may name. Their rules need torch, so they are given by their paths.


@dataclass(frozen=True)
class OptimizerKind:
    """A rule is an `OptimizerFactory` in `trainkit.optim`, as `module.Class`.

    for_tables, for_block_matrices: rules that take those parameters over.
    keys: the recipe's keys that it reads, and that some other optimizer does not.
    usual_rate: None if the default rate of 1 is a usual one.
    needs_whole_tensors: why it would make other updates on a part of a tensor, if it would.
    """

    rule: str
    keys: tuple[str, ...] = ()
    usual_rate: float | None = 0.001
    for_tables: str | None = None
    for_block_matrices: str | None = None
    needs_whole_tensors: str | None = None


_ADAM_KEYS = ("adam_beta1", "adam_beta2", "adam_eps")
_BY_MEANS = "takes means over the rows, the columns and the whole of each matrix"
_IN_BLOCKS = "rounds its moments in blocks that run across the rows of a whole matrix"

OPTIMIZERS = {
    "sgd": OptimizerKind("factories.Sgd", usual_rate=None),
    "adagrad": OptimizerKind("factories.Adagrad", ("adagrad_accumulator_init",), usual_rate=0.1),
    "adadelta": OptimizerKind("factories.Adadelta", usual_rate=None),
    "adam": OptimizerKind("factories.Adam", _ADAM_KEYS),
    "adamw": OptimizerKind("factories.AdamW", _ADAM_KEYS),
    "sparseadam": OptimizerKind("factories.Adam", _ADAM_KEYS, for_tables="factories.SparseAdam"),
    "adafactor": OptimizerKind("factories.Adafactor", usual_rate=0.01, needs_whole_tensors=_BY_MEANS),
    "adamw8bit": OptimizerKind("factories.AdamW8bit", _ADAM_KEYS, needs_whole_tensors=_IN_BLOCKS),
    "pagedadamw8bit": OptimizerKind("factories.PagedAdamW8bit", _ADAM_KEYS, needs_whole_tensors=_IN_BLOCKS),
    "pagedadamw32bit": OptimizerKind("factories.PagedAdamW32bit", _ADAM_KEYS),
    "muon": OptimizerKind(
        "factories.AdamW", (*_ADAM_KEYS, "muon_momentum", "muon_iterations"), for_block_matrices="muon.Muon"
    ),
}


if TYPE_CHECKING:
    OptimizerName = str
    DecayMethod = str
else:
    OptimizerName = Literal[*OPTIMIZERS]
    DecayMethod = Literal[*SCHEDULES]


class OptimizerConfig(Section):
    """How gradients become updates."""

    optim: OptimizerName = option("sgd", "The optimizer.")
    adagrad_accumulator_init: float = option(0, "Where Adagrad's sums start.", ge=0)
    adam_beta1: Rate = option(0.9, "The decay of Adam's mean gradient.")
    adam_beta2: Rate = option(0.999, "The decay of Adam's mean squared gradient.")
    adam_eps: float = option(1e-8, "Added to the denominator of Adam's update.", gt=0)
    muon_momentum: Rate = option(0.95, "The decay of Muon's mean gradient.")
    muon_iterations: Positive = option(5, "The Newton-Schulz iterations in each of Muon's updates.")
    weight_decay: float = option(0.0, "Weight decay. Norm layers and biases get none.", ge=0)
    reset_optim: Literal["none", "all", "states", "keep_states"] = option(
        "none", "What to forget of the training state that comes with `train_from`."
    )
    learning_rate: float = option(1.0, "The rate that the schedule multiplies.", ge=0)
    min_learning_rate: float = option(0.0, "A floor under the rate, once the warm-up is over.", ge=0)
    decay_method: DecayMethod = option("none", "The learning-rate schedule.")
    warmup_steps: Count = option(4000, "The length of the warm-up, for every schedule but `none`.")
    warmup_ratio: float | None = option(
        None, "The warm-up as a share of the run, in place of `warmup_steps`.", ge=0, le=1
    )
    cooldown_ratio: float = option(0.2, "The last share of the run, over which `wsd` falls.", gt=0, le=1)
    learning_rate_decay: float = option(0.5, "The factor of each stair of `none` and `noamwd`.", gt=0)
    start_decay_steps: Count = option(50000, "The update at which the first stair is taken.")
    decay_steps: Positive = option(10000, "Updates between two stairs.")

    @property
    def optimizer_kind(self) -> OptimizerKind:
        return OPTIMIZERS[self.optim]

    @property
    def schedule(self) -> Schedule:
        return SCHEDULES[self.decay_method]

    @property
    def needs_whole_tensors(self) -> str | None:
        """Why the optimizer would make other updates on a part of a tensor, if it would."""
        reason = self.optimizer_kind.needs_whole_tensors
        return reason and f"`{self.optim}` {reason}"

    @property
    def warms_up(self) -> bool:
        return self.schedule.warms_up

    @property
    def needs_run_length(self) -> bool:
        """Whether the rate of an update depends on how many updates there are."""
        return self.schedule.needs_run_length or (self.warms_up and self.warmup_ratio is not None)

    def warmup_for(self, run_length: int) -> int:
        return self.warmup_steps if self.warmup_ratio is None else round(self.warmup_ratio * run_length)

    def warnings(self) -> Iterator[Diagnostic]:
        yield from super().warnings()
        with_optimizer, with_schedule = f"with optim: {self.optim}", f"with decay_method: {self.decay_method}"
        yield from self.idle(with_optimizer, *_keys_of_others(self.optimizer_kind, OPTIMIZERS.values()))
        if not self.warms_up:
            yield from self.idle(with_schedule, "warmup_steps", "warmup_ratio")
        elif self.warmup_ratio is not None:
            yield from self.idle("beside warmup_ratio", "warmup_steps")
        yield from self.idle(with_schedule, *_keys_of_others(self.schedule, SCHEDULES.values()))
        usual = self.optimizer_kind.usual_rate
        if usual and self.learning_rate >= 1 and self.schedule.peaks_at_1:
            message = f"{self.learning_rate} is far too high for {self.optim} on this schedule; try {usual}"
            yield Diagnostic("learning_rate", message)


def _keys_of_others(
    chosen: OptimizerKind | Schedule, choices: Iterable[OptimizerKind | Schedule]
) -> list[str]:
    return list(dict.fromkeys(key for each in choices for key in each.keys if key not in chosen.keys))
