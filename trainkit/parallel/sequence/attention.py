"""The five communication patterns, as one attention function."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trainkit.config.splits import SequenceParallelConfig
from trainkit.model.dropout import Dropout
from trainkit.model.placement import to_device
from trainkit.parallel.line import ActivationComm
from trainkit.parallel.sequence.division import SequencePartition
from trainkit.parallel.sequence.exchanges import Ring, Tree, attend_through
from trainkit.parallel.sequence.tiles import AttentionOptions
from trainkit.records import Integers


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
