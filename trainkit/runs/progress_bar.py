"""Shows how far a pass over a model's tensors has come."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress_bar(activity: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes how much was just done. A terminal gets a bar, and a log gets lines."""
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
