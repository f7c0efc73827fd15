"""Writes and reads sharded tensors. A checkpoint is committed by rename, so a kill leaves no partial one."""

import shutil
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.distributed import checkpoint

from trainkit.comm import Comm, DataRank
from trainkit.errors import RunError, hint_for
from trainkit.parallel.state import is_shard, local_tensor
from trainkit.runs.folder import STATE_FOLDER
from trainkit.runs.manifest import MANIFEST_FILE, Manifest, describe_files
from trainkit.storage import sync

_LEAST_FILE_BYTES = 16 * 2**20
_MOST_FILES = 32
_LISTED_WITHIN_SECONDS = 90


def commit(
    final: Path,
    tensors: Mapping[str, Tensor],
    manifest: Manifest,
    comm: Comm,
    add_files: Callable[[Path], list[Path]] = lambda _: [],
) -> None:
    """Saves a checkpoint. Each rank writes its tensors. Then the leader calls `add_files` and renames."""
    draft = temp_path(final)
    try:
        (draft / STATE_FOLDER).mkdir(parents=True, exist_ok=True)
        local_files = _sync_and_describe(draft, save_tensors(draft / STATE_FOLDER, tensors, comm.rank))
        files = {name: each for written in comm.gather(local_files) for name, each in written.items()}
        if not comm.is_leader:
            return
        _await_listing(draft / STATE_FOLDER, {Path(name).name for name in files})
        replace(manifest, files=files | _sync_and_describe(draft, add_files(draft))).write(draft)
        for path in [draft / MANIFEST_FILE, *(each for each in draft.iterdir() if each.is_dir()), draft]:
            sync(path)
        draft.rename(final)
        sync(final.parent)
    except (OSError, SafetensorError) as error:
        if comm.size == 1:  # Other ranks may still be writing. The next start clears up after them.
            remove(draft)
        reason = error if isinstance(error, OSError) else OSError(str(error))
        fault = f"cannot save {final}: {reason.strerror or reason}; {hint_for(reason)}"
        raise RunError(f"{fault}. Earlier checkpoints are intact") from error


