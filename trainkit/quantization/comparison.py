"""How far a quantized model's predictions lie from the original's."""

from collections.abc import Iterable

import numpy as np
import torch

from trainkit.errors import UserError
from trainkit.model.transformer import NativeModel
from trainkit.records import IGNORED, Batch

_ROWS_AT_ONCE = 512


@torch.no_grad()
def compare(original: NativeModel, quantized: NativeModel, batches: Iterable[Batch]) -> dict[str, float]:
    """Over the supervised tokens: each one's perplexity, and KL(original || quantized) in nats."""
    sums, tokens = np.zeros(4), 0
    for batch in batches:
        places = original.ids(np.flatnonzero(batch.labels != IGNORED))
        states = [model(batch)[places] for model in (original, quantized)]
        columns = [*states, original.ids(batch.labels)[places]]
        for before, after, labels in zip(*(each.split(_ROWS_AT_ONCE) for each in columns), strict=True):
            theirs = original.generator(before).log_softmax(1)
            ours = quantized.generator(after).log_softmax(1)
            losses = [-each.gather(1, labels[:, None]).sum() for each in (theirs, ours)]
            agreeing = (theirs.argmax(1) == ours.argmax(1)).sum()
            sums += [float(each) for each in (*losses, (theirs - ours).mul_(theirs.exp_()).sum(), agreeing)]
        tokens += len(places)
    if not np.isfinite(sums).all():
        raise UserError("a model's scores are not finite on this data; check it with `evaluate`")
    before, after, divergence, agreement = (sums / tokens).tolist()
    return {
        "tokens": tokens,
        "perplexity_before": float(np.exp(before)),
        "perplexity_after": float(np.exp(after)),
        "divergence": max(divergence, 0.0),
        "agreement": 100 * agreement,
    }
