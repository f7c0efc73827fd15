"""Reads what a report shows of a run: its metrics, its recipe and its newest manifest."""

import codecs
import logging
import math
import os
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import yaml
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveInt
from pydantic_core import from_json

from trainkit.config.sections.metrics import criterion_key, is_metric, validation_metrics
from trainkit.errors import UserError
from trainkit.runs.folder import RunFolder
from trainkit.runs.manifest import Manifest
from trainkit.runs.metrics import LOWER_IS_BETTER

logger = logging.getLogger(__name__)

BUCKETS = 1000
"""The buckets to which a long series is downsampled: about a plot's width in pixels."""
TRAINING_FIGURES = ("loss", "learning_rate", "grad_norm", "tokens_per_second", "tokens")
EXPERT_FIGURES = ("aux_loss", "max_expert_load")
OBJECTIVE_FIGURES = ("reward", "completions/mean_length", "rewards/margins", "rewards/accuracies", "kl")
VALIDATION_FIGURES = ("perplexity", "accuracy", "bleu", "chrf", "ter", "loss", "reward", "rewards/accuracies")


@dataclass(frozen=True)
class Series:
    """One metric over the steps. steps: [points], ascending. values: [points], NaN where not finite."""

    steps: NDArray[np.float64]
    values: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def is_dense(self) -> bool:
        return len(self) > 2 * BUCKETS

    def finite(self) -> "Series":
        return self._at(np.isfinite(self.values))

    def failures(self) -> "Series":
        """The points that are not finite. If there are very many, the first in each bucket."""
        failed = self._at(~np.isfinite(self.values))
        if not failed.is_dense:
            return failed
        stretch = (failed.steps - self.steps[0]) * BUCKETS // (self.steps[-1] - self.steps[0] + 1)
        return failed._at(np.unique(stretch, return_index=True)[1])

    def extremes(self) -> "Series":
        """Of a finite series, the ends and each bucket's lowest and highest point, so that spikes survive."""
        if not self.is_dense:
            return self
        kept = {0, len(self) - 1}
        for start, end in pairwise(self._edges()):
            bucket = self.values[start:end]
            kept |= {start + bucket.argmin(), start + bucket.argmax()}
        return self._at(np.array(sorted(kept)))

    def medians(self) -> "Series":
        """Of a dense finite series, each bucket's middle step and median."""
        buckets = list(pairwise(self._edges()))
        steps = [self.steps[(start + end) // 2] for start, end in buckets]
        return Series(
            np.array(steps), np.array([np.median(self.values[start:end]) for start, end in buckets])
        )

    def _edges(self) -> NDArray[np.int64]:
        return np.arange(BUCKETS + 1) * len(self) // BUCKETS

    def _at(self, chosen: NDArray[np.bool_] | NDArray[np.int64]) -> "Series":
        return Series(self.steps[chosen], self.values[chosen])


class _Row(BaseModel):
    model_config = ConfigDict(strict=True)
    step: int


class Restart(_Row):
    reached: int
    time: str


class Samples(_Row):
    corpus: str
    samples: list[dict[str, str]]


class Completions(_Row):
    samples: list[dict[str, str | float | None]]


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


class ExpertShares(_Row):
    """For each of `layers`, each expert's share of its tokens."""

    layers: list[str]
    shares: list[Annotated[list[FiniteFloat], Field(min_length=1)]]


class Columns:
    """Rows of numbers in one array, since a million dictionaries would take a gigabyte."""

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
    """A run's `metrics.jsonl`, read in one pass.

    `validation` and `samples` are by corpus, and `ranks` and `profiles` by rank. The last three hold only the
    latest rows, as do `experts` and `completions`. `rewards` are the recipe's further validation scores.
    """

    def __init__(self, rewards: Sequence[str] = ()) -> None:
        self.rewards = rewards
        self.last_step = 0
        self.training = Columns(TRAINING_FIGURES)
        self.balance = Columns(EXPERT_FIGURES)
        self.objective = Columns(OBJECTIVE_FIGURES)
        self.completions: Completions | None = None
        self.experts: ExpertShares | None = None
        self.validation: dict[str, Columns] = {}
        self.restarts: list[Restart] = []
        self.samples: dict[str, Samples] = {}
        self.ranks: dict[int, RankUsage] = {}
        self.profiles: dict[int, Profile] = {}
        self.damaged_lines = array("q")

    @classmethod
    def read(cls, path: Path, rewards: Sequence[str] = ()) -> "History":
        history = cls(rewards)
        try:
            with path.open("rb") as file:
                file.seek(len(codecs.BOM_UTF8) * file.peek().startswith(codecs.BOM_UTF8))
                rows = history._add_lines(file)
        except FileNotFoundError:  # The run has only just started.
            return history
        if damaged := history.damaged_lines:
            if not rows:
                form = "one JSON object per line, in UTF-8, with a whole number as its step"
                problem = f"is not a row as trainkit writes them ({form})"
                raise UserError(f"{path}:{damaged[0]}: {problem}; copy the run's own file again")
            logger.warning("%s:%d: damaged; %d such line(s) are left out", path, damaged[0], len(damaged))
        return history

    def _add_lines(self, lines: Iterable[bytes]) -> int:
        """Add the rows, and return the number of valid ones."""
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
            if "aux_loss" in row:
                self.balance.add(row)
            if not row.keys().isdisjoint(OBJECTIVE_FIGURES):
                self.objective.add(row)
        elif event == "completions":
            self.completions = Completions.model_validate(row)
        elif event == "experts":
            self.experts = ExpertShares.model_validate(row)
        elif event == "valid":
            self._columns_of(row["corpus"]).add(row)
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

    def _columns_of(self, corpus: Any) -> Columns:
        if not isinstance(corpus, str):
            raise TypeError("a corpus has a name")
        if corpus not in self.validation:
            self.validation[corpus] = Columns((*VALIDATION_FIGURES, *self.rewards))
        return self.validation[corpus]


def _with_latest(rows: dict[int, Any], row: RankUsage | Profile) -> dict[int, Any]:
    """Add a rank's row. A later step clears the table, as the job may have fewer ranks by then."""
    if rows and next(iter(rows.values())).step != row.step:
        rows = {}
    rows[row.rank] = row
    return rows


@dataclass(frozen=True)
class Best:
    step: int
    criterion: str
    score: float


@dataclass(frozen=True)
class Run:
    """A run. `recipe` is not validated, since another version of trainkit may have written it.

    `manifest` is None until the first checkpoint.
    """

    name: str
    history: History
    recipe: dict[str, Any]
    manifest: Manifest | None

    @property
    def last_step(self) -> int:
        return max(self.history.last_step, self.manifest.step if self.manifest else 0)

    @property
    def settings(self) -> dict[str, Any]:
        """The recipe by dotted key."""
        return dict(_flattened(self.recipe))

    @property
    def primary_valid(self) -> str | None:
        """The validation set that picks the best step, whose row comes first."""
        return min(self.history.validation, key=lambda name: name != "valid", default=None)

    @property
    def ranks_pairs(self) -> bool:
        """Whether its `accuracy` is a reward model's, and not by token."""
        return self.settings.get("objective.type") == "reward"

    def best(self) -> Best | None:
        """The best step by the manifest, which resets with a new validation set. Else by the metrics."""
        if self.manifest and (ranking := self.manifest.progress.get("ranking", {})).get("best_step"):
            return Best(ranking["best_step"], _criterion(self.manifest.recipe), ranking["best_score"])
        criterion = _criterion(self.recipe)
        if self.primary_valid is None or criterion not in (*VALIDATION_FIGURES, *self.history.rewards):
            return None
        scores = self.history.validation[self.primary_valid].series(criterion).finite()
        if not scores:
            return None
        place = (np.argmin if criterion in LOWER_IS_BETTER else np.argmax)(scores.values)
        return Best(int(scores.steps[place]), criterion, float(scores.values[place]))


def open_runs(paths: Sequence[Path]) -> list[Run]:
    for path in paths:
        _check_is_run(path)
    runs = [_open(RunFolder(path), name) for path, name in zip(paths, _names(paths), strict=True)]
    # A report is shared, and should not reveal the paths on its author's machine.
    places = list({each for run in runs for each in _absolute_paths(run.recipe)})
    suffixes = dict(zip(places, _unique_suffixes([Path(each).parts for each in places]), strict=True))
    return [replace(run, recipe=_shorten_paths(run.recipe, suffixes)) for run in runs]


def _absolute_paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _absolute_paths(each)
    elif isinstance(value, str) and re.fullmatch(r"/[^\n]+/[^\n]+", value):
        yield value


def _shorten_paths(value: Any, suffixes: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _shorten_paths(each, suffixes) for key, each in value.items()}
    if isinstance(value, list):
        return [_shorten_paths(each, suffixes) for each in value]
    return f".../{suffixes[value]}" if isinstance(value, str) and value in suffixes else value


def _check_is_run(path: Path) -> None:
    if RunFolder(path).has_started:
        return
    what = "holds no metrics.jsonl" if path.is_dir() else "is a file" if path.exists() else "does not exist"
    near = [*path.parents[:2], *sorted(path.glob("*"))] if path.exists() else []
    found = next((each for each in near if RunFolder(each).has_started), None)
    example = f"such as {found}" if found else "which is a recipe's training.model_path"
    raise UserError(f"{path} {what}; name a run folder, {example}")


def _names(paths: Sequence[Path]) -> list[str]:
    places = [path.resolve() for path in paths]
    for path, place in zip(paths, places, strict=True):
        if places.count(place) > 1:
            raise UserError(f"the run {path} is named twice; name each run once")
    return _unique_suffixes([Path(os.path.normpath(path.absolute())).parts for path in paths])


def _unique_suffixes(paths: Sequence[tuple[str, ...]]) -> list[str]:
    """The shortest suffixes that distinguish the paths."""
    names: list[str] = []
    for length in range(1, max(map(len, paths), default=0) + 1):
        if len(set(names := [str(Path(*each[-length:])) for each in paths])) == len(set(paths)):
            break
    return names


def _open(folder: RunFolder, name: str) -> Run:
    saved = folder.newest_manifest()
    manifest = saved.manifest if saved else None
    recipe = _read_recipe(folder.recipe_file)
    rewards = [key for key in _metrics(recipe) if key not in VALIDATION_FIGURES]
    return Run(name, History.read(folder.metrics_file, rewards), recipe, manifest)


def _read_recipe(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError, yaml.YAMLError):
        if isinstance(recipe := yaml.safe_load(path.read_text("utf-8")), dict):
            return recipe
    logger.warning("%s is missing or damaged, so the report lacks the recipe and the data mix", path)
    return {}


def _criterion(recipe: dict[str, Any]) -> str:
    return criterion_key(_written_criterion(recipe), _metrics(recipe))


def _written_criterion(recipe: dict[str, Any]) -> str:
    return str(dict(_flattened(recipe)).get("training.early_stopping_criteria") or "ppl")


def _metrics(recipe: dict[str, Any]) -> dict[str, Any]:
    listed = recipe.get("valid_metrics")
    with suppress(ValueError):  # A faulty pattern.
        known = filter(is_metric, listed if isinstance(listed, list) else ())
        return validation_metrics(known, _written_criterion(recipe))
    return {}


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
