"""The output layer: the only code that projects hidden states to logits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.kernels.attention import softcapped
from trainkit.kernels.cross_entropy import (
    Projection,
    Softmax,
    TeacherKL,
    TwinKL,
    chunked_cross_entropy,
    chunked_logprobs,
)
from trainkit.kernels.device import at_least_fp32, compute_dtype, to_device
from trainkit.records import IGNORED, Integers, Totals


@dataclass(frozen=True)
class TokenMetrics:
    """Sums over a pass's supervised tokens, still on the device: the log loss and the correct count.

    values: an objective's own metrics. Each is reported as the mean of all its values in a step.
    """

    nll: Tensor
    correct: Tensor
    tokens: int
    values: Mapping[str, Tensor] = field(default_factory=dict)

    def with_values(self, values: Mapping[str, Tensor]) -> "TokenMetrics":
        kept = {name: each.detach() for name, each in values.items()}
        return TokenMetrics(self.nll, self.correct, self.tokens, {**self.values, **kept})

    def totals(self, loss: Tensor, rows: int) -> Totals:
        """Waits for the device."""
        means = {name: (each.float().sum().item(), float(each.numel())) for name, each in self.values.items()}
        return Totals(loss.item(), self.nll.item(), int(self.correct.item()), self.tokens, rows, means)


class RewardHead(nn.Module):
    """A reward model's `score` layer. It is no `nn.Linear`, as it is never adapted or quantized."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(1, width, device="meta"))

    def forward(self, hidden: Tensor, lengths: Integers) -> Tensor:
        """[tokens, hidden] -> [sequences], from each one's last token, in at least fp32."""
        last = hidden.index_select(0, to_device(np.cumsum(lengths) - 1, hidden.device))
        return (last.to(at_least_fp32(last.dtype)) * self.weight).sum(1)


@dataclass(frozen=True)
class LMHead:
    """`layer` is the model's `generator`: a linear layer, with or without LoRA.

    Its input is multiplied by `scale`, and `softcap` bounds its output.
    Under tensor parallelism it holds a shard of the vocabulary, and `softmax` does the collectives.
    `loss_weight` is what the loss will be multiplied by. It changes no value, but fp16 gradients are computed
    at that scale, so that loss scaling keeps them in range.
    `temperature` divides the logits of the losses. `reward` is a reward model's other head.
    """

    layer: Any
    softmax: Softmax = field(default_factory=Softmax)
    loss_weight: float = 1.0
    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    reward: RewardHead | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, vocabulary], for a model that is not sharded."""
        if self.softmax.is_sharded:
            raise NotImplementedError("tensor parallelism never gathers logits; use token_logprobs")
        logits = self.layer(self._scaled(hidden))
        return softcapped(logits.to(at_least_fp32(logits.dtype)), self.softcap) if self.softcap else logits

    def cross_entropy(
        self,
        hidden: Tensor,
        labels: Integers,
        smoothing: float = 0.0,
        divergence: TeacherKL | TwinKL | None = None,
    ) -> tuple[Tensor, TokenMetrics]:
        """The loss, summed over the supervised tokens. hidden: [tokens, hidden]. labels: [tokens].

        `smoothing` is spread evenly over all tokens but the right one. The gradients are computed at once, so
        this is quicker than `token_logprobs`, but no token can be weighted afterwards.
        """
        weights, ids = self._supervised(hidden, labels)
        loss, nll, correct = chunked_cross_entropy(
            weights, ids, self.softmax, divergence, smoothing, self.loss_weight
        )
        return loss, TokenMetrics(nll, correct, len(ids))

    def token_logprobs(self, hidden: Tensor, labels: Integers) -> tuple[Tensor, TokenMetrics]:
        """Each label's log-probability, as [supervised tokens] in at least fp32, with a gradient.

        hidden: [tokens, hidden]. labels: [tokens]. Those that are `IGNORED` are left out.
        """
        weights, ids = self._supervised(hidden, labels)
        logprobs, correct = chunked_logprobs(weights, ids, self.softmax)
        return logprobs, TokenMetrics(-logprobs.detach().sum(), correct, len(ids))

    def _supervised(self, hidden: Tensor, labels: Integers) -> tuple[Projection, Tensor]:
        hidden = self.softmax.enter(hidden)
        supervised = np.flatnonzero(labels != IGNORED)
        if len(supervised) < len(labels):
            hidden = hidden.index_select(0, to_device(supervised, hidden.device))
        hidden, bias, softcap = self._scaled(hidden), self.layer.bias, self.softcap
        if (temperature := self.temperature) != 1:
            hidden, softcap = hidden / temperature, softcap and softcap / temperature
            bias = None if bias is None else bias / temperature
        ids, dtype = to_device(labels[supervised], hidden.device).long(), compute_dtype(hidden)
        # A quantized weight is unpacked here.
        weight = self.layer.weight if isinstance(self.layer.weight, Tensor) else self.layer.weight.to(dtype)
        lora = self.layer.low_rank_term(hidden) if hasattr(self.layer, "low_rank_term") else None
        low, up = lora or (None, None)
        return Projection(hidden, weight, bias, low, up, dtype, softcap), ids

    def _scaled(self, hidden: Tensor) -> Tensor:
        return hidden if self.scale == 1 else hidden * self.scale
