"""Plain records that pass between the data stream, the model and the checkpoint."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from operator import add
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trainkit.comm import Comm
from trainkit.errors import UserError

Integers: TypeAlias = NDArray[np.integer]
Booleans: TypeAlias = NDArray[np.bool_]
IdLists: TypeAlias = Sequence[Sequence[int]]

DropCounts: TypeAlias = dict[str, dict[str, int]]
"""Corpus name -> reason -> the number of examples that were dropped or truncated for it."""

IGNORED = -100
"""The label of a position that carries no loss."""


@dataclass(frozen=True)
class Batch:
    """One micro-batch of packed sequences, concatenated with no padding.

    source: [source tokens], and source_lengths: [sequences]. Both are None without an encoder.
    inputs, labels: [target tokens]. Position i reads inputs[i] and is scored on labels[i].
    target_lengths: [sequences]. Attention never crosses from one sequence to another.
    rows: the examples, as `batch_type: sents` counts them. A packed window is one row, however
        many sequences it holds.
    scores: [sequences], from `path_sco`, and NaN for a sequence without one. None if none has one.
    """

    source: Integers | None
    source_lengths: Integers | None
    inputs: Integers
    labels: Integers
    target_lengths: Integers
    rows: int
    scores: NDArray[np.float32] | None = None

    @classmethod
    def of(cls, inputs: IdLists, labels: IdLists, sources: IdLists | None = None) -> "Batch":
        """Build a batch from a list of token ids for each sequence. A label of -100 carries no loss."""
        lengths = [len(each) for each in inputs]
        if lengths != [len(each) for each in labels] or (sources is not None and len(sources) != len(inputs)):
            raise UserError(
                "a batch needs one label for each input, and one source for each sequence or none"
            )
        source_lengths = None if sources is None else np.array([len(each) for each in sources])
        source = None if sources is None else _concatenate(sources)
        return cls(
            source,
            source_lengths,
            _concatenate(inputs),
            _concatenate(labels),
            np.array(lengths),
            len(lengths),
        )

    @classmethod
    def filler(cls, *, has_source: bool) -> "Batch":
        """A dummy batch that runs every layer and adds no loss, so that a rank joins every collective."""
        token, length = np.zeros(1, np.int32), np.ones(1, np.int64)
        source, source_lengths = (token, length) if has_source else (None, None)
        return cls(source, source_lengths, token, np.full(1, IGNORED, np.int32), length, rows=0)

    @property
    def supervised_tokens(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORED))


def _concatenate(sequences: IdLists) -> Integers:
    return np.array([token for each in sequences for token in each])


TokenKind: TypeAlias = Literal["source", "target", "supervised"]


def token_counts(batch: Batch, kind: TokenKind) -> Integers:
    """The number of tokens of that kind in each sequence: [sequences]."""
    lengths = batch.source_lengths if kind == "source" else batch.target_lengths
    assert lengths is not None
    if kind != "supervised":
        return lengths
    return np.add.reduceat(batch.labels != IGNORED, np.cumsum(lengths) - lengths, dtype=np.int64)


@dataclass(frozen=True)
class BatchSlice:
    """The sequences of a micro-batch from `start` up to `stop`, which are computed in one pass."""

    full: Batch
    start: int
    stop: int

    @cached_property
    def batch(self) -> Batch:
        """The slice as a batch. The first slice counts all of the micro-batch's rows."""
        full, part = self.full, slice(self.start, self.stop)
        source = None if full.source is None else full.source[self.tokens("source")[0]]
        source_lengths = None if full.source_lengths is None else full.source_lengths[part]
        inputs, labels = (each[self.tokens("target")[0]] for each in (full.inputs, full.labels))
        rows, scores = 0 if self.start else full.rows, None if full.scores is None else full.scores[part]
        return Batch(source, source_lengths, inputs, labels, full.target_lengths[part], rows, scores)

    def tokens(self, kind: TokenKind) -> tuple[slice, int]:
        """This slice's range among the micro-batch's tokens of that kind, and their total."""
        ends = np.cumsum(np.append(0, token_counts(self.full, kind)))
        return slice(int(ends[self.start]), int(ends[self.stop])), int(ends[-1])


@dataclass(frozen=True)
class Cursor:
    """A position in the data stream.

    bucket: the open bucket's number. offset: how many of its micro-batches are consumed.
    read: the records taken from each corpus, over all epochs, before that bucket.
    dropped: what the buckets before it dropped.
    """

    bucket: int = 0
    offset: int = 0
    read: dict[str, int] = field(default_factory=dict)
    dropped: DropCounts = field(default_factory=dict)


@dataclass(frozen=True)
class Step:
    """A rank's data for one update, with the cursor from which the next step starts.

    batches: this rank's micro-batches, and indices: their places in the step. All ranks have equally many.
    tokens, rows: the supervised tokens and the examples of the whole step, on all ranks.
    sequences, scored: its sequences, of which a packed row has several, and those that have a score.
    """

    number: int
    batches: list[Batch]
    indices: range
    tokens: int
    rows: int
    cursor: Cursor
    dropped: DropCounts
    ends_data: bool
    sequences: int = 0
    scored: int = 0


@dataclass(frozen=True)
class Totals:
    """Sums over supervised tokens: the training loss, the negative log-likelihood and correct predictions."""

    loss: float = 0.0
    nll: float = 0.0
    correct: int = 0
    tokens: int = 0
    rows: int = 0

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(*map(add, astuple(self), astuple(other)))

    def over(self, comm: Comm) -> "Totals":
        """All-reduce the sums."""
        loss, nll, *counts = comm.sum(*astuple(self))
        return Totals(loss, nll, *map(round, counts))

    def per_token(self) -> dict[str, float]:
        """The metrics that training and validation rows share."""
        nll = self.nll / self.tokens
        with np.errstate(over="ignore"):
            perplexity = float(np.exp(nll))
        return {"nll": nll, "perplexity": perplexity, "accuracy": 100 * self.correct / self.tokens}
