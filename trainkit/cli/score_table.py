"""What `score` prints."""

from collections.abc import Iterator, Mapping
from typing import Any

from trainkit.cli.rendering import table
from trainkit.config.sections.metrics import CORPUS_METRICS
from trainkit.console import escape_line

_SIGNIFICANT = 0.05


def system_lines(scores: Mapping[str, Any]) -> Iterator[str]:
    systems = scores["systems"]
    keys = [key for key in systems[0] if key != "name"]
    rows = [["system", *keys]]
    rows += [
        [escape_line(each["name"]), *(_cell(each[key], key in CORPUS_METRICS) for key in keys)]
        for each in systems
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    if len(systems) > 1:
        yield f"\n± is the 95% interval. * marks a difference from the first system with p < {_SIGNIFICANT}."
    if scores["signatures"]:
        yield from ("", *table(scores["signatures"]))


def _cell(figures: Mapping[str, float], is_percent: bool) -> str:
    digits = 2 if is_percent else 4
    text = f"{figures['score']:.{digits}f}" + (f" ± {figures['ci']:.{digits}f}" if "ci" in figures else "")
    if (p := figures.get("p_value")) is not None:
        text += f" (p = {p:.4f}){'*' * (p < _SIGNIFICANT)}"
    return text
