"""Sequence-parallel attention: ring, all-to-all (Ulysses), tree and halo exchanges behind one function."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainkit.config.sections.distributed import SequenceParallelConfig
from trainkit.kernels.device import to_device
from trainkit.kernels.dropout import Dropout
from trainkit.parallel.activation_comm import ActivationComm, Transfer
from trainkit.parallel.sequence.partition import SequencePartition
from trainkit.parallel.sequence.tiles import (
    AttentionOptions,
    Outcome,
    Tiles,
    finished,
    merge,
    no_result,
    wide,
)
from trainkit.records import Integers

# The two ways for queries and keys to meet: the keys go round a ring, or the queries visit the keys.


class Exchange(Protocol):
    def attend(self, query: Tensor, pairs: Tensor) -> Tensor:
        """The partial result of this rank's queries, over all ranks' keys."""

    def backward(self, query: Tensor, pairs: Tensor, outcome: Outcome) -> tuple[Tensor, Tensor]:
        """The gradients of this rank's `query` and `pairs`."""


def attend_through(exchange: Exchange, query: Tensor, pairs: Tensor) -> Tensor:
    return _Attention.apply(query.contiguous(), pairs.contiguous(), exchange)


class _Attention(torch.autograd.Function):
    """Keeps nothing of other ranks for the backward pass, in which all travels again."""

    @staticmethod
    def forward(context: Any, query: Tensor, pairs: Tensor, exchange: Exchange) -> Tensor:
        output, total = finished(exchange.attend(query, pairs), query.dtype)
        context.save_for_backward(query, pairs, output, total)
        context.exchange = exchange
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        query, pairs, output, total = context.saved_tensors
        for_query, for_pairs = context.exchange.backward(query, pairs, (gradient.contiguous(), output, total))
        return for_query.to(query.dtype), for_pairs.to(pairs.dtype), None


@dataclass(frozen=True)
class Ring:
    """`members` are the ring's ranks on `line`, in the order of `partition`. A ring of one sends nothing."""

    line: ActivationComm
    members: Sequence[int]
    partition: SequencePartition
    rules: AttentionOptions
    overlaps: bool

    def attend(self, query: Tensor, pairs: Tensor) -> Tensor:
        result = no_result(query, pairs)
        for ring, own in self._halves(pairs):
            ring._attend(query, own, result)
        return result

    def backward(self, query: Tensor, pairs: Tensor, outcome: Outcome) -> tuple[Tensor, Tensor]:
        for_query = torch.zeros_like(query, dtype=wide(query))
        for_pairs = [ring._backward(query, own, outcome, for_query) for ring, own in self._halves(pairs)]
        return for_query, torch.cat(for_pairs) if len(for_pairs) > 1 else for_pairs[0]

    def _halves(self, pairs: Tensor) -> list[tuple["Ring", Tensor]]:
        """Half of each rank's keys go round at a time, so that even two ranks never hold all keys."""
        if len(self.members) == 1:
            return [(self, pairs)]
        halves = zip(*(np.array_split(each, 2) for each in self.partition.keys), strict=True)
        rings = (replace(self, partition=replace(self.partition, keys=list(each))) for each in halves)
        return list(zip(rings, pairs.tensor_split(2), strict=True))

    def _attend(self, query: Tensor, pairs: Tensor, result: Tensor) -> None:
        for hop, visiting in self._tour(pairs):
            self._tiles(hop).attend(query, visiting, result)

    def _backward(self, query: Tensor, pairs: Tensor, outcome: Outcome, for_query: Tensor) -> Tensor:
        """The gradient of a rank's keys follows them round the ring, and its last hop brings it home."""
        arriving = None
        for hop, visiting in self._tour(pairs):
            gradient = self._tiles(hop).backward(query, visiting, outcome, for_query)
            if hop == 0:
                at_home = gradient
            else:
                arriving = self._pass_on(gradient.add_(_arrived(arriving)) if arriving else gradient, hop)
        return at_home.add_(_arrived(arriving)) if arriving else at_home

    def _tour(self, pairs: Tensor) -> Iterator[tuple[int, Tensor]]:
        for hop in range(len(self.members) - 1):
            arriving = self._pass_on(pairs, hop)
            yield hop, pairs
            pairs = _arrived(arriving)
        yield len(self.members) - 1, pairs

    def _pass_on(self, rows: Tensor, hop: int) -> Transfer:
        coming = rows.new_empty(len(self.partition.keys[self._behind(hop + 1)]), *rows.shape[1:])
        ahead, behind = (self.members[self._behind(places)] for places in (-1, 1))
        return self.line.trade({ahead: rows}, {behind: coming}, wait=not self.overlaps)

    def _tiles(self, hop: int) -> Tiles:
        return Tiles(
            self.rules, self.partition.queries[self._behind(0)], self.partition.keys[self._behind(hop)]
        )

    def _behind(self, places: int) -> int:
        return (self.members.index(self.line.rank) - places) % len(self.members)


