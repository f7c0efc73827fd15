"""The log-probabilities of a prompt's own tokens."""

from collections.abc import Sequence

import torch

from trainkit.generation.request import Alternatives
from trainkit.models.base import Model
from trainkit.records import Batch

_ROWS_AT_ONCE = 256


@torch.no_grad()
def prompt_logprobs(model: Model, prompt: Sequence[int], top: int) -> list[tuple[float, Alternatives]]:
    """For each token after the first: its log-probability, and the `top` likeliest tokens in its place."""
    scores: list[tuple[float, Alternatives]] = []
    if len(prompt) < 2:
        return scores
    batch = Batch.of([list(prompt[:-1])], [list(prompt[1:])])
    parts = (each.split(_ROWS_AT_ONCE) for each in (model(batch), model.ids(batch.labels)))
    for hidden, labels in zip(*parts, strict=True):
        table = model.lm_head.logits(hidden).log_softmax(1, dtype=torch.float32)
        values, ids = (each.tolist() for each in table.topk(min(top, table.shape[1])))
        for own, *best in zip(table.gather(1, labels[:, None])[:, 0].tolist(), ids, values, strict=True):
            scores.append((own, list(zip(*best, strict=True))))
    return scores
