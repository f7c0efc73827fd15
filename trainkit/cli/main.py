"""The entry point: spellings, logging and exit status."""

import logging
import re
import signal
import sys
from types import FrameType

from trainkit.cli.commands import app
from trainkit.errors import Interrupted, RunError, UserError
from trainkit.runs.logs import StandardError, say

_LONG_FLAG = re.compile(r"--?([a-z][a-z_-]+)(=.*)?", re.DOTALL)


def main() -> None:
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Runs one command, and returns its exit status."""
    package, handler = logging.getLogger("trainkit"), StandardError()
    package.setLevel(logging.INFO)
    package.addHandler(handler)
    previous = {number: signal.signal(number, _interrupt) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        app([_usual_spelling(each) for each in arguments] or ["--help"], prog_name="trainkit")
    except SystemExit as ending:
        return int(ending.code or 0)
    except Interrupted as interruption:
        say(f"trainkit: {interruption}")
        return 128 + interruption.signal_number
    except (UserError, RunError, OSError) as error:
        say(f"error: {error}")
        return (
            2 if isinstance(error, UserError | PermissionError | NotADirectoryError | FileExistsError) else 1
        )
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
