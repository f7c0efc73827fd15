"""Which keys each query sees, and the splitting strategies that assign each token to a rank."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trainkit.config.sections.distributed import SequenceParallelConfig
from trainkit.errors import UserError
from trainkit.records import Integers

_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class KeyRanges:
    """The attention mask of packed sequences, as ranges. With `key_lengths`, it is cross-attention.

    Query i sees the keys from `first[i]` to just before `stop[i]`. Both are non-decreasing in i.
    """

    lengths: Integers
    causal: bool = False
    window: int = 0
    key_lengths: Integers | None = None

    @property
    def first(self) -> Integers:
        return self._bounds[0]

    @property
    def stop(self) -> Integers:
        return self._bounds[1]

    @property
    def pairs(self) -> Integers:
        """The number of keys that each query sees: [queries]."""
        return self.stop - self.first

    @cached_property
    def positions(self) -> Integers:
        """Each query's position in its sequence."""
        return np.arange(self.lengths.sum()) - np.repeat(np.cumsum(self.lengths) - self.lengths, self.lengths)

    @cached_property
    def _bounds(self) -> tuple[Integers, Integers]:
        keys = self.lengths if self.key_lengths is None else self.key_lengths
        first, stop = (np.repeat(each, self.lengths) for each in (np.cumsum(keys) - keys, np.cumsum(keys)))
        indices = np.arange(len(first))
        if self.window:
            first = np.maximum(first, indices - self.window + 1)
            stop = np.minimum(stop, indices + self.window)
        return first, indices + 1 if self.causal else stop

    def within(self, queries: Integers, overlap: int) -> Integers:
        """The keys that `queries` would see, if each reached `overlap` tokens far."""
        reach, ends = KeyRanges(self.lengths, self.causal, overlap + 1), len(self.first) + 1
        opened, closed = (np.bincount(each[queries], minlength=ends) for each in (reach.first, reach.stop))
        return np.flatnonzero(np.cumsum(opened - closed))


@dataclass(frozen=True)
class SequencePartition:
    """How one attention's tokens are sharded. queries, keys: each rank's token indices, ascending."""

    key_ranges: KeyRanges
    queries: list[Integers]
    keys: list[Integers]

    def pairs(self) -> list[int]:
        """The unmasked pairs of each rank's queries."""
        pairs = self.key_ranges.pairs
        return [int(pairs[indices].sum()) for indices in self.queries]

    def is_like(self, other: "SequencePartition") -> bool:
        """Whether both put the same sequences on the same ranks."""
        indices, others = ([each.key_ranges.lengths, *each.queries] for each in (self, other))
        return self.key_ranges.window == other.key_ranges.window and all(map(np.array_equal, indices, others))

    def grouped(self, size: int) -> "SequencePartition":
        """The partition in which each group of `size` consecutive ranks counts as one."""

        def joined(shards: list[Integers]) -> list[Integers]:
            return [np.sort(np.concatenate(shards[at : at + size])) for at in range(0, len(shards), size)]

        return (
            self if size == 1 else SequencePartition(self.key_ranges, joined(self.queries), joined(self.keys))
        )

    def with_halos(self, overlap: int) -> list[Integers]:
        """For each rank, its local keys and those that it fetches from its neighbours."""
        return [self.key_ranges.within(indices, overlap) for indices in self.queries]


def imbalance(loads: list[int]) -> float:
    """The heaviest load minus the lightest, as a fraction of the mean."""
    return (max(loads) - min(loads)) * len(loads) / sum(loads) if any(loads) else 0.0


@dataclass(frozen=True)
class Work:
    """One side of a micro-batch. A token's projections cost as much as `token_cost` query-key pairs."""

    key_ranges: KeyRanges
    token_cost: int
    cross_ranges: KeyRanges | None = None

    @cached_property
    def pairs(self) -> Integers:
        """The query-key pairs of each token: [tokens]."""
        return self.key_ranges.pairs + (self.cross_ranges.pairs if self.cross_ranges else 0)


def equal_chunks(work: Work, ranks: int) -> Integers:
    return np.arange(len(work.pairs)) * ranks // len(work.pairs)


