"""All that a report knows of a run: its metrics, its recipe and its newest manifest."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from trainkit.errors import UserError
from trainkit.reporting.history import VALIDATION_FIGURES, History
from trainkit.runs.folder import RunFolder
from trainkit.runs.manifest import Manifest
from trainkit.runs.metrics import LOWER_IS_BETTER

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Best:
    step: int
    criterion: str
    score: float


@dataclass(frozen=True)
class Run:
    """`recipe` is unchecked: another version of trainkit may have written it.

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

    def best(self) -> Best | None:
        """The trainer's own verdict, which starts afresh with a new validation set. Else the metrics'."""
        if self.manifest and (ranking := self.manifest.progress.get("ranking", {})).get("best_step"):
            return Best(ranking["best_step"], _criterion(self.manifest.recipe), ranking["best_score"])
        criterion = _criterion(self.recipe)
        if self.primary_valid is None or criterion not in VALIDATION_FIGURES:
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
    # A page is passed around, and should not tell how its author's machine is laid out.
    places = list({each for run in runs for each in _absolute_paths(run.recipe)})
    endings = dict(zip(places, _endings([Path(each).parts for each in places]), strict=True))
    return [replace(run, recipe=_with_endings(run.recipe, endings)) for run in runs]


def _absolute_paths(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _absolute_paths(each)
    elif isinstance(value, str) and re.fullmatch(r"/[^\n]+/[^\n]+", value):
        yield value


def _with_endings(value: Any, endings: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_endings(each, endings) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_endings(each, endings) for each in value]
    return f".../{endings[value]}" if isinstance(value, str) and value in endings else value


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
    return _endings([Path(os.path.normpath(path.absolute())).parts for path in paths])


def _endings(paths: Sequence[tuple[str, ...]]) -> list[str]:
    """The shortest that tell the paths apart."""
    names: list[str] = []
    for length in range(1, max(map(len, paths), default=0) + 1):
        if len(set(names := [str(Path(*each[-length:])) for each in paths])) == len(set(paths)):
            break
    return names


def _open(folder: RunFolder, name: str) -> Run:
    saved = folder.newest_manifest()
    manifest = saved.manifest if saved else None
    return Run(name, History.read(folder.metrics_file), _read_recipe(folder.recipe_file), manifest)


def _read_recipe(path: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError, yaml.YAMLError):
        if isinstance(recipe := yaml.safe_load(path.read_text("utf-8")), dict):
            return recipe
    logger.warning("%s is missing or damaged, so the report lacks the recipe and the data mix", path)
    return {}


def _criterion(recipe: dict[str, Any]) -> str:
    chosen = dict(_flattened(recipe)).get("training.early_stopping_criteria") or "ppl"
    return "perplexity" if chosen == "ppl" else str(chosen)


def _flattened(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
