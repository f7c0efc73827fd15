"""Turns SIGTERM and Ctrl-C into a request to save and stop."""

import os
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Any, Self

from trainkit.errors import Interrupted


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
            # Written directly: the signal may have cut into a log call that holds the stream.
            with suppress(OSError):  # Under `| tee`, the same Ctrl-C has closed the pipe.
                os.write(2, b"\nSaving after this step. Ctrl-C again stops at once, without saving.\n")
        self.signal_number = self.signal_number or number
