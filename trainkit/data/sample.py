"""Samples of the training corpora, from which tokenizers and vocabularies are built."""

from collections.abc import Iterator, Sequence

from trainkit.data.corpus import Corpus
from trainkit.data.span import Span

MAX_RECORDS = 200_000
MAX_CHARACTERS = 32_000_000

# The same for every run, so that a vocabulary depends on the data alone.
_SEED = 0


def sample_spans(corpora: Sequence[Corpus], lines: int | None) -> Iterator[Span]:
    """`lines` random records of each corpus, or all for -1. None takes a sample of bounded size."""
    if lines is None:
        yield from _bounded(corpora)
        return
    for corpus in corpora:
        yield from corpus.shuffled(0, len(corpus) if lines < 0 else min(lines, len(corpus)), _SEED)


def _bounded(corpora: Sequence[Corpus]) -> Iterator[Span]:
    """Shares the bounds by weight. Small corpora go first, and leave what they do not use to the rest."""
    records, characters = MAX_RECORDS, MAX_CHARACTERS
    weight_left = sum(corpus.config.weight for corpus in corpora)
    for corpus in sorted(corpora, key=lambda each: len(each) / each.config.weight):
        share = corpus.config.weight / weight_left
        weight_left -= corpus.config.weight
        floor = characters * (1 - share)
        for span in corpus.shuffled(0, min(len(corpus), max(1, int(records * share))), _SEED):
            yield span
            records -= len(span.rows)
            characters -= sum(len(text) for record in span.records() for text in record.texts.values())
            if characters <= floor:
                break
