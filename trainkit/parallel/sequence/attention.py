"""Sequence-parallel attention: ring, all-to-all (Ulysses), tree and halo exchanges.

`SplitAttention` is the entry point. Either the keys go round a `Ring`, or the queries are broadcast to the
keys in a `Tree`. `kv` is keys and values, concatenated in their last dimension.
"""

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
    BackwardInputs,
    Tiles,
    accumulation_dtype,
    empty_result,
    merge,
    split_result,
)
from trainkit.records import Integers

Bytes = NDArray[np.float64]

_FP32_BYTES = 4  # Partial results and their gradients are sent in fp32.


class Exchange(Protocol):
    def attend(self, query: Tensor, kv: Tensor) -> Tensor:
        """The partial result of this rank's queries, over all ranks' keys."""

    def backward(self, query: Tensor, kv: Tensor, saved: BackwardInputs) -> tuple[Tensor, Tensor]:
        """The gradients of this rank's `query` and `kv`."""


def _attend_with(exchange: Exchange, query: Tensor, kv: Tensor) -> Tensor:
    return _Attention.apply(query.contiguous(), kv.contiguous(), exchange)


class _Attention(torch.autograd.Function):
    """Saves only local tensors for the backward pass, which repeats the communication."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, kv: Tensor, exchange: Exchange) -> Tensor:
        output, lse = split_result(exchange.attend(query, kv), query.dtype)
        ctx.save_for_backward(query, kv, output, lse)
        ctx.exchange = exchange
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        query, kv, output, lse = ctx.saved_tensors
        grad_query, grad_kv = ctx.exchange.backward(query, kv, (gradient.contiguous(), output, lse))
        return grad_query.to(query.dtype), grad_kv.to(kv.dtype), None


@dataclass(frozen=True)
class Ring:
    """Ring attention. `members` are its ranks in `comm`, in `partition`'s order. One rank sends nothing."""

    comm: ActivationComm
    members: Sequence[int]
    partition: SequencePartition
    options: AttentionOptions
    overlaps: bool

    def attend(self, query: Tensor, kv: Tensor) -> Tensor:
        result = empty_result(query, kv)
        for ring, local in self._halves(kv):
            ring._attend(query, local, result)
        return result

    def backward(self, query: Tensor, kv: Tensor, saved: BackwardInputs) -> tuple[Tensor, Tensor]:
        grad_query = torch.zeros_like(query, dtype=accumulation_dtype(query))
        grad_kv = [ring._backward(query, local, saved, grad_query) for ring, local in self._halves(kv)]
        return grad_query, torch.cat(grad_kv) if len(grad_kv) > 1 else grad_kv[0]

    def _halves(self, kv: Tensor) -> list[tuple["Ring", Tensor]]:
        """Rotate half of each rank's keys at a time, so that even two ranks never hold all keys."""
        if len(self.members) == 1:
            return [(self, kv)]
        halves = zip(*(np.array_split(each, 2) for each in self.partition.keys), strict=True)
        rings = (replace(self, partition=replace(self.partition, keys=list(each))) for each in halves)
        return list(zip(rings, kv.tensor_split(2), strict=True))

    def _attend(self, query: Tensor, kv: Tensor, result: Tensor) -> None:
        for hop, visiting in self._rotate(kv):
            self._tiles(hop).attend(query, visiting, result)

    def _backward(self, query: Tensor, kv: Tensor, saved: BackwardInputs, grad_query: Tensor) -> Tensor:
        """The gradient of a rank's keys follows them round the ring, and its last hop returns it."""
        arriving = None
        for hop, visiting in self._rotate(kv):
            gradient = self._tiles(hop).backward(query, visiting, saved, grad_query)
            if hop == 0:
                local_gradient = gradient
            else:
                gradient = gradient.add_(_received(arriving)) if arriving else gradient
                arriving = self._send_to_next(gradient, hop)
        return local_gradient.add_(_received(arriving)) if arriving else local_gradient

    def _rotate(self, kv: Tensor) -> Iterator[tuple[int, Tensor]]:
        for hop in range(len(self.members) - 1):
            arriving = self._send_to_next(kv, hop)
            yield hop, kv
            kv = _received(arriving)
        yield len(self.members) - 1, kv

    def _send_to_next(self, rows: Tensor, hop: int) -> Transfer:
        buffer = rows.new_empty(len(self.partition.keys[self._behind(hop + 1)]), *rows.shape[1:])
        ahead, behind = (self.members[self._behind(places)] for places in (-1, 1))
        return self.comm.send_recv({ahead: rows}, {behind: buffer}, wait=not self.overlaps)

    def _tiles(self, hop: int) -> Tiles:
        queries, keys = self.partition.queries[self._behind(0)], self.partition.keys[self._behind(hop)]
        return Tiles(self.options, queries, keys)

    def _behind(self, places: int) -> int:
        return (self.members.index(self.comm.rank) - places) % len(self.members)


