"""The optimizer and learning-rate keys of `training:`, with the optimizers and schedules that they name."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from trainkit.options import Count, Diagnostic, Positive, Rate, Section, option


@dataclass(frozen=True)
class ScheduleContext:
    """What a schedule knows of its run. `run_length` may be None unless the schedule needs it."""

    config: "OptimizerConfig"
    hidden_size: int
    run_length: int | None
    reaches_zero: bool = False

    @property
    def warmup(self) -> int:
        return self.config.warmup_for(self.run_length or 0)

    def warmup_factor(self, step: int) -> float:
        """Linear warm-up to 1."""
        return step / self.warmup if step < self.warmup else 1.0

    def progress(self, step: float, start: float) -> float:
        """The fraction of the way from `start` to the end of the run. 0 if that span is empty."""
        assert self.run_length is not None, "this schedule must be registered with needs_run_length"
        if not self.reaches_zero:  # At the very end the rate is 0, and a run of one step would learn nothing.
            step = min(step, self.run_length - 0.5)
        return (
            min(1.0, max(0.0, (step - start) / (self.run_length - start))) if self.run_length > start else 0.0
        )


@dataclass(frozen=True)
class Schedule:
    """A learning-rate schedule.

    factor: multiplies the learning rate, given an update's number, counted from 1.
    keys: the recipe keys that it reads and some other schedule does not, apart from the warm-up's.
    """

    factor: Callable[[ScheduleContext, int], float]
    keys: tuple[str, ...] = ()
    warms_up: bool = True
    needs_run_length: bool = False
    peaks_at_1: bool = True


def _step_decay(context: ScheduleContext, step: int) -> float:
    config = context.config
    taken = max(step - config.start_decay_steps + config.decay_steps, 0) // config.decay_steps
    return config.learning_rate_decay**taken


def _noam(context: ScheduleContext, step: int) -> float:
    warmup_factor = step * context.warmup**-1.5 if context.warmup else math.inf
    return context.hidden_size**-0.5 * min(step**-0.5, warmup_factor)


def _noam_with_step_decay(context: ScheduleContext, step: int) -> float:
    return _noam(context, step) * _step_decay(context, step)


def _inverse_square_root(context: ScheduleContext, step: int) -> float:
    return max(step, context.warmup) ** -0.5


def _cosine(context: ScheduleContext, step: int) -> float:
    return context.warmup_factor(step) * (1 + math.cos(math.pi * context.progress(step, context.warmup))) / 2


def _linear(context: ScheduleContext, step: int) -> float:
    return context.warmup_factor(step) * (1 - context.progress(step, context.warmup))


def _warmup_stable_decay(context: ScheduleContext, step: int) -> float:
    cooldown_start = (context.run_length or 0) * (1 - context.config.cooldown_ratio)
    return min(context.warmup_factor(step), 1 - context.progress(step, cooldown_start))


_STEP_DECAY_KEYS = ("learning_rate_decay", "start_decay_steps", "decay_steps")

SCHEDULES = {
    "noam": Schedule(_noam, peaks_at_1=False),
    "noamwd": Schedule(_noam_with_step_decay, _STEP_DECAY_KEYS, peaks_at_1=False),
    "cosine": Schedule(_cosine, needs_run_length=True),
    "rsqrt": Schedule(_inverse_square_root, peaks_at_1=False),
    "none": Schedule(_step_decay, _STEP_DECAY_KEYS, warms_up=False),
    "linear": Schedule(_linear, needs_run_length=True),
    "wsd": Schedule(_warmup_stable_decay, ("cooldown_ratio",), needs_run_length=True),
}


@dataclass(frozen=True)
class OptimizerKind:
    """An optimizer that a recipe may name. Factories need torch, so they are named, not imported.

    factory: an `OptimizerFactory` in `trainkit.optim`, as `module.Class`.
    keys: the recipe keys that it reads and some other optimizer does not.
    usual_rate: a typical learning rate, or None if the default of 1 is typical.
    for_embeddings, for_block_matrices: factories that take over those parameters.
    needs_full_tensors: why its update of a shard would differ from that of the full tensor, if it would.
    """

    factory: str
    keys: tuple[str, ...] = ()
    usual_rate: float | None = 0.001
    for_embeddings: str | None = None
    for_block_matrices: str | None = None
    needs_full_tensors: str | None = None


_ADAM_KEYS = ("adam_beta1", "adam_beta2", "adam_eps")
_FACTORED = "averages over the rows, the columns and all elements of each matrix"
_BLOCKWISE = "rounds its moments in blocks that run across the rows of the full matrix"

OPTIMIZERS = {
    "sgd": OptimizerKind("factories.Sgd", usual_rate=None),
    "adagrad": OptimizerKind("factories.Adagrad", ("adagrad_accumulator_init",), usual_rate=0.1),
    "adadelta": OptimizerKind("factories.Adadelta", usual_rate=None),
    "adam": OptimizerKind("factories.Adam", _ADAM_KEYS),
    "adamw": OptimizerKind("factories.AdamW", _ADAM_KEYS),
    "sparseadam": OptimizerKind("factories.Adam", _ADAM_KEYS, for_embeddings="factories.SparseAdam"),
    "adafactor": OptimizerKind("factories.Adafactor", usual_rate=0.01, needs_full_tensors=_FACTORED),
    "adamw8bit": OptimizerKind("factories.AdamW8bit", _ADAM_KEYS, needs_full_tensors=_BLOCKWISE),
    "pagedadamw8bit": OptimizerKind("factories.PagedAdamW8bit", _ADAM_KEYS, needs_full_tensors=_BLOCKWISE),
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
    adagrad_accumulator_init: float = option(0, "The initial value of Adagrad's accumulators.", ge=0)
    adam_beta1: Rate = option(0.9, "The decay rate of Adam's first moment.")
    adam_beta2: Rate = option(0.999, "The decay rate of Adam's second moment.")
    adam_eps: float = option(1e-8, "Added to the denominator of Adam's update.", gt=0)
    muon_momentum: Rate = option(0.95, "Muon's momentum.")
    muon_iterations: Positive = option(5, "The Newton-Schulz iterations in each of Muon's updates.")
    weight_decay: float = option(0.0, "Weight decay. Norm layers and biases get none.", ge=0)
    reset_optim: Literal["none", "all", "states", "keep_states"] = option(
        "none", "What to reset of the training state that comes with `train_from`."
    )
    learning_rate: float = option(1.0, "The base learning rate, which the schedule multiplies.", ge=0)
    min_learning_rate: float = option(0.0, "The minimum learning rate after the warm-up.", ge=0)
    decay_method: DecayMethod = option("none", "The learning-rate schedule.")
    warmup_steps: Count = option(4000, "The length of the warm-up, for every schedule but `none`.")
    warmup_ratio: float | None = option(
        None, "The warm-up as a fraction of the run, in place of `warmup_steps`.", ge=0, le=1
    )
    cooldown_ratio: float = option(0.2, "The final fraction of the run, in which `wsd` decays.", gt=0, le=1)
    learning_rate_decay: float = option(0.5, "The step-decay factor of `none` and `noamwd`.", gt=0)
    start_decay_steps: Count = option(50000, "The update of the first step decay.")
    decay_steps: Positive = option(10000, "Updates between two step decays.")

    @property
    def optimizer_kind(self) -> OptimizerKind:
        return OPTIMIZERS[self.optim]

    @property
    def schedule(self) -> Schedule:
        return SCHEDULES[self.decay_method]

    @property
    def needs_full_tensors(self) -> str | None:
        """Why the optimizer cannot work on a shard of a tensor, or None if it can."""
        reason = self.optimizer_kind.needs_full_tensors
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
        yield from self.unused(with_optimizer, *_keys_of_others(self.optimizer_kind, OPTIMIZERS.values()))
        if not self.warms_up:
            yield from self.unused(with_schedule, "warmup_steps", "warmup_ratio")
        elif self.warmup_ratio is not None:
            yield from self.unused("beside warmup_ratio", "warmup_steps")
        yield from self.unused(with_schedule, *_keys_of_others(self.schedule, SCHEDULES.values()))
        usual = self.optimizer_kind.usual_rate
        if usual and self.learning_rate >= 1 and self.schedule.peaks_at_1:
            message = f"{self.learning_rate} is far too high for {self.optim} on this schedule; try {usual}"
            yield Diagnostic("learning_rate", message)


def _keys_of_others(
    chosen: OptimizerKind | Schedule, choices: Iterable[OptimizerKind | Schedule]
) -> list[str]:
    return list(dict.fromkeys(key for each in choices for key in each.keys if key not in chosen.keys))
