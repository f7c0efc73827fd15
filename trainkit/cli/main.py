"""The entry point: spellings, logging and exit status."""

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
_SMALLER_SEARCH = "lower --batch-size, --beam-size or --max-length, or choose a --device with more memory"
_LESS_MEMORY = {"train": LESS_MEMORY_TO_TRAIN, "predict": _SMALLER_SEARCH, "evaluate": _SMALLER_SEARCH}
_TAKE_FIELDS = ("predict", "evaluate", "merge", "quantize")
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_MORE_MEMORY = "free some, or run the command where there is more"


def main() -> None:
    # Searching torch's objects for cycles, as it loads and again at the exit, would cost a second.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    status = run(sys.argv[1:])
    gc.freeze()
    try:
        sys.stdout.flush()
    except OSError:  # It has been reported. Python would try again as it exits, and change the status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)


def run(arguments: list[str]) -> int:
    """Runs one command, and returns its exit status."""
    package, handler = logging.getLogger("trainkit"), StandardError()
    package.setLevel(logging.INFO)
    package.addHandler(handler)
    previous = {number: signal.signal(number, _interrupt) for number in (signal.SIGTERM, signal.SIGINT)}
    command = arguments[0] if arguments else ""
    try:
        app([_usual_spelling(each) for each in arguments] or ["--help"], prog_name="trainkit")
    except SystemExit as ending:
        return int(ending.code or 0)
    except Interrupted as interruption:
        say(
            f"trainkit: {interruption}" + ("; the same command resumes the run" if command == "train" else "")
        )
        return 128 + interruption.signal_number
    except Exception as error:
        if (fault := explain_error(error, _LESS_MEMORY.get(command, _MORE_MEMORY))) is None:
            raise
        say(f"error: {with_fields_flag(str(fault)) if command in _TAKE_FIELDS else fault}")
        return 2 if isinstance(fault, UserError) else 1
    finally:
        package.removeHandler(handler)
        for number, earlier in previous.items():
            signal.signal(number, earlier)
    return 0


def _usual_spelling(argument: str) -> str:
    """eole writes `-model_path` and `--beam_size`."""
    flag = _LONG_FLAG.fullmatch(argument)
    return f"--{flag[1].replace('_', '-')}{flag[2] or ''}" if flag else argument


def _interrupt(number: int, _frame: FrameType | None) -> None:
    raise Interrupted(number)
