"""The failures that end a command with a message instead of a traceback."""

import signal


class UserError(Exception):
    """The user's input is wrong. The message says where, and how to mend it. Exit status 2."""


class RunError(Exception):
    """Valid input could not be carried through, such as a run that diverged. Exit status 1."""


class Interrupted(BaseException):
    """A signal stopped the command. Exit status 128 + the signal's number.

    `is_agreed` says that all ranks have saved and are stopping together.
    """

    def __init__(self, signal_number: int, *, is_agreed: bool = False) -> None:
        super().__init__(f"stopped by {signal.Signals(signal_number).name}")
        self.signal_number = signal_number
        self.is_agreed = is_agreed

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Interrupted, (self.signal_number,)
