"""The output layer of a model whose logits are more than a scaled and capped linear layer."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainkit.kernels.cross_entropy import TeacherKL, TwinKL
from trainkit.kernels.device import at_least_fp32, to_device
from trainkit.models.lm_head import LMHead, TokenMetrics
from trainkit.records import IGNORED, Integers


class WithBias:
    """A head without a bias of its own, and a constant that is added to its output."""

    def __init__(self, layer: Any, bias: Tensor) -> None:
        self._layer, self.bias = layer, bias.flatten()

    def __call__(self, hidden: Tensor) -> Tensor:
        return self._layer(hidden) + self.bias

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


@dataclass(frozen=True)
class OwnHead(LMHead):
    """For a model that runs its head itself: what it gives as hidden states are its full logits."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Some models cut off the rows of their head that no token has."""
        return functional.pad(hidden, (0, self.layer.out_features - hidden.shape[1]), value=-torch.inf)

    def cross_entropy(
        self,
        hidden: Tensor,
        labels: Integers,
        smoothing: float = 0.0,
        divergence: TeacherKL | TwinKL | None = None,
    ) -> tuple[Tensor, TokenMetrics]:
        assert not isinstance(divergence, TeacherKL)
        logprobs, on_all, metrics = self._scores(hidden, labels)
        loss = self.softmax.smoothed(-logprobs.sum(), on_all, metrics.correct, smoothing, hidden.shape[1])[0]
        if divergence:
            logits = hidden[to_device(np.flatnonzero(labels != IGNORED), hidden.device)]
            p, q = logits.log_softmax(1, dtype=at_least_fp32(logits.dtype)).unflatten(0, (-1, 2)).unbind(1)
            loss = loss + divergence.weight * ((p.exp() - q.exp()) * (p - q)).sum()
        return loss, metrics

    def token_logprobs(self, hidden: Tensor, labels: Integers) -> tuple[Tensor, TokenMetrics]:
        logprobs, _, metrics = self._scores(
            hidden if self.temperature == 1 else hidden / self.temperature, labels
        )
        return logprobs, metrics

    def _scores(self, logits: Tensor, labels: Integers) -> tuple[Tensor, Tensor, TokenMetrics]:
        """Each label's log-probability, the log loss of every token, and the metrics."""
        supervised = np.flatnonzero(labels != IGNORED)
        ids = to_device(labels[supervised], logits.device).long()
        logits = logits[to_device(supervised, logits.device)].to(at_least_fp32(logits.dtype))
        totals, at_label, sums, correct = self.softmax.row_scores(logits, ids)
        logprobs, on_all = at_label - totals, (totals * logits.shape[1] - sums).sum()
        return logprobs, on_all, TokenMetrics(-logprobs.detach().sum(), correct, len(ids))
