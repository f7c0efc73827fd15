"""What a run writes down as it goes: metrics, TensorBoard's events, and translations."""

import logging
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainkit.config.recipe import Recipe
from trainkit.errors import UserError
from trainkit.runs.folder import RunFolder
from trainkit.runs.metrics import MetricsLog, drop_translations_after, write_translations
from trainkit.seeds import derive_seed
from trainkit.storage import sync, writing

logger = logging.getLogger(__name__)

# Repeats the rows of `metrics.jsonl` as TensorBoard's events.


_EVENT_FILES = "events.out.tfevents.*"
# A record is its length, a checksum, the event, and another checksum.
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4


def check_tensorboard(recipe: Recipe) -> None:
    if recipe.tensorboard and not find_spec("tensorboard"):
        hint = "install trainkit's `tensorboard` extra (`pip install tensorboard`), or set tensorboard: false"
        raise UserError(f"the recipe asks for TensorBoard logs, but that package is missing; {hint}")


class TensorBoardWriter:
    """torch's SummaryWriter writes from a thread, which answers a full disk with a traceback."""

    def __init__(self, recipe: Recipe, last_step: int) -> None:
        """Drops this run's events after `last_step`: those steps are about to be taken again."""
        from tensorboard.compat.proto.event_pb2 import SessionLog

        folder, suffix = _place(recipe)
        # TensorBoard reads a folder's files in the order of their names.
        self._path = folder / _EVENT_FILES.replace("*", f"{time.time():.6f}{suffix}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for path in folder.glob(_EVENT_FILES + suffix):
                _drop_after(path, last_step)
            # A session's start tells a TensorBoard that is running, and has read them already.
            start = {"session_log": SessionLog(status=SessionLog.START)}
            self._write(last_step + 1, [{"file_version": "brain.Event:2"}, start])
        except OSError as error:
            hint = "choose another tensorboard_log_dir"
            raise UserError(f"cannot write TensorBoard logs in {folder}: {error.strerror}; {hint}") from error
        logger.info("TensorBoard logs are in %s", folder)

    def append(self, row: dict[str, Any]) -> None:
        from torch.utils.tensorboard import summary

        event, summaries = row["event"], []
        if event == "samples":
            lines = ("".join(f"    {key}: {text}\n" for key, text in each.items()) for each in row["samples"])
            summaries = [summary.text(f"samples/{row['corpus']}", "\n".join(lines))]
        elif event in ("train", "valid"):
            figures = {
                key: each for key, each in row.items() if key != "step" and isinstance(each, int | float)
            }
            summaries = [summary.scalar(f"{_section(row)}/{key}", each) for key, each in figures.items()]
        self._write(row["step"], [{"summary": each} for each in summaries])

    def sync(self) -> None:
        sync(self._path)

    def _write(self, step: int, events: list[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with writing(self._path), self._path.open("ab") as file:
            for fields in events:
                RecordWriter(file).write(
                    Event(wall_time=time.time(), step=step, **fields).SerializeToString()
                )


def _section(row: dict[str, Any]) -> str:
    return row["event"] if row.get("corpus", "valid") == "valid" else f"valid/{row['corpus']}"


def _place(recipe: Recipe) -> tuple[Path, str]:
    """The folder, and the ending that marks this run's files. TensorBoard takes a folder for one run."""
    run = Path(recipe.training.model_path).resolve()
    if not recipe.tensorboard_log_dir:
        return run / "tensorboard", ""
    folder, mark = Path(recipe.tensorboard_log_dir), f"{derive_seed(str(run)) % 16**8:08x}"
    if folder.resolve().is_relative_to(run):
        return folder, ""
    is_taken = any(not path.name.endswith(mark) for path in folder.glob(_EVENT_FILES))
    return folder / f"{run.name}-{mark}" if is_taken else folder, f".{mark}"


def _drop_after(path: Path, last_step: int) -> None:
    """A record that a kill has torn goes too."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    kept, size = 0, path.stat().st_size
    with path.open("r+b") as file:
        while kept < size:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            end = kept + _LENGTH_BYTES + length + 2 * _CHECKSUM_BYTES
            if end > size or not length:
                break
            try:
                event = Event.FromString(file.read(end - file.tell())[_CHECKSUM_BYTES:-_CHECKSUM_BYTES])
            except DecodeError:
                break
            if event.step > last_step:
                break
            kept = end
        file.truncate(kept)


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
