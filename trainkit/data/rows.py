"""Encoded examples, kept in flat arrays so that a bucket costs a few bytes a token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from trainkit.records import Batch, Integers


@dataclass(frozen=True)
class Ragged:
    """Lists of different lengths. values: [sum of lengths]. lengths: [lists]."""

    values: Integers
    lengths: Integers

    @classmethod
    def of(cls, lists: Sequence[Sequence[int]]) -> "Ragged":
        lengths = np.fromiter(map(len, lists), np.int64, len(lists))
        return cls(np.fromiter(chain.from_iterable(lists), np.int32, int(lengths.sum())), lengths)

    @classmethod
    def joined(cls, parts: Sequence["Ragged"]) -> "Ragged":
        parts = parts or [cls.of([])]
        values, lengths = [part.values for part in parts], [part.lengths for part in parts]
        return cls(np.concatenate(values), np.concatenate(lengths))

    @cached_property
    def starts(self) -> Integers:
        return np.cumsum(self.lengths) - self.lengths

    def take(self, indices: Integers) -> "Ragged":
        bounds = zip(self.starts[indices].tolist(), self.lengths[indices].tolist(), strict=True)
        slices = [self.values[start : start + length] for start, length in bounds]
        return Ragged(np.concatenate([self.values[:0], *slices]), self.lengths[indices])


@dataclass(frozen=True)
class Rows:
    """Examples by row.

    source: each row's source ids, empty without an encoder.
    labels: the ids that each row is scored on.
    sequences: the lengths into which each row's labels divide. Only a packed window has more than one.
    """

    source: Ragged
    labels: Ragged
    sequences: Ragged

    @classmethod
    def of(cls, sources: Sequence[Sequence[int]], labels: Sequence[Sequence[int]]) -> "Rows":
        return cls(Ragged.of(sources), Ragged.of(labels), Ragged.of([[len(row)] for row in labels]))

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        return cls(
            Ragged.joined([part.source for part in parts]),
            Ragged.joined([part.labels for part in parts]),
            Ragged.joined([part.sequences for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.labels.lengths)

    def supervised_tokens(self, indices: Integers) -> int:
        return int(self.labels.lengths[indices].sum())

    def batch(self, indices: Integers, start_id: int) -> Batch:
        """The given rows. Each sequence reads the start token, and then its own labels but the last."""
        source, labels = self.source.take(indices), self.labels.take(indices).values
        lengths = self.sequences.take(indices).values
        inputs = np.roll(labels, 1)
        inputs[np.cumsum(lengths) - lengths] = start_id
        if not len(source.values):
            return Batch(None, None, inputs, labels, lengths, len(indices))
        return Batch(source.values, source.lengths, inputs, labels, lengths, len(indices))
