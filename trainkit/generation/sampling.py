"""Greedy decoding and sampling."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainkit.generation.request import Delta, SamplingParams
from trainkit.generation.search import Search
from trainkit.kernels.device import to_device


class Sampling(Search):
    """One row for each request, and one new token for each row."""

    def propose(self, logits: Tensor) -> list[Tensor]:
        """The tokens and their log-probabilities, both [rows, 1], and any likeliest ones with theirs."""
        logprobs = self._process_logits(logits)
        if self._params.temperature == 0:
            tokens = logprobs.argmax(1, keepdim=True)
        else:
            draws = np.array([[each.random.random()] for each in self.states], np.float32)
            tokens = _draw(_sampling_weights(logprobs, self._params), to_device(draws, logprobs.device))
        count = min(self._params.top_logprobs, logprobs.shape[1])
        return [tokens, logprobs.gather(1, tokens), *(logprobs.topk(count)[::-1] if count else ())]

    def accept(self, proposal: list[NDArray[Any]], *, streams: bool) -> list[Delta]:
        tokens, logprobs, *top = proposal
        totals = self._scores + logprobs[:, 0]
        ends = self._ends(np.arange(len(tokens))[:, None], tokens)[:, 0]
        deltas = []
        for row in range(len(ends)) if streams else ends.nonzero()[0].tolist():
            token, logprob = tokens.item(row), logprobs.item(row)
            completion = self._complete(row, token, logprob, totals.item(row)) if ends[row] else None
            alternatives = list(zip(top[0][row].tolist(), top[1][row].tolist(), strict=True)) if top else ()
            deltas.append(Delta(self.states[row].id, [token], [logprob], completion, alternatives))
        self._append(tokens, logprobs, totals)
        if deltas:  # Without one, no request has ended.
            self.keep(~ends)
        return deltas


def _sampling_weights(logprobs: Tensor, params: SamplingParams) -> Tensor:
    """[rows, vocabulary] -> the same: temperature, top-k, top-p, min-p. Rows need not sum to 1."""
    logits = (logprobs - logprobs.amax(1, keepdim=True)) / max(params.temperature, 1e-30)
    if 0 < params.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(params.top_k).values[:, -1:], -torch.inf)
    weights = logits.softmax(1)
    if 0 < params.top_p < 1:
        ranked, order = weights.sort(dim=1, descending=True, stable=True)
        weights = weights.scatter(1, order, ranked.masked_fill(ranked.cumsum(1) - ranked >= params.top_p, 0))
    if params.min_p:
        weights = weights.masked_fill(weights < params.min_p * weights.amax(1, keepdim=True), 0)
    return weights


def _draw(weights: Tensor, draws: Tensor) -> Tensor:
    """weights: [rows, vocabulary]. draws: [rows, 1], uniform in [0, 1). Returns tokens as [rows, 1]."""
    cumulative = weights.cumsum(1)
    # The factor keeps a draw that rounded up to 1 below the total, and so on a token that has weight.
    tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:] * (1 - 2**-22), right=True)
    return tokens.clamp_(max=weights.shape[1] - 1)  # A row of NaN would draw past its end.
