"""Finds a tensor's largest scores without sorting it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainkit.merging.operands import Operands, Part

Score = Callable[[Part], Tensor]
"""[rows, columns]"""


@dataclass(frozen=True)
class Threshold:
    """Keeps the scores above `least`, and those equal to it whose flat index is below `edge`."""

    least: float
    edge: int

    def keeps(self, scores: Tensor, start: int) -> Tensor:
        """Overwrites the scores with ones and zeros, which CPUs handle much faster than booleans."""
        flat, edge = scores.view(-1), max(self.edge - start, 0)
        flat[:edge].ge_(self.least)
        flat[edge:].gt_(self.least)
        return scores


def order_statistics(operands: Operands, score: Score, places: Sequence[int]) -> list[float]:
    """The scores that would stand at those places, were all sorted from the smallest up."""
    scores = operands.joined(score, torch.float32).view(-1).numpy()
    scores.partition(places)
    return scores[list(places)].tolist()


def top_k_threshold(operands: Operands, score: Score, count: int) -> Threshold:
    """Exactly `count` scores. Equal ones abound among 16-bit weights, and the earlier of them win."""
    if count == 0:
        return Threshold(math.inf, 0)
    scores, place = operands.joined(score, torch.float32).view(-1).numpy(), operands.size - count
    scores.partition(place)
    least = scores[place]
    dropped, kept = (int(np.count_nonzero(side == least)) for side in (scores[:place], scores[place:]))
    del scores
    return Threshold(
        float(least), _index_of_tie(operands, score, float(least), kept) if dropped else operands.size
    )


def _index_of_tie(operands: Operands, score: Score, value: float, earlier: int) -> int:
    """The flat index of the score that equals `value`, and has so many like it before it."""
    for part in operands.parts():
        ties = score(part).cpu().numpy() == value
        if earlier < (count := int(np.count_nonzero(ties))):
            return part.start + int(np.flatnonzero(ties)[earlier])
        earlier -= count
    raise AssertionError("the scores changed between two passes")
