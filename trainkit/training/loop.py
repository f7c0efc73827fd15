"""The training loop. It knows no tensors."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from trainkit.errors import Interrupted
from trainkit.evaluation.scores import Scores
from trainkit.peers import Peers
from trainkit.records import Batch, Step, Totals
from trainkit.training.engine import Engine
from trainkit.training.health import check_gradients, diverged
from trainkit.training.profiling.profiler import Profiler
from trainkit.training.progress import Progress, Update
from trainkit.training.reporter import Reporter
from trainkit.training.saver import Saver
from trainkit.training.signals import StopRequest
from trainkit.training.timetable import Timetable
from trainkit.training.usage import Usage


@dataclass(frozen=True)
class _Verdict:
    """What all ranks do after a step. `signal_number` is 0 unless a signal stops them."""

    saves: bool
    stops: bool
    signal_number: int


@dataclass
class Loop:
    timetable: Timetable
    engine: Engine
    validate: Callable[[], list[Scores]]
    probe: Callable[[Batch], dict[str, float]] | None
    reporter: Reporter
    saver: Saver
    usage: Usage
    profiler: Profiler
    peers: Peers

    def run(self, steps: Iterable[Step], progress: Progress, stop: StopRequest) -> Progress:
        timetable, engine, verdict = self.timetable, self.engine, None
        for step in self.usage.follow(self.profiler.follow(steps)):
            totals = engine.forward_backward(step, timetable.dropout_at(step.number), progress.loss_scale)
            update = engine.apply(step.number, progress.loss_scale)
            progress = self._record(progress, step, totals, update)
            if timetable.validates_at(step.number) or timetable.reason_to_end(progress):
                progress = self._validate(progress)
            verdict = self._agree(progress, stop)
            if verdict.saves:
                self.saver.save(progress, is_last=verdict.stops)
            self.profiler.end_step(step)
            if verdict.stops:
                break
        self._finish(progress, verdict)
        return progress

    def _record(self, progress: Progress, step: Step, totals: Totals, update: Update) -> Progress:
        progress = progress.after(step, totals, update, self.usage.end_step())
        is_last = bool(self.timetable.reason_to_end(progress))
        check_gradients(progress, is_last=is_last)
        self.saver.prune(progress)
        self.reporter.show_step(progress)
        if not (is_last or self.timetable.reports_at(step.number)):
            return progress
        return self.reporter.close_window(progress, update, self.probe(step.batches[0]) if self.probe else {})

    def _validate(self, progress: Progress) -> Progress:
        self.reporter.show_activity("Validating")
        with self.profiler.clock.phase("validation"):
            all_scores = self.validate()
        step, criterion = progress.step, self.timetable.recipe.criterion
        for scores in all_scores:
            if not math.isfinite(scores.figures["nll"]):
                raise diverged(f"the validation loss at step {step} is not finite", progress)
            self.reporter.record_scores(step, scores)
        if not all_scores:
            return progress
        score, scheduled = all_scores[0].figures[criterion], self.timetable.validates_at(step)
        return replace(progress, ranking=progress.ranking.after(step, criterion, score, scheduled=scheduled))

    def _agree(self, progress: Progress, stop: StopRequest) -> _Verdict:
        """Signals and clocks differ from rank to rank, so the ranks agree on them."""
        timetable, step = self.timetable, progress.step
        is_overdue = timetable.saves_after(self.saver.unsaved_seconds)
        signal_number, overdue = map(int, self.peers.max(stop.signal_number or 0, is_overdue))
        stops = bool(signal_number or timetable.reason_to_end(progress))
        if (stops and self.peers.size > 1) or timetable.shows_ranks_at(step):
            self.reporter.record_ranks(step, self.usage.of_all_ranks())
        saves = stops or bool(overdue) or progress.ranking.best_step == step or timetable.saves_at(step)
        return _Verdict(saves, stops, signal_number)

    def _finish(self, progress: Progress, verdict: _Verdict | None) -> None:
        self.saver.settle(progress)
        self.profiler.finish()
        if verdict and verdict.signal_number:
            raise Interrupted(verdict.signal_number, is_agreed=True)
