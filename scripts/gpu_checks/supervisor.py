"""Runs cases in a worker process, and starts another when one crashes or overruns."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from gpu_checks.parts import PART_SECONDS, PARTS, TRAINKIT_NEEDS, lacking
from gpu_checks.rows import Row

_START_SECONDS = 180
_LOG_TAIL_LINES = 40


class WorkerLost(Exception):
    """The worker has died, or was killed for being late."""


class Worker:
    """It leads a process group, so that ending it ends whatever it has started."""

    def __init__(self, device: str, scratch: Path, log: Path) -> None:
        self._connection, theirs = Pipe()
        self.has_run_a_case = False
        variables = {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(scratch / "cache"), "PYTHONUNBUFFERED": "1"}
        with theirs, log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "gpu_checks.worker", str(theirs.fileno()), device, scratch],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | variables | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}),
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def ask(self, seconds: float, *request: object) -> Iterator[Any]:
        """Yields any rows as they come, and then the answer."""
        deadline = time.monotonic() + seconds
        try:
            self._connection.send(request)
            while self._connection.poll(max(0.0, deadline - time.monotonic())):
                yield (message := self._connection.recv())
                if not isinstance(message, Row):
                    return
        except (EOFError, OSError):
            status = self._process.wait()
            how = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
            raise WorkerLost(f"its process ended {how}") from None
        self._process.send_signal(signal.SIGUSR1)  # It writes its stack to the log.
        time.sleep(0.5)
        raise WorkerLost(f"stopped after {seconds:.0f} s")

    def end(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()


class Supervisor:
    def __init__(self, device: str, scratch: Path, log: Path) -> None:
        self._arguments = device, scratch, log
        self._log = log
        self._worker: Worker | None = None

    def describe(self) -> dict[str, Any]:
        [description] = self._running().ask(_START_SECONDS, "describe")
        return description

    def run(self, part: str, only: list[str]) -> Iterator[Row]:
        """With `only`, just the cases whose names match one of those patterns."""
        if reason := lacking([*TRAINKIT_NEEDS, *PARTS[part].needs]):
            yield Row("all cases", reason, "", "skipped")
            return
        deadline = time.monotonic() + PART_SECONDS
        try:
            [cases] = self._running().ask(_START_SECONDS, "list", PARTS[part].sources)
        except WorkerLost as loss:
            yield self._lost("listing the cases", loss)
            return
        for case in cases:
            if only and not any(fnmatchcase(case["name"], pattern) for pattern in only):
                continue
            if reason := lacking(case["needs"]):
                yield Row(case["name"], reason, "", "skipped")
            elif (left := deadline - time.monotonic()) <= 0:
                yield Row(case["name"], f"not run: the part's {PART_SECONDS} s are over", "", "FAILED")
            else:
                yield from self._run_case(part, case["name"], min(case["seconds"], left), case["alone"])

    def end_worker(self) -> None:
        if self._worker:
            self._worker.end()
        self._worker = None

    def log_tail(self) -> list[str]:
        return self._log.read_text("utf-8", "replace").splitlines()[-_LOG_TAIL_LINES:]

    def _run_case(self, part: str, name: str, seconds: float, alone: bool) -> Iterator[Row]:
        if alone and self._worker and self._worker.has_run_a_case:
            self.end_worker()
        with self._log.open("a", encoding="utf-8") as log:
            print(f"\n=== {part}: {name}", file=log)
        worker, rows = self._running(), 0
        worker.has_run_a_case = True
        try:
            for message in worker.ask(seconds, "run", PARTS[part].sources, name):
                if isinstance(message, Row):
                    rows += 1
                    yield message
                elif alone or not message:
                    self.end_worker()
        except WorkerLost as loss:
            yield self._lost(name, loss)
        else:
            if not rows:
                yield Row(name, "it reported nothing", "a row", "FAILED")

    def _running(self) -> Worker:
        self._worker = self._worker or Worker(*self._arguments)
        return self._worker

    def _lost(self, name: str, loss: WorkerLost) -> Row:
        self.end_worker()
        return Row(name, str(loss), "no error", "FAILED", notes=self.log_tail())
