"""What a run logs in its folder: `metrics.jsonl`, and each validation's translations."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from trainkit.storage import sync, write_text, writing

# `scoring_debug`: each validation's text, as files that sacreBLEU's command takes.


_FOLDER = "validation"
_SUFFIXES = {"source": "src", "reference": "ref", "prediction": "pred"}


def write_translations(run: Path, step: int, corpus: str, lines: Sequence[Mapping[str, str]]) -> None:
    """Each of `lines` has a `source`, a `reference` and a `prediction`."""
    for key, suffix in _SUFFIXES.items():
        path = run / _FOLDER / f"step_{step}" / f"{quote(corpus, safe='')}.{suffix}"
        write_text(path, "".join(f"{line[key]}\n" for line in lines))


def drop_translations_after(run: Path, last_step: int) -> None:
    for folder in (run / _FOLDER).glob("step_*"):
        step = folder.name.removeprefix("step_")
        if step.isdecimal() and int(step) > last_step:
            for path in [each for suffix in _SUFFIXES.values() for each in folder.glob(f"*.{suffix}")]:
                path.unlink()
            with suppress(OSError):  # It holds other files, which are the user's.
                folder.rmdir()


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
