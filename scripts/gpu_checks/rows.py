"""A row of the table: what was measured, what it should be, and the verdict."""

from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["passed", "FAILED", "met", "MISSED", "measured", "n/a", "skipped"]


@dataclass(frozen=True)
class Row:
    """A check is passed or FAILED, and a target met, MISSED or n/a. `figures` go only to the JSON file.

    `notes` are lines for the reader that do not fit the table, such as a profile or a traceback.
    """

    case: str
    measured: str
    target: str
    verdict: Verdict
    figures: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
