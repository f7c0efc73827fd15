"""Which keys each query sees, and which rank holds which token. This is arithmetic on lengths."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trainkit.records import Integers


@dataclass(frozen=True)
class KeyRanges:
    """Attention within sequences that are laid end to end. With `key_lengths`, it is cross-attention.

    Query i sees the keys from `first[i]` to just before `stop[i]`. Neither ever falls as i rises.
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
        """[queries]"""
        return self.stop - self.first

    @cached_property
    def positions(self) -> Integers:
        """Each query's place in its own sequence."""
        return np.arange(self.lengths.sum()) - np.repeat(np.cumsum(self.lengths) - self.lengths, self.lengths)

    @cached_property
    def _bounds(self) -> tuple[Integers, Integers]:
        keys = self.lengths if self.key_lengths is None else self.key_lengths
        first, stop = (np.repeat(each, self.lengths) for each in (np.cumsum(keys) - keys, np.cumsum(keys)))
        own = np.arange(len(first))
        if self.window:
            first, stop = np.maximum(first, own - self.window + 1), np.minimum(stop, own + self.window)
        return first, own + 1 if self.causal else stop

    def within(self, queries: Integers, overlap: int) -> Integers:
        """The keys that `queries` would see, if each reached `overlap` tokens far."""
        reach, ends = KeyRanges(self.lengths, self.causal, overlap + 1), len(self.first) + 1
        opened, closed = (np.bincount(each[queries], minlength=ends) for each in (reach.first, reach.stop))
        return np.flatnonzero(np.cumsum(opened - closed))


@dataclass(frozen=True)
class SequencePartition:
    """One attention's tokens on the ranks. queries, keys: for each rank, its tokens in rising order."""

    key_ranges: KeyRanges
    queries: list[Integers]
    keys: list[Integers]

    def pairs(self) -> list[int]:
        """The unmasked pairs of each rank's queries."""
        pairs = self.key_ranges.pairs
        return [int(pairs[own].sum()) for own in self.queries]

    def is_like(self, other: "SequencePartition") -> bool:
        """Whether both put the same sequences on the same ranks."""
        own, others = ([each.key_ranges.lengths, *each.queries] for each in (self, other))
        return self.key_ranges.window == other.key_ranges.window and all(map(np.array_equal, own, others))

    def grouped(self, size: int) -> "SequencePartition":
        """The tokens of each run of `size` ranks."""

        def joined(shares: list[Integers]) -> list[Integers]:
            return [np.sort(np.concatenate(shares[at : at + size])) for at in range(0, len(shares), size)]

        return (
            self if size == 1 else SequencePartition(self.key_ranges, joined(self.queries), joined(self.keys))
        )

    def with_halos(self, overlap: int) -> list[Integers]:
        """For each rank, its own keys and those that it borrows."""
        return [self.key_ranges.within(own, overlap) for own in self.queries]


def imbalance(loads: list[int]) -> float:
    """By what share of the mean the heaviest load exceeds the lightest."""
    return (max(loads) - min(loads)) * len(loads) / sum(loads) if any(loads) else 0.0
