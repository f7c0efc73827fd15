"""Why a job ended early, in a form that can pass between processes."""

import json
import traceback
from dataclasses import asdict, dataclass

from trainkit.errors import Interrupted, RunError, UserError, explain_error


class RendezvousTimeout(RunError):
    """A rank or the store did not turn up in time."""


@dataclass(frozen=True)
class Failure:
    """`status` is the exit status. `may_pass` says that a restart could get beyond it."""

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
            is_absence = isinstance(error, RendezvousTimeout)
            return cls(f"{who}: {error}" if rank and not is_absence else str(error), status, is_absence)
        if fault := explain_error(error):
            return cls(f"{who}: {fault}", 2 if isinstance(fault, UserError) else 1)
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