def attention_based(work: Work, ranks: int) -> Integers:
    """Zigzag: of each sequence's 2N pieces, rank r holds r and 2N-1-r, a cheap and a costly one."""
    lengths = work.key_ranges.lengths
    # Each sequence rounds its splits differently, so that many short ones do not all favour one rank.
    shifts = np.repeat((0.5 + _GOLDEN_RATIO * np.arange(len(lengths))) % 1, lengths)
    pieces = ((work.key_ranges.positions + shifts) * 2 * ranks / np.repeat(lengths, lengths)).astype(np.int64)
    return np.minimum(pieces, 2 * ranks - 1 - pieces)


def complexity_based(work: Work, ranks: int) -> Integers:
    middles = np.cumsum(work.pairs) - work.pairs / 2
    return (middles * ranks / work.pairs.sum()).astype(np.int64)


def semantic_boundaries(work: Work, ranks: int) -> Integers:
    """Split at sequence boundaries, but move by under half a shard, or one rank gets a long sequence."""
    tokens, bounds = len(work.pairs), np.cumsum([0, *work.key_ranges.lengths])
    splits = -(-np.arange(1, ranks) * tokens // ranks)
    after = np.searchsorted(bounds, splits)
    nearest = np.where(splits - bounds[after - 1] <= bounds[after] - splits, bounds[after - 1], bounds[after])
    moved = np.where(2 * ranks * abs(nearest - splits) < tokens, nearest, splits)
    return np.searchsorted(np.sort(moved), np.arange(tokens), side="right")


STRATEGIES: dict[str, Callable[[Work, int], Integers]] = {
    each.__name__: each for each in (equal_chunks, attention_based, complexity_based, semantic_boundaries)
}


def split(work: Work, ranks: int, config: SequenceParallelConfig, *, limited: bool = True) -> list[Integers]:
    """Each rank's token indices, ascending. If `limited`, a shard that is too long is an error."""
    owners, limit = _owners(work, ranks, config), config.max_sequence_length_per_device
    if limited and _longest(owners) > limit:
        raise UserError(
            f"a rank would hold {_longest(owners):,} of {len(owners):,} tokens, but"
            f" max_sequence_length_per_device is {limit:,}; raise it, or use a sequence_parallel_size of"
            f" {_ranks_that_fit(work, ranks, config)}"
        )
    return _shards(owners, ranks)


def _owners(work: Work, ranks: int, config: SequenceParallelConfig) -> Integers:
    if config.splitting_strategy != "dynamic":
        return STRATEGIES[config.splitting_strategy](work, ranks)
    return min(
        (strategy(work, ranks) for strategy in STRATEGIES.values()),
        key=lambda owners: (
            _longest(owners) > config.max_sequence_length_per_device,
            _cost(work, owners, ranks, config),
        ),
    )


def _cost(work: Work, owners: Integers, ranks: int, config: SequenceParallelConfig) -> float:
    """The cost of the busiest rank, for which all wait. A fetched token counts as half a local one."""
    costs = np.bincount(owners, minlength=ranks) * float(work.token_cost)
    if config.communication_pattern != "all_to_all":  # There each rank has all pairs of its heads.
        costs += np.bincount(owners, work.pairs, minlength=ranks)
    if config.communication_pattern == "point_to_point":
        fetched = [
            len(work.key_ranges.within(indices, config.overlap_size)) - len(indices)
            for indices in _shards(owners, ranks)
        ]
        costs += np.array(fetched) * work.token_cost / 2
    return float(costs.max())


def _ranks_that_fit(work: Work, ranks: int, config: SequenceParallelConfig) -> int:
    def fits(size: int) -> bool:
        return _longest(_owners(work, size, config)) <= config.max_sequence_length_per_device

    enough = 2 * ranks
    while not fits(enough):
        enough *= 2
    return bisect_left(range(enough), True, lo=ranks + 1, key=fits)


def _longest(owners: Integers) -> int:
    return int(np.unique(owners, return_counts=True)[1].max())


def _shards(owners: Integers, ranks: int) -> list[Integers]:
    return np.split(np.argsort(owners, kind="stable"), np.cumsum(np.bincount(owners, minlength=ranks))[:-1])
