"""From encoded spans to batches: all-gathering them, packing running text, and batching by length."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trainkit.comm import Comm, interleave
from trainkit.data.codec.base import TextCodec
from trainkit.data.corpus.corpora import Corpus
from trainkit.data.encoding import Drops, Encoded
from trainkit.data.rows import Ragged, Rows, unmask_tokens
from trainkit.records import Integers


@dataclass(frozen=True)
class Bucket:
    """The rows of all corpora, corpus after corpus, with each corpus's number of rows and its drops."""

    rows: Rows
    sizes: dict[str, int]
    drops: dict[str, Drops]

    def unknown_warnings(self, codec: TextCodec) -> Iterator[tuple[str, str]]:
        """Each side of a corpus in which many tokens are unknown, with its warning."""
        sides = {
            "source": (self.rows.source, codec.vocabularies["src"]),
            "target": (self.rows.labels, codec.output_vocabulary),
        }
        first = 0
        for name, size in self.sizes.items():
            for side, (ids, vocabulary) in sides.items():
                start, stop = ids.lengths[:first].sum(), ids.lengths[: first + size].sum()
                if warning := vocabulary.unknown_warning(unmask_tokens(ids.values[start:stop])):
                    yield f"corpus {name}, {side} side" if codec.translates else f"corpus {name}", warning
            first += size


def build_bucket(
    encoded: Iterable[Encoded],
    corpora: Mapping[str, Corpus],
    window: int,
    codec: TextCodec,
    first_line: int = 0,
) -> Bucket:
    """Joins encoded spans, and packs running text into windows. See `pack_windows` for `first_line`."""
    parts: dict[str, list[Encoded]] = {}
    drops: dict[str, Drops] = {}
    for part in encoded:
        parts.setdefault(part.corpus, []).append(part)
        drops.setdefault(part.corpus, Drops()).update(part.drops)
    rows = {
        name: [pack_windows(group, window, codec, first_line)]
        if corpora[name].is_running_text
        else [part.rows for part in group]
        for name, group in parts.items()
    }
    sizes = {name: sum(map(len, group)) for name, group in rows.items()}
    return Bucket(Rows.joined([each for group in rows.values() for each in group]), sizes, drops)


def all_gather_spans(local: Iterable[Encoded], comm: Comm) -> Iterable[Encoded]:
    """Gathers every rank's share of the spans, in order, so that a job tokenizes each line once."""
    if comm.size == 1:
        return local
    return interleave([list(_deserialize(payload)) for payload in comm.exchange(_serialize(list(local)))])


def _arrays(part: Encoded) -> list[NDArray[Any]]:
    lists = (array for each in part.rows.lists for array in (each.values, each.lengths))
    return [part.records, part.rows.scores, *lists]


def _serialize(parts: list[Encoded]) -> bytes:
    """A line of JSON, and then the bytes of the arrays that it describes."""
    header = [
        (
            part.corpus,
            part.epoch,
            vars(part.drops),
            [(each.dtype.str, len(each)) for each in _arrays(part)],
        )
        for part in parts
    ]
    return b"".join(
        [json.dumps(header).encode(), b"\n", *(each.tobytes() for part in parts for each in _arrays(part))]
    )


def _deserialize(payload: bytes) -> Iterator[Encoded]:
    offset = payload.index(b"\n") + 1
    for corpus, epoch, drops, layout in json.loads(payload[:offset]):
        arrays = []
        for dtype, length in layout:
            arrays.append(np.frombuffer(payload, dtype, length, offset))
            offset += arrays[-1].nbytes
        source, labels, sequences, openers, extras = map(Ragged, arrays[2::2], arrays[3::2])
        rows = Rows(source, labels, sequences, openers, extras, arrays[1])
        yield Encoded(corpus, epoch, arrays[0], rows, Drops(**drops | {"counts": Counter(drops["counts"])}))


