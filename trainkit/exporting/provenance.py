"""Where a stored model comes from, as far as the hub can name it: its base, and the runs that trained it."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainkit.config.sections.data import PATH_KEYS
from trainkit.errors import UserError
from trainkit.formats.opening import StoredModel
from trainkit.hub.client import is_commit, is_hub_name
from trainkit.runs.folder import RunFolder
from trainkit.runs.manifest import DamagedCheckpoint, Manifest

_IN_HUB_CACHE = re.compile(r".*/models--(?P<name>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})")


@dataclass(frozen=True)
class Revision:
    repository: str
    commit: str


@dataclass(frozen=True)
class Stage:
    """One run, up to the checkpoint in `folder`."""

    folder: Path
    step: int
    recipe: dict[str, Any]

    @property
    def corpora(self) -> dict[str, list[str]]:
        """Each corpus's paths and addresses."""
        return {
            name: [each for key in PATH_KEYS for each in corpus.get(key) or ()]
            for name, corpus in self.recipe["data"].items()
        }

    def validation(self) -> list[dict[str, Any]]:
        """The `valid` rows of this very step, one for each corpus."""
        rows = {}
        with suppress(OSError), RunFolder(self.folder.parent).metrics_file.open("rb") as file:
            for line in (each for each in file if b'"valid"' in each):
                with suppress(ValueError):  # A killed run may leave half a line.
                    row = json.loads(line)
                    if (row.get("event"), row.get("step")) == ("valid", self.step):
                        rows[row.get("corpus")] = row
        return list(rows.values())


@dataclass(frozen=True)
class Provenance:
    """`stages` are oldest first, and `start` names the model before them, unless they began from scratch.

    `adapter_base` names the model that an adapter is loaded on. Both may be local paths.
    """

    stages: list[Stage]
    start: str | None
    adapter_base: str | None

    @classmethod
    def of(cls, model: StoredModel) -> "Provenance":
        """Follows `train_from` through the checkpoints that still exist."""
        stages: list[Stage] = []
        name: str | None = model.name
        while name and (stage := _stage_in(Path(name))) and stage not in stages:
            stages.insert(0, stage)
            name = stage.recipe["training"].get("train_from")
        return cls(stages, name, model.base().name if model.description.adapter else None)

    @property
    def base(self) -> Revision | None:
        return on_hub(self.adapter_base) or on_hub(self.start)

    @property
    def local_paths(self) -> set[str]:
        runs = (str(stage.folder.parent) for stage in self.stages)
        data = (each for stage in self.stages for paths in stage.corpora.values() for each in paths)
        names = (self.start, self.adapter_base, *runs, *data)
        return {each for each in names if each and Path(each).is_absolute()}


def on_hub(name: str | None) -> Revision | None:
    """The hub's model behind a `StoredModel.name`, which may be a folder in the hub's cache."""
    if cached := _IN_HUB_CACHE.fullmatch(name or ""):
        name = f"{cached['name'].replace('--', '/')}@{cached['commit']}"
    repository, _, commit = (name or "").partition("@")
    return Revision(repository, commit) if is_hub_name(repository) and is_commit(commit) else None


def _stage_in(folder: Path) -> Stage | None:
    if folder.is_absolute():
        with suppress(DamagedCheckpoint, OSError, UserError):
            manifest = Manifest.read(folder)
            return Stage(folder, manifest.step, manifest.recipe)
    return None
