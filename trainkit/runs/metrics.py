"""`metrics.jsonl`: one JSON object a line, in the order of their steps."""

import json
import math
from pathlib import Path
from typing import Any

from trainkit.storage import sync, writing

LOWER_IS_BETTER = ("perplexity", "ter")
"""Of the figures that can pick the best step."""


def to_json(row: dict[str, Any]) -> str:
    """Strict JSON has no NaN or infinity, so those become null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in row.items()
    }
    return json.dumps(finite)


class MetricsLog:
    """`reached` is the last step with a row before this start: 0 if none had one, and None in a new run."""

    def __init__(self, path: Path, last_step: int) -> None:
        """Drops the rows after `last_step`, and any torn one: those steps are about to be taken again."""
        self._path = path
        is_new, size, kept, reached = not path.exists(), 0, 0, 0
        with path.open("a+b") as file:
            file.seek(0)
            for line in file:
                size += len(line)
                if (step := _step_of(line)) is not None:
                    reached = max(reached, step)
                    kept = size if reached <= last_step else kept
            file.truncate(kept)
        self.reached = None if is_new else reached

    def append(self, row: dict[str, Any]) -> None:
        with writing(self._path), self._path.open("a") as file:
            file.write(to_json(row) + "\n")

    def sync(self) -> None:
        sync(self._path)


def _step_of(line: bytes) -> int | None:
    try:
        return int(json.loads(line)["step"]) if line.endswith(b"\n") else None
    except (ValueError, LookupError, TypeError):
        return None
