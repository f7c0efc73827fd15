"""A frozen language model, towards whose predictions the loss pulls the model's."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from trainkit.kernels.device import to_device
from trainkit.models.transformer import Estimator, ModelInputs, NativeModel, sequence_means
from trainkit.objectives.cross_entropy import TeacherKL
from trainkit.records import IGNORED

# The estimator's loss: its squared error against the corpus's scores.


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


@dataclass(frozen=True)
class Teacher:
    """`start_ids` are the trained model's start token and the prior's own, if both have one."""

    model: NativeModel
    weight: float
    temperature: float
    start_ids: tuple[int, int] | None = None

    @torch.no_grad()
    def kl_term(self, feed: ModelInputs) -> TeacherKL:
        """It reads the whole target in its own type, whichever tokens of it `feed` holds."""
        batch, device = feed.batch, self.model.device
        inputs, firsts = batch.inputs.copy(), np.cumsum(batch.target_lengths) - batch.target_lengths
        if self.start_ids:
            inputs[firsts[inputs[firsts] == self.start_ids[0]]] = self.start_ids[1]
        with torch.autocast(device.type, enabled=False):
            states = self.model(replace(batch, source=None, source_lengths=None, inputs=inputs))
        supervised = np.arange(len(inputs))[feed.places][feed.labels != IGNORED]
        return TeacherKL(
            states[self.model.ids(supervised)], self.model.generator, self.weight, self.temperature
        )
