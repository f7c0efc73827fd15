"""`docify`: joins consecutive records into documents.

A block is always divided into documents as a whole, and a document belongs to the span that has its first
record. So each record is in exactly one document an epoch, however buckets, ranks and workers cut the block.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

from trainkit.data.corpus.span import Record, Span
from trainkit.data.transforms.base import Tokens
from trainkit.data.transforms.pipeline import TransformPipeline, TransformResult, join_lines
from trainkit.readers.words import NEWLINE, is_blank


@dataclass(frozen=True, kw_only=True)
class Document(Record):
    """Records that are joined and transformed. It has the number and the lines of the first."""

    transformed: TransformResult


class _Line(NamedTuple):
    record: Record
    tokens: Tokens
    random: Random | None


@dataclass(frozen=True)
class Joiner:
    """`fits` says whether a document would be trained on in full, and `random_for` seeds a record."""

    pipeline: TransformPipeline
    fits: Callable[[TransformResult], bool]
    random_for: Callable[[Record], Random | None]
    score_threshold: float | None
    filters: bool

    def records(self, span: Span) -> Iterator[Record]:
        """The span's documents, and among them the records that are to be dropped, in its own order."""
        assert span.neighbours is not None
        by_first = {each.number: each for each in self._divided(replace(span, rows=span.neighbours))}
        numbers = (span.first_record + row for row in span.rows.tolist())
        return (by_first[number] for number in numbers if number in by_first)

    def _divided(self, block: Span) -> Iterator[Record]:
        lines: list[_Line] = []
        for record in block.records():
            line = self._line(record)
            if lines and not (line and self._is_one_document([*lines, line])):
                yield self._document(lines)
                lines = []
            if line:
                lines.append(line)
            elif record.fault or not all(map(is_blank, record.texts.values())):  # Blank is just a boundary.
                yield record
        if lines:
            yield self._document(lines)

    def _line(self, record: Record) -> _Line | None:
        """None if it is to be dropped. The lines on either side are then no neighbours."""
        is_unusable = record.fault or record.scores_below(self.score_threshold)
        if is_unusable or any(map(is_blank, record.texts.values())):
            return None
        random = self.random_for(record)
        tokens, rejection = self.pipeline.apply_to_line(record.texts, random)
        is_dropped = (rejection and self.filters) or not all(tokens.values())
        return None if is_dropped else _Line(record, tokens, random)

    def _is_one_document(self, lines: list[_Line]) -> bool:
        options, tokens = self.pipeline.docify, join_lines([each.tokens for each in lines])
        assert options
        if len(lines) > options.max_context + 1 or max(map(len, tokens.values())) > options.doc_length:
            return False
        return self.fits(self.pipeline.apply_to_document(tokens, None))

    def _document(self, lines: list[_Line]) -> Document:
        records, tokens = [each.record for each in lines], join_lines([each.tokens for each in lines])
        scores = [each.score for each in records if each.score is not None]
        joined: dict[str, Any] = {
            "texts": {side: NEWLINE.join(each.texts[side] for each in records) for side in tokens},
            # Rounding must not take the mean below a threshold that every line has reached.
            "score": max(fmean(scores), min(scores)) if scores else None,
        }
        transformed = self.pipeline.apply_to_document(tokens, lines[0].random)
        return Document(**vars(records[0]) | joined, transformed=transformed)
