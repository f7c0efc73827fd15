"""One figure over the steps, and how it is thinned to what a plot can show."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

BUCKETS = 1000
"""About the pixels across a plot."""


@dataclass(frozen=True)
class Series:
    """steps: [points], in order. values: [points], with NaN for a figure that was not finite."""

    steps: NDArray[np.float64]
    values: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.steps)

    @property
    def is_dense(self) -> bool:
        return len(self) > 2 * BUCKETS

    def finite(self) -> "Series":
        return self._at(np.isfinite(self.values))

    def failures(self) -> "Series":
        """The points that are not finite. Of very many, the first in each stretch of steps."""
        failed = self._at(~np.isfinite(self.values))
        if not failed.is_dense:
            return failed
        stretch = (failed.steps - self.steps[0]) * BUCKETS // (self.steps[-1] - self.steps[0] + 1)
        return failed._at(np.unique(stretch, return_index=True)[1])

    def extremes(self) -> "Series":
        """Of a finite series, the ends and each bucket's lowest and highest point, so that spikes survive."""
        if not self.is_dense:
            return self
        kept = {0, len(self) - 1}
        for start, end in pairwise(self._edges()):
            bucket = self.values[start:end]
            kept |= {start + bucket.argmin(), start + bucket.argmax()}
        return self._at(np.array(sorted(kept)))

    def medians(self) -> "Series":
        """Of a dense finite series, each bucket's middle step and median."""
        buckets = list(pairwise(self._edges()))
        steps = [self.steps[(start + end) // 2] for start, end in buckets]
        return Series(
            np.array(steps), np.array([np.median(self.values[start:end]) for start, end in buckets])
        )

    def _edges(self) -> NDArray[np.int64]:
        return np.arange(BUCKETS + 1) * len(self) // BUCKETS

    def _at(self, chosen: NDArray[np.bool_] | NDArray[np.int64]) -> "Series":
        return Series(self.steps[chosen], self.values[chosen])
