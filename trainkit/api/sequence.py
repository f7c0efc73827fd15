"""`SequenceParallelism`: the sequence parallelism of `trainkit train`, for your own model."""

import logging
import socket
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from trainkit.comm import Meter
from trainkit.config.sections.distributed import SequenceParallelConfig
from trainkit.errors import UserError
from trainkit.parallel.activation_checkpoint import checkpointed, offloading_activations
from trainkit.parallel.activation_comm import ActivationComm
from trainkit.parallel.external.gradients import SequenceGradients
from trainkit.parallel.external.sdpa import Interception, SequenceParallelSDPA
from trainkit.parallel.sequence.partition import KeyRanges, SequencePartition, Work, imbalance, split
from trainkit.parallel.timing import time_on
from trainkit.seeds import derive_seed

logger = logging.getLogger(__name__)

Layer = Callable[[Any], Any]

# For `dynamic`, which cannot see the model: the cost of a token's projections, in query-key pairs, at a
# hidden size of 1,024.
_TOKEN_COST = 6 * 1024


@dataclass(frozen=True, eq=False)
class SequenceChunk:
    """A rank's tokens. `positions` are their indices in the full sequence, ascending but not always adjacent.

    `overlap` holds the positions whose keys it fetches under `point_to_point`, and is otherwise empty.
    """

    id: int
    rank: int
    positions: Tensor
    overlap: Tensor


