"""The estimator's loss: its squared error against the corpus's scores."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from trainkit.model.estimator import Estimator, sequence_means
from trainkit.model.placement import to_device
from trainkit.model.transformer import ModelInputs


def squared_errors(
    hidden: Tensor,
    estimator: Estimator,
    feed: ModelInputs,
    *,
    summed: Callable[[Tensor], Tensor] | None = None,
    sequence_ranks: int = 1,
    tensor_ranks: int = 1,
) -> Tensor:
    """This rank's share of the sum over the sequences that have a score. hidden: [target tokens, hidden].

    `summed` adds a tensor up over the `sequence_ranks`. The head runs even if there is no score, so that
    all ranks use the same parameters.
    """
    batch = feed.batch
    own = sequence_means(hidden, batch.target_lengths, feed.places)
    means = summed(own.detach()) if summed else own.detach()
    # Every rank of a split runs the whole head. Sequence ranks later sum the head's gradients, and tensor
    # ranks those of `hidden`, so each is scaled to count once.
    means = means + (own - own.detach()) * (sequence_ranks / tensor_ranks)
    given = np.full(len(means), np.nan, np.float32) if batch.scores is None else batch.scores
    scores = to_device(given, means.device).to(means.dtype)
    errors = estimator(means.to(hidden.dtype)).to(means.dtype) - scores.nan_to_num()
    return errors.where(~scores.isnan(), 0.0).square().sum() / sequence_ranks
