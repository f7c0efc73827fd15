"""Cuts rows into batches. It needs their lengths alone."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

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