def pack_windows(parts: Sequence[Encoded], window: int, codec: TextCodec, first_line: int = 0) -> Rows:
    """Joins the lines in their corpus's order, and splits them into windows; only the last may be short.

    A new sequence starts with each window, after a document's end token, and wherever the next line is
    not the next in the corpus. Packing begins at `first_line` (modulo their number) and wraps around,
    which lets each epoch split in other places.

    A sequence opens with the start token; without one, with the token before it, or else the end token.
    """
    lines = Ragged.joined([part.rows.labels for part in parts])
    if not len(lines.values):
        return Rows.of([])
    records = np.concatenate([part.records for part in parts])
    epochs = np.concatenate([np.full(len(part.records), part.epoch) for part in parts])
    order = np.roll(np.lexsort((records, epochs)), -(first_line % len(records)))
    lines, records = lines.take(order), records[order]
    ends_document = lines.values[lines.starts + lines.lengths - 1] == codec.end_id
    breaks = lines.starts[1:][(np.diff(records) != 1) | ends_document[:-1]]

    total = len(lines.values)
    window_starts = np.arange(0, total, window)
    sequence_starts = np.union1d(window_starts, breaks[breaks < total])
    openers = np.full(
        len(sequence_starts), codec.end_id if codec.start_id is None else codec.start_id, np.int32
    )
    if codec.start_id is None:
        continues = ~np.isin(sequence_starts, np.append(breaks, 0))
        openers[continues] = lines.values[sequence_starts[continues] - 1]
    counts = np.bincount(sequence_starts // window)
    return Rows(
        source=Ragged.of([[]] * len(window_starts)),
        labels=Ragged(lines.values, np.diff(window_starts, append=total)),
        sequences=Ragged(np.diff(sequence_starts, append=total), counts),
        openers=Ragged(openers, counts),
        extras=Ragged(np.zeros(0, np.uint8), np.zeros(len(window_starts), np.int64)),
        scores=np.full(len(window_starts), np.nan, np.float32),
    )


@dataclass(frozen=True)
class BatchRule:
    """At most `size` rows, or `size` real tokens on the longer side, in a `multiple` of rows."""

    size: int
    unit: Literal["sents", "tokens"]
    multiple: int = 1


def batch_by_length(
    source_lengths: Integers, target_lengths: Integers, rule: BatchRule, ties: Integers | None = None
) -> list[Integers]:
    """Row indices for each batch, from the shortest rows to the longest. Every row is in exactly one.

    Rows of equal lengths go by `ties`, or else keep their order. A row over the budget goes alone.
    """
    tie_breaks = np.arange(len(target_lengths)) if ties is None else ties
    order = np.lexsort(
        (tie_breaks, source_lengths, target_lengths, np.maximum(source_lengths, target_lengths))
    )
    running_totals = [np.cumsum(np.append(0, lengths[order])) for lengths in (source_lengths, target_lengths)]
    batches: list[Integers] = []
    start = 0
    while start < len(order):
        if rule.unit == "sents":
            rows = min(rule.size, len(order) - start)
        else:
            ends = [
                np.searchsorted(totals, totals[start] + rule.size, "right") - 1 for totals in running_totals
            ]
            rows = max(1, int(min(ends)) - start)
        if rows > rule.multiple:
            rows -= rows % rule.multiple
        batches.append(order[start : start + rows])
        start += rows
    return batches


def largest_of(batches: list[Integers], rows: Rows) -> list[Integers]:
    """The batches with the most tokens, with the most query-key pairs, and with the longest sequence."""
    sources, sequences = rows.source.lengths, rows.sequences.values.astype(np.int64)
    longest = np.maximum(sources, np.maximum.reduceat(sequences, rows.sequences.starts))
    pairs = sources**2 + np.add.reduceat(sequences**2, rows.sequences.starts)
    order, starts = np.concatenate(batches), np.cumsum([0, *map(len, batches[:-1])])
    sizes = [np.add.reduceat(each[order], starts) for each in (sources + rows.labels.lengths, pairs)]
    sizes.append(np.maximum.reduceat(longest[order], starts))
    return [batches[number] for number in dict.fromkeys(int(each.argmax()) for each in sizes)]
