"""Saves a run's checkpoints as the loop asks, and prunes them when that is safe."""

import time

from trainkit.checkpoint.state import TrainingState
from trainkit.checkpoint.store import CheckpointStore
from trainkit.parallel.phases import PhaseTimer
from trainkit.peers import Comm
from trainkit.training.health import diverged
from trainkit.training.progress import Progress
from trainkit.training.reporter import Reporter


class Saver:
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
            self.settle(progress)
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
        """Gives the newest checkpoint the verdict of the validation that it was saved without."""
        self._reporter.metrics_writer.sync()
        verdict = {key: progress.to_json()[key] for key in ("ranking", "owes_validation")}
        self._store.amend(progress.step, verdict, progress.ranking.best_step)

    def settle(self, progress: Progress) -> None:
        """Waits for a save that is still being written."""
        self._store.wait()
        self.prune(progress)

    def prune(self, progress: Progress) -> None:
        # Older checkpoints go only once the newest has proved, by a finite step, that it can be trained on.
        if not progress.non_finite_streak:
            self._store.prune()
