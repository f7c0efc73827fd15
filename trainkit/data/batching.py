"""Cuts rows into batches. It needs their lengths alone."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from trainkit.data.rows import Rows
from trainkit.records import Integers


@dataclass(frozen=True)
class BatchRule:
    """At most `size` rows, or `size` real tokens on the longer side, in a `multiple` of rows."""

    size: int
    unit: Literal["sents", "tokens"]
    multiple: int = 1


def cut_batches(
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
