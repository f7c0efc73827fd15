"""The training loop. It knows no tensors."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from trainkit.errors import Interrupted
from trainkit.evaluation.scores import Scores
from trainkit.peers import Comm
from trainkit.records import Batch, Step, Totals
from trainkit.training.engine import Engine
from trainkit.training.health import check_gradients, diverged
from trainkit.training.profiling.profiler import Profiler
from trainkit.training.progress import Progress, Update
from trainkit.training.reporter import Reporter
from trainkit.training.saver import Saver
from trainkit.training.signals import StopRequest
from trainkit.training.timetable import StepSchedule
from trainkit.training.usage import RankUsage


@dataclass(frozen=True)
class StepOutcome:
    """What a step did, and the seconds that it took without validation and saving."""

    totals: Totals
    update: Update
    seconds: float


@dataclass
class Loop:
    """`signal_number` is 0 unless the ranks have agreed to stop for a signal."""

    progress: Progress
    step_schedule: StepSchedule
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
            self.take(step, stop)
            if self.is_stopping:
                break
        self.finish()

    def catch_up(self, stop: StopRequest) -> None:
        """Makes up for a validation that the last start gave up, so as to save within its grace."""
        if self.progress.owes_validation:
            self._record_validation(stop)
            self.saver.amend(self.progress)
            self.signal_number = int(self.comm.max(stop.signal_number or 0)[0])

    def take(self, step: Step, stop: StopRequest) -> StepOutcome:
        """One step, with all that is due after it."""
        step_schedule, scale = self.step_schedule, self.progress.loss_scale
        totals = self.engine.forward_backward(step, step_schedule.dropout_at(step.number), scale)
        outcome = StepOutcome(totals, self.engine.apply(step.number, scale), self.usage.end_step())
        self._record(step, outcome)
        if step_schedule.validates_at(step.number) or self.is_over:
            self._record_validation(stop)
        is_overdue = self._agree(stop)
        if self.is_stopping or is_overdue or self.progress.is_best or step_schedule.saves_at(step.number):
            self.saver.save(self.progress, is_last=self.is_stopping)
        self.profiler.end_step(step)
        return outcome

    def timed(self, steps: Iterable[Step]) -> Iterator[Step]:
        return self.usage.follow(self.profiler.follow(steps))

    def finish(self) -> None:
        self.saver.settle(self.progress)
        self.profiler.finish()
        if self.signal_number:
            raise Interrupted(self.signal_number, is_agreed=True)

    @property
    def is_over(self) -> bool:
        return bool(self.step_schedule.reason_to_end(self.progress))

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
        if self.is_over or self.step_schedule.reports_at(step.number):
            probed = self.probe(step.batches[0]) if self.probe else {}
            self.progress = self.reporter.close_window(self.progress, outcome.update, probed)

    def _record_validation(self, stop: StopRequest) -> None:
        self.reporter.show_activity("Validating")
        with self.profiler.clock.phase("validation"):
            all_scores = self.validate(lambda: bool(stop.signal_number))
        self.progress = replace(self.progress, owes_validation=all_scores is None)
        step, criterion = self.progress.step, self.step_schedule.recipe.criterion
        for scores in all_scores or ():
            if not math.isfinite(scores.figures["perplexity"]):
                raise diverged(f"the validation perplexity at step {step} is not finite", self.progress)
            self.reporter.record_scores(step, scores)
        if all_scores:
            score, scheduled = all_scores[0].figures[criterion], self.step_schedule.validates_at(step)
            ranking = self.progress.ranking.after(step, criterion, score, scheduled=scheduled)
            self.progress = replace(self.progress, ranking=ranking)

    def _agree(self, stop: StopRequest) -> bool:
        """On signals and clocks, which differ from rank to rank. Returns whether a save is overdue."""
        is_overdue = self.step_schedule.saves_after(self.saver.unsaved_seconds)
        self.signal_number, overdue = map(int, self.comm.max(stop.signal_number or 0, is_overdue))
        if (self.is_stopping and self.comm.size > 1) or self.step_schedule.shows_ranks_at(self.progress.step):
            self.reporter.record_ranks(self.progress.step, self.usage.of_all_ranks())
        return bool(overdue)
