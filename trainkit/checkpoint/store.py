"""Commits checkpoints by rename, and prunes them. A kill at any moment leaves only whole ones."""

import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from trainkit.checkpoint.state import TrainingState
from trainkit.errors import RunError
from trainkit.formats.description import ModelDescription
from trainkit.formats.model_folder import write_model
from trainkit.runs.folder import MODEL_FOLDER, STATE_FOLDER, RunFolder
from trainkit.runs.manifest import Manifest, describe_files
from trainkit.storage import sync

logger = logging.getLogger(__name__)


@dataclass
class CheckpointStore:
    """`recipe` and `fingerprints` go into each manifest. `keep` is how many of the newest stay; -1 is all."""

    run: RunFolder
    description: ModelDescription
    recipe: dict[str, Any]
    fingerprints: dict[str, Any]
    keep: int
    _is_pruned: bool = False

    def tidy(self, step: int, best_step: int | None) -> None:
        """Readies the folder to go on from `step`. Later checkpoints are damaged, and move aside."""
        for debris in self.run.path.glob(".*.tmp"):
            _remove(debris)
        for damaged in (self.run.step_folder(each) for each in self.run.steps() if each > step):
            names = (damaged.with_name(f"damaged_{number}_{damaged.name}") for number in count(1))
            aside = damaged.rename(next(name for name in names if not name.exists()))
            logger.warning("Moved %s to %s", damaged, aside.name)
        self._link(step, best_step)

    def save(self, state: TrainingState, step: int, progress: dict[str, Any], best_step: int | None) -> None:
        if not state.weights_are_finite():
            raise RunError(
                f"the weights at step {step} are not finite, and were not saved; lower the learning rate"
            )
        final = self.run.step_folder(step)
        draft = _draft_of(final)
        try:
            draft.mkdir()
            with state.average.applied():
                write_model(draft / MODEL_FOLDER, state.model, replace(self.description, step=step))
            state.save(draft / STATE_FOLDER)
            Manifest(step, self.recipe, self.fingerprints, progress, describe_files(draft)).write(draft)
            for path in [*draft.rglob("*"), draft]:
                sync(path)
            draft.rename(final)
            sync(self.run.path)
        except (OSError, SafetensorError) as error:
            _remove(draft)
            mend = "the checkpoints before it are whole, so make room and run the command again"
            raise RunError(f"cannot save {final}: {error}; {mend}") from error
        self._is_pruned = False
        self._link(step, best_step)
        logger.info("Saved %s", final)

    def prune(self, best_step: int | None) -> None:
        """Costs nothing when nothing was saved since the last call."""
        if self._is_pruned or self.keep < 0:
            return
        self._is_pruned = True
        for step in self.run.steps()[: -self.keep]:
            if step != best_step:
                folder = self.run.step_folder(step)
                # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
                _remove(folder.rename(_draft_of(folder)))

    def _link(self, step: int, best_step: int | None) -> None:
        for name, target in (("latest", step), ("best", best_step)):
            link = self.run.path / name
            with suppress(OSError):  # The links are a convenience, and some file systems have none.
                if target is not None and self.run.step_folder(target).is_dir():
                    _draft_of(link).symlink_to(self.run.step_folder(target).name)
                    _draft_of(link).replace(link)
                elif link.is_symlink():
                    link.unlink()


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.tmp")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
