"""The optimizer and learning-rate keys of the `training:` section."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Literal

from trainkit.config.optimizer_kinds import OPTIMIZERS, OptimizerKind
from trainkit.config.schedules import SCHEDULES, Schedule
from trainkit.config.section import Count, Diagnostic, Positive, Rate, Section, option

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
