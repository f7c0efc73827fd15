"""Training state as torch.distributed.checkpoint's safetensors, which any layout of ranks can read."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint

from trainkit.parallel.layout import is_shard, local_tensor
from trainkit.peers import DataRank

_LEAST_FILE_BYTES = 16 * 2**20
_MOST_FILES = 32


def tensors_to_write(
    tensors: Mapping[str, Tensor], data_rank: DataRank, shard_count: int
) -> dict[str, Tensor]:
    """What this rank writes. Where several ranks hold the same values, the least loaded takes them.

    `data_rank` is among the ranks that have these tensors. Runs of `shard_count` of them divide each DTensor.
    """
    loads: dict[int, list[int]] = {}
    own = {}
    for name, tensor in tensors.items():
        shards = shard_count if is_shard(tensor) else 1
        load = loads.setdefault(shards, [0] * (data_rank.size // shards))
        copy = load.index(min(load))
        load[copy] += tensor.numel()
        if copy == data_rank.rank // shards and (shards == 1 or local_tensor(tensor).numel()):
            own[name] = tensor
    return own


def save_tensors(folder: Path, tensors: Mapping[str, Tensor], rank: int = 0) -> list[Path]:
    """Writes one rank's tensors, or its shards of them, with no word to other ranks. Returns its files."""
    # The writer takes other values too, but then leaves a file that none can read.
    assert all(isinstance(each, Tensor) for each in tensors.values())
    if tensors:
        with _alone():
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
        """Each tensor's whole shape and type, on the meta device."""
        return {
            name: torch.empty(each.size, dtype=each.properties.dtype, device="meta")
            for name, each in self._metadata.state_dict_metadata.items()
            if isinstance(each, checkpoint.TensorStorageMetadata)
        }

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """In place, converting to the type of each."""
        with _alone():
            checkpoint.load(dict(tensors), storage_reader=self, no_dist=True)

    def group(self, prefix: str) -> dict[str, Tensor]:
        """The tensors whose names start so, by the rest of their names."""
        names = (name for name in self.meta_tensors if name.startswith(prefix))
        return {name.removeprefix(prefix): self.whole(name, self.meta_tensors[name].dtype) for name in names}

    def whole(self, name: str, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty_like(self.meta_tensors[name], dtype=dtype, device="cpu")
        self.fill({name: tensor})
        return tensor


@contextmanager
def _alone() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            yield
        except checkpoint.CheckpointException as wrapper:
            # The wrapper is no Exception, and would slip past every handler of the real error.
            raise next(iter(wrapper.failures.values()))[0] from None
