"""The rows so far, as one table and as JSON."""

import json
import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gpu_checks.rows import Row

FAILED_STATUS, MISSED_STATUS = 1, 3
_WIDEST_CELL = 52


class Report:
    """Its files are rewritten after each row, so that a command which is killed leaves its results."""

    def __init__(self, folder: Path, device: str, machine: dict[str, Any]) -> None:
        self._folder = folder
        self._heading = {"device": device, "machine": machine}
        self._rows: list[tuple[str, Row, float]] = []
        self._last_time = time.monotonic()

    def add(self, part: str, row: Row) -> float:
        """Returns the seconds since the row before."""
        before, self._last_time = self._last_time, time.monotonic()
        self._rows.append((part, row, self._last_time - before))
        self.write(is_complete=False)
        return self._last_time - before

    @property
    def is_empty(self) -> bool:
        return not self._rows

    @property
    def exit_status(self) -> int:
        verdicts = {row.verdict for _, row, _ in self._rows}
        return FAILED_STATUS if "FAILED" in verdicts else MISSED_STATUS if "MISSED" in verdicts else 0

    def write(self, *, is_complete: bool) -> None:
        rows = [{"part": part, **asdict(row), "seconds": round(took, 2)} for part, row, took in self._rows]
        record = _finite(self._heading | {"complete": is_complete, "rows": rows})
        self._replace("results.json", json.dumps(record, indent=1))
        self._replace("report.txt", self.text())

    def text(self) -> str:
        """The table comes last, where it is seen if only the end of the output is."""
        return "\n".join([*self._notes(), self._machine(), *self._table(), self._totals()])

    def _notes(self) -> Iterator[str]:
        for part, row, _ in self._rows:
            if row.notes:
                yield from (f"{part}: {row.case}", *(f"  {line}" for line in row.notes), "")

    def _machine(self) -> str:
        machine = self._heading["machine"]
        versions = [f"{name} {each}" for name, each in machine.get("packages", {}).items() if each]
        return "; ".join([*(machine.get("gpus") or [self._heading["device"]]), *versions])

    def _table(self) -> Iterator[str]:
        header = "case", "measured", "target", "verdict"
        cells = [(f"  {row.case}", row.measured, row.target, row.verdict) for _, row, _ in self._rows]
        widths = [min(_WIDEST_CELL, max(map(len, column))) for column in zip(header, *cells, strict=True)]
        parts = [None, *(part for part, _, _ in self._rows)]
        for line, part, before in zip([header, *cells], parts, [None, *parts], strict=False):
            if part != before:
                yield f"{part} ({sum(took for own, _, took in self._rows if own == part):.0f} s)"
            yield "  ".join(map(str.ljust, line, widths)).rstrip()

    def _totals(self) -> str:
        counts = Counter(row.verdict for _, row, _ in self._rows)
        totals = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        return f"Nothing was checked: {totals or 'no rows'}" if counts.keys() <= {"skipped"} else totals

    def _replace(self, name: str, text: str) -> None:
        draft = self._folder / f"{name}.tmp"
        draft.write_text(text + "\n", encoding="utf-8")
        draft.replace(self._folder / name)


def _finite(value: Any) -> Any:
    """JSON has no NaN, so a figure that is not finite is null."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
