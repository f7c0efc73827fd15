"""Orders a request's finished outputs anew: by minimum Bayes risk, or with a coverage penalty."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainkit.generation.request import Completion, Request
from trainkit.kernels.attention import PackedAttention
from trainkit.kernels.dropout import Dropout
from trainkit.models.base import Model
from trainkit.records import Batch

# sacreBLEU's chrF.
_ORDERS, _BETA = 6, 2
_LEAST_COVERAGE = 1e-20


def by_expected_chrf(outputs: Sequence[Completion], texts: Sequence[str]) -> list[Completion]:
    """First comes the sample with the highest mean chrF, when all the samples are taken for references."""
    order = np.argsort(-pairwise_chrf(texts).mean(1), kind="stable").tolist()
    # A text that was drawn again comes after all the different ones.
    return [outputs[each] for each in sorted(order, key=lambda at: texts.index(texts[at]) != at)]


def pairwise_chrf(texts: Sequence[str]) -> NDArray[np.float64]:
    """[hypotheses, references], from 0 to 1."""
    squeezed = ["".join(each.split()) for each in texts]
    precision, orders = np.zeros((2, len(texts), len(texts)))
    for order in range(1, _ORDERS + 1):
        ngrams = [Counter(each[at : at + order] for at in range(len(each) - order + 1)) for each in squeezed]
        columns = {ngram: column for column, ngram in enumerate(set().union(*ngrams))}
        counts = np.zeros((len(texts), len(columns)), np.int32)
        for row, found in zip(counts, ngrams, strict=True):
            row[[columns[each] for each in found]] = list(found.values())
        totals = counts.sum(1)
        precision += np.array([np.minimum(row, counts).sum(1) for row in counts]) / totals.clip(1)[:, None]
        orders += np.outer(totals > 0, totals > 0)
    precision /= orders.clip(1)
    recall = precision.T
    return (1 + _BETA**2) * precision * recall / (_BETA**2 * precision + recall).clip(1e-30)


@torch.no_grad()
def with_coverage_penalty(
    model: Model, request: Request, outputs: Sequence[Completion], kind: str, beta: float
) -> list[Completion]:
    """Takes a penalty off each score, and sorts them.

    A source token's coverage c is the attention that it gets from the whole output, in the last layer and as
    the mean of the heads. `wu` is -beta x sum ln min(c, 1), and `summary` is beta x sum max(c - 1, 0).
    """
    rows = [[*request.prompt, *each.tokens[:-1]] for each in outputs]
    inputs = model.inputs(Batch.of(rows, rows, [request.source or []] * len(rows)))
    attention, last = inputs.attend_to_source, list[Tensor]()
    assert isinstance(attention, PackedAttention)

    def recording(layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
        last[:] = query, key
        return attention(layer, query, key, value, dropout)

    model(replace(inputs, attend_to_source=recording))
    scored = []
    for output, weights in zip(outputs, attention.weights_by_sequence(*last), strict=True):
        coverage = weights.mean(0)[len(request.prompt) - 1 :].sum(0).cpu().numpy()
        by_token = -np.log(coverage.clip(_LEAST_COVERAGE, 1)) if kind == "wu" else coverage.clip(1) - 1
        scored.append(replace(output, score=output.score - beta * float(by_token.sum())))
    return sorted(scored, key=lambda each: -each.score)
