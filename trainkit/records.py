"""Plain records that pass between the data stream, the model and the checkpoint."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from trainkit.comm import Comm
from trainkit.errors import UserError

Integers: TypeAlias = NDArray[np.integer]
Booleans: TypeAlias = NDArray[np.bool_]
IdLists: TypeAlias = Sequence[Sequence[int]]

DropCounts: TypeAlias = dict[str, dict[str, int]]
"""Corpus name -> reason -> the number of examples that were dropped or truncated for it."""

Means: TypeAlias = dict[str, tuple[float, float]]
"""An objective's metrics by name, each as a sum and a count."""

Reading: TypeAlias = Literal["supervised", "preferences", "rankings", "labels", "prompts", "replies"]
"""What an objective takes from a corpus. `rankings` are `preferences` whose last token is read too.

`labels` are replies that are good or bad. `replies` are prompts with a last reply, which `prompts` lack.
"""

Answer: TypeAlias = Literal["text", "number"]
"""What a prompt's reference must hold for a reward to compare with it."""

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
    group: the neighbouring sequences that one pass must hold: 2 for a chosen reply and its rejected one.
    shares_prefixes: whether neighbours often begin alike, so that a model may compute those tokens once.
    by_sequence, by_token: what an objective adds, by name, as [sequences] and as [target tokens].
    """

    source: Integers | None
    source_lengths: Integers | None
    inputs: Integers
    labels: Integers
    target_lengths: Integers
    rows: int
    scores: NDArray[np.float32] | None = None
    group: int = 1
    shares_prefixes: bool = False
    by_sequence: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    by_token: Mapping[str, NDArray[Any]] = field(default_factory=dict)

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
    def filler(cls, *, has_source: bool, group: int = 1) -> "Batch":
        """A dummy batch that runs every layer and adds no loss, so that a rank joins every collective."""
        tokens, lengths = np.zeros(group, np.int32), np.ones(group, np.int64)
        source, source_lengths = (tokens, lengths) if has_source else (None, None)
        labels = np.full(group, IGNORED, np.int32)
        return cls(source, source_lengths, tokens, labels, lengths, rows=0, group=group)

    @property
    def supervised_tokens(self) -> int:
        return int(np.count_nonzero(self.labels != IGNORED))

    def select(self, sequences: Integers) -> "Batch":
        """Those sequences, which ascend, as a batch. The part that has the first counts all of the rows."""
        if len(sequences) == len(self.target_lengths):
            return self
        target, batch = tokens_of(self.target_lengths, sequences), self
        if self.source is not None and self.source_lengths is not None:
            source = self.source[tokens_of(self.source_lengths, sequences)]
            batch = replace(self, source=source, source_lengths=self.source_lengths[sequences])
        return replace(
            batch,
            inputs=self.inputs[target],
            labels=self.labels[target],
            target_lengths=self.target_lengths[sequences],
            rows=0 if sequences[0] else self.rows,
            scores=None if self.scores is None else self.scores[sequences],
            by_sequence={name: each[sequences] for name, each in self.by_sequence.items()},
            by_token={name: each[target] for name, each in self.by_token.items()},
        )

    def twinned(self) -> "Batch":
        """Each sequence twice in a row, as a group. The rows count once."""
        target, batch = _twice(self.target_lengths), self
        if self.source is not None and self.source_lengths is not None:
            source = self.source[_twice(self.source_lengths)]
            batch = replace(self, source=source, source_lengths=self.source_lengths.repeat(2))
        return replace(
            batch,
            inputs=self.inputs[target],
            labels=self.labels[target],
            target_lengths=self.target_lengths.repeat(2),
            scores=None if self.scores is None else self.scores.repeat(2),
            group=2,
        )


def _twice(lengths: Integers) -> Integers:
    """The indices of each sequence's tokens, twice in a row: [2, 1] -> [0, 1, 0, 1, 2, 2]."""
    return np.argsort(np.tile(np.arange(len(lengths)).repeat(lengths), 2), kind="stable") % lengths.sum()


def tokens_of(lengths: Integers, sequences: Integers) -> Integers:
    """The indices of those sequences' tokens. `sequences` ascend."""
    return np.flatnonzero(np.isin(np.arange(len(lengths)), sequences).repeat(lengths))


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
        return self.full.select(np.arange(self.start, self.stop))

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
    counts, means, completions: what the objective found as it prepared the step, on all ranks.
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
    counts: Mapping[str, int] = field(default_factory=dict)
    means: Means = field(default_factory=dict)
    completions: Sequence[dict[str, Any]] = ()


@dataclass(frozen=True)
class Totals:
    """Sums over supervised tokens: the training loss, the negative log-likelihood and correct predictions."""

    loss: float = 0.0
    nll: float = 0.0
    correct: int = 0
    tokens: int = 0
    rows: int = 0
    means: Means = field(default_factory=dict)

    @property
    def _sums(self) -> tuple[float, float, int, int, int]:
        return self.loss, self.nll, self.correct, self.tokens, self.rows

    def __add__(self, other: "Totals") -> "Totals":
        sums: list[Any] = [ours + theirs for ours, theirs in zip(self._sums, other._sums, strict=True)]
        return replace(Totals(*sums), means=_pooled([self.means, other.means]))

    def over(self, comm: Comm) -> "Totals":
        """All-reduce the sums."""
        loss, nll, correct, tokens, rows, has_means = comm.sum(*self._sums, len(self.means))
        means = _pooled(comm.gather(self.means)) if has_means else {}
        return Totals(loss, nll, round(correct), round(tokens), round(rows), means)

    def objective_metrics(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.means.items() if count}

    def per_token(self) -> dict[str, float]:
        """The metrics that training and validation rows share."""
        nll = self.nll / self.tokens
        with np.errstate(over="ignore"):
            perplexity = float(np.exp(nll))
        return {"nll": nll, "perplexity": perplexity, "accuracy": 100 * self.correct / self.tokens}


def _pooled(parts: Iterable[Means]) -> Means:
    pooled: Means = {}
    for name, (total, count) in (each for part in parts for each in part.items()):
        before = pooled.get(name, (0.0, 0.0))
        pooled[name] = before[0] + total, before[1] + count
    return pooled


def mean_of(values: Iterable[float]) -> tuple[float, float]:
    """As an entry of `Means`."""
    listed = list(values)
    return float(sum(listed)), float(len(listed))


def common_length(one: Iterable[object], other: Iterable[object]) -> int:
    """The number of tokens, or characters, with which both begin."""
    return len(list(takewhile(bool, map(operator.eq, one, other))))
