"""The two ways for queries and keys to meet: the keys go round a ring, or the queries visit the keys."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from trainkit.parallel.line import ActivationComm, Transfer
from trainkit.parallel.sequence.division import SequencePartition
from trainkit.parallel.sequence.tiles import (
    AttentionOptions,
    Outcome,
    Tiles,
    finished,
    merge,
    no_result,
    wide,
)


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
