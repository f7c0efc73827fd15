"""What a run logs in its folder: `metrics.jsonl`, and each validation's translations."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from trainkit.storage import write_text, writing

LOWER_IS_BETTER = ("perplexity", "ter", "loss")
"""Among the metrics that can pick the best step."""

_FOLDER = "validation"
_SUFFIXES = {"source": "src", "reference": "ref", "prediction": "pred"}


def figure_name(key: str, row: Mapping[str, Any]) -> str:
    """A key as output names it. Without a perplexity, `accuracy` is a reward model's, and counts pairs."""
    return "token accuracy" if key == "accuracy" and "perplexity" in row else key


def to_json(row: dict[str, Any]) -> str:
    """A row as strict JSON, in which NaN and infinity become null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in row.items()
    }
    return json.dumps(finite)


def truncate_metrics(path: Path, last_step: int) -> int | None:
    """Drops the rows after `last_step`, and any partial one: those steps are about to be taken again.

    Returns the last step that had a row, or 0. If the file is missing, it is created, and None is returned.
    """
    is_new, size, kept, reached = not path.exists(), 0, 0, 0
    with path.open("a+b") as file:
        file.seek(0)
        for line in file:
            size += len(line)
            if (step := _step_of(line)) is not None:
                reached = max(reached, step)
                kept = size if reached <= last_step else kept
        file.truncate(kept)
    return None if is_new else reached


def append_row(path: Path, row: dict[str, Any]) -> None:
    with writing(path), path.open("a") as file:
        file.write(to_json(row) + "\n")


def _step_of(line: bytes) -> int | None:
    try:
        return int(json.loads(line)["step"]) if line.endswith(b"\n") else None
    except (ValueError, LookupError, TypeError):
        return None


def write_translations(run: Path, step: int, corpus: str, lines: Sequence[Mapping[str, str]]) -> None:
    """Writes `scoring_debug`'s files for sacreBLEU. A line has `source`, `reference` and `prediction`."""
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
