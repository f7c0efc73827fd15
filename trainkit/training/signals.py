"""Turns SIGTERM and Ctrl-C into a request to save and stop."""

import os
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import Any, Self

from trainkit.errors import Interrupted


class StopRequest:
    """Within the block, `signal_number` is set by the first signal. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal_number: int | None = None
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
        if self.signal_number is None:
            self.signal_number = number
            # Written directly: the signal may have cut into a log call that holds the stream.
            with suppress(OSError):  # Under `| tee`, the same Ctrl-C has closed the pipe.
                os.write(2, b"\nSaving after this step. Ctrl-C again stops at once, without saving.\n")
        elif number == signal.SIGINT:
            raise Interrupted(number)