class SequenceParallelism:
    """Shards a sequence across the ranks of `group`, or of torch's default group if it is None.

    `attention` is your layer, or an entire model: any function of a chunk's input that attends through
    `scaled_dot_product_attention` or `nn.MultiheadAttention`. All ranks must make the same calls to
    `split_sequence`, `forward_chunk` and `synchronize_gradients`.
    """

    def __init__(
        self,
        config: SequenceParallelConfig,
        rank: int,
        world_size: int,
        group: distributed.ProcessGroup | None = None,
        attention: Layer | None = None,
    ) -> None:
        if not isinstance(config, SequenceParallelConfig):
            raise UserError(f"config must be a SequenceParallelConfig, not {type(config).__name__}")
        if not 0 <= rank < world_size:
            raise UserError(f"rank {rank} is not among {world_size} rank(s), which count from 0")
        if (
            config.group_size
            and config.communication_pattern == "hierarchical"
            and world_size % config.group_size
        ):
            raise UserError(f"group_size ({config.group_size}) must divide world_size ({world_size})")
        for warning in config.warnings() if rank == 0 else ():
            logger.warning("%s %s", warning.key, warning.message)
        self.config, self.rank, self.world_size, self.attention = config, rank, world_size, attention
        self._group = group
        self._meter = Meter()
        self._gradients = SequenceGradients()
        self._partition_changed = False
        self._connection: tuple[ActivationComm, int] | None = None
        self._partition: SequencePartition | None = None
        self._chunks: list[SequenceChunk] = []
        self._memory: dict[int, dict[str, int]] = {}

    def split_sequence(
        self, length: int, *, documents: Sequence[int] | None = None, causal: bool = True, window: int = 0
    ) -> list[SequenceChunk]:
        """Return one chunk for each rank. They are valid until the next call, and need no communication.

        `documents` are the lengths of packed sequences, which then cannot attend to each other. `window` is a
        sliding window: tokens see only those nearer than that. `causal` only tells the strategy what load to
        expect.
        """
        lengths = np.array([length] if documents is None else documents)
        if (
            lengths.dtype.kind not in "iu"
            or lengths.ndim != 1
            or lengths.sum() != length
            or lengths.min() < 1
        ):
            raise UserError(
                "length must be a positive whole number, and `documents` such numbers that add up to it"
            )
        has_halo, overlap = self.config.communication_pattern == "point_to_point", self.config.overlap_size
        if window < 0 or (has_halo and window > overlap):
            raise UserError(
                f"window is {window}: it must be 0 or more, and fit any halo (overlap_size: {overlap})"
            )
        key_ranges = KeyRanges(lengths.astype(np.int64), causal, window)
        shards = split(Work(key_ranges, _TOKEN_COST), self.world_size, self.config)
        partition = SequencePartition(key_ranges, shards, shards)
        self._partition_changed |= self._partition is not None and not partition.is_like(self._partition)
        self._partition = partition
        halos = self._partition.with_halos(overlap) if has_halo else shards
        self._chunks = [
            SequenceChunk(rank, rank, torch.tensor(local), torch.tensor(np.setdiff1d(halo, local)))
            for rank, (local, halo) in enumerate(zip(shards, halos, strict=True))
        ]
        return list(self._chunks)

    @property
    def local_chunks(self) -> list[SequenceChunk]:
        """This rank's chunks of the latest split."""
        return [chunk for chunk in self._chunks if chunk.rank == self.rank]

    def get_chunk(self, id: int) -> SequenceChunk | None:
        """Any rank's chunk of the latest split, or None if it has no such chunk."""
        return next((chunk for chunk in self._chunks if chunk.id == id), None)

    def forward_chunk(
        self, id: int, input: Any, attention_mask: Tensor | None = None, *, attention: Layer | None = None
    ) -> Any:
        """Call `attention`, by default the constructor's, on this rank's chunk, as if it saw all chunks.

        `attention_mask` covers the full sequence: [batch, keys], [queries, keys], or [batch, heads, queries,
        keys]. True or 1 means visible, and floats are added to the scores.
        """
        if self._partition_changed and torch._C._current_graph_task_id() != -1:
            raise UserError(
                "activation checkpointing runs forward_chunk again, and split_sequence may have changed the"
                " split since; use memory_optimization: high instead, or one SequenceParallelism per split"
            )
        if (owner := self._check_chunk(id).rank) != self.rank:
            raise UserError(f"chunk {id} belongs to rank {owner}; rank {self.rank} runs its local_chunks")
        if (layer := self.attention if attention is None else attention) is None:
            raise UserError("there is no layer to run; pass attention=your_layer here, or to the constructor")
        assert self._partition
        run: Layer = partial(self._run, layer, self._partition, attention_mask)
        with offloading_activations(
            self.config, torch.accelerator.current_accelerator() or torch.device("cpu")
        ):
            return (checkpointed(run) if self.config.recomputes == "block" else run)(input)

    def synchronize_gradients(
        self, gradients: Mapping[str, Tensor | None], *, last: bool | None = None
    ) -> Mapping[str, Tensor | None]:
        """All-reduce (sum) the gradients in place, and return them. Does nothing with `sync_gradients` off.

        With gradient accumulation, call it after each micro-batch and say which is the `last`. After that one
        they are the step's sums, whether `sync_gradients` is on or off.
        """
        if not isinstance(gradients, Mapping) or any(
            each is not None and (not isinstance(each, Tensor) or each.requires_grad)
            for each in gradients.values()
        ):
            raise UserError(
                "pass gradients by name, as in {name: p.grad for name, p in model.named_parameters()}"
            )
        if self.world_size == 1 or not (self.config.sync_gradients or last):
            return gradients
        present = {name: each for name in sorted(gradients) if (each := gradients[name]) is not None}
        comm = self._connect(next(iter(present.values()), torch.empty(0)).device)[0]
        self._gradients.all_reduce(present, comm, last)
        return gradients

    def update_memory_usage(self, id: int, bytes: int) -> None:
        """Record the memory that you measured for a chunk. `get_statistics` gives the latest and the peak."""
        self._check_chunk(id)
        if bytes < 0:
            raise UserError(f"a chunk cannot use {bytes} bytes")
        before = self._memory.get(id, {}).get("peak_bytes", 0)
        self._memory[id] = {"current_bytes": bytes, "peak_bytes": max(before, bytes)}

    def get_statistics(self) -> dict[str, Any]:
        """All ranks' tokens and attention pairs before any mask, and this rank's total traffic and times."""
        self._meter.timer.collect(wait=True)
        tokens = [len(chunk.positions) for chunk in self._chunks]
        pairs = self._partition.pairs() if self._partition else []
        unmeasured = {"current_bytes": 0, "peak_bytes": 0}
        return {
            "chunks": len(self._chunks),
            "tokens": tokens,
            "attention_pairs": pairs,
            "token_imbalance": imbalance(tokens),
            "pair_imbalance": imbalance(pairs),
            "bytes_sent": round(self._meter.bytes_sent),
            "seconds_computing": self._meter.seconds_attending,
            "seconds_exchanging": self._meter.seconds_waiting,
            "memory": {chunk.id: dict(self._memory.get(chunk.id, unmeasured)) for chunk in self._chunks},
        }

    def _check_chunk(self, id: int) -> SequenceChunk:
        if (chunk := self.get_chunk(id)) is None:
            raise UserError(f"there is no chunk {id}; split_sequence() has made {len(self._chunks)}")
        return chunk

    def _connect(self, device: torch.device) -> tuple[ActivationComm, int]:
        """The communicator, made on first use, and the smallest number of ranks on one host."""
        if self._connection is None:
            time_on(device, self._meter)
            comm = ActivationComm(self._checked_group() if self.world_size > 1 else None, self._meter, device)
            self._connection = comm, min(Counter(comm.numbers(derive_seed(socket.gethostname()))).values())
        return self._connection

    def _checked_group(self) -> Any:
        if not distributed.is_initialized():
            raise UserError(
                "several ranks need a process group; call torch.distributed.init_process_group first"
            )
        group: Any = self._group or distributed.group.WORLD
        if group == distributed.GroupMember.NON_GROUP_MEMBER:
            raise UserError("this process is not in `group`")
        if (group.rank(), group.size()) != (self.rank, self.world_size):
            actual = f"this process is rank {group.rank()} of {group.size()} in the group"
            raise UserError(f"rank {self.rank} of {self.world_size} was given, but {actual}")
        return group

    def _run(self, layer: Layer, partition: SequencePartition, mask: Tensor | None, input: Any) -> Any:
        sdpa = SequenceParallelSDPA(self.config, partition, self.rank, mask, self._connect)
        with Interception(sdpa):
            output = layer(input)
        if sdpa.used is None:
            raise UserError(
                "the layer called neither scaled_dot_product_attention nor nn.MultiheadAttention,"
                " so it saw this rank's tokens alone"
            )
        if partition is self._partition:
            self._partition = sdpa.used  # Whether it is causal is now known.
        return output