def tensors_to_write(
    tensors: Mapping[str, Tensor], data_rank: DataRank, shard_count: int
) -> dict[str, Tensor]:
    """The tensors that this rank writes. Of the replicas of each, the least loaded rank writes its own.

    `data_rank` is among the ranks that have these tensors. Each `shard_count` in a row shard a DTensor.
    """
    loads: dict[int, list[int]] = {}
    local = {}
    for name, tensor in tensors.items():
        shards = shard_count if is_shard(tensor) else 1
        load = loads.setdefault(shards, [0] * (data_rank.size // shards))
        replica = load.index(min(load))
        load[replica] += tensor.numel()
        if replica == data_rank.rank // shards and (shards == 1 or local_tensor(tensor).numel()):
            local[name] = tensor
    return local


def save_tensors(folder: Path, tensors: Mapping[str, Tensor], rank: int = 0) -> list[Path]:
    """Writes one rank's tensors, or its shards of them, without any collective. Returns its files."""
    # The writer takes other values too, but then leaves a file that none can read.
    assert all(isinstance(each, Tensor) for each in tensors.values())
    if tensors:
        with _single_process():
            checkpoint.save(
                dict(tensors),
                storage_writer=_RankWriter(folder, _file_numbers(tensors), rank),
                planner=_PartialPlanner(),
                no_dist=True,
            )
    return sorted(folder.glob(f"shard-{rank + 1:05d}-*"))


class _RankWriter(checkpoint.HuggingFaceStorageWriter):
    """Names its files after the real rank, though it plans as if it were the only one."""

    def __init__(self, folder: Path, file_numbers: dict[str, int], rank: int) -> None:
        super().__init__(str(folder), file_numbers, save_distributed=True)
        # Copying ahead uses the thread's current GPU, which in a new thread is the first, on every rank.
        self.per_thread_copy_ahead = 0
        self._shard = {"shard_index": rank + 1}

    def prepare_global_plan(self, plans: list[checkpoint.SavePlan]) -> list[checkpoint.SavePlan]:
        return [
            replace(plan, storage_data=plan.storage_data | self._shard)
            for plan in super().prepare_global_plan(plans)
        ]


class _PartialPlanner(checkpoint.DefaultSavePlanner):
    """One rank's shards do not cover their tensors, which the usual plan would refuse."""

    def create_global_plan(
        self, all_plans: list[checkpoint.SavePlan]
    ) -> tuple[list[checkpoint.SavePlan], checkpoint.Metadata]:
        return all_plans, checkpoint.Metadata({})


def _file_numbers(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """The writer holds two copies of a file in memory, so the state is spread over several."""
    sizes = [local_tensor(each).nbytes for each in tensors.values()]
    file_bytes = max(_LEAST_FILE_BYTES, sum(sizes) // _MOST_FILES)
    return {
        name: 1 + start // file_bytes
        for name, start in zip(tensors, accumulate(sizes, initial=0), strict=False)
    }


class CheckpointReader(checkpoint.HuggingFaceStorageReader):
    """A saved state. Each rank reads only the parts that it asks for, whatever layout wrote them."""

    def __init__(self, folder: Path) -> None:
        super().__init__(str(folder))

    @cached_property
    def _metadata(self) -> checkpoint.Metadata:
        return super().read_metadata()

    def read_metadata(self, *_: Any, **__: Any) -> checkpoint.Metadata:
        return self._metadata

    @cached_property
    def meta_tensors(self) -> dict[str, Tensor]:
        """Each tensor's full shape and dtype, on the meta device."""
        return {
            name: torch.empty(each.size, dtype=each.properties.dtype, device="meta")
            for name, each in self._metadata.state_dict_metadata.items()
            if isinstance(each, checkpoint.TensorStorageMetadata)
        }

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """Loads into `tensors` in place, converting to the dtype of each."""
        with _single_process():
            checkpoint.load(dict(tensors), storage_reader=self, no_dist=True)

    def group(self, prefix: str) -> dict[str, Tensor]:
        """The tensors whose names start with `prefix`, by the rest of their names."""
        dtypes = {name: each.dtype for name, each in self.meta_tensors.items() if name.startswith(prefix)}
        names = (name.removeprefix(prefix) for name in dtypes)
        return dict(zip(names, self.full_tensors(dtypes), strict=True))

    def full_tensors(self, dtypes: Mapping[str, torch.dtype]) -> Iterator[Tensor]:
        """Those tensors in order. Small ones are loaded together, as each load goes through all the names."""
        batch, size = dict[str, Tensor](), 0
        for left, (name, dtype) in zip(reversed(range(len(dtypes))), dtypes.items(), strict=True):
            batch[name] = torch.empty_like(self.meta_tensors[name], dtype=dtype, device="cpu")
            size += batch[name].nbytes
            if size >= _LEAST_FILE_BYTES or not left:
                self.fill(batch)
                yield from map(batch.pop, list(batch))
                size = 0


@contextmanager
def _single_process() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except checkpoint.CheckpointException as wrapper:
            # The wrapper is no Exception, and would slip past every handler of the real error.
            raise next(iter(wrapper.failures.values()))[0] from None


def _await_listing(folder: Path, names: set[str]) -> None:
    """A network file system may list other nodes' files late, and a reader would not miss their shards."""
    deadline = time.monotonic() + _LISTED_WITHIN_SECONDS
    while odd := names ^ {path.name for path in folder.iterdir()}:
        if time.monotonic() > deadline:
            raise OSError(f"rank 0 and the writers of {folder} disagree on whether it holds {min(odd)}")
        time.sleep(0.1)


def _sync_and_describe(draft: Path, files: list[Path]) -> dict[str, dict[str, object]]:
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
