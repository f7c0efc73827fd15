"""Fits each step into a rank's memory: by activation checkpointing, and then by several passes."""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean

import numpy as np
import psutil
import torch

from trainkit.kernels.device import device_bytes
from trainkit.records import Batch, BatchSlice, token_counts
from trainkit.resources import LARGEST_IN_HEAP_BYTES, memory_bytes, return_free_pages
from trainkit.training.memory.activations import Lengths
from trainkit.training.memory.footprint import Footprint
from trainkit.training.progress import PassLimit

_MIB = 2**20
# What the first steps add beside tensors: modules that load late, and the matrix libraries' buffers.
_LATER_BYTES = 64 * _MIB
# What is left unplanned: a share of all memory, and a share of the activations, which are only estimated.
SPARE = 0.03
_ESTIMATE_ERROR = 0.15
_RUNGS_IN_A_DOUBLING = 4
# Measured with glibc, as a share of the activations.
_HEAP_HOLES = 0.4


@dataclass(frozen=True)
class MemoryBudget:
    """The memory that a rank may use on its device.

    `limit` includes the `runtime`: Python, torch and the data on the CPU, and workspaces on a GPU.
    `capacity` is the limit on an idle machine. Unlike `limit`, it is the same at each start.
    """

    limit: int
    runtime: int
    capacity: int

    @classmethod
    def of(cls, device: torch.device, memory_limit: int | None, node_ranks: int) -> "MemoryBudget":
        """The `node_ranks` share the host's memory, and have an accelerator each."""
        if device.type == "cpu":
            return_free_pages()
        held = psutil.Process().memory_info().rss if device.type == "cpu" else 0
        runtime = -(-held // (16 * _MIB)) * 16 * _MIB + _LATER_BYTES
        if memory_limit:
            return cls(memory_limit, runtime, memory_limit)
        free, total = _host_bytes(node_ranks) if device.type == "cpu" else device_bytes(device)
        return cls(held + free, runtime, total)


def _host_bytes(ranks: int) -> tuple[int, int]:
    host, (limit, free) = psutil.virtual_memory(), memory_bytes()
    return int(min(host.available, free)) // ranks, int(min(host.total, limit)) // ranks


@dataclass(frozen=True)
class StepPlan:
    """Each micro-batch's passes, and how many of a rank's blocks are checkpointed, from its first on.

    `largest` is the pass that needs most, and `bytes` what that adds to the state.
    """

    slices: list[list[BatchSlice]]
    checkpointed: int
    largest: Lengths
    bytes: float

    @property
    def passes(self) -> int:
        return sum(map(len, self.slices))


@dataclass(frozen=True)
class MemoryPlanner:
    """Plans steps so that their activations stay within `room` bytes.

    Checkpointing changes no bit, so it follows the room of each start. Passes change the order of sums, so
    they follow `pass_limit`, which a run keeps.
    """

    footprint: Footprint
    memory: MemoryBudget
    room: float
    pass_limit: PassLimit
    _bounds: dict[tuple[int, ...], float] = field(default_factory=dict)

    @classmethod
    def within(
        cls, footprint: Footprint, memory: MemoryBudget, earlier: PassLimit | None = None
    ) -> "MemoryPlanner":
        state = footprint.state_bytes
        room = max(1, (memory.limit * (1 - SPARE) - memory.runtime - state) / (1 + _ESTIMATE_ERROR))
        # Coarse steps, so that two starts agree though free memory is never quite the same.
        rung = int(2 ** (math.floor(math.log2(room) * _RUNGS_IN_A_DOUBLING) / _RUNGS_IN_A_DOUBLING))
        planner = cls(footprint, memory, room, PassLimit(rung, memory.capacity, state))
        is_same_machine = earlier and (earlier.capacity, earlier.state) == (memory.capacity, state)
        if earlier and is_same_machine and earlier.bytes <= planner.free:
            return replace(planner, pass_limit=earlier)
        return planner

    @property
    def free(self) -> int:
        """All that the limit leaves for activations. A pass that needs more cannot run."""
        return self.memory.limit - self.memory.runtime - self.footprint.state_bytes

    def has_ample_room(self, batches: Sequence[Batch]) -> bool:
        """Whether the batches need no plan. This is far faster than making one."""
        return 2 * max(map(self._bound, batches)) <= min(self.room, self.pass_limit.bytes)

    def is_tight(self, plan: StepPlan) -> bool:
        """Whether the CPU's heap must return freed memory to the system, which costs time, to fit."""
        return (
            bool(plan.checkpointed or self.footprint.recipe.training.use_ckpting)
            or 2 * plan.bytes > self.room
        )

    def heap_bytes(self, plan: StepPlan) -> int:
        """The fragmentation of the CPU's heap, while that keeps what is freed."""
        training, dims = self.footprint.recipe.training, self.footprint.dims
        if self.footprint.device.type != "cpu" or self.is_tight(plan) or training.shards(dims.holders) > 1:
            return 0
        if training.backend == "transformers":
            return 0
        stack, row = self.footprint.model.architecture.decoder, plan.largest.tokens * 4 / dims.sequence
        in_heap = [row * width < LARGEST_IN_HEAP_BYTES for width in (stack.hidden_size, stack.transformer_ff)]
        return round(_HEAP_HOLES * plan.bytes * fmean(in_heap))

    def plan(self, batches: Sequence[Batch]) -> StepPlan:
        """The plan for a rank's micro-batches of one step."""
        full = list(map(_lengths_of, batches))
        slices = [[BatchSlice(each, 0, len(each.target_lengths))] for each in batches]
        passes, needs = full, [self.footprint.pass_bytes(each, len(batches)) for each in full]
        if self._may_divide and max(each.min() for each in needs) > self.pass_limit.bytes:
            slices = self._divided(batches, len(batches) + 1)
            passes = [
                lengths[each.start : each.stop]
                for lengths, parts in zip(full, slices, strict=True)
                for each in parts
            ]
            needs = [self.footprint.pass_bytes(each, len(passes)) for each in passes]
        most = np.max(needs, axis=0)
        checkpointed = int(np.argmax(most <= max(self.room, most.min())))
        largest = passes[int(np.argmax([each[checkpointed] for each in needs]))]
        return StepPlan(slices, checkpointed, largest, float(most[checkpointed]))

    def for_scoring(self, batch: Batch) -> list[Batch]:
        """A validation batch, in parts that fit."""
        return [each.batch for each in self._slice(batch, self.footprint.activations[0].scoring)]

    def smaller_than(self, plan: StepPlan, batches: Sequence[Batch]) -> "MemoryPlanner | None":
        """A stricter planner, after `plan` ran out of memory. None if no plan would be smaller."""
        limit = replace(self.pass_limit, bytes=min(self.pass_limit.bytes, int(plan.bytes * 0.6)))
        planner = replace(self, room=min(self.room, plan.bytes * 0.6), pass_limit=limit)
        smaller = planner.plan(batches)
        return planner if smaller.passes > plan.passes or smaller.bytes < plan.bytes else None

    def _bound(self, batch: Batch) -> float:
        """The need of a micro-batch whose tokens and longest sequence are rounded up to powers of two."""
        sides = [each for each in (batch.source_lengths, batch.target_lengths) if each is not None]
        sizes = max(int(each.sum()) for each in sides), max(int(each.max()) for each in sides)
        key = tuple(2 ** each.bit_length() for each in sizes)
        if key not in self._bounds:
            full = np.full(key[0] // key[1], key[1])
            lengths = Lengths(None if batch.source is None else full, full, full)
            self._bounds[key] = self.footprint.pass_bytes(lengths, max(2, self.footprint.micro_batches))[0]
        return self._bounds[key]

    @property
    def _may_divide(self) -> bool:
        training, dims = self.footprint.recipe.training, self.footprint.dims
        # Sequence parallelism seeds dropout by each rank's share of the tokens, which passes would change.
        rates = *training.dropout, *training.attention_dropout, training.lora_dropout
        drops = any(rates) or training.activation_dropout or training.embedding_dropout
        if training.backend == "transformers":
            return not (drops or self.footprint.draws_by_shape)
        holds_all_passes = dims.pipeline > 1 and training.pipeline_schedule == "gpipe"
        return not (holds_all_passes or (dims.sequence > 1 and drops))

    def _divided(self, batches: Sequence[Batch], passes: int) -> list[list[BatchSlice]]:
        """Slices for a step of that many `passes`. In a pipeline each one makes the others cost more."""
        slices = [
            self._slice(each, lambda part: self.footprint.pass_bytes(part, passes).min()) for each in batches
        ]
        count = sum(map(len, slices))
        return (
            self._divided(batches, count) if count > passes and self.footprint.dims.pipeline > 1 else slices
        )

    def _slice(self, batch: Batch, cost: Callable[[Lengths], float]) -> list[BatchSlice]:
        """Each pass takes as many sequences as fit, and at least one group of them."""
        lengths, edges = _lengths_of(batch), [0]
        while edges[-1] < len(lengths.target):
            edges.append(edges[-1] + self._fitting(lengths[edges[-1] :], cost))
        return [BatchSlice(batch, *each) for each in pairwise(edges)]

    def _fitting(self, lengths: Lengths, cost: Callable[[Lengths], float]) -> int:
        count, group = len(lengths.target), lengths.group
        # Where one sequence is over the limit already, those that add next to nothing may join it.
        limit = max(self.pass_limit.bytes, 1.02 * cost(lengths[:group]))
        if cost(lengths) <= limit:
            return count
        sizes = range(2 * group, count, group)
        return group * (1 + bisect_right(sizes, limit, key=lambda size: cost(lengths[:size])))


def _lengths_of(batch: Batch) -> Lengths:
    return Lengths(batch.source_lengths, batch.target_lengths, token_counts(batch, "supervised"), batch.group)
