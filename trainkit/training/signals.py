"""Turns SIGTERM and Ctrl-C into a request to save and stop, even while a rank's data has stalled."""

import os
import signal
import threading
import time
from collections.abc import Generator, Iterable
from contextlib import suppress
from types import FrameType
from typing import Any, Self

from trainkit.comm import DistContext, name_ranks
from trainkit.console import files_only, say
from trainkit.errors import Interrupted
from trainkit.records import Step

LEAST_PATIENCE_SECONDS = 120.0
_TIMES_THE_LONGEST_WAIT = 5
_POLLS_PER_TIMEOUT = 20


class StopRequest:
    """Within the block, `signal_number` is set by the first signal. A second Ctrl-C stops at once.

    So does the first signal while `is_immediate` is set, for times when there is nothing to save.
    """

    def __init__(self, *, announces: bool = True) -> None:
        self.signal_number: int | None = None
        self.is_immediate = False
        self._announces = announces
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {
                number: signal.signal(number, self._handle) for number in (signal.SIGTERM, signal.SIGINT)
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        if self.is_immediate or (self.signal_number and number == signal.SIGINT):
            raise Interrupted(number)
        if self._announces and not self.signal_number:
            # Written directly: the signal may have interrupted a log call that holds the stream.
            with suppress(OSError):  # Under `| tee`, the same Ctrl-C has closed the pipe.
                os.write(2, b"\nSaving after this step. Ctrl-C again stops at once, without saving.\n")
        self.signal_number = self.signal_number or number


def watch_for_stalls(
    steps: Iterable[Step], stop: StopRequest, world: DistContext
) -> Generator[Step, None, None]:
    """Yields the steps, and warns if the data stalls, as on a file system that hangs.

    While a step is overdue, a signal ends the run at once: it would never get to save.
    """
    watchdog = _StallWatchdog(stop, world)
    threading.Thread(target=watchdog.poll, name="trainkit-stalls", daemon=True).start()
    try:
        for step in steps:
            watchdog.note_arrival()
            yield step
            watchdog.asked_at = time.monotonic()
    finally:
        watchdog.is_over.set()


class _StallWatchdog:
    def __init__(self, stop: StopRequest, world: DistContext) -> None:
        self._stop, self._world = stop, world
        self._longest_wait: float | None = None
        self._has_warned = False
        self._lock = threading.Lock()
        self.asked_at: float | None = time.monotonic()
        self.is_over = threading.Event()

    def note_arrival(self) -> None:
        with self._lock:
            assert self.asked_at is not None
            self._longest_wait = max(self._longest_wait or 0, time.monotonic() - self.asked_at)
            self.asked_at, self._stop.is_immediate, self._has_warned = None, False, False

    def poll(self) -> None:
        while not self.is_over.wait(LEAST_PATIENCE_SECONDS / _POLLS_PER_TIMEOUT):
            with self._lock:
                if self.asked_at and (waited := time.monotonic() - self.asked_at) > self._timeout:
                    self._report_stall(waited)

    @property
    def _timeout(self) -> float:
        """The first step waits for a whole bucket, and there is no pace to go by yet."""
        usual = LEAST_PATIENCE_SECONDS if self._longest_wait is None else self._longest_wait
        return max(LEAST_PATIENCE_SECONDS, _TIMES_THE_LONGEST_WAIT * usual)

    def _report_stall(self, waited: float) -> None:
        # A rank that waits for another's share of the data is not the one at fault.
        if not (self._has_warned or self._world.data.is_waiting):
            who = name_ranks([self._world.rank], self._world.hosts)
            fault = f"{who} has waited {waited:.0f} s for its data; check that its corpora can still be read"
            # Not through the logger, which is silent on every rank but the first.
            say(f"warning: {fault}")
            files_only.warning("%s", fault)
            self._has_warned = True
        if not self._stop.is_immediate:
            self._stop.is_immediate = True
            if self._stop.signal_number:
                os.kill(os.getpid(), self._stop.signal_number)
