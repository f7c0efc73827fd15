"""Fills the page, and puts into it all that it needs."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from trainkit.config.resolved import to_yaml
from trainkit.errors import UserError
from trainkit.reporting import tables
from trainkit.reporting.plots import colour_of, plots
from trainkit.reporting.run import Run
from trainkit.runs.terminal import escape_controls


def plotting_library() -> str:
    """The source of plotly.js."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        hint = "install trainkit's `report` extra (`pip install plotly`)"
        raise UserError(f"a report needs plotly; {hint}") from error
    return get_plotlyjs()


def page(runs: Sequence[Run], library: str) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # A browser reads any line end as a line feed, and hashes what it has read.
    scripts = [each.replace("\r\n", "\n") for each in (library, _asset("page.js"))]
    return environment.from_string(_asset("page.html")).render(
        runs=[_view(run, colour_of(number)) for number, run in enumerate(runs)],
        plots=list(plots(runs)),
        differences=tables.differences(runs),
        style=Markup(_asset("page.css")),
        scripts=[Markup(each) for each in scripts],
        script_hashes=Markup(" ".join(f"'sha256-{_digest(each)}'" for each in scripts)),
    )


def _view(run: Run, colour: str) -> dict[str, Any]:
    return {
        "name": run.name,
        "colour": colour,
        "summary": tables.summary(run),
        "tables": tables.details(run),
        "recipe": to_yaml(run.recipe) if run.recipe else "",
        "damaged_lines": run.history.damaged_lines,
    }


def _visible(value: Any) -> Any:
    return escape_controls(value) if type(value) is str else value


def _asset(name: str) -> str:
    return files("trainkit.reporting").joinpath(name).read_text("utf-8")


def _digest(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
