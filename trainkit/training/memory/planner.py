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

from trainkit.records import Batch, BatchSlice, token_counts
from trainkit.resources import LARGEST_IN_HEAP_BYTES, memory_bytes, return_free_pages
from trainkit.training.memory.activations import Lengths
from trainkit.training.memory.footprint import Footprint
from trainkit.training.progress import PassLimit

# The memory that a rank may use on its device.


_MIB = 2**20
# What the first steps add beside tensors: modules that load late, and the matrix libraries' buffers.
_LATER_BYTES = 64 * _MIB


@dataclass(frozen=True)
class MemoryBudget:
    """`limit` includes the `runtime`: Python, torch and the data on the CPU, and workspaces on a GPU.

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
        free, total = _host_bytes(node_ranks) if device.type == "cpu" else _device_bytes(device)
        return cls(held + free, runtime, total)


def _host_bytes(ranks: int) -> tuple[int, int]:
    host, (limit, free) = psutil.virtual_memory(), memory_bytes()
    return int(min(host.available, free)) // ranks, int(min(host.total, limit)) // ranks


def _device_bytes(device: torch.device) -> tuple[int, int]:
    if device.type == "mps":
        total = torch.mps.recommended_max_memory()
        return min(total - torch.mps.driver_allocated_memory(), psutil.virtual_memory().available), total
    free, total = torch.accelerator.get_memory_info(device)
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return free + cached, total


# What is left unplanned: a share of all memory, and a share of the activations, which are only estimated.
SPARE = 0.03
_ESTIMATE_ERROR = 0.15
_RUNGS_IN_A_DOUBLING = 4
# Measured with glibc, as a share of the activations.
_HEAP_HOLES = 0.4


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
    """`room` is what activations are planned to stay within.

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
        """Whether they need no plan. It is far quicker than making one."""
        return 2 * max(map(self._bound, batches)) <= min(self.room, self.pass_limit.bytes)

    def is_tight(self, plan: StepPlan) -> bool:
        """Whether the CPU's heap must hand freed tensors back, which costs time, to stay within the room."""
        return (
            bool(plan.checkpointed or self.footprint.recipe.training.use_ckpting)
            or 2 * plan.bytes > self.room
        )

    def heap_bytes(self, plan: StepPlan) -> int:
        """The holes between tensors in the CPU's heap, while that keeps what is freed."""
        training, grid = self.footprint.recipe.training, self.footprint.splits.grid
        if self.footprint.device.type != "cpu" or self.is_tight(plan) or training.shards(grid.holders) > 1:
            return 0
        stack, row = self.footprint.model.architecture.decoder, plan.largest.tokens * 4 / grid.sequence
        in_heap = [row * width < LARGEST_IN_HEAP_BYTES for width in (stack.hidden_size, stack.transformer_ff)]
        return round(_HEAP_HOLES * plan.bytes * fmean(in_heap))

    def plan(self, batches: Sequence[Batch]) -> StepPlan:
        """For a rank's micro-batches of one step."""
        whole = list(map(lengths_of, batches))
        slices = [[BatchSlice(each, 0, len(each.target_lengths))] for each in batches]
        passes, needs = whole, [self.footprint.pass_bytes(each, len(batches)) for each in whole]
        if self._may_divide and max(each.min() for each in needs) > self.pass_limit.bytes:
            slices = self._divided(batches, len(batches) + 1)
            passes = [
                own[each.start : each.stop] for own, cut in zip(whole, slices, strict=True) for each in cut
            ]
            needs = [self.footprint.pass_bytes(each, len(passes)) for each in passes]
        most = np.max(needs, axis=0)
        checkpointed = int(np.argmax(most <= max(self.room, most.min())))
        largest = passes[int(np.argmax([each[checkpointed] for each in needs]))]
        return StepPlan(slices, checkpointed, largest, float(most[checkpointed]))

    def for_scoring(self, batch: Batch) -> list[Batch]:
        """A validation batch, in parts that fit."""
        return [each.batch for each in self._cut(batch, self.footprint.activations[0].scoring)]

    def smaller_than(self, plan: StepPlan, batches: Sequence[Batch]) -> "MemoryPlanner | None":
        """For a plan that the device could not hold. None if there is nothing left to give up."""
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
        training, grid = self.footprint.recipe.training, self.footprint.splits.grid
        # A sequence split seeds masks by each rank's share of the tokens, which passes would change.
        drops = any(
            [
                *training.dropout,
                *training.attention_dropout,
                training.lora_dropout,
                training.activation_dropout,
            ]
        )
        holds_all_passes = grid.pipeline > 1 and training.pipeline_schedule == "gpipe"
        return not (holds_all_passes or (grid.sequence > 1 and drops))

    def _divided(self, batches: Sequence[Batch], passes: int) -> list[list[BatchSlice]]:
        """If the step has that many `passes`. In a pipeline each one makes the others cost more."""
        slices = [
            self._cut(each, lambda own: self.footprint.pass_bytes(own, passes).min()) for each in batches
        ]
        count = sum(map(len, slices))
        return (
            self._divided(batches, count)
            if count > passes and self.footprint.splits.grid.pipeline > 1
            else slices
        )

    def _cut(self, batch: Batch, cost: Callable[[Lengths], float]) -> list[BatchSlice]:
        """Each pass takes as many sequences as fit, and at least one."""
        lengths, cuts = lengths_of(batch), [0]
        while cuts[-1] < len(lengths.target):
            cuts.append(cuts[-1] + self._fitting(lengths[cuts[-1] :], cost))
        return [BatchSlice(batch, *each) for each in pairwise(cuts)]

    def _fitting(self, lengths: Lengths, cost: Callable[[Lengths], float]) -> int:
        count = len(lengths.target)
        # Where one sequence is over the limit already, those that add next to nothing may join it.
        limit = max(self.pass_limit.bytes, 1.02 * cost(lengths[:1]))
        if cost(lengths) <= limit:
            return count
        return 1 + bisect_right(range(2, count), limit, key=lambda size: cost(lengths[:size]))


def lengths_of(batch: Batch) -> Lengths:
    return Lengths(batch.source_lengths, batch.target_lengths, token_counts(batch, "supervised"))
