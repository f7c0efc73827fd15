"""Writes a run's metrics, TensorBoard events and validation translations, and feeds its trackers."""

import logging
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainkit.config.recipe import Recipe
from trainkit.errors import UserError
from trainkit.runs.folder import RunFolder
from trainkit.runs.metrics import append_row, drop_translations_after, truncate_metrics, write_translations
from trainkit.seeds import derive_seed
from trainkit.storage import sync, writing
from trainkit.training.metrics.trackers.client import Trackers

logger = logging.getLogger(__name__)

_EVENT_FILES = "events.out.tfevents.*"


def check_tensorboard(recipe: Recipe) -> None:
    if recipe.tensorboard and not find_spec("tensorboard"):
        hint = "install trainkit's `tensorboard` extra (`pip install tensorboard`), or set tensorboard: false"
        raise UserError(f"the recipe asks for TensorBoard logs, but that package is missing; {hint}")


class TensorBoardWriter:
    """Mirrors the rows of `metrics.jsonl` as TensorBoard events."""

    def __init__(self, recipe: Recipe, last_step: int) -> None:
        """TensorBoard hides this run's earlier events after `last_step`, as those steps are taken again."""
        from torch.utils.tensorboard import SummaryWriter

        self._folder, self._suffix = _log_location(recipe)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._writer = SummaryWriter(self._folder, purge_step=last_step + 1, filename_suffix=self._suffix)
        except OSError as error:
            fault = f"cannot write TensorBoard logs in {self._folder}: {error.strerror}"
            raise UserError(f"{fault}; choose another tensorboard_log_dir") from error
        weakref.finalize(self, _close, self._writer)
        logger.info("TensorBoard logs are in %s", self._folder)

    def append(self, row: dict[str, Any]) -> None:
        event, step, corpus = row["event"], row["step"], row.get("corpus", "valid")
        with writing(self._folder):
            if event in ("samples", "completions"):
                texts = (
                    "".join(f"    {key}: {text}\n" for key, text in each.items()) for each in row["samples"]
                )
                self._writer.add_text(
                    f"samples/{corpus}" if event == "samples" else event, "\n".join(texts), step
                )
            elif event in ("train", "valid"):
                section = event if corpus == "valid" else f"valid/{corpus}"
                for key, value in row.items():
                    if key != "step" and isinstance(value, int | float):
                        self._writer.add_scalar(f"{section}/{key}", value, step)
            elif event == "experts":
                for layer, most, shares in zip(row["layers"], row["max_loads"], row["shares"], strict=True):
                    self._writer.add_scalar(f"max_expert_load/{layer}", most, step)
                    self._add_shares(f"expert_shares/{layer}", shares, step)
            self._writer.flush()

    def _add_shares(self, tag: str, shares: list[float], step: int) -> None:
        """One histogram with a bucket for each expert, in place of that many curves."""
        edges = [number + 0.5 for number in range(len(shares))]
        mean, squares = (sum(share * at**power for at, share in enumerate(shares)) for power in (1, 2))
        self._writer.add_histogram_raw(tag, -0.5, edges[-1], 1, mean, squares, edges, shares, step)

    def sync(self) -> None:
        for path in self._folder.glob(_EVENT_FILES + self._suffix):
            sync(path)


def _close(writer: Any) -> None:
    with suppress(OSError):  # `append` has flushed every row, and reported any failure.
        writer.close()


def _log_location(recipe: Recipe) -> tuple[Path, str]:
    """The folder, and the suffix of this run's event files. TensorBoard shows each folder as one run."""
    run = Path(recipe.training.model_path).resolve()
    if not recipe.tensorboard_log_dir:
        return run / "tensorboard", ""
    folder, mark = Path(recipe.tensorboard_log_dir), f"{derive_seed(str(run)) % 16**8:08x}"
    if folder.resolve().is_relative_to(run):
        return folder, ""
    is_taken = any(not path.name.endswith(mark) for path in folder.glob(_EVENT_FILES))
    return folder / f"{run.name}-{mark}" if is_taken else folder, f".{mark}"


class NullMetricsWriter:
    """The writer of every rank but rank 0. It writes nothing."""

    def append(self, row: dict[str, Any]) -> None:
        return

    def keep_translations(self, step: int, corpus: str, lines: Sequence[Mapping[str, str]]) -> None:
        return

    def sync(self) -> None:
        return


class MetricsWriter(NullMetricsWriter):
    def __init__(self, recipe: Recipe, run: RunFolder, last_step: int, trackers: Trackers | None) -> None:
        """Drops what was written after `last_step`, so that each step appears once."""
        self._run = run
        self._keeps_translations = recipe.scoring_debug
        self._trackers = trackers
        if trackers:
            trackers.start(last_step)
        reached = truncate_metrics(run.metrics_file, last_step)
        drop_translations_after(run.path, last_step)
        self._tensorboard = TensorBoardWriter(recipe, last_step) if recipe.tensorboard else None
        self._resume_row: dict[str, Any] | None = None
        if reached is not None:
            reached, now = max(last_step, reached), datetime.now(UTC).isoformat("T", "seconds")
            self._resume_row = {"event": "resume", "step": last_step, "reached": reached, "time": now}

    def append(self, row: dict[str, Any]) -> None:
        self._write_resume_row()
        append_row(self._run.metrics_file, row)
        if self._tensorboard:
            self._tensorboard.append(row)
        if self._trackers:
            self._trackers.append(row)

    def keep_translations(self, step: int, corpus: str, lines: Sequence[Mapping[str, str]]) -> None:
        if self._keeps_translations and lines:
            write_translations(self._run.path, step, corpus, lines)

    def sync(self) -> None:
        self._write_resume_row()
        sync(self._run.metrics_file)
        if self._tensorboard:
            self._tensorboard.sync()

    def _write_resume_row(self) -> None:
        """Waits for the first row or checkpoint: a start that finds nothing to do is no restart."""
        if self._resume_row:
            append_row(self._run.metrics_file, self._resume_row)
            self._resume_row = None
