"""Random splits of a word into subwords, from a generator that the caller seeds."""

import math
from bisect import bisect
from collections.abc import Mapping
from functools import lru_cache
from itertools import accumulate
from random import Random

WORD_START = "▁"

_Choices = tuple[list[str], list[float]]


class Lattice:
    """Draws a split with probability proportional to exp(alpha x the sum of its pieces' scores)."""

    def __init__(self, scores: Mapping[str, float]) -> None:
        self._scores = scores
        self._longest = max(map(len, scores))
        self._choices = lru_cache(maxsize=8192)(self._choices_at_each_end)

    def sample(self, word: str, alpha: float, random: Random) -> list[str]:
        choices = self._choices(word, alpha)
        pieces, end = [], len(word)
        while end:
            candidates, cumulative = choices[end]
            piece = candidates[bisect(cumulative, random.random() * cumulative[-1], hi=len(candidates) - 1)]
            pieces.append(piece)
            end -= len(piece)
        return pieces[::-1]

    def _choices_at_each_end(self, word: str, alpha: float) -> dict[int, _Choices]:
        """For each prefix: the pieces that can end it, with the running sum of their weights."""
        log_totals = {0: 0.0}
        choices = {}
        for end in range(1, len(word) + 1):
            log_weights = {
                word[start:end]: log_totals[start] + alpha * self._scores[word[start:end]]
                for start in range(max(0, end - self._longest), end)
                if start in log_totals and word[start:end] in self._scores
            }
            if log_weights:
                top = max(log_weights.values())
                cumulative = list(accumulate(math.exp(weight - top) for weight in log_weights.values()))
                log_totals[end] = top + math.log(cumulative[-1])
                choices[end] = (list(log_weights), cumulative)
        return choices


def drop_merges(word: str, scores: Mapping[str, float], dropout: float, random: Random) -> list[str]:
    """Byte-pair encoding in which each merge, when its turn comes, is skipped with chance `dropout`."""
    pieces = list(word)
    skipped: set[tuple[int, int, int]] = set()
    while True:
        bounds = list(accumulate(map(len, pieces), initial=0))
        merges = [
            (scores[pieces[index] + pieces[index + 1]], -index)
            for index in range(len(pieces) - 1)
            if pieces[index] + pieces[index + 1] in scores and tuple(bounds[index : index + 3]) not in skipped
        ]
        if not merges:
            return pieces
        index = -max(merges)[1]
        if random.random() < dropout:
            skipped.add((bounds[index], bounds[index + 1], bounds[index + 2]))
        else:
            pieces[index : index + 2] = [pieces[index] + pieces[index + 1]]
