"""The scores of `evaluate --tasks`, as a table."""

from collections.abc import Iterator, Mapping
from typing import Any

from trainkit.console import escape_line

_HEADER = "task", "examples", "shots", "metric", "filter", "score", "stderr"
_TEXT_COLUMNS = "task", "metric", "filter"


def task_lines(scores: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    """A line for each metric of each task. A group's members are indented under it."""
    rows: list[tuple[str, ...]] = [_HEADER]
    depths: dict[str, int] = {}
    for name, task in scores.items():
        depth = depths.get(name, 0)
        depths |= dict.fromkeys(task.get("members", ()), depth + 1)
        first = "  " * depth + escape_line(name), _cell(task["examples"]), _cell(task["num_fewshot"])
        rows += [(*first, *each) for each in list(_metric_cells(task["scores"])) or [("",) * 4]]
    columns = [each for each in zip(*rows, strict=True) if any(each[1:])]
    padded = [
        [
            (str.ljust if column[0] in _TEXT_COLUMNS else str.rjust)(each, max(map(len, column)))
            for each in column
        ]
        for column in columns
    ]
    return ("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))


def _metric_cells(scores: Mapping[str, Any]) -> Iterator[tuple[str, ...]]:
    for key, value in scores.items():
        metric, _, filter_name = key.partition(",")
        if not metric.endswith("_stderr"):
            error = scores.get(f"{metric}_stderr,{filter_name}")
            shown = "" if filter_name == "none" else filter_name
            yield _cell(metric), _cell(shown), _cell(value) or "not finite", _cell(error)


def _cell(value: Any) -> str:
    return "" if value is None else f"{value:.4f}" if isinstance(value, float) else escape_line(str(value))
