"""A run folder and its checkpoints, and how to distinguish it from a model folder or one of eole's."""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from trainkit.errors import LESS_MEMORY_TO_TRAIN, NO_ROOM, RunError, UserError, hint_for
from trainkit.runs.manifest import MANIFEST_FILE, DamagedCheckpoint, Manifest
from trainkit.storage import read_json, replacing_folder, write_text

logger = logging.getLogger(__name__)

MODEL_FOLDER, STATE_FOLDER = "model", "state"
ADAPTER_CONFIG_FILE = "adapter_config.json"
# The files of a folder that eole wrote.
CONFIG_FILE, VOCABULARY_FILE, OPTIMIZER_FILE = "config.json", "vocab.json", "optimizer.pt"
WEIGHT_FILES = "model.*.safetensors"

_HANDOVER_SECONDS = 2
_STEP_NAME = re.compile(r"step_(0|[1-9]\d*)")
_EOLE_STEP_NAME = re.compile(r"step_(\d+)")
_TEMPORARY_NAME = re.compile(
    r"\.(step_\d+|latest|best|eole_state)\.tmp"
    r"|\.(recipe\.yaml|\.job|profile\.json|trace_rank\d+\.json|base_[0-9a-f]{32})\.[0-9a-f]{8}\.tmp"
)
# What a run writes beside its checkpoints.
_RUN_FILES = (
    *("recipe.yaml", "metrics.jsonl", "profile.json", "trace_rank*.json", ".lock", ".job"),
    *(f"{name}/**/*" for name in ("logs", "tokenizer", "tensorboard", "trackers", "validation", "base_*")),
)
_RECIPE_HEADING = "# The resolved recipe of this run. trainkit writes it anew at each start.\n"


@dataclass(frozen=True)
class SavedStep:
    """A checkpoint's folder and its manifest."""

    path: Path
    manifest: Manifest