@dataclass(frozen=True)
class Tree:
    """Each rank in turn broadcasts its queries, and the partial results reduce up a binary tree to it."""

    comm: ActivationComm
    partition: SequencePartition
    options: AttentionOptions
    overlaps: bool

    def attend(self, query: Tensor, kv: Tensor) -> Tensor:
        for owner, visiting in self._broadcast_each(query):
            result = empty_result(visiting, kv)
            self._tiles(owner).attend(visiting, kv, result)
            for other in self._tree_reduce(result, owner):
                merge(result, other)
            if owner == self.comm.rank:
                local = result
        return local

    def backward(self, query: Tensor, kv: Tensor, saved: BackwardInputs) -> tuple[Tensor, Tensor]:
        grad_kv, parts = torch.zeros_like(kv, dtype=accumulation_dtype(kv)), (query, *saved)
        for owner, packed in self._broadcast_each(
            torch.cat([each.to(accumulation_dtype(query)) for each in parts], -1)
        ):
            split = packed.split([each.shape[-1] for each in parts], -1)
            visiting, gradient, output, lse = (
                part.to(like.dtype).contiguous() for part, like in zip(split, parts, strict=True)
            )
            grad_query = torch.zeros_like(visiting, dtype=accumulation_dtype(query))
            grad_kv += self._tiles(owner).backward(visiting, kv, (gradient, output, lse), grad_query)
            for other in self._tree_reduce(grad_query, owner):
                grad_query += other
            if owner == self.comm.rank:
                local = grad_query
        return local, grad_kv

    def _broadcast_each(self, local: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yield each rank's tensor in turn, while the next one is in flight."""
        arriving = self._broadcast(local, 0)
        for owner in range(self.comm.size):
            visiting = arriving.wait().get(owner, local)
            if owner + 1 < self.comm.size:
                arriving = self._broadcast(local, owner + 1)
            yield owner, visiting

    def _broadcast(self, local: Tensor, owner: int) -> Transfer:
        comm, wait = self.comm, not self.overlaps
        if owner == comm.rank:
            return comm.send_recv({peer: local for peer in range(comm.size) if peer != owner}, {}, wait=wait)
        buffer = local.new_empty(len(self.partition.queries[owner]), *local.shape[1:])
        return comm.send_recv({}, {owner: buffer}, wait=wait)

    def _tree_reduce(self, part: Tensor, root: int) -> Iterator[Tensor]:
        """Yield the parts of this rank's children. The caller adds them to `part`, which then goes up."""
        comm, span = self.comm, 1
        place = (comm.rank - root) % comm.size
        while span < comm.size and place % (2 * span) == 0:
            if place + span < comm.size:
                child = (comm.rank + span) % comm.size
                yield _received(comm.send_recv({}, {child: torch.empty_like(part)}, wait=True))
            span *= 2
        if place:
            comm.send_recv({(comm.rank - span) % comm.size: part}, {}, wait=True)

    def _tiles(self, owner: int) -> Tiles:
        return Tiles(self.options, self.partition.queries[owner], self.partition.keys[self.comm.rank])


def _received(transfer: Transfer) -> Tensor:
    (tensor,) = transfer.wait().values()
    return tensor


def _pattern_for(config: SequenceParallelConfig, partition: SequencePartition) -> str:
    """Cross-attention has no window, and so no halo: there the keys go round the ring."""
    is_cross = partition.key_ranges.key_lengths is not None
    pattern = config.communication_pattern
    return "ring_all_reduce" if is_cross and pattern == "point_to_point" else pattern


@dataclass(frozen=True)
class SplitAttention:
    """Attention over a sharded sequence. One instance serves a stack, and all ranks must call it alike.

    Groups of `ulysses_size` ranks all-to-all their tokens for heads, and a ring joins those groups. Plain
    ring attention and plain Ulysses are the two extremes.
    """

    comm: ActivationComm
    config: SequenceParallelConfig
    partition: SequencePartition
    ulysses_size: int
    allows_flash: bool = True
    softcap: float | None = None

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
        comm, partition, overlaps = self.comm, self.partition, self.config.attention_communication_opt
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        options = AttentionOptions(
            partition.key_ranges, scale, dropout, overlaps, comm.meter, mask, self.allows_flash, self.softcap
        )
        kv, pattern = torch.cat([key, value], -1), _pattern_for(self.config, partition)
        if pattern == "tree_reduce":
            return _attend_with(Tree(comm, partition, options, overlaps), query, kv)
        if pattern == "point_to_point":
            near = SequencePartition(
                partition.key_ranges, [partition.queries[comm.rank]], [self._halos[comm.rank]]
            )
            return _attend_with(Ring(comm, [comm.rank], near, options, overlaps), query, self._with_halo(kv))
        size = self.ulysses_size
        if mask is not None and mask.shape[1] > 1:
            options = replace(options, mask=mask.chunk(size, 1)[comm.rank % size])
        ring = Ring(comm, range(comm.rank % size, comm.size, size), self._grouped, options, overlaps)
        if size == 1:
            return _attend_with(ring, query, kv)
        if kv.shape[2] < size:  # Several ranks' queries share each key head.
            kv = kv.repeat_interleave(size // kv.shape[2], 2)
        query, kv = self._to_heads(query, partition.queries), self._to_heads(kv, partition.keys)
        return self._to_tokens(_attend_with(ring, query, kv), partition.queries)

    @cached_property
    def _grouped(self) -> SequencePartition:
        return self.partition.grouped(self.ulysses_size)

    @cached_property
    def _halos(self) -> list[Integers]:
        return self.partition.with_halos(self.config.overlap_size)

    @cached_property
    def _halo_indices(self) -> tuple[list[Integers], list[Integers]]:
        """For each rank: the local indices of the keys to send to it, and the keys to fetch from it."""
        keys, rank = self.partition.keys, self.comm.rank
        sent: list[Integers] = [np.flatnonzero(np.isin(keys[rank], halo)) for halo in self._halos]
        return sent, [local[np.isin(local, self._halos[rank])] for local in keys]

    def _with_halo(self, kv: Tensor) -> Tensor:
        sent, fetched = self._halo_indices
        counts = (dict(enumerate(map(len, each))) for each in (sent, fetched))
        joined = self.comm.all_to_all(_rows(kv, np.concatenate(sent)), *counts)
        return _rows(joined, np.argsort(np.concatenate(fetched)))

    def _to_heads(self, heads: Tensor, shards: list[Integers]) -> Tensor:
        """All-to-all: [local tokens, batch, heads, dim] -> [the group's tokens, batch, local heads, dim]."""
        local, remote, order = self._all_to_all_plan(shards)
        by_rank = heads.unflatten(2, (self.ulysses_size, heads.shape[2] // self.ulysses_size)).movedim(2, 0)
        return _rows(self.comm.all_to_all(by_rank.flatten(0, 1), local, remote), order)

    def _to_tokens(self, heads: Tensor, shards: list[Integers]) -> Tensor:
        local, remote, order = self._all_to_all_plan(shards)
        by_rank = self.comm.all_to_all(_rows(heads, np.argsort(order)), remote, local)
        return by_rank.unflatten(0, (self.ulysses_size, local[self.comm.rank])).movedim(0, 2).flatten(2, 3)

    def _all_to_all_plan(self, shards: list[Integers]) -> tuple[dict[int, int], dict[int, int], Integers]:
        """The rows sent to each rank of the group, those received, and the order that sorts the latter."""
        first = self.comm.rank - self.comm.rank % self.ulysses_size
        members = range(first, first + self.ulysses_size)
        return (
            dict.fromkeys(members, len(shards[self.comm.rank])),
            {member: len(shards[member]) for member in members},
            np.argsort(np.concatenate([shards[member] for member in members])),
        )


def _rows(tensor: Tensor, indices: Integers) -> Tensor:
    return tensor.index_select(0, to_device(indices, tensor.device))


def attention_traffic(
    config: SequenceParallelConfig,
    partition: SequencePartition,
    ulysses_size: int,
    shape: tuple[int, int, int],
    element_bytes: int,
) -> tuple[Bytes, Bytes]:
    """The bytes that each rank sends for one layer, forward and backward, each as [ranks].

    `shape` is the query heads, the key-value heads and the head dimension.
    """
    heads, key_heads, width = shape
    queries, keys = (np.array(list(map(len, each)), float) for each in (partition.queries, partition.keys))
    pattern, ranks = _pattern_for(config, partition), len(queries)
    if pattern == "tree_reduce":
        broadcast, answered = queries * (ranks - 1) * heads, (queries.sum() - queries) * heads
        return (
            broadcast * width * element_bytes + answered * (width + 1) * _FP32_BYTES,
            (broadcast * (3 * width + 1) + answered * width) * _FP32_BYTES,
        )
    if pattern == "point_to_point":
        halos, row = partition.with_halos(config.overlap_size), 2 * key_heads * width * element_bytes
        receivers = np.bincount(np.concatenate(halos)) - 1
        sent = np.array([receivers[local].sum() for local in partition.keys], float)
        return sent * row, (np.array(list(map(len, halos))) - keys) * row
    query_width, kv_width = heads // ulysses_size * width, 2 * max(1, key_heads // ulysses_size) * width
    group_queries, group_keys = (
        each.reshape(-1, ulysses_size).sum(1).repeat(ulysses_size) for each in (queries, keys)
    )
    swapped = (queries * (ulysses_size - 2) + group_queries) * query_width
    # A rank forwards the keys of every group but the next, and the gradients of every other group's.
    passed = (keys.sum() - np.roll(group_keys, -ulysses_size)) * kv_width
    return (
        (swapped + keys * (ulysses_size - 1) * kv_width + passed) * element_bytes,
        (swapped + (group_keys - keys) * kv_width + passed) * element_bytes
        + (keys.sum() - group_keys) * kv_width * _FP32_BYTES,
    )
