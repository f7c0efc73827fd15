"""Locates the training state that comes with `train_from`. eole's is converted to a native checkpoint."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from trainkit.checkpoint.tensors import remove, temp_path
from trainkit.comm import Comm
from trainkit.formats.eole.weights import read_optimizer_state
from trainkit.formats.opening import StoredModel
from trainkit.formats.tensor_files import write_streamed
from trainkit.runs.folder import OPTIMIZER_FILE, STATE_FOLDER, SavedStep
from trainkit.runs.manifest import Manifest
from trainkit.storage import writing

logger = logging.getLogger(__name__)


def as_saved_step(parent: StoredModel, seed: int) -> SavedStep:
    """eole's checkpoint as a `SavedStep`. eole saves no data position, so it is at the start of the data."""
    assert parent.eole
    step = read_optimizer_state(parent.eole).step
    fingerprints: dict[str, Any] = {"corpora": {}, "stream": None, "run_length": None, "ranking": None}
    return SavedStep(parent.folder, Manifest(step, {"seed": seed}, fingerprints, {"step": step}, {}))


@contextmanager
def state_folder(parent: StoredModel, kept: SavedStep, run: Path, comm: Comm) -> Iterator[Path]:
    """The folder with the tensors of `kept`. eole's are converted into `run`, and removed after the block."""
    if parent.eole is None:
        yield kept.path / STATE_FOLDER
        return
    folder = temp_path(run / "eole_state")
    try:
        if comm.is_leader:
            _write_state(parent, folder)
        comm.barrier()
        yield folder
        comm.barrier()
    finally:
        if comm.is_leader:
            remove(folder)


def _write_state(parent: StoredModel, folder: Path) -> None:
    assert parent.eole
    weights, state = parent.weights(), read_optimizer_state(parent.eole)
    if state.loss:
        logger.warning(
            "The moments in %s are not carried over: %s", parent.folder / OPTIMIZER_FILE, state.loss
        )
    meta_tensors = {f"weights.{name}": each for name, each in weights.meta_tensors.items()}
    meta_tensors |= {
        f"optimizer.{key}": each.to("meta", torch.float32) for key, each in state.tensors.items()
    }
    tensors = chain(
        map(weights.read, weights.meta_tensors), (each.float() for each in state.tensors.values())
    )
    folder.mkdir()
    with writing(folder.parent, folder):
        write_streamed(folder / "state.safetensors", meta_tensors, tensors)
