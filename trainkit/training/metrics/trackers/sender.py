"""The program that talks to one tracker, so that its hangs, crashes and signal handlers stay out of training.

It reads JSON lines: the run, each point, and a status. It answers with lines of `[level, message]`.
"""

import json
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TextIO

import filelock

from trainkit.training.metrics.trackers.backends import BACKENDS, TrackedRun
from trainkit.training.metrics.trackers.payload import Point, without_secrets

# MLflow retries a request for about four minutes.
_CALL_SECONDS = 600
_POINTS_PER_CALL = 500


class Sender:
    def __init__(self, name: str, grace: float, source: TextIO, answers: TextIO) -> None:
        """Once the trainer has ended, in any way, this has `grace` seconds to send what is left."""
        self._name, self._grace, self._source, self._answers = name, grace, source, answers
        self._received: SimpleQueue[Any] = SimpleQueue()

    def run(self) -> None:
        threading.Thread(target=self._receive, daemon=True).start()
        if not isinstance(first := self._received.get(), dict):
            return
        run, message = TrackedRun(**first), None
        warnings.showwarning = self._show_warning
        # The sender of a killed trainer may still be at work.
        with filelock.FileLock(Path(run.folder, f"{self._name}.lock"), timeout=_CALL_SECONDS):
            with self._deadline():
                backend = BACKENDS[self._name](run)
            self.answer("info", backend.where)
            seen = set[str]()
            while not isinstance(message, str):
                points: list[Point] = []
                while isinstance(message := self._received.get(), list):
                    if (point := Point(*message)).key not in seen:
                        seen.add(point.key)
                        points.append(point)
                    if self._received.empty() or len(points) == _POINTS_PER_CALL:
                        break
                with self._deadline():
                    backend.log(points)
            backend.finish(message)  # type: ignore[arg-type]

    def answer(self, level: str, message: str) -> None:
        with suppress(OSError):  # The trainer is gone.
            print(json.dumps([level, without_secrets(message)]), file=self._answers, flush=True)

    def _receive(self) -> None:
        for line in self._source:
            if line.endswith("\n"):
                self._received.put(json.loads(line))
        self._received.put("KILLED")  # It is read only if the trainer has sent no status.
        self._give_up_after(self._grace)

    @contextmanager
    def _deadline(self) -> Iterator[None]:
        timer = self._give_up_after(_CALL_SECONDS)
        yield
        timer.cancel()

    def _give_up_after(self, seconds: float) -> threading.Timer:
        def give_up() -> None:
            self.answer("error", f"no answer within {seconds:g} seconds")
            os._exit(1)

        timer = threading.Timer(seconds, give_up)
        timer.daemon = True
        timer.start()
        return timer

    def _show_warning(self, message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
        print(f"{category.__name__}: {message}", file=sys.stderr)
        # Trackio raises nothing when it loses rows.
        if self._name == "trackio" and category is UserWarning:
            self.answer("error", str(message))


def main(name: str, grace: float) -> None:
    # The libraries get neither pipe: they print, and W&B would ask for a key.
    source, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sender = Sender(name, grace, source, answers)
    try:
        sender.run()
    except Exception as error:
        print(without_secrets(traceback.format_exc()), file=sys.stderr, flush=True)
        sender.answer("error", f"{type(error).__name__}: {error}")
        os._exit(1)  # A broken library's exit handlers may hang.


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
