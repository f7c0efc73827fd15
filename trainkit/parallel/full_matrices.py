"""Applies a function of full matrices, such as Muon's, to their shards. One rank computes each result."""

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, distributed

from trainkit.comm import Meter
from trainkit.optim.muon import FullMatrices

_ITEMSIZE = 4


@dataclass(frozen=True)
class Axis:
    """Ranks that each hold a copy of a matrix, or else a shard along the `dimension` that its name gives."""

    rank: int
    size: int
    dimension: Callable[[str], int | None] | None = None
    group: Any = None
    meter: Meter = field(default_factory=Meter)

    @classmethod
    def of(cls, group: Any, meter: Meter, dimension: Callable[[str], int | None] | None = None) -> "Axis":
        return cls(group.rank(), group.size(), dimension, group, meter)

    def shards(self, name: str) -> bool:
        """False where each rank has a copy, as tensor-parallel ranks have of one of LoRA's two matrices."""
        return self.dimension is not None and self.dimension(name) is not None

    def along(self, name: str) -> int:
        dimension = self.dimension(name) if self.dimension else None
        assert dimension is not None
        return dimension

    def shard_length(self, name: str, shape: Sequence[int]) -> int:
        """That of a full-size shard. The last shards may be shorter, or empty."""
        return -(-shape[self.along(name)] // self.size)

    def local_shape(self, name: str, shape: Sequence[int]) -> list[int]:
        local = list(shape)
        if self.shards(name):
            along, full = self.along(name), self.shard_length(name, shape)
            local[along] = min(full, max(0, shape[along] - self.rank * full))
        return local

    def sent_size(self, name: str, shape: Sequence[int]) -> int:
        """The elements of a copy, or of a full-size shard."""
        if not self.shards(name):
            return math.prod(shape)
        return self.shard_length(name, shape) * shape[1 - self.along(name)]


def by_rows(_name: str) -> int:
    return 0


@dataclass(frozen=True)
class ShardedMatrices(FullMatrices):
    """`shapes` are those of the full matrices. `axes` are in the order in which shards are gathered.

    A round has a matrix for each rank, and is distributed along one axis after the other. Replicas take their
    result from one rank, so they stay equal even on processors that round differently.
    """

    shapes: Mapping[str, Sequence[int]]
    axes: Sequence[Axis]

    def rounds(self, names: Iterable[str]) -> list[list[str]]:
        """Matrices of like size go together, so that no rank waits long."""
        ordered = sorted(names, key=lambda name: (-math.prod(self.shapes[name]), name))
        ranks = math.prod(axis.size for axis in self.axes)
        return [ordered[first : first + ranks] for first in range(0, len(ordered), ranks)]

    def apply(self, function: Callable[[Tensor], Tensor], parts: Mapping[str, Tensor]) -> None:
        if not (self.axes and parts):
            super().apply(function, parts)
            return
        axis, rest, names = self.axes[0], replace(self, axes=self.axes[1:]), list(parts)
        shares = [names[rank :: axis.size] for rank in range(axis.size)]
        copied = [[name for name in share if not axis.shards(name)] for share in shares]
        sharded = [[name for name in share if axis.shards(name)] for share in shares]
        if any(copied):
            rest.apply(function, {name: parts[name] for name in copied[axis.rank]})
            _broadcast_results(axis, copied, parts)
        if any(sharded):
            _apply_gathered(axis, sharded, parts, rest, function)

    def local_shape(self, name: str) -> Sequence[int]:
        shape = self.shapes[name]
        for axis in reversed(self.axes):
            shape = axis.local_shape(name, shape)
        return shape

    def sent_bytes(self, names: Iterable[str]) -> int:
        """What this rank sends to apply a function to all of these, in fp32."""
        return _ITEMSIZE * sum(map(self._sent_elements, self.rounds(names)))

    def _sent_elements(self, names: list[str]) -> int:
        if not self.axes:
            return 0
        axis, rest = self.axes[0], replace(self, axes=self.axes[1:])
        sizes = [axis.sent_size(name, rest.local_shape(name)) for name in names]
        local = slice(axis.rank, None, axis.size)
        of_shards = [size * axis.shards(name) for name, size in zip(names, sizes, strict=True)]
        to_owners = sum(of_shards) - sum(of_shards[local])
        return to_owners + rest._sent_elements(names[local]) + sum(sizes[local]) * (axis.size - 1)


@dataclass(frozen=True)
class DenseAndExpertMatrices(FullMatrices):
    """Under expert parallelism other ranks hold the matrices `of_experts`, so no round has both kinds."""

    dense: ShardedMatrices
    experts: ShardedMatrices
    of_experts: Container[str]

    def rounds(self, names: Iterable[str]) -> list[list[str]]:
        return [each for matrices, own in self._by_kind(names) for each in matrices.rounds(own)]

    def apply(self, function: Callable[[Tensor], Tensor], parts: Mapping[str, Tensor]) -> None:
        for matrices, own in self._by_kind(parts):
            matrices.apply(function, {name: parts[name] for name in own})

    def sent_bytes(self, names: Iterable[str]) -> int:
        return sum(matrices.sent_bytes(own) for matrices, own in self._by_kind(names))

    def _by_kind(self, names: Iterable[str]) -> list[tuple[ShardedMatrices, list[str]]]:
        kinds: list[tuple[ShardedMatrices, list[str]]] = [(self.dense, []), (self.experts, [])]
        for name in names:
            kinds[name in self.of_experts][1].append(name)
        return kinds


def _broadcast_results(axis: Axis, shares: Sequence[Sequence[str]], copies: Mapping[str, Tensor]) -> None:
    axis.meter.bytes_sent += sum(copies[name].nbytes for name in shares[axis.rank]) * (axis.size - 1)
    with axis.meter.waiting():
        pending = [
            distributed.broadcast(copies[name], group=axis.group, group_src=owner, async_op=True)
            for owner, names in enumerate(shares)
            for name in names
            if copies[name].numel()
        ]
        for each in pending:
            each.wait()


def _apply_gathered(
    axis: Axis,
    shares: Sequence[Sequence[str]],
    parts: Mapping[str, Tensor],
    rest: ShardedMatrices,
    function: Callable[[Tensor], Tensor],
) -> None:
    """An all-to-all gives each rank all shards of its share of the matrices. Another returns the results."""
    names, local = [name for share in shares for name in share], shares[axis.rank]
    shapes = {name: rest.local_shape(name) for name in names}
    sizes = {name: axis.sent_size(name, shapes[name]) for name in names}
    share_sizes = [sum(sizes[name] for name in share) for share in shares]
    local_sizes = [share_sizes[axis.rank]] * axis.size

    def pack(name: str, matrix: Tensor, count: int) -> Tensor:
        """[rows, columns] -> [count, elements]: shards padded to full size, the sharded dimension first."""
        turned, length = matrix.movedim(axis.along(name), 0), axis.shard_length(name, shapes[name])
        padding = turned.new_zeros(count * length - len(turned), turned.shape[1])
        return torch.cat([turned, padding]).view(count, -1)

    def unpack(name: str, packed: Tensor, shape: Sequence[int]) -> Tensor:
        along = axis.along(name)
        return packed.reshape(-1, shape[1 - along])[: shape[along]].movedim(0, along).contiguous()

    def all_to_all(packed: list[Tensor], to_each: list[int], from_each: list[int]) -> Tensor:
        sent = torch.cat(packed, dim=1) if packed else parts[names[0]].new_empty(0)
        received = sent.new_empty(sum(from_each))
        axis.meter.bytes_sent += (sum(to_each) - to_each[axis.rank]) * sent.itemsize
        with axis.meter.waiting():
            distributed.all_to_all_single(received, sent.view(-1), from_each, to_each, group=axis.group)
        return received

    received = all_to_all([pack(name, parts[name], 1) for name in names], share_sizes, local_sizes)
    pieces = (
        received.view(axis.size, local_sizes[0]).split([sizes[name] for name in local], dim=1)
        if local
        else ()
    )
    gathered = {name: unpack(name, each, shapes[name]) for name, each in zip(local, pieces, strict=True)}
    del received, pieces
    rest.apply(function, gathered)
    received = all_to_all([pack(name, gathered[name], axis.size) for name in local], local_sizes, share_sizes)
    for name, each in zip(names, received.split(list(sizes.values())), strict=True):
        parts[name].copy_(unpack(name, each, parts[name].shape))
