"""Finds the pairs whose source does not help a translation model to predict their target.

A pair's gain is its target's log-probability given its own source, less that given another pair's, for each
token. The plain log-probability would also condemn every rare word and odd style.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from trainkit.errors import UserError

if TYPE_CHECKING:
    from trainkit.generation.pair_scores import PairScorer

Pair = tuple[str, str]

# In nats for each token. Below it, the model does not translate these languages, or most pairs are wrong.
_LEAST_USUAL_GAIN = 0.2
_LEAST_PAIRS = 8


class AlignmentJudge:
    """A pair is misaligned if its gain is below `share` of the median in a `sample` of its corpus."""

    def __init__(self, scorer: "PairScorer", sample: Sequence[Pair], share: float, corpus: str) -> None:
        self._scorer = scorer
        self._others = [each[0] for each in (scorer.encode(*pair) for pair in sample) if each]
        if len(self._others) < _LEAST_PAIRS:
            raise UserError(f"corpus {corpus} has too few pairs that the model can read; leave out --model")
        self._turn = len(self._others) // 2
        self.usual_gain = float(np.nanmedian(self._gains(sample)))
        if not self.usual_gain >= _LEAST_USUAL_GAIN:
            fault = f"the sources of corpus {corpus} hardly help the model to predict their targets"
            raise UserError(
                f"{fault}; name a model for these languages, and check that the sides are in step"
            )
        self._least_gain = share * self.usual_gain
        self.unjudged = 0

    def misaligned(self, pairs: Sequence[Pair]) -> list[bool]:
        """A pair that is too long for the model stays, and counts as `unjudged`."""
        gains = self._gains(pairs)
        self.unjudged += int(np.isnan(gains).sum())
        return (gains < self._least_gain).tolist()

    def _gains(self, pairs: Sequence[Pair]) -> NDArray[np.float64]:
        encoded = {place: ids for place, each in enumerate(pairs) if (ids := self._scorer.encode(*each))}
        own, counts = self._scorer.logprobs(list(encoded.values()))
        crossed, _ = self._scorer.logprobs(
            [(self._other_than(read), written) for read, written in encoded.values()]
        )
        if not np.isfinite(own + crossed).all():
            raise UserError("the model's scores are not finite; check it with `evaluate`")
        gains = np.full(len(pairs), np.nan)
        gains[list(encoded)] = (own - crossed) / counts
        return gains

    def _other_than(self, source: list[int]) -> list[int]:
        for _ in self._others:
            self._turn = (self._turn + 1) % len(self._others)
            if self._others[self._turn] != source:
                break
        return self._others[self._turn]
