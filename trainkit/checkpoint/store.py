"""`CheckpointStore`: saves a run's checkpoints, in the background if asked, and links and prunes them."""

import logging
import threading
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from trainkit.checkpoint.state import TrainingState
from trainkit.checkpoint.tensors import CheckpointReader, commit, remove, temp_path
from trainkit.comm import Comm
from trainkit.formats.description import ModelDescription
from trainkit.formats.model_folder import write_model
from trainkit.formats.weights import weights_file
from trainkit.runs.folder import MODEL_FOLDER, STATE_FOLDER, RunFolder, foreign_files
from trainkit.runs.manifest import Manifest

logger = logging.getLogger(__name__)


@dataclass
class CheckpointStore:
    """A run's checkpoints. `recipe` and `fingerprints` go into each manifest.

    Only the leader renames, links and removes.
    """

    run: RunFolder
    description: ModelDescription
    recipe: dict[str, Any]
    fingerprints: dict[str, Any]
    comm: Comm
    _best_step: int | None = None
    _is_pruned: bool = False
    _spared: set[Path] = field(default_factory=set)
    _writing: threading.Thread | None = None
    _error: BaseException | None = None

    def clean_up(self, step: int, best_step: int | None) -> None:
        """Removes what a killed save has left. Checkpoints after `step` are damaged, and are moved aside."""
        self._best_step = best_step
        if self.comm.is_leader:
            for leftover in self.run.temporary_files():
                remove(leftover)
            for damaged in (self.run.step_folder(each) for each in self.run.steps() if each > step):
                names = (damaged.with_name(f"damaged_{number}_{damaged.name}") for number in count(1))
                aside = damaged.rename(next(name for name in names if not name.exists()))
                logger.warning("Moved %s to %s", damaged, aside.name)
            self._link(step)
        self.comm.barrier()

    def save(
        self,
        state: TrainingState,
        step: int,
        progress: dict[str, Any],
        best_step: int | None,
        *,
        in_background: bool,
    ) -> None:
        """Saves a step. In the background it writes a copy of the tensors, so that training goes on."""
        self.wait()
        tensors = state.local_tensors()
        manifest = Manifest(step, self.recipe, self.fingerprints, progress, {})
        if not in_background:
            self._write(state, tensors, manifest, best_step)
            return
        tensors = {name: each.to("cpu", copy=True) for name, each in tensors.items()}

        def write() -> None:
            try:
                self._write(state, tensors, manifest, best_step)
            except BaseException as error:
                self._error = error

        self._writing = threading.Thread(target=write, name="trainkit-save", daemon=True)
        self._writing.start()

    def amend(self, step: int, progress: dict[str, Any], best_step: int | None) -> None:
        """Updates a saved manifest with a late validation's `progress`."""
        self._best_step, self._is_pruned = best_step, False
        if self.comm.is_leader:
            saved = Manifest.read(folder := self.run.step_folder(step))
            fingerprints = saved.fingerprints | {"ranking": self.fingerprints["ranking"]}
            replace(saved, progress=saved.progress | progress, fingerprints=fingerprints).write(folder)
            self._link(step)

    def wait(self) -> None:
        """Waits for this rank's part of the last save, and raises any error from it."""
        if self._writing:
            self._writing.join()
            self._writing = None
        if self._error:
            raise self._error

    def prune(self) -> None:
        """Removes the checkpoints that the recipe does not keep, but never the best. It never blocks."""
        if self._writing and self._writing.is_alive():
            return
        self.wait()
        if self.comm.is_leader and not self._is_pruned:
            self._is_pruned = True
            steps, training = self.run.steps(), self.recipe["training"]
            newest, every = training["keep_checkpoint"], training["keep_checkpoint_every"]
            older = steps[:-newest] if newest > 0 else []
            best = self._best_among(steps) if older else []
            for step in older:
                if step not in best and not (every and step % every == 0):
                    self._discard(self.run.step_folder(step))

    def _best_among(self, steps: list[int]) -> list[int | None]:
        """By the newest manifest: what a kill would take back must cost no checkpoint."""
        count = self.recipe["training"]["keep_best"]
        saved = self.run.newest_manifest() if count > 1 else None
        ranked = saved.manifest.progress.get("ranking", {}).get("ranked", ()) if saved else ()
        return [self._best_step, *[step for step, _ in ranked if step in steps][:count]]

    def _discard(self, folder: Path) -> None:
        if folder in self._spared:
            return
        if foreign := foreign_files(folder):
            self._spared.add(folder)
            logger.warning("%s is not pruned: %s is not part of the checkpoint", folder, foreign[0].name)
            return
        # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
        remove(folder.rename(temp_path(folder)))

    def _write(
        self, state: TrainingState, tensors: dict[str, Tensor], manifest: Manifest, best_step: int | None
    ) -> None:
        final = self.run.step_folder(manifest.step)
        commit(final, tensors, manifest, self.comm, partial(self._add_model, state, manifest.step))
        self._best_step, self._is_pruned = best_step, False
        self.description = self.description.written_to(final / MODEL_FOLDER)  # Its source may be pruned.
        if self.comm.is_leader:
            self._link(manifest.step)
            logger.info("Saved %s", final)

    def _add_model(self, state: TrainingState, step: int, draft: Path) -> list[Path]:
        """Writes the model folder from the ranks' files, piece by piece, so that no rank holds it all."""
        stored, group = CheckpointReader(draft / STATE_FOLDER), state.model_group
        frozen = state.layout.local.keys() - state.layout.trained.keys()
        names = [name for name in state.layout.all_names if name not in frozen]
        names = state.layout.experts.with_peers(names) if state.layout.experts else names
        meta_tensors = {name: stored.meta_tensors[f"weights.{name}"] for name in names}
        weights = stored.full_tensors({f"{group}.{name}": each.dtype for name, each in meta_tensors.items()})
        write_model(draft / MODEL_FOLDER, replace(self.description, step=step), meta_tensors, weights)
        if self.recipe["training"]["save_format"] == "pytorch":
            _write_state_dict(draft / MODEL_FOLDER / weights_file(self.description))
        return sorted(each for each in (draft / MODEL_FOLDER).rglob("*") if each.is_file())

    def _link(self, step: int) -> None:
        for name, target in (("latest", step), ("best", self._best_step)):
            link = self.run.path / name
            with suppress(OSError):  # The links are a convenience, and some file systems have none.
                if target is not None and self.run.step_folder(target).is_dir():
                    temp_path(link).symlink_to(self.run.step_folder(target).name)
                    temp_path(link).replace(link)
                elif link.is_symlink():
                    link.unlink()


def _write_state_dict(weights: Path) -> None:
    """For `save_format: pytorch`: copies the memory-mapped weights to a file for `torch.load`."""
    tensors = load_file(weights)
    with weights.with_suffix(".pt").open("wb") as file:
        try:
            torch.save(tensors, file)
        except RuntimeError as error:
            # After a failed write torch still closes its archive, and that error hides the full disk.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
