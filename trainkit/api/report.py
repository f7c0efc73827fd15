"""`report`: one HTML page for one or more runs."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from trainkit.errors import UserError
from trainkit.reporting.page import page, plotting_library
from trainkit.reporting.run import open_runs
from trainkit.storage import check_not_existing, write_text


def report(
    runs: str | PathLike[str] | Iterable[str | PathLike[str]],
    output: str | PathLike[str] = "report.html",
    *,
    force: bool = False,
) -> Path:
    """Write an offline HTML report of a run folder, or one that compares several.

    A run may still be in progress, and is only read. This needs the `report` extra. Returns the page's path.
    """
    paths = [Path(runs)] if isinstance(runs, str | PathLike) else [Path(each) for each in runs]
    if not paths:
        raise UserError("no run is named; name one or more run folders")
    target = Path(output)
    # The suffix also keeps --force from replacing a file of the run.
    if target.is_dir() or target.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"{target} is not an HTML file; --output takes a file whose name ends in .html")
    if not force:
        check_not_existing(target)
    library = plotting_library()
    write_text(target, page(open_runs(paths), library))
    return target
