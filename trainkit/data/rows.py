"""Encoded examples, kept in flat arrays so that a bucket costs a few bytes a token."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainkit.records import IGNORED, Batch, Integers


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


def mask_token(token: int) -> int:
    """Marks a token as carrying no loss, by storing it as a negative number."""
    return ~token


def unmask_tokens(marked: Integers) -> Integers:
    """Undoes `mask_token`."""
    return np.where(marked < 0, ~marked, marked)


class Row(NamedTuple):
    """The encoder's ids, the decoder's first input, and each id that follows it.

    In post-training it has a JSON object in `extra`, and a pair's row has that of its `rejected` reply.
    """

    source: list[int]
    opener: int
    labels: list[int]
    rejected: "Row | None" = None
    extra: bytes = b""

    @property
    def sequences(self) -> "tuple[Row, ...]":
        return (self, self.rejected) if self.rejected else (self,)


@dataclass(frozen=True)
class Rows:
    """Examples by row.

    source: each row's source ids, empty without an encoder.
    labels: the ids that each row is scored on, among any `mask_token` ones.
    sequences: the lengths into which each row's labels divide. Only a packed window or a pair has several.
    openers: the first input of each of those sequences.
    extras: the bytes of each row's `extra`.
    scores: [rows], NaN for a row without one.
    """

    source: Ragged
    labels: Ragged
    sequences: Ragged
    openers: Ragged
    extras: Ragged
    scores: NDArray[np.float32]

    @classmethod
    def of(cls, rows: Sequence[Row], scores: Sequence[float | None] = ()) -> "Rows":
        return cls(
            Ragged.of([row.source for row in rows]),
            Ragged.of([row.labels + row.rejected.labels if row.rejected else row.labels for row in rows]),
            Ragged.of([[len(each.labels) for each in row.sequences] for row in rows]),
            Ragged.of([[each.opener for each in row.sequences] for row in rows]),
            Ragged(
                np.frombuffer(b"".join(row.extra for row in rows), np.uint8),
                np.array([len(row.extra) for row in rows], np.int64),
            ),
            np.array(scores or [None] * len(rows), np.float32),
        )

    @property
    def lists(self) -> tuple[Ragged, Ragged, Ragged, Ragged, Ragged]:
        return self.source, self.labels, self.sequences, self.openers, self.extras

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        parts = parts or [cls.of([])]
        source, labels, sequences, openers, extras = map(
            Ragged.joined, zip(*(each.lists for each in parts), strict=True)
        )
        return cls(
            source, labels, sequences, openers, extras, np.concatenate([each.scores for each in parts])
        )

    def __len__(self) -> int:
        return len(self.labels.lengths)

    @cached_property
    def _has_unscored(self) -> bool:
        return bool(self.labels.values.min(initial=0) < 0)

    def supervised_tokens(self, indices: Integers) -> int:
        if self._has_unscored:
            return int(np.count_nonzero(self.labels.take(indices).values >= 0))
        return int(self.labels.lengths[indices].sum())

    def scored_sequences(self, indices: Integers) -> int:
        """A row with a score is never packed, so it is one sequence."""
        return int(np.count_nonzero(~np.isnan(self.scores[indices])))

    def batch(self, indices: Integers) -> Batch:
        """The given rows. Each sequence reads its opener, and then its own labels but the last."""
        owners = indices.repeat(self.sequences.lengths[indices])
        source, marked = self.source.take(owners), self.labels.take(indices).values
        lengths = self.sequences.take(indices).values
        inputs = np.roll(marked, 1)
        inputs[np.cumsum(lengths) - lengths] = self.openers.take(indices).values
        inputs, labels = unmask_tokens(inputs), np.where(marked < 0, IGNORED, marked)
        scores = None
        if self.scored_sequences(indices):
            scores = np.repeat(self.scores[indices], self.sequences.lengths[indices])
        batch = Batch(None, None, inputs, labels, lengths, len(indices), scores)
        if len(source.values):
            batch = replace(batch, source=source.values, source_lengths=source.lengths)
        if not len(self.extras.values):
            return batch
        extras, group = self.extras.take(owners), len(owners) // len(indices)
        parsed = np.array([json.loads(each.tobytes()) for each in np.split(extras.values, extras.starts[1:])])
        return replace(batch, group=group, shares_prefixes=group > 1, by_sequence={"extra": parsed})
