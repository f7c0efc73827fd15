"""Applies a function of whole matrices to their parts. One rank computes it for each matrix."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, distributed

from trainkit.comm import Meter
from trainkit.optim.muon import FullMatrices

_ITEMSIZE = 4


@dataclass(frozen=True)
class Axis:
    """Ranks that each hold a copy of a matrix, or else a run along the `dimension` that its name gives."""

    rank: int
    size: int
    dimension: Callable[[str], int | None] | None = None
    group: Any = None
    meter: Meter = field(default_factory=Meter)

    @classmethod
    def of(cls, group: Any, meter: Meter, dimension: Callable[[str], int | None] | None = None) -> "Axis":
        return cls(group.rank(), group.size(), dimension, group, meter)

    def along(self, name: str) -> int:
        dimension = self.dimension(name) if self.dimension else None
        assert dimension is not None
        return dimension

    def run_length(self, name: str, shape: Sequence[int]) -> int:
        """That of a full run. The last runs may be shorter, or empty."""
        return -(-shape[self.along(name)] // self.size)

    def local_shape(self, name: str, shape: Sequence[int]) -> list[int]:
        own = list(shape)
        if self.dimension:
            along, full = self.along(name), self.run_length(name, shape)
            own[along] = min(full, max(0, shape[along] - self.rank * full))
        return own

    def sent_size(self, name: str, shape: Sequence[int]) -> int:
        """The values of a copy, or of a full run."""
        return (
            self.run_length(name, shape) * shape[1 - self.along(name)] if self.dimension else math.prod(shape)
        )


def by_rows(_name: str) -> int:
    return 0


@dataclass(frozen=True)
class ShardedMatrices(FullMatrices):
    """`shapes` are those of the wholes. `axes` are in the order in which parts are joined to make them.

    A round has a matrix for each rank, and is dealt out along one axis after the other. Copies take their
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
            return super().apply(function, parts)
        axis, rest, names = self.axes[0], replace(self, axes=self.axes[1:]), list(parts)
        shares = [names[rank :: axis.size] for rank in range(axis.size)]
        if axis.dimension is None:
            rest.apply(function, {name: parts[name] for name in shares[axis.rank]})
            return _share_copies(axis, shares, parts)
        swap = _Swap(axis, shares, {name: rest.local_shape(name) for name in names}, parts)
        joined = swap.join()
        rest.apply(function, joined)
        return swap.hand_back(joined)

    def local_shape(self, name: str) -> Sequence[int]:
        shape = self.shapes[name]
        for axis in reversed(self.axes):
            shape = axis.local_shape(name, shape)
        return shape

    def sent_bytes(self, names: Iterable[str]) -> int:
        """What this rank sends to apply a function to all of these, in fp32."""
        return _ITEMSIZE * sum(map(self._sent_values, self.rounds(names)))

    def _sent_values(self, names: list[str]) -> int:
        if not self.axes:
            return 0
        axis, rest = self.axes[0], replace(self, axes=self.axes[1:])
        sizes, own = (
            [axis.sent_size(name, rest.local_shape(name)) for name in names],
            slice(axis.rank, None, axis.size),
        )
        to_owners = sum(sizes) - sum(sizes[own]) if axis.dimension else 0
        return to_owners + rest._sent_values(names[own]) + sum(sizes[own]) * (axis.size - 1)


def _share_copies(axis: Axis, shares: Sequence[Sequence[str]], copies: Mapping[str, Tensor]) -> None:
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


@dataclass(frozen=True)
class _Swap:
    """Trades each rank's runs of all matrices for all runs of its share of them, and back.

    `shapes` are those of the joined matrices. A run travels with its cut dimension first, at full length.
    """

    axis: Axis
    shares: Sequence[Sequence[str]]
    shapes: Mapping[str, Sequence[int]]
    parts: Mapping[str, Tensor]

    def join(self) -> dict[str, Tensor]:
        own, runs = (
            self.shares[self.axis.rank],
            [self._packed(name, self.parts[name], 1) for name in self._all],
        )
        received = self._traded(torch.cat(runs, dim=1), self._share_sizes, self._local_sizes)
        packed = (
            received.view(self.axis.size, self._local_sizes[0]).split(self._sizes(own), dim=1) if own else ()
        )
        return {
            name: self._unpacked(name, each, self.shapes[name])
            for name, each in zip(own, packed, strict=True)
        }

    def hand_back(self, joined: Mapping[str, Tensor]) -> None:
        runs = [self._packed(name, each, self.axis.size) for name, each in joined.items()]
        sent = torch.cat(runs, dim=1) if runs else self.parts[self._all[0]].new_empty(0)
        received = self._traded(sent, self._local_sizes, self._share_sizes)
        for name, packed in zip(self._all, received.split(self._sizes(self._all)), strict=True):
            self.parts[name].copy_(self._unpacked(name, packed, self.parts[name].shape))

    @property
    def _all(self) -> list[str]:
        return [name for share in self.shares for name in share]

    @property
    def _share_sizes(self) -> list[int]:
        return [sum(self._sizes(share)) for share in self.shares]

    @property
    def _local_sizes(self) -> list[int]:
        return [sum(self._sizes(self.shares[self.axis.rank]))] * self.axis.size

    def _sizes(self, names: Sequence[str]) -> list[int]:
        return [self.axis.sent_size(name, self.shapes[name]) for name in names]

    def _packed(self, name: str, matrix: Tensor, runs: int) -> Tensor:
        """[rows, columns] -> [runs, the values of a full run]"""
        turned, length = (
            matrix.movedim(self.axis.along(name), 0),
            self.axis.run_length(name, self.shapes[name]),
        )
        return torch.cat([turned, turned.new_zeros(runs * length - len(turned), turned.shape[1])]).view(
            runs, -1
        )

    def _unpacked(self, name: str, packed: Tensor, shape: Sequence[int]) -> Tensor:
        along = self.axis.along(name)
        return packed.reshape(-1, shape[1 - along])[: shape[along]].movedim(0, along).contiguous()

    def _traded(self, sent: Tensor, to_each: list[int], from_each: list[int]) -> Tensor:
        axis, received = self.axis, sent.new_empty(sum(from_each))
        axis.meter.bytes_sent += (sum(to_each) - to_each[axis.rank]) * sent.itemsize
        with axis.meter.waiting():
            distributed.all_to_all_single(received, sent.view(-1), from_each, to_each, group=axis.group)
        return received
