"""Commits a checkpoint by rename. A kill at any moment, of any rank, leaves only whole ones."""

import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from trainkit.checkpoint.tensors import save_tensors
from trainkit.errors import RunError, hint_for
from trainkit.peers import Comm
from trainkit.runs.folder import STATE_FOLDER
from trainkit.runs.manifest import MANIFEST_FILE, Manifest, describe_files
from trainkit.storage import sync

_LISTED_WITHIN_SECONDS = 90


def commit(
    final: Path,
    own_tensors: Mapping[str, Tensor],
    manifest: Manifest,
    comm: Comm,
    add_files: Callable[[Path], list[Path]] = lambda _: [],
) -> None:
    """Each of `comm` writes its tensors. Once all have, the leader calls `add_files` and commits."""
    draft = temp_path(final)
    try:
        (draft / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
        own_files = _settled(draft, save_tensors(draft / STATE_FOLDER, own_tensors, comm.rank))
        files = {name: each for written in comm.gather(own_files) for name, each in written.items()}
        if not comm.is_leader:
            return
        _await_listing(draft / STATE_FOLDER, {Path(name).name for name in files})
        replace(manifest, files=files | _settled(draft, add_files(draft))).write(draft)
        for path in [draft / MANIFEST_FILE, *(each for each in draft.iterdir() if each.is_dir()), draft]:
            sync(path)
        draft.rename(final)
        sync(final.parent)
    except (OSError, SafetensorError) as error:
        if comm.size == 1:  # Other ranks may still be writing. The next start clears up after them.
            remove(draft)
        reason = error if isinstance(error, OSError) else OSError(str(error))
        fault = f"cannot save {final}: {reason.strerror or reason}; {hint_for(reason)}"
        raise RunError(f"{fault}. The checkpoints before it are whole") from error


def _await_listing(folder: Path, names: set[str]) -> None:
    """A network file system may list other nodes' files late, and a reader would not miss their shards."""
    deadline = time.monotonic() + _LISTED_WITHIN_SECONDS
    while odd := names ^ {path.name for path in folder.iterdir()}:
        if time.monotonic() > deadline:
            raise OSError(f"rank 0 and the writers of {folder} disagree on whether it holds {min(odd)}")
        time.sleep(0.1)


def _settled(draft: Path, files: list[Path]) -> dict[str, dict[str, object]]:
    for path in files:
        sync(path)
    return describe_files(draft, files)


def temp_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.tmp")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
