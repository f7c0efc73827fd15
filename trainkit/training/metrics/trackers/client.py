"""The trainer's side of `report_to`: it starts a sender for each tracker, and no step waits for one."""

import json
import logging
import math
import os
import re
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Self

from trainkit.config.recipe import Recipe
from trainkit.errors import UserError
from trainkit.runs.folder import RunFolder
from trainkit.seeds import derive_seed
from trainkit.storage import write_text
from trainkit.training.metrics.trackers.backends import Status, TrackedRun
from trainkit.training.metrics.trackers.payload import Point, point_of, without_secrets

logger = logging.getLogger(__name__)

GRACE_SECONDS = 120.0
"""How long a sender may go on after the trainer's end."""
# A scheduler that has sent SIGTERM will not wait long, and an error should be seen at once.
_HURRIED_SECONDS = 5.0
_PACKAGES = {"wandb": "wandb", "mlflow": "mlflow-skinny sqlalchemy alembic", "trackio": "trackio"}
_FOLDER, _IDENTITY_FILE = "trackers", "run.json"
# Another layout or device gives the same loss to about this.
_SAME_LOSS = 1e-2


def check_trackers(recipe: Recipe) -> None:
    for name in recipe.report_to:
        if not find_spec(name):
            hint = f"install trainkit's `{name}` extra (`pip install {_PACKAGES[name]}`), or take it out"
            raise UserError(f"report_to lists {name}, but that package is missing; {hint}")


class Trackers:
    """Within a `with` block, the trackers of a run. Their failures are warnings."""

    def __init__(
        self, names: Sequence[str], run: RunFolder, recipe: dict[str, Any], *, resumes: bool
    ) -> None:
        self._names, self._run, self._recipe, self._resumes = dict.fromkeys(names), run, recipe, resumes
        self._folder = run.path.absolute() / _FOLDER
        self._senders: list[_Sender] = []
        self._first_losses: dict[int, float | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        status: Status = "FINISHED" if not kind else "FAILED" if issubclass(kind, Exception) else "KILLED"
        for sender in self._senders:
            sender.end(status)
        deadline = time.monotonic() + (_HURRIED_SECONDS if kind else GRACE_SECONDS + _HURRIED_SECONDS)
        for sender in self._senders:
            if not sender.wait(deadline) and not kind:
                sender.kill()

    def start(self, last_step: int) -> None:
        """Sends the rows up to `last_step`, as a tracker may lack some. Later rows must still be there."""
        try:
            identity, is_new = self._identity()
            name, recipe = self._folder.parent.name, without_secrets(self._recipe)
            for tracker in self._names:
                self._senders.append(_Sender(tracker, TrackedRun(identity, name, recipe, str(self._folder))))
            for point in _recorded_points(self._run.metrics_file):
                if point.step <= last_step:
                    self._send(point)
                elif point.section == "train" and not is_new:
                    self._first_losses[point.step] = point.values.get("train/loss")
        except OSError as error:
            logger.warning("Training goes on without report_to, which cannot start: %s", error)

    def append(self, row: dict[str, Any]) -> None:
        if point := point_of(row):
            self._send(point)
            self._check_repeats(point)

    def _send(self, point: Point) -> None:
        for sender in self._senders:
            sender.send(point)

    def _check_repeats(self, point: Point) -> None:
        """No tracker can take a value back, which matters if a step that is taken again gives another."""
        if point.section != "train" or point.step not in self._first_losses:
            return
        first, loss = self._first_losses[point.step], point.values.get("train/loss")
        if first != loss and not (first and loss and math.isclose(first, loss, rel_tol=_SAME_LOSS)):
            logger.warning(
                "Step %d has another loss than before the restart, and trackers keep the old values up to"
                " step %d. To send metrics.jsonl as a new run, delete %s before the next start",
                *(point.step, max(self._first_losses), self._folder),
            )
            self._first_losses = {}

    def _identity(self) -> tuple[str, bool]:
        """The run's id in the trackers, and whether it is new. A copy of a run's folder is another run."""
        before, here = _read_identity(self._folder), str(self._folder.resolve())
        recipe = derive_seed(json.dumps(self._recipe | {"report_to": None}, sort_keys=True, default=str))
        is_copy = before and before["folder"] != here and _read_identity(Path(before["folder"])) == before
        # Without a checkpoint, only the same recipe takes the same steps again.
        is_new = not before or bool(is_copy) or not (self._resumes or before.get("recipe") == recipe)
        identity = secrets.token_hex(16) if is_new else before["id"]
        self._folder.mkdir(exist_ok=True)
        text = json.dumps({"id": identity, "folder": here, "recipe": recipe})
        write_text(self._folder / _IDENTITY_FILE, text)
        return identity, is_new


def _read_identity(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, LookupError, TypeError):
        values = json.loads((folder / _IDENTITY_FILE).read_bytes())
        if re.fullmatch("[0-9a-f]{32}", values["id"]) and isinstance(values["folder"], str):
            return dict(values)
    return {}


def _recorded_points(path: Path) -> Iterator[Point]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, LookupError, AttributeError):  # A kill may have cut the row short.
                if point := point_of(json.loads(line)):
                    yield point


class _Sender:
    """A `sender` process, with a thread for each of its pipes."""

    def __init__(self, name: str, run: TrackedRun) -> None:
        self._name, self._log = name, Path(run.folder, f"{name}.log")
        self._lines: SimpleQueue[str | None] = SimpleQueue()
        self._has_warned = False
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.sender", name, str(GRACE_SECONDS)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
                # Ctrl-C goes to the terminal's whole group, and the last rows are still to come then.
                start_new_session=True,
            )
        self._listener = threading.Thread(target=self._listen, name=f"trainkit-{name}", daemon=True)
        self._listener.start()
        threading.Thread(target=self._feed, name=f"trainkit-{name}-feed", daemon=True).start()
        self.send(asdict(run))

    def send(self, message: object) -> None:
        if self._listener.is_alive():
            self._lines.put(json.dumps(message, default=str) + "\n")

    def end(self, status: Status) -> None:
        self.send(status)
        self._lines.put(None)

    def wait(self, deadline: float) -> bool:
        """Whether the process has ended by then."""
        self._listener.join(max(0, min(_HURRIED_SECONDS, deadline - time.monotonic())))
        if self._listener.is_alive() and (left := deadline - time.monotonic()) > 1:
            logger.info("Waiting for %s to take the last metrics, for at most %.0f seconds", self._name, left)
            self._listener.join(left)
        return not self._listener.is_alive()

    def kill(self) -> None:
        self._warn(f"no answer within {GRACE_SECONDS:g} seconds")
        self._process.kill()

    def _feed(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:  # `_listen` reports a sender's death.
            while (line := self._lines.get()) is not None:
                pipe.write(line)
                pipe.flush()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            for line in pipe:
                with suppress(ValueError, TypeError):  # Python's start-up hooks may print too.
                    level, message = json.loads(line)
                    if level == "error":
                        self._warn(message)
                    else:
                        logger.info("Reporting to %s: %s", self._name, message)
        if status := self._process.wait():
            self._warn(f"its process ended with status {status}")

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Reporting to %s failed, which does not affect training: %s. See %s. Running the command"
                " again sends what is missing",
                *(self._name, " ".join(reason.split())[:300].rstrip("."), self._log),
            )
