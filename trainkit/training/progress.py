"""A run's state between steps, besides tensors, and when it ends. A checkpoint's manifest stores it."""

import logging
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter

from trainkit.config.recipe import Recipe
from trainkit.errors import RunError
from trainkit.optim.schedules import LossScale
from trainkit.records import Cursor, DropCounts, Step, Totals
from trainkit.runs.metrics import LOWER_IS_BETTER

logger = logging.getLogger(__name__)

_MAX_NON_FINITE_STREAK = 5
# More than are kept, so that a resume may raise `keep_best`.
_LEAST_RANKED = 100


@dataclass(frozen=True)
class Update:
    """What one step did. If its gradient was not finite, the weights stayed as they were."""

    learning_rate: float
    gradient_norm: float

    @property
    def was_applied(self) -> bool:
        return math.isfinite(self.gradient_norm)


@dataclass(frozen=True)
class ExpertUse:
    """One step's balancing `loss`, and for each block with experts the tokens that each of them took."""

    loads: dict[str, list[int]] = field(default_factory=dict)
    loss: float = 0.0


@dataclass(frozen=True)
class Window:
    """The steps since the last training row. `skipped` counts those that made no update."""

    totals: Totals = field(default_factory=Totals)
    seconds: float = 0.0
    skipped: int = 0


@dataclass(frozen=True)
class BestScore:
    """The best validation so far, and how long early stopping has waited for a better one.

    A run's closing validation may fall between the scheduled ones. It can be the best, but it is kept out
    of `to_beat` and `waited`, so that a run that is extended stops where an unbroken one would.

    `ranked` has the best steps with their scores, the best first. The earlier of two equal ones is better.
    """

    best_step: int | None = None
    best_score: float | None = None
    to_beat: float | None = None
    waited: int = 0
    ranked: tuple[tuple[int, float | None], ...] = ()

    @property
    def _places(self) -> list[tuple[int, float | None]]:
        """An older manifest has only the best step."""
        return list(self.ranked or ([] if self.best_step is None else [(self.best_step, self.best_score)]))

    def best_steps(self, count: int) -> list[int]:
        return [step for step, _ in self._places[:count]]

    def without_scores(self) -> "BestScore":
        """The old best steps keep their places, and so their checkpoints, until validations name others."""
        return BestScore(self.best_step, ranked=tuple((step, None) for step, _ in self._places))

    def after(
        self, step: int, criterion: str, score: float, *, scheduled: bool, kept: int = 1
    ) -> "BestScore":
        def beats(other: float | None) -> bool:
            is_better = other is None or (score < other if criterion in LOWER_IS_BETTER else score > other)
            return math.isfinite(score) and is_better

        ranking = replace(self, best_step=step, best_score=score) if beats(self.best_score) else self
        if math.isfinite(score):
            places = [each for each in self._places if each[0] != step]
            places.insert(sum(not beats(other) for _, other in places), (step, score))
            ranking = replace(ranking, ranked=tuple(places[: max(kept, _LEAST_RANKED)]))
        if not scheduled:
            return ranking
        return (
            replace(ranking, to_beat=score, waited=0)
            if beats(self.to_beat)
            else replace(ranking, waited=self.waited + 1)
        )


@dataclass(frozen=True)
class PassLimit:
    """The `bytes` of activations above which a micro-batch is divided into passes.

    It holds for as long as a rank has the same `capacity` of memory, and the same bytes of `state` in it.
    """

    bytes: int
    capacity: int
    state: int


@dataclass(frozen=True)
class Progress:
    """Where a run stands. The fields are stored JSON.

    data_ends_at: the last step that the data allows, once it has been counted or reached.
    data_lasts_to: how far the data has been counted without reaching its end.
    owes_validation: whether a signal interrupted this step's validation.
    experts: their use in the last step that made an update. The next step's balancing loss takes its loads.
    """

    step: int = 0
    cursor: Cursor = field(default_factory=Cursor)
    dropped: DropCounts = field(default_factory=dict)
    data_ends_at: int | None = None
    data_lasts_to: int = 0
    window: Window = field(default_factory=Window)
    ranking: BestScore = field(default_factory=BestScore)
    loss_scale: LossScale | None = None
    non_finite_streak: int = 0
    pass_limit: PassLimit | None = None
    owes_validation: bool = False
    experts: ExpertUse = field(default_factory=ExpertUse)

    def is_among_best(self, count: int) -> bool:
        return self.step in self.ranking.best_steps(count)

    def after(self, step: Step, totals: Totals, update: Update, seconds: float) -> "Progress":
        applied, window, scale = update.was_applied, self.window, self.loss_scale
        # While the loss scale can still fall, an overflow is how it finds its level, not a fault.
        is_excused = scale is not None and scale.value > 1 and math.isfinite(totals.loss)
        return replace(
            self,
            step=step.number,
            cursor=step.cursor,
            dropped=step.dropped,
            data_ends_at=step.number if step.ends_data else self.data_ends_at,
            window=Window(
                window.totals + totals if applied or is_excused else window.totals,
                window.seconds + seconds,
                window.skipped + (not applied),
            ),
            loss_scale=scale and scale.after(overflowed=not applied),
            non_finite_streak=0 if applied else self.non_finite_streak + (not is_excused),
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "Progress":
        return TypeAdapter(cls).validate_python(content)


def reason_to_end(recipe: Recipe, progress: Progress) -> str | None:
    """Why the run is finished, or None if it is not."""
    training = recipe.training
    if training.step_limit is not None and progress.step >= training.step_limit:
        return f"train_steps is {training.step_limit}"
    if progress.step == progress.data_ends_at:
        return f"the data has been read {training.passes} time(s)"
    if training.early_stopping and progress.ranking.waited >= training.early_stopping:
        return f"early stopping: no better {recipe.criterion_name} in {progress.ranking.waited} validations"
    return None


def diverged(fault: str, progress: Progress) -> RunError:
    """The error for a run whose numbers are no longer finite."""
    # The first step with bad weights. A resume would load a checkpoint of those.
    step = progress.step - progress.non_finite_streak
    hint = f"lower the learning rate or set max_grad_norm, move any checkpoint from step_{step} on aside"
    return RunError(f"{fault}; the saved checkpoints stay. To go on, {hint}, and run the command again")


def check_gradients(progress: Progress, *, is_last: bool) -> None:
    streak = progress.non_finite_streak
    # A run must not end as a success on weights that have just failed to give a gradient.
    if streak >= _MAX_NON_FINITE_STREAK or (streak > 1 and is_last):
        raise diverged(f"the gradient was not finite in the {streak} steps up to {progress.step}", progress)
    if streak:
        logger.warning("Step %d made no update: its gradient is not finite", progress.step)
