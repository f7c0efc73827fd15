"""Logging, progress bars, and escaping of users' text for the terminal."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich import progress as bars
from rich.console import Console

from trainkit.errors import UserError, hint_for

logger = logging.getLogger(__name__)
_package = logging.getLogger("trainkit")
files_only = logging.getLogger("trainkit.files_only")
"""Logs to files alone, for what reaches the terminal another way, such as the error that ends a run."""
files_only.propagate = False
files_only.addHandler(logging.NullHandler())

_SECONDS_BETWEEN_LINES = 10
# C0 and C1 without the tab and the line feed, and the surrogates for a file name's non-UTF-8 bytes.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@contextmanager
def progress_bar(activity: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the progress. A terminal gets a bar, and a log gets lines."""
    if sys.stderr.isatty():
        columns = bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeRemainingColumn()
        console = Console(file=sys.stderr)
        with bars.Progress(activity, *columns, console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(activity, total=total)
            yield lambda count: bar.advance(task, count)
        return
    done, shown = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, shown
        done += count
        if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            logger.info("%s: %d%%", activity, 100 * done // total)

    yield advance


def escape_controls(text: str) -> str:
    """Escape control characters as Python would, so that users' text cannot command the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_line(text: str) -> str:
    """Also escape line breaks, for text that must stay on one line."""
    return escape_controls(text).replace("\n", r"\n")


class _LogFile(logging.FileHandler):
    """A log file that survives a full disk, with one warning instead of a traceback for each line."""

    _has_failed = False

    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        error = sys.exception()
        if not isinstance(error, OSError):
            super().handleError(record)
        elif not self._has_failed:
            self._has_failed = True
            say(f"warning: {self.baseFilename}: {error.strerror}; log lines are lost until the disk has room")

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def logging_to(path: Path, *, awaits_verdict: bool = False) -> Iterator[None]:
    """Also log to `path`.

    With `awaits_verdict`, an error leaves the file open to `files_only`, so that another rank's cause can
    follow.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handler = _LogFile(path, encoding="utf-8")
    except OSError as error:
        raise UserError(f"cannot write the log {path}: {error.strerror}; {hint_for(error)}") from error
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    level = _package.level
    _package.setLevel(min(_package.getEffectiveLevel(), logging.INFO))
    for logger in (_package, files_only):
        logger.addHandler(handler)
    stays_open = False
    try:
        yield
    except Exception:
        files_only.exception("The run failed")
        stays_open = awaits_verdict
        raise
    finally:
        _package.removeHandler(handler)
        _package.setLevel(level)
        if not stays_open:
            files_only.removeHandler(handler)
            handler.close()


@contextmanager
def quiet() -> Iterator[None]:
    """Silence logging, on ranks that would only repeat rank 0."""
    before = _package.handlers, _package.propagate
    _package.handlers, _package.propagate = [logging.NullHandler()], False
    try:
        yield
    finally:
        _package.handlers, _package.propagate = before


class StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def say(text: str) -> None:
    """Print to stderr, looking it up each time, because the live display replaces it while it runs."""
    try:
        # One write, so that the lines of several ranks do not interleave.
        sys.stderr.write(f"{escape_controls(text)}\n")
        sys.stderr.flush()
    except OSError:
        # A closed terminal or pipe is no reason to lose a run.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