@dataclass(frozen=True)
class RunFolder:
    """The folder that `training.model_path` names."""

    path: Path

    @property
    def recipe_file(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def has_started(self) -> bool:
        return self.metrics_file.is_file() or self._has_our_recipe

    @property
    def _has_our_recipe(self) -> bool:
        return self.recipe_file.is_file() and self.recipe_file.read_bytes().startswith(
            _RECIPE_HEADING.encode()
        )

    def step_folder(self, step: int) -> Path:
        return self.path / f"step_{step}"

    def kept_base(self, fingerprint: str) -> Path:
        return self.path / f"base_{fingerprint}"

    def keep_base(self, model_folder: Path, fingerprint: str) -> None:
        """Copies an adapter's base into the run, as hard links where the file system allows them."""
        if not (kept := self.kept_base(fingerprint)).exists():
            with replacing_folder(kept) as draft:
                shutil.copytree(model_folder, draft, copy_function=link_or_copy, dirs_exist_ok=True)

    def files(self) -> list[Path]:
        """The files that the run has written. Any other is the user's, such as an earlier prediction."""
        steps = (f"{self.step_folder(step).name}/**/*" for step in self.steps())
        return [each for glob in (*_RUN_FILES, *steps) for each in self.path.glob(glob) if each.is_file()]

    def temporary_files(self) -> list[Path]:
        """What a killed process of this run has left half written. Other hidden files are the user's."""
        return [each for each in self.path.glob(".*.tmp") if _TEMPORARY_NAME.fullmatch(each.name)]

    def log_of(self, rank: int) -> Path:
        return self.path / "logs" / f"rank_{rank}.log"

    def steps(self) -> list[int]:
        """The committed steps, oldest first. The links are never consulted."""
        names = (each.name for each in self.path.glob("step_*") if each.is_dir())
        return sorted(int(match[1]) for name in names if (match := _STEP_NAME.fullmatch(name)))

    def newest_sound_step(self, part: str = "") -> SavedStep | None:
        """The newest checkpoint whose files under `part` are undamaged. None if there never was one."""
        steps = self.steps()
        for step in reversed(steps):
            folder = self.step_folder(step)
            try:
                manifest = Manifest.read(folder)
                if manifest.step != step:
                    raise DamagedCheckpoint(f"it holds step {manifest.step}")
                manifest.verify(folder, part)
                return SavedStep(folder, manifest)
            except DamagedCheckpoint as damage:
                logger.warning("Skipping the damaged checkpoint %s: %s", folder, damage)
        if steps:
            hint = "restore one from a backup, or move them away to start again"
            raise UserError(f"every checkpoint in {self.path} is damaged; {hint}")
        return None

    def newest_manifest(self) -> SavedStep | None:
        """The newest checkpoint whose manifest is undamaged. Its other files are not verified."""
        for folder in map(self.step_folder, reversed(self.steps())):
            with suppress(DamagedCheckpoint):
                return SavedStep(folder, Manifest.read(folder))
        return None

    def write_recipe(self, text: str) -> None:
        write_text(self.recipe_file, _RECIPE_HEADING + text)

    def check_is_ours(self) -> None:
        """Refuses a folder with files that a run would overwrite or be mistaken for. Others may stay."""
        hint = "choose another training.model_path"
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file, not a run folder; {hint}")
        manifests = (self.step_folder(step) / MANIFEST_FILE for step in self.steps())
        if self._has_our_recipe or any(each.exists() for each in manifests):
            return
        if find_eole_folder(self.path):
            alternative = f"to continue from it, also set training.train_from: {self.path}"
            raise UserError(
                f"{self.path} holds an eole model, which is left as it is; {hint}, and {alternative}"
            )
        names = self.recipe_file.name, self.metrics_file.name, CONFIG_FILE, MANIFEST_FILE, "latest", "best"
        for name in names:
            if (self.path / name).exists():
                raise UserError(f"{self.path} holds a {name} that is not a trainkit run's; {hint}")

    @contextmanager
    def locked(self, job: str | None = None) -> Iterator[None]:
        """Locks the run. The system releases the lock when its process dies, so a kill never blocks a resume.

        A frozen or lost node never releases it. The elastic `job` that has given that node up takes it over.
        """
        lock, holder = filelock.FileLock(self.path / ".lock"), self.path / ".job"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if job and holder.exists() and holder.read_text() == job:
                try:  # A holder that still runs has been told to end.
                    lock.acquire(timeout=_HANDOVER_SECONDS).lock.release()
                except filelock.Timeout:
                    Path(lock.lock_file).unlink(missing_ok=True)
            lock.acquire(blocking=False)
            if job:
                write_text(holder, job)
            else:
                holder.unlink(missing_ok=True)
        except filelock.Timeout as error:
            hint = "stop it, or choose another training.model_path"
            raise UserError(f"{self.path} is in use by another training process; {hint}") from error
        except OSError as error:
            fault = f"cannot write in {self.path}: {error.strerror}"
            if error.errno in NO_ROOM:
                raise RunError(f"{fault}; {hint_for(error)}") from error
            raise UserError(f"{fault}; make it writable, or choose another training.model_path") from error
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def detecting_kills(self) -> Iterator[None]:
        """Warns if the lock's last holder was killed, which a single process cannot report itself."""
        marker = self.path / ".running"
        if marker.exists():
            fault = "The last process on this run was killed outright, as happens when memory runs out"
            logger.warning("%s; if so, %s", fault, LESS_MEMORY_TO_TRAIN)
        marker.touch()
        try:
            yield
        finally:
            with suppress(OSError):
                marker.unlink()


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def foreign_files(step: Path) -> list[Path]:
    """The files that the user has put in a checkpoint. Hidden ones are a file manager's."""
    try:
        listed = {*Manifest.read(step).files, MANIFEST_FILE}
    except DamagedCheckpoint:
        listed = set()
    found = (each for each in sorted(step.rglob("[!.]*")) if not each.is_dir())
    return [each for each in found if each.relative_to(step).as_posix() not in listed]


def check_integrity(step: Path, part: str, other_hint: str = "") -> None:
    """Checks the files under `part` of a checkpoint that the user has named."""
    try:
        Manifest.read(step).verify(step, part)
    except DamagedCheckpoint as damage:
        hint = f"copy it again, {other_hint}or name an earlier step"
        raise UserError(f"the checkpoint {step} is damaged: {damage}; {hint}") from damage


def _chosen_step(run: RunFolder, newest: SavedStep) -> Path:
    """The best step under early stopping, since the later ones have overfitted. Otherwise the newest."""
    manifest = newest.manifest
    is_ranked = manifest.recipe.get("training", {}).get("early_stopping")
    best = manifest.progress.get("ranking", {}).get("best_step") if is_ranked else None
    if best not in run.steps():
        logger.info("Using step %d of %s, its latest", manifest.step, run.path)
        return newest.path
    if best != manifest.step:
        check_integrity(run.step_folder(best), MODEL_FOLDER)
    logger.info("Using step %d of %s, its best", best, run.path)
    return run.step_folder(best)


def find_model_folder(path: Path) -> Path:
    """The model folder behind a run folder, a step or a model folder, also eole's."""
    if not path.is_dir():
        what = "is a file" if path.exists() else "does not exist"
        kinds = "a run folder, a step folder, a model folder, a Hugging Face folder or a hub name"
        raise UserError(f"{path} {what}; a model is {kinds}")
    if written_by_eole := find_eole_folder(path):
        return written_by_eole
    if saved := RunFolder(path).newest_sound_step(MODEL_FOLDER):
        return _chosen_step(RunFolder(path), saved) / MODEL_FOLDER
    if (path / MANIFEST_FILE).exists():
        check_integrity(path, MODEL_FOLDER)
        return path / MODEL_FOLDER
    for candidate in (path, path / MODEL_FOLDER):
        if any((candidate / name).is_file() for name in (CONFIG_FILE, ADAPTER_CONFIG_FILE)):
            return candidate
    if RunFolder(path).metrics_file.exists():
        raise UserError(f"the run in {path} has not saved a checkpoint yet")
    raise UserError(f"{path} holds no model: it has no config.json, and no step_N folder")


def is_eole_config(config: Any) -> bool:
    """Whether eole wrote this config.json. Hugging Face's has a `model_type`, and trainkit's a `format`."""
    return (
        isinstance(config, dict)
        and isinstance(config.get("model"), dict)
        and not {"model_type", "format"} & config.keys()
    )


def eole_step(folder: Path) -> int:
    """The step in the folder's name, or 0."""
    return int(match[1]) if (match := _EOLE_STEP_NAME.fullmatch(folder.name)) else 0


def find_eole_folder(path: Path) -> Path | None:
    """The folder that holds the files of the model at `path`, if eole wrote it.

    eole writes a step's config.json last, and then links it from the run. So that link names the last
    complete step.
    """
    if _holds_config(path):
        linked = (path / CONFIG_FILE).resolve().parent
        return linked if linked.parent == path.resolve() and eole_step(linked) else path
    if (path / CONFIG_FILE).exists():
        return None
    steps = sorted(filter(eole_step, path.glob("step_*")), key=eole_step, reverse=True)
    return next(filter(_holds_config, steps), None)


def _holds_config(folder: Path) -> bool:
    try:
        return is_eole_config(read_json(folder / CONFIG_FILE))
    except UserError:
        # A truncated one is still eole's, and whoever reads it says what is wrong.
        return (folder / CONFIG_FILE).exists() and (folder / "model.00.safetensors").exists()
