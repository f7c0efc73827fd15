"""A job's failure, in a form that can pass between processes, and ending a rank with its launcher."""

import json
import os
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from trainkit.errors import Interrupted, RunError, UserError, explain_error

_PERIOD_SECONDS = 0.1


def die_with(launcher_pid: int, pulse: Path | None = None) -> None:
    """End this process once its launcher is gone. Until then keep touching `pulse`, as a sign of life."""

    def follow() -> None:
        while os.getppid() == launcher_pid:
            if pulse:
                with suppress(OSError):
                    pulse.touch()
            time.sleep(_PERIOD_SECONDS)
        os._exit(1)

    threading.Thread(target=follow, name="trainkit-tether", daemon=True).start()


class RendezvousTimeout(RunError):
    """A rank or the store did not appear in time."""


@dataclass(frozen=True)
class Failure:
    """Why a job ended early. `status` is the exit status, and `may_pass` says that a restart could help."""

    message: str
    status: int = 1
    may_pass: bool = True

    @classmethod
    def of(cls, error: BaseException, rank: int, host: str) -> "Failure":
        who = f"rank {rank} on {host}"
        if isinstance(error, Interrupted):
            return cls(f"{who} was {error}", 128 + error.signal_number)
        if isinstance(error, UserError | RunError):
            status = 2 if isinstance(error, UserError) else 1
            is_timeout = isinstance(error, RendezvousTimeout)
            return cls(f"{who}: {error}" if rank and not is_timeout else str(error), status, is_timeout)
        if explained := explain_error(error):
            return cls(f"{who}: {explained}", 2 if isinstance(explained, UserError) else 1)
        details = "".join(traceback.format_exception(error)).rstrip()
        return cls(f"{who} failed: {type(error).__name__}: {str(error).partition(chr(10))[0]}\n{details}")

    @property
    def is_by_signal(self) -> bool:
        return self.status > 128

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]

    def as_error(self) -> BaseException:
        if self.is_by_signal:
            return Interrupted(self.status - 128)
        return (UserError if self.status == 2 else RunError)(self.message)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Failure":
        return cls(**json.loads(text))
