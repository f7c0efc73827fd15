"""The optimizer and learning-rate keys of the `training:` section."""

from collections.abc import Iterator
from typing import Literal

from trainkit.config.section import Count, Finding, Positive, Rate, Section, option

OptimizerName = Literal[
    "sgd",
    "adagrad",
    "adadelta",
    "adam",
    "adamw",
    "sparseadam",
    "adafactor",
    "adamw8bit",
    "pagedadamw8bit",
    "pagedadamw32bit",
    "muon",
]
DecayMethod = Literal["noam", "noamwd", "cosine", "rsqrt", "none", "linear", "wsd"]

_IN_BLOCKS = "rounds its moments in blocks that run across the rows of a whole matrix"
_NEEDS_WHOLE_TENSORS = {
    "adafactor": "takes means over the rows, the columns and the whole of each matrix",
    "muon": "orthogonalises each whole matrix",
    "adamw8bit": _IN_BLOCKS,
    "pagedadamw8bit": _IN_BLOCKS,
}
# None where the default rate of 1 is a usual one.
_USUAL_RATES = {"sgd": None, "adadelta": None, "adagrad": 0.1, "adafactor": 0.01}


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
    def needs_whole_tensors(self) -> str | None:
        """Why the optimizer would make other updates on a part of a tensor, if it would."""
        reason = _NEEDS_WHOLE_TENSORS.get(self.optim)
        return reason and f"`{self.optim}` {reason}"

    @property
    def warms_up(self) -> bool:
        return self.decay_method != "none"

    @property
    def needs_run_length(self) -> bool:
        """Whether the rate of an update depends on how many updates there are."""
        by_ratio = self.warms_up and self.warmup_ratio is not None
        return by_ratio or self.decay_method in ("cosine", "linear", "wsd")

    def warmup_for(self, run_length: int) -> int:
        return self.warmup_steps if self.warmup_ratio is None else round(self.warmup_ratio * run_length)

    def notices(self) -> Iterator[Finding]:
        yield from super().notices()
        with_optimizer, with_schedule = f"with optim: {self.optim}", f"with decay_method: {self.decay_method}"
        if self.optim != "adagrad":
            yield from self.idle(with_optimizer, "adagrad_accumulator_init")
        if self.optim != "muon":
            yield from self.idle(with_optimizer, "muon_momentum", "muon_iterations")
        if "adam" not in self.optim and self.optim != "muon":
            yield from self.idle(with_optimizer, "adam_beta1", "adam_beta2", "adam_eps")
        if not self.warms_up:
            yield from self.idle(with_schedule, "warmup_steps", "warmup_ratio")
        elif self.warmup_ratio is not None:
            yield from self.idle("beside warmup_ratio", "warmup_steps")
        if self.decay_method not in ("none", "noamwd"):
            yield from self.idle(with_schedule, "learning_rate_decay", "start_decay_steps", "decay_steps")
        if self.decay_method != "wsd":
            yield from self.idle(with_schedule, "cooldown_ratio")
        usual = _USUAL_RATES.get(self.optim, 0.001)
        if usual and self.learning_rate >= 1 and self.decay_method in ("none", "cosine"):
            message = f"{self.learning_rate} is far too high for {self.optim} on this schedule; try {usual}"
            yield Finding("learning_rate", message)
