"""Several models that decode as one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.kernels.device import at_least_fp32
from trainkit.models.base import DecodingCache, DecodingRunner, Model
from trainkit.records import IGNORED, Batch, Integers

_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Ensemble:
    """Models of one vocabulary. Their log-probabilities are averaged, or else their probabilities."""

    models: Sequence[Model]
    avg_raw_probs: bool = False

    def combined(self, logits: Sequence[Tensor]) -> Tensor:
        """Each model's logits -> the ensemble's. All are [rows, vocabulary]."""
        stacked = torch.stack([each.to(at_least_fp32(each.dtype)) for each in logits])
        if not self.avg_raw_probs:
            return stacked.mean(0)
        # A repetition penalty depends on the logits' level, so that is kept.
        levels = stacked.logsumexp(2, keepdim=True)
        return (stacked - levels).logsumexp(0) + (levels.mean(0) - math.log(len(logits)))

    def token_logprobs(self, batch: Batch) -> Tensor:
        """[supervised tokens]"""
        first = self.models[0]
        if len(self.models) == 1:
            return first.lm_head.token_logprobs(first(batch), batch.labels)[0]
        states, labels, found = [each(batch) for each in self.models], first.ids(batch.labels), []
        for rows in first.ids(np.flatnonzero(batch.labels != IGNORED)).split(_ROWS_AT_ONCE):
            logits = [each.lm_head.logits(own[rows]) for each, own in zip(self.models, states, strict=True)]
            found.append(self.combined(logits).log_softmax(1).gather(1, labels[rows, None])[:, 0])
        return torch.cat(found)


class EnsembleCache:
    """Each model's cache."""

    def __init__(self, members: Sequence[DecodingCache]) -> None:
        self.members, self.device = members, members[0].device

    def select(self, parents: Integers, requests: Integers | None) -> None:
        for each in self.members:
            each.select(parents, requests)

    def fork(self, owners: Integers) -> None:
        for each in self.members:
            each.fork(owners)

    def merge(self, other: "EnsembleCache") -> None:
        for ours, theirs in zip(self.members, other.members, strict=True):
            ours.merge(theirs)


class EnsembleRunner:
    """A `DecodingRunner` over each model's own."""

    def __init__(self, ensemble: Ensemble, runners: Sequence[DecodingRunner]) -> None:
        self._combined, self._runners = ensemble.combined, runners
        self.has_encoder = runners[0].has_encoder

    def prefill(self, requests: Sequence[Any]) -> tuple[EnsembleCache, Tensor]:
        caches, logits = zip(*(each.prefill(requests) for each in self._runners), strict=True)
        return EnsembleCache(caches), self._combined(logits)

    def decode(self, caches: Sequence[EnsembleCache], tokens: Sequence[Integers]) -> Sequence[Tensor]:
        by_model = [
            runner.decode([each.members[number] for each in caches], tokens)
            for number, runner in enumerate(self._runners)
        ]
        return [self._combined(each) for each in zip(*by_model, strict=True)]
