"""The training loop: it steps, reports, validates and saves on schedule, and handles no tensors."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

from trainkit.checkpoint.state import TrainingState
from trainkit.checkpoint.store import CheckpointStore
from trainkit.comm import Comm
from trainkit.config.recipe import Recipe
from trainkit.errors import Interrupted, RewardError
from trainkit.evaluation import Scores
from trainkit.kernels.dropout import Dropout
from trainkit.optim.schedules import value_at
from trainkit.parallel.timing import PhaseTimer
from trainkit.records import Batch, Step, Totals
from trainkit.training.engine import Engine
from trainkit.training.metrics.profiler import Profiler
from trainkit.training.metrics.reporter import RankUsage, Reporter
from trainkit.training.progress import Progress, Update, check_gradients, diverged, reason_to_end
from trainkit.training.signals import StopRequest
from trainkit.training.views import ModelViews

# Such a row has a number for every expert of every layer.
_REPORTS_PER_EXPERT_ROW = 10


@dataclass(frozen=True)
class StepOutcome:
    """What a step did, and the seconds that it took without validation and saving."""

    totals: Totals
    update: Update
    seconds: float


@dataclass
class Saver:
    """Saves checkpoints when the loop asks, and prunes them when that is safe."""

    store: CheckpointStore
    state: TrainingState
    reporter: Reporter
    comm: Comm
    clock: PhaseTimer
    saved_step: int | None = None
    saved_at: float = field(default_factory=time.monotonic)

    def save(self, progress: Progress, *, is_last: bool) -> None:
        self.reporter.show_activity("Saving")
        with self.clock.phase("saving"):
            self.wait(progress)
            if self.comm.max(not self.state.weights_are_finite())[0]:
                fault = f"the weights at step {progress.step} are not finite, and were not saved"
                raise diverged(fault, progress)
            # The rows go first: a checkpoint must never be ahead of its metrics.
            self.reporter.metrics_writer.sync()
            # A lone process on the CPU has neither a core nor memory to spare for writing a copy.
            in_background = not is_last and (self.comm.size > 1 or self.state.model.device.type != "cpu")
            best_step = progress.ranking.best_step
            self.store.save(
                self.state, progress.step, progress.to_json(), best_step, in_background=in_background
            )
        self.saved_at, self.saved_step = time.monotonic(), progress.step

    def amend(self, progress: Progress) -> None:
        """Adds to the newest checkpoint the result of the validation that it was saved without."""
        self.reporter.metrics_writer.sync()
        result = {key: progress.to_json()[key] for key in ("ranking", "owes_validation")}
        self.store.amend(progress.step, result, progress.ranking.best_step)

    def wait(self, progress: Progress) -> None:
        """Waits for a save that is still being written."""
        self.store.wait()
        self.prune(progress)

    def prune(self, progress: Progress) -> None:
        # Older checkpoints go only once the newest has proved, by a finite step, that it can be trained on.
        if not progress.non_finite_streak:
            self.store.prune()


@dataclass
class Loop:
    """Runs the steps. `signal_number` is 0 unless the ranks have agreed to stop for a signal."""

    recipe: Recipe
    progress: Progress
    engine: Engine
    validate: Callable[[Callable[[], bool]], list[Scores] | None]
    views: ModelViews
    probe: Callable[[Batch], dict[str, float]] | None
    reporter: Reporter
    saver: Saver
    usage: RankUsage
    profiler: Profiler | None
    comm: Comm
    signal_number: int = 0

    def run(self, steps: Iterable[Step], stop: StopRequest) -> None:
        self.catch_up(stop)
        for step in () if self.is_stopping else self.timed(steps):
            self.train_step(step, stop)
            if self.is_stopping:
                break
        self.finish()

    def catch_up(self, stop: StopRequest) -> None:
        """Runs a validation that the last process abandoned in order to save before it was killed."""
        if self.progress.owes_validation:
            self._record_validation(stop)
            self.saver.amend(self.progress)
            self.signal_number = int(self.comm.max(stop.signal_number or 0)[0])

    def train_step(self, step: Step, stop: StopRequest) -> StepOutcome:
        """Takes one step, and then reports, validates and saves as scheduled."""
        training, scale = self.recipe.training, self.progress.loss_scale
        with self._saving_if_a_reward_fails():
            step = self.engine.prepare(step, self.views.live)
        totals = Totals(means=step.means)
        for _ in range(self._updates):
            totals += self.engine.forward_backward(step, self._dropout_at(step.number), scale)
            if not (update := self.engine.apply(step.number, scale)).was_applied:
                break
        outcome = StepOutcome(totals, update, self.usage.end_step())
        self._record(step, outcome)
        if _is_due(step.number, training.valid_steps) or self.is_over:
            self._record_validation(stop)
        is_overdue = self._sync_stop_and_save(stop)
        intervals = training.save_checkpoint_steps, training.keep_checkpoint_every
        is_scheduled = any(_is_due(step.number, each) for each in intervals)
        if self.is_stopping or is_overdue or is_scheduled or self.progress.is_among_best(training.keep_best):
            self.saver.save(self.progress, is_last=self.is_stopping)
        if self.profiler:
            self.profiler.end_step(step)
        return outcome

    def timed(self, steps: Iterable[Step]) -> Iterator[Step]:
        return self.usage.follow(self.profiler.follow(steps) if self.profiler else steps)

    def finish(self) -> None:
        self.saver.wait(self.progress)
        if self.profiler:
            self.profiler.finish()
        if self.signal_number:
            raise Interrupted(self.signal_number, is_agreed=True)

    @property
    def is_over(self) -> bool:
        return bool(reason_to_end(self.recipe, self.progress))

    @property
    def is_stopping(self) -> bool:
        return self.is_over or bool(self.signal_number)

    @cached_property
    def _updates(self) -> int:
        return self.recipe.objective.needs.updates

    @contextmanager
    def _saving_if_a_reward_fails(self) -> Iterator[None]:
        """All ranks get the error, between two updates, so no step need be lost."""
        try:
            yield
        except RewardError as error:
            if self.progress.step and self.progress.step != self.saver.saved_step:
                self.saver.save(self.progress, is_last=True)
            self.saver.wait(self.progress)
            kept = f"The run is saved at step {self.progress.step}. " * bool(self.progress.step)
            raise RewardError(f"{error}\n{kept}Fix that, and run the command again") from error

    def _dropout_at(self, step: int) -> Dropout:
        training = self.recipe.training
        rate = value_at(step, training.dropout, training.dropout_steps)
        attention_rate = value_at(step, training.attention_dropout, training.dropout_steps)
        return Dropout(
            rate,
            attention_rate,
            (self.recipe.seed, step),
            activation_rate=training.activation_dropout,
            embedding_rate=training.embedding_dropout,
        )

    def _record(self, step: Step, outcome: StepOutcome) -> None:
        totals, update = outcome.totals, outcome.update
        self.progress = self.progress.after(step, totals, update, outcome.seconds)
        self.progress = replace(self.progress, pass_limit=self.engine.planner.pass_limit)
        if balancer := self.engine.balancer:
            self.progress = replace(self.progress, experts=balancer.use)
        check_gradients(self.progress, is_last=self.is_over)
        if self.is_over and update.was_applied and totals.per_token()["perplexity"] == math.inf:
            raise diverged(f"the perplexity of the last step, {step.number}, is not finite", self.progress)
        self.saver.prune(self.progress)
        self.reporter.show_step(self.progress)
        if self.is_over or _is_due(step.number, self.recipe.report_every):
            probed = self.probe(step.batches[0]) if self.probe else {}
            self.progress = self.reporter.close_window(self.progress, update, probed)
            self.reporter.record_completions(step)
            if self.is_over or _is_due(step.number, _REPORTS_PER_EXPERT_ROW * self.recipe.report_every):
                self.reporter.record_experts(self.progress)

    def _record_validation(self, stop: StopRequest) -> None:
        self.reporter.show_activity("Validating")
        self.progress = replace(self.progress, owes_validation=True)
        with self.engine.runner.clock.phase("validation"), self._saving_if_a_reward_fails():
            all_scores = self.validate(lambda: bool(stop.signal_number))
        self.progress = replace(self.progress, owes_validation=all_scores is None)
        step, criterion = self.progress.step, self.recipe.criterion
        for scores in all_scores or ():
            key = "perplexity" if "perplexity" in scores.figures else "loss"
            if not math.isfinite(scores.figures.get(key, 0)):
                raise diverged(f"the validation {key} at step {step} is not finite", self.progress)
            self.reporter.record_scores(step, scores)
        if all_scores:
            score, training = all_scores[0].figures.get(criterion, math.nan), self.recipe.training
            ranking = self.progress.ranking.after(
                step, criterion, score, scheduled=_is_due(step, training.valid_steps), kept=training.keep_best
            )
            self.progress = replace(self.progress, ranking=ranking)

    def _sync_stop_and_save(self, stop: StopRequest) -> bool:
        """All-reduces signals and clocks, which differ among ranks. Returns whether a save is overdue."""
        training, step = self.recipe.training, self.progress.step
        is_overdue = 0 < 60 * training.save_checkpoint_minutes <= time.monotonic() - self.saver.saved_at
        self.signal_number, overdue = map(int, self.comm.max(stop.signal_number or 0, is_overdue))
        is_asked_for = training.gpu_verbose_level > 0 and _is_due(step, self.recipe.report_every)
        if is_asked_for or (self.is_stopping and self.comm.size > 1):
            self.reporter.record_ranks(step, self.usage.of_all_ranks())
        return bool(overdue)


def _is_due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0
