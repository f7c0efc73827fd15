"""The entry point: flag spellings, logging, signals and the exit status."""

import gc
import logging
import os
import re
import signal
import sys
from types import FrameType

from trainkit.cli.commands import app
from trainkit.cli.flags import with_fields_flag
from trainkit.console import StandardError, say
from trainkit.errors import LESS_MEMORY_TO_TRAIN, Interrupted, UserError, explain_error

_LONG_FLAG = re.compile(r"--?([a-z][a-z_-]+)(=.*)?", re.DOTALL)
_DECODING_MEMORY_HINT = (
    "lower --batch-size, --beam-size or --max-length, or choose a --device with more memory"
)
_MEMORY_HINTS = {
    "train": LESS_MEMORY_TO_TRAIN,
    "predict": _DECODING_MEMORY_HINT,
    "evaluate": _DECODING_MEMORY_HINT,
}
_TAKE_FIELDS = ("predict", "evaluate", "merge", "quantize")
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_DEFAULT_MEMORY_HINT = "free some, or run the command where there is more"


def main() -> None:
    # Scanning torch's objects for cycles, during import and again at exit, would cost a second.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    status = run(sys.argv[1:])
    gc.freeze()
    try:
        sys.stdout.flush()
    except OSError:  # It has been reported. Python would try again as it exits, and change the status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def run(arguments: list[str]) -> int:
    """Run one command, and return its exit status."""
    package, handler = logging.getLogger("trainkit"), StandardError()
    package.setLevel(logging.INFO)
    package.addHandler(handler)
    previous = {number: signal.signal(number, _interrupt) for number in (signal.SIGTERM, signal.SIGINT)}
    command = arguments[0] if arguments else ""
    try:
        app([_normalize_flag(each) for each in arguments] or ["--help"], prog_name="trainkit")
    except SystemExit as system_exit:
        return int(system_exit.code or 0)
    except Interrupted as interruption:
        say(
            f"trainkit: {interruption}" + ("; the same command resumes the run" if command == "train" else "")
        )
        return 128 + interruption.signal_number
    except Exception as error:
        if (failure := explain_error(error, _MEMORY_HINTS.get(command, _DEFAULT_MEMORY_HINT))) is None:
            raise
        say(f"error: {with_fields_flag(str(failure)) if command in _TAKE_FIELDS else failure}")
        return 2 if isinstance(failure, UserError) else 1
    finally:
        package.removeHandler(handler)
        for number, earlier in previous.items():
            signal.signal(number, earlier)
    return 0


def _normalize_flag(argument: str) -> str:
    """Accept eole's `-model_path` and `--beam_size`."""
    flag = _LONG_FLAG.fullmatch(argument)
    return f"--{flag[1].replace('_', '-')}{flag[2] or ''}" if flag else argument


def _interrupt(number: int, _frame: FrameType | None) -> None:
    raise Interrupted(number)
