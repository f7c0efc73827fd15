"""The training loop: it steps, reports, validates and saves on schedule, and handles no tensors."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from trainkit.checkpoint.state import TrainingState
from trainkit.checkpoint.store import CheckpointStore
from trainkit.comm import Comm
from trainkit.config.recipe import Recipe
from trainkit.errors import Interrupted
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


@dataclass(frozen=True)
class StepSchedule:
    """What the recipe asks for at each step."""

    recipe: Recipe

    def micro_batches_at(self, step: int) -> int:
        training = self.recipe.training
        return value_at(step, training.step_sizes, training.accum_steps)

    def dropout_at(self, step: int) -> Dropout:
        training = self.recipe.training
        rate = value_at(step, training.dropout, training.dropout_steps)
        attention_rate = value_at(step, training.attention_dropout, training.dropout_steps)
        return Dropout(
            rate, attention_rate, (self.recipe.seed, step), activation_rate=training.activation_dropout
        )

    def reports_at(self, step: int) -> bool:
        return _is_due(step, self.recipe.report_every)

    def validates_at(self, step: int) -> bool:
        return _is_due(step, self.recipe.training.valid_steps)

    def saves_at(self, step: int) -> bool:
        training = self.recipe.training
        return _is_due(step, training.save_checkpoint_steps) or _is_due(step, training.keep_checkpoint_every)

    def saves_after(self, unsaved_seconds: float) -> bool:
        return 0 < 60 * self.recipe.training.save_checkpoint_minutes <= unsaved_seconds

    def shows_ranks_at(self, step: int) -> bool:
        return self.recipe.training.gpu_verbose_level > 0 and self.reports_at(step)


def _is_due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0


@dataclass(frozen=True)
class StepOutcome:
    """What a step did, and the seconds that it took without validation and saving."""

    totals: Totals
    update: Update
    seconds: float


class Saver:
    """Saves checkpoints when the loop asks, and prunes them when that is safe."""

    def __init__(
        self, store: CheckpointStore, state: TrainingState, reporter: Reporter, comm: Comm, clock: PhaseTimer
    ) -> None:
        self._store = store
        self._state = state
        self._reporter = reporter
        self._comm = comm
        self._clock = clock
        self._saved_at = time.monotonic()
        self.saved_step: int | None = None

    @property
    def unsaved_seconds(self) -> float:
        return time.monotonic() - self._saved_at

    def save(self, progress: Progress, *, is_last: bool) -> None:
        self._reporter.show_activity("Saving")
        with self._clock.phase("saving"):
            self.wait(progress)
            if self._comm.max(not self._state.weights_are_finite())[0]:
                fault = f"the weights at step {progress.step} are not finite, and were not saved"
                raise diverged(fault, progress)
            # The rows go first: a checkpoint must never be ahead of its metrics.
            self._reporter.metrics_writer.sync()
            # A lone process on the CPU has neither a core nor memory to spare for writing a copy.
            in_background = not is_last and (self._comm.size > 1 or self._state.model.device.type != "cpu")
            best_step = progress.ranking.best_step
            self._store.save(
                self._state, progress.step, progress.to_json(), best_step, in_background=in_background
            )
        self._saved_at, self.saved_step = time.monotonic(), progress.step

    def amend(self, progress: Progress) -> None:
        """Adds to the newest checkpoint the result of the validation that it was saved without."""
        self._reporter.metrics_writer.sync()
        result = {key: progress.to_json()[key] for key in ("ranking", "owes_validation")}
        self._store.amend(progress.step, result, progress.ranking.best_step)

    def wait(self, progress: Progress) -> None:
        """Waits for a save that is still being written."""
        self._store.wait()
        self.prune(progress)

    def prune(self, progress: Progress) -> None:
        # Older checkpoints go only once the newest has proved, by a finite step, that it can be trained on.
        if not progress.non_finite_streak:
            self._store.prune()


@dataclass
class Loop:
    """Runs the steps. `signal_number` is 0 unless the ranks have agreed to stop for a signal."""

    progress: Progress
    schedule: StepSchedule
    engine: Engine
    validate: Callable[[Callable[[], bool]], list[Scores] | None]
    probe: Callable[[Batch], dict[str, float]] | None
    reporter: Reporter
    saver: Saver
    usage: RankUsage
    profiler: Profiler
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
        schedule, scale = self.schedule, self.progress.loss_scale
        totals = self.engine.forward_backward(step, schedule.dropout_at(step.number), scale)
        outcome = StepOutcome(totals, self.engine.apply(step.number, scale), self.usage.end_step())
        self._record(step, outcome)
        if schedule.validates_at(step.number) or self.is_over:
            self._record_validation(stop)
        is_overdue = self._sync_stop_and_save(stop)
        if self.is_stopping or is_overdue or self.progress.is_best or schedule.saves_at(step.number):
            self.saver.save(self.progress, is_last=self.is_stopping)
        self.profiler.end_step(step)
        return outcome

    def timed(self, steps: Iterable[Step]) -> Iterator[Step]:
        return self.usage.follow(self.profiler.follow(steps))

    def finish(self) -> None:
        self.saver.wait(self.progress)
        self.profiler.finish()
        if self.signal_number:
            raise Interrupted(self.signal_number, is_agreed=True)

    @property
    def is_over(self) -> bool:
        return bool(reason_to_end(self.schedule.recipe, self.progress))

    @property
    def is_stopping(self) -> bool:
        return self.is_over or bool(self.signal_number)

    def _record(self, step: Step, outcome: StepOutcome) -> None:
        self.progress = self.progress.after(step, outcome.totals, outcome.update, outcome.seconds)
        self.progress = replace(self.progress, pass_limit=self.engine.fitted.planner.pass_limit)
        check_gradients(self.progress, is_last=self.is_over)
        if (
            self.is_over
            and outcome.update.was_applied
            and outcome.totals.per_token()["perplexity"] == math.inf
        ):
            raise diverged(f"the perplexity of the last step, {step.number}, is not finite", self.progress)
        self.saver.prune(self.progress)
        self.reporter.show_step(self.progress)
        if self.is_over or self.schedule.reports_at(step.number):
            probed = self.probe(step.batches[0]) if self.probe else {}
            self.progress = self.reporter.close_window(self.progress, outcome.update, probed)

    def _record_validation(self, stop: StopRequest) -> None:
        self.reporter.show_activity("Validating")
        with self.profiler.clock.phase("validation"):
            all_scores = self.validate(lambda: bool(stop.signal_number))
        self.progress = replace(self.progress, owes_validation=all_scores is None)
        step, criterion = self.progress.step, self.schedule.recipe.criterion
        for scores in all_scores or ():
            if not math.isfinite(scores.figures["perplexity"]):
                raise diverged(f"the validation perplexity at step {step} is not finite", self.progress)
            self.reporter.record_scores(step, scores)
        if all_scores:
            score, scheduled = all_scores[0].figures[criterion], self.schedule.validates_at(step)
            ranking = self.progress.ranking.after(step, criterion, score, scheduled=scheduled)
            self.progress = replace(self.progress, ranking=ranking)

    def _sync_stop_and_save(self, stop: StopRequest) -> bool:
        """All-reduces signals and clocks, which differ among ranks. Returns whether a save is overdue."""
        is_overdue = self.schedule.saves_after(self.saver.unsaved_seconds)
        self.signal_number, overdue = map(int, self.comm.max(stop.signal_number or 0, is_overdue))
        if (self.is_stopping and self.comm.size > 1) or self.schedule.shows_ranks_at(self.progress.step):
            self.reporter.record_ranks(self.progress.step, self.usage.of_all_ranks())
        return bool(overdue)
