"""Koehn's paired bootstrap: how often a resample's gap, less its mean, exceeds the real gap."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# As in sacreBLEU, so that all metrics' tests are alike.
RESAMPLES, SEED = 1000, 12345

Indices = NDArray[np.int64]


def paired_test(
    scores: Sequence[float], lines: int, scores_of: Callable[[Indices], Sequence[float]]
) -> list[dict[str, Any]]:
    """Each system's `score` and, if there are several, its `ci` and its `p_value` against the first.

    `scores_of` scores all systems on the lines that are drawn.
    """
    if len(scores) == 1:
        return [{"score": scores[0]}]
    random = np.random.default_rng(SEED)
    resampled = np.array([scores_of(random.choice(lines, lines)) for _ in range(RESAMPLES)]).T
    found: list[dict[str, Any]] = []
    for score, own in zip(scores, resampled, strict=True):
        low, high = np.nanpercentile(own, [2.5, 97.5])
        gaps = np.abs(own - resampled[0])
        beyond = np.count_nonzero(gaps - np.nanmean(gaps) >= abs(score - scores[0]))
        p_value = (beyond + 1) / (RESAMPLES + 1) if found else None
        found.append({"score": score, "ci": (high - low) / 2, "p_value": p_value})
    return found


def paired_means(line_scores: Sequence[Any]) -> list[dict[str, Any]]:
    """`paired_test` of the means of [systems][lines], which leave out NaN."""
    table = np.array(line_scores, np.float64)
    return paired_test(np.nanmean(table, 1), table.shape[1], lambda drawn: np.nanmean(table[:, drawn], 1))
