"""The failures that end a command with a message instead of a traceback."""

import errno
import signal


class UserError(Exception):
    """The user's input is wrong. The message says where, and how to fix it. Exit status 2."""


class RunError(Exception):
    """A command failed on valid input, such as a run that diverged. Exit status 1."""


class RewardError(RunError):
    """A reward function failed. No weight has changed in that step."""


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


RESUMES = "the same command resumes from the last checkpoint"
LESS_MEMORY_TO_TRAIN = (
    "set training.memory_limit to less than is free, which changes no update, or lower valid_batch_size or"
    f" bucket_size. `trainkit check` shows what a recipe needs, and {RESUMES}"
)

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
NOT_ALLOWED = (errno.EROFS, errno.EACCES, errno.EPERM)
_BAD_PATH = (errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG)
# The messages of torch's allocators, C++, the dynamic loader and threads, which raise no MemoryError.
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "not enough memory",
    "bad_alloc",
    "alloc_failed",
    "failed to map segment",
    "can't start new thread",
)


def hint_for(error: OSError) -> str:
    if error.errno in NO_ROOM:
        return "make room on that disk, and run the command again"
    if error.errno in NOT_ALLOWED:
        return "change its permissions, or choose a path that you have access to"
    if error.errno in _BAD_PATH:
        return "choose another path"
    return "fix that, and run the command again"


def explain_error(
    error: BaseException, less_memory: str = LESS_MEMORY_TO_TRAIN
) -> UserError | RunError | None:
    """Turn an OS or out-of-memory error into one for the user. None for a bug, which keeps its traceback."""
    if isinstance(error, UserError | RunError):
        return error
    if (message := _out_of_memory_message(error)) is not None:
        detail = f" ({message})" if message else ""
        return RunError(f"memory ran out{detail}; {less_memory}")
    if not isinstance(error, OSError):
        return None
    if not error.filename and error.errno not in NO_ROOM:
        return RunError(str(error))
    kind = UserError if error.errno in (*NOT_ALLOWED, *_BAD_PATH) else RunError
    return kind(f"{error.filename or 'cannot write a file'}: {error.strerror}; {hint_for(error)}")


def _out_of_memory_message(error: BaseException | None) -> str | None:
    """The allocator's message, shortened, or None. Follows causes, since torch's pipelines wrap errors."""
    while error is not None:
        text = str(error).partition("\n")[0]
        matches = any(each in text.lower() for each in _OUT_OF_MEMORY)
        if isinstance(error, MemoryError) or (
            isinstance(error, RuntimeError | OSError | ImportError) and matches
        ):
            sentences = (each for each in text.split(". ") if "allocate" in each.lower())
            return next(sentences, text).rpartition("Allocator: ")[2][:120]
        error = error.__cause__
    return None
