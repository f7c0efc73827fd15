"""Reads a run's `metrics.jsonl` in one pass, and keeps what a report shows."""

import codecs
import logging
import math
from array import array
from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt
from pydantic_core import from_json

from trainkit.errors import UserError
from trainkit.reporting.series import Series

logger = logging.getLogger(__name__)

TRAINING_FIGURES = ("loss", "learning_rate", "grad_norm", "tokens_per_second", "tokens")
VALIDATION_FIGURES = ("perplexity", "accuracy", "bleu", "chrf", "ter")


class _Row(BaseModel):
    model_config = ConfigDict(strict=True)
    step: int


class Restart(_Row):
    reached: int
    time: str


class Samples(_Row):
    corpus: str
    samples: list[dict[str, str]]


class RankUsage(_Row):
    rank: int
    host: str
    place: dict[str, int] = {}
    parameter_bytes: float
    optimizer_bytes: float
    peak_bytes: float
    bytes_sent: float
    seconds_computing: float | None = None
    seconds_waiting: float | None = None


class Profile(_Row):
    """`seconds` is by phase, summed over `steps`."""

    rank: int
    steps: PositiveInt = 1
    seconds: dict[str, float]


class Columns:
    """Rows of numbers, at eight bytes each: a million dictionaries would take a gigabyte."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        self._keys = ("step", *keys)
        self._pick = itemgetter(*self._keys)
        self._numbers = array("d")

    def __len__(self) -> int:
        return len(self._numbers) // len(self._keys)

    def add(self, row: dict[str, Any]) -> None:
        try:
            numbers = array("d", self._pick(row))
        except (KeyError, TypeError):
            numbers = array("d", (math.nan if row.get(key) is None else row[key] for key in self._keys))
        self._numbers += numbers

    def series(self, key: str) -> Series:
        table = np.frombuffer(self._numbers).reshape(-1, len(self._keys))
        order = np.argsort(table[:, 0], kind="stable")
        return Series(table[order, 0], table[order, self._keys.index(key)])


class History:
    """`validation` and `samples` are by corpus, and `ranks` and `profiles` by rank.

    Of the samples, the ranks and the profiles, it holds the latest.
    """

    def __init__(self) -> None:
        self.last_step = 0
        self.training = Columns(TRAINING_FIGURES)
        self.validation: dict[str, Columns] = {}
        self.restarts: list[Restart] = []
        self.samples: dict[str, Samples] = {}
        self.ranks: dict[int, RankUsage] = {}
        self.profiles: dict[int, Profile] = {}
        self.damaged_lines = array("q")

    @classmethod
    def read(cls, path: Path) -> "History":
        history = cls()
        try:
            with path.open("rb") as file:
                file.seek(len(codecs.BOM_UTF8) * file.peek().startswith(codecs.BOM_UTF8))
                rows = history._add_lines(file)
        except FileNotFoundError:  # The run has only just started.
            return history
        if damaged := history.damaged_lines:
            if not rows:
                form = "a JSON object a line, in UTF-8, with a whole number as its step"
                fault = f"is not a row as trainkit writes them ({form})"
                raise UserError(f"{path}:{damaged[0]}: {fault}; copy the run's own file again")
            logger.warning("%s:%d: damaged; %d such line(s) are left out", path, damaged[0], len(damaged))
        return history

    def _add_lines(self, lines: Iterable[bytes]) -> int:
        """Returns the number of sound rows."""
        rows = 0
        for number, line in enumerate(lines, start=1):
            try:
                self._add(from_json(line, cache_strings="keys"))
                rows += 1
            except (ValueError, LookupError, TypeError, OverflowError):
                is_being_written = line.startswith(b"{") and not (line.endswith(b"\n") or b"\r" in line)
                if line.strip() and not is_being_written:
                    self.damaged_lines.append(number)
        return rows

    def _add(self, row: dict[str, Any]) -> None:
        event, step = row["event"], row["step"]
        if type(step) is not int:
            raise TypeError("a step is a whole number")
        if event == "train":
            self.training.add(row)
        elif event == "valid":
            self._figures_of(row["corpus"]).add(row)
        elif event == "samples":
            samples = Samples.model_validate(row)
            self.samples[samples.corpus] = samples
        elif event == "resume":
            self.restarts.append(Restart.model_validate(row))
        elif event == "ranks":
            self.ranks = _with_latest(self.ranks, RankUsage.model_validate(row))
        elif event == "profile":
            self.profiles = _with_latest(self.profiles, Profile.model_validate(row))
        else:
            return
        if step > self.last_step:
            self.last_step = step

    def _figures_of(self, corpus: Any) -> Columns:
        if not isinstance(corpus, str):
            raise TypeError("a corpus has a name")
        if corpus not in self.validation:
            self.validation[corpus] = Columns(VALIDATION_FIGURES)
        return self.validation[corpus]


def _with_latest(rows: dict[int, Any], row: RankUsage | Profile) -> dict[int, Any]:
    """A later step starts the table afresh, as the job may have fewer ranks by then."""
    if rows and next(iter(rows.values())).step != row.step:
        rows = {}
    rows[row.rank] = row
    return rows
