"""What a run writes down as it goes: metrics, TensorBoard's events, and translations."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from trainkit.config.recipe import Recipe
from trainkit.runs.folder import RunFolder
from trainkit.runs.metrics import MetricsLog
from trainkit.runs.translations import drop_translations_after, write_translations
from trainkit.training.board import TensorBoardWriter


class NullMetricsWriter:
    """That of every rank but the first, which writes nothing."""

    def append(self, row: dict[str, Any]) -> None:
        return

    def keep_translations(self, step: int, corpus: str, lines: Sequence[Mapping[str, str]]) -> None:
        return

    def sync(self) -> None:
        return


class MetricsWriter(NullMetricsWriter):
    def __init__(self, recipe: Recipe, run: RunFolder, last_step: int) -> None:
        """Drops what was written after `last_step`, so that each step stands once."""
        self._run = run
        self._keeps_translations = recipe.scoring_debug
        self._metrics = MetricsLog(run.metrics_file, last_step)
        drop_translations_after(run.path, last_step)
        self._board = TensorBoardWriter(recipe, last_step) if recipe.tensorboard else None
        self._resumption = _resumption(last_step, self._metrics.reached)

    def append(self, row: dict[str, Any]) -> None:
        self._note_resumption()
        self._metrics.append(row)
        if self._board:
            self._board.append(row)

    def keep_translations(self, step: int, corpus: str, lines: Sequence[Mapping[str, str]]) -> None:
        if self._keeps_translations and lines:
            write_translations(self._run.path, step, corpus, lines)

    def sync(self) -> None:
        self._note_resumption()
        self._metrics.sync()
        if self._board:
            self._board.sync()

    def _note_resumption(self) -> None:
        """Waits for the first row or checkpoint: a start that finds nothing to do is no restart."""
        if self._resumption:
            self._metrics.append(self._resumption)
            self._resumption = None


def _resumption(step: int, reached: int | None) -> dict[str, Any] | None:
    if reached is None:
        return None
    time = datetime.now(UTC).isoformat(timespec="seconds")
    return {"event": "resume", "step": step, "reached": max(step, reached), "time": time}