@dataclass(frozen=True)
class Tree:
    """Each rank in turn shows its queries to all, and their answers merge up a binary tree back to it."""

    line: ActivationComm
    partition: SequencePartition
    rules: AttentionOptions
    overlaps: bool

    def attend(self, query: Tensor, pairs: Tensor) -> Tensor:
        for owner, visiting in self._visits(query):
            result = no_result(visiting, pairs)
            self._tiles(owner).attend(visiting, pairs, result)
            for other in self._climb(result, owner):
                merge(result, other)
            if owner == self.line.rank:
                own = result
        return own

    def backward(self, query: Tensor, pairs: Tensor, outcome: Outcome) -> tuple[Tensor, Tensor]:
        for_pairs, parts = torch.zeros_like(pairs, dtype=wide(pairs)), (query, *outcome)
        for owner, packed in self._visits(torch.cat([each.to(wide(query)) for each in parts], -1)):
            split = packed.split([each.shape[-1] for each in parts], -1)
            visiting, gradient, output, total = (
                part.to(like.dtype).contiguous() for part, like in zip(split, parts, strict=True)
            )
            for_query = torch.zeros_like(visiting, dtype=wide(query))
            for_pairs += self._tiles(owner).backward(visiting, pairs, (gradient, output, total), for_query)
            for other in self._climb(for_query, owner):
                for_query += other
            if owner == self.line.rank:
                own = for_query
        return own, for_pairs

    def _visits(self, own: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Each rank's tensor in turn. The next one travels meanwhile."""
        arriving = self._show(own, 0)
        for owner in range(self.line.size):
            visiting = arriving.wait().get(owner, own)
            if owner + 1 < self.line.size:
                arriving = self._show(own, owner + 1)
            yield owner, visiting

    def _show(self, own: Tensor, owner: int) -> Transfer:
        line, wait = self.line, not self.overlaps
        if owner == line.rank:
            return line.trade({peer: own for peer in range(line.size) if peer != owner}, {}, wait=wait)
        coming = own.new_empty(len(self.partition.queries[owner]), *own.shape[1:])
        return line.trade({}, {owner: coming}, wait=wait)

    def _climb(self, part: Tensor, root: int) -> Iterator[Tensor]:
        """Yields the parts of this rank's children. The caller adds them to `part`, which then goes up."""
        line, span = self.line, 1
        place = (line.rank - root) % line.size
        while span < line.size and place % (2 * span) == 0:
            if place + span < line.size:
                yield _arrived(
                    line.trade({}, {(line.rank + span) % line.size: torch.empty_like(part)}, wait=True)
                )
            span *= 2
        if place:
            line.trade({(line.rank - span) % line.size: part}, {}, wait=True)

    def _tiles(self, owner: int) -> Tiles:
        return Tiles(self.rules, self.partition.queries[owner], self.partition.keys[self.line.rank])


def _arrived(transfer: Transfer) -> Tensor:
    (tensor,) = transfer.wait().values()
    return tensor


def pattern_for(config: SequenceParallelConfig, partition: SequencePartition) -> str:
    """Cross-attention has no window, and so no halo: there the keys go round the ring."""
    is_crossing = partition.key_ranges.key_lengths is not None
    pattern = config.communication_pattern
    return "ring_all_reduce" if is_crossing and pattern == "point_to_point" else pattern


@dataclass(frozen=True)
class SplitAttention:
    """One instance serves all layers of a stack. All ranks of `line` must call it alike.

    Runs of `ulysses_size` ranks swap their tokens for heads, and a ring joins those runs. The plain ring
    and the plain all-to-all are the two ends of that.
    """

    line: ActivationComm
    config: SequenceParallelConfig
    partition: SequencePartition
    ulysses_size: int
    allows_flash: bool = True

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
        """The model's `Attend`, on [tokens, heads, width]."""
        return self.batched(query[:, None], key[:, None], value[:, None], dropout)[:, 0]

    def batched(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout: Dropout,
        scale: float | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """For `mask`, see `AttentionOptions`. `dropout` must differ from rank to rank."""
        line, partition, optimises = self.line, self.partition, self.config.attention_communication_opt
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        rules = AttentionOptions(
            partition.key_ranges, scale, dropout, optimises, line.meter, mask, self.allows_flash
        )
        pairs, pattern = torch.cat([key, value], -1), pattern_for(self.config, partition)
        if pattern == "tree_reduce":
            return attend_through(Tree(line, partition, rules, optimises), query, pairs)
        if pattern == "point_to_point":
            near = SequencePartition(
                partition.key_ranges, [partition.queries[line.rank]], [self._halos[line.rank]]
            )
            return attend_through(
                Ring(line, [line.rank], near, rules, optimises), query, self._with_halo(pairs)
            )
        size = self.ulysses_size
        if mask is not None and mask.shape[1] > 1:
            rules = replace(rules, mask=mask.chunk(size, 1)[line.rank % size])
        ring = Ring(line, range(line.rank % size, line.size, size), self._grouped, rules, optimises)
        if size == 1:
            return attend_through(ring, query, pairs)
        if pairs.shape[2] < size:  # Several ranks' queries share each key head.
            pairs = pairs.repeat_interleave(size // pairs.shape[2], 2)
        output = attend_through(
            ring, self._to_heads(query, partition.queries), self._to_heads(pairs, partition.keys)
        )
        return self._to_tokens(output, partition.queries)

    @cached_property
    def _grouped(self) -> SequencePartition:
        return self.partition.grouped(self.ulysses_size)

    @cached_property
    def _halos(self) -> list[Integers]:
        return self.partition.with_halos(self.config.overlap_size)

    @cached_property
    def _loans(self) -> tuple[list[Integers], list[Integers]]:
        """For each rank: where the keys that it borrows lie among this rank's, and the keys it lends."""
        keys, rank = self.partition.keys, self.line.rank
        lent: list[Integers] = [np.flatnonzero(np.isin(keys[rank], halo)) for halo in self._halos]
        return lent, [own[np.isin(own, self._halos[rank])] for own in keys]

    def _with_halo(self, pairs: Tensor) -> Tensor:
        lent, borrowed = self._loans
        counts = (dict(enumerate(map(len, each))) for each in (lent, borrowed))
        joined = self.line.redeal(_rows(pairs, np.concatenate(lent)), *counts)
        return _rows(joined, np.argsort(np.concatenate(borrowed)))

    def _to_heads(self, heads: Tensor, shares: list[Integers]) -> Tensor:
        """[own tokens, batch, heads, width] -> [the run's tokens, batch, own heads, width]"""
        own, theirs, order = self._swap(shares)
        by_rank = heads.unflatten(2, (self.ulysses_size, heads.shape[2] // self.ulysses_size)).movedim(2, 0)
        return _rows(self.line.redeal(by_rank.flatten(0, 1), own, theirs), order)

    def _to_tokens(self, heads: Tensor, shares: list[Integers]) -> Tensor:
        own, theirs, order = self._swap(shares)
        by_rank = self.line.redeal(_rows(heads, np.argsort(order)), theirs, own)
        return by_rank.unflatten(0, (self.ulysses_size, own[self.line.rank])).movedim(0, 2).flatten(2, 3)

    def _swap(self, shares: list[Integers]) -> tuple[dict[int, int], dict[int, int], Integers]:
        """The rows that go to each rank of the run, those that come, and the order that sorts the latter."""
        first = self.line.rank - self.line.rank % self.ulysses_size
        members = range(first, first + self.ulysses_size)
        return (
            dict.fromkeys(members, len(shares[self.line.rank])),
            {member: len(shares[member]) for member in members},
            np.argsort(np.concatenate([shares[member] for member in members])),
        )


def _rows(tensor: Tensor, indices: Integers) -> Tensor:
    return tensor.index_select(0, to_device(indices, tensor.device))


# The bytes that one layer's split attention sends from each rank. This is arithmetic on lengths.


_WIDE_BYTES = 4  # Partial results and their gradients travel in fp32.

Bytes = NDArray[np.float64]


def attention_traffic(
    config: SequenceParallelConfig,
    partition: SequencePartition,
    ulysses_size: int,
    shape: tuple[int, int, int],
    element_bytes: int,
) -> tuple[Bytes, Bytes]:
    """In the forward and in the backward pass, as [ranks]. `shape` is heads, key heads and their width."""
    heads, key_heads, width = shape
    queries, keys = (np.array(list(map(len, each)), float) for each in (partition.queries, partition.keys))
    pattern, ranks = pattern_for(config, partition), len(queries)
    if pattern == "tree_reduce":
        shown, answered = queries * (ranks - 1) * heads, (queries.sum() - queries) * heads
        return (
            shown * width * element_bytes + answered * (width + 1) * _WIDE_BYTES,
            (shown * (3 * width + 1) + answered * width) * _WIDE_BYTES,
        )
    if pattern == "point_to_point":
        halos, row = partition.with_halos(config.overlap_size), 2 * key_heads * width * element_bytes
        takers = np.bincount(np.concatenate(halos)) - 1
        lent = np.array([takers[own].sum() for own in partition.keys], float)
        return lent * row, (np.array(list(map(len, halos))) - keys) * row
    query_width, pair_width = heads // ulysses_size * width, 2 * max(1, key_heads // ulysses_size) * width
    run_queries, run_keys = (
        each.reshape(-1, ulysses_size).sum(1).repeat(ulysses_size) for each in (queries, keys)
    )
    swapped = (queries * (ulysses_size - 2) + run_queries) * query_width
    # A rank passes on the keys of every run but the next, and the gradients of every run's but its own.
    passed = (keys.sum() - np.roll(run_keys, -ulysses_size)) * pair_width
    return (
        (swapped + keys * (ulysses_size - 1) * pair_width + passed) * element_bytes,
        (swapped + (run_keys - keys) * pair_width + passed) * element_bytes
        + (keys.sum() - run_keys) * pair_width * _WIDE_BYTES,
    )
