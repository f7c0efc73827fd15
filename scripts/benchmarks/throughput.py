"""Read training speed from each tool's own reports.

Both count the same thing: a target's pieces and its end token, without the start token or padding.
Both divide by the wall time of the report window, which includes preparing the batches.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from benchmarks import process
from benchmarks.errors import BenchmarkError

EOLE_REPORT = re.compile(r"Step +(\d+)/.*bsz: *\d+/ *(\d+)/ *\d+; *\d+/ *(\d+) tok/s")


@dataclass(frozen=True)
class Window:
    tokens: float
    tokens_per_second: float


def steady_speed(windows: list[Window]) -> float:
    """Total tokens over total time, without the first window, which holds start-up work."""
    steady = windows[1:]
    seconds = sum(window.tokens / window.tokens_per_second for window in steady)
    return sum(window.tokens for window in steady) / seconds


def trainkit_windows(run: Path) -> list[Window]:
    metrics = run / "metrics.jsonl"
    lines = metrics.read_text(encoding="utf-8").splitlines() if metrics.exists() else []
    rows = [row for row in map(json.loads, lines) if row["event"] == "train"]
    if len(rows) < 2:
        raise BenchmarkError(f"trainkit wrote {len(rows)} train rows to {metrics.name}; speed needs two")
    return [Window(row["tokens"], row["tokens_per_second"]) for row in rows]


def eole_windows(log: str) -> list[Window]:
    """eole logs mean tokens a batch, not a total.

    A total only weights its window, so a constant `accum_count` cancels out of the speed.
    """
    windows = []
    previous_step = 0
    for step, batch_tokens, speed in EOLE_REPORT.findall(log):
        windows.append(Window((int(step) - previous_step) * int(batch_tokens), int(speed)))
        previous_step = int(step)
    if len(windows) < 2:
        raise BenchmarkError(f"eole logged fewer than two reports. Its log ends:\n{process.tail(log)}")
    return windows
