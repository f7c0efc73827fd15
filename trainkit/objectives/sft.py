"""Supervised training (SFT): cross-entropy, with label smoothing, an LM prior and a quality estimator."""

import numpy as np
from torch import Tensor, nn

from trainkit.config.sections.objective import LOSS_KEYS
from trainkit.kernels.device import to_device
from trainkit.models.base import ModelInputs
from trainkit.models.lm_head import LMHead, TokenMetrics
from trainkit.models.transformer import sequence_means
from trainkit.objectives.base import Objective, Term
from trainkit.optim.schedules import value_at
from trainkit.records import Step


class SFT(Objective):
    reads = tuple(LOSS_KEYS)
    is_per_token = True

    @property
    def _estimator(self) -> nn.Module | None:
        return getattr(self.model, "estimator", None)

    def terms(self, step: Step) -> dict[str, Term]:
        if self._estimator is None:
            return super().terms(step)
        weight = value_at(step.number, self.training.estim_loss_lambda, self.training.estim_loss_lambda_steps)
        return super().terms(step) | {"estimator": Term(step.scored, weight)}

    def loss(
        self, hidden: Tensor, inputs: ModelInputs, head: LMHead
    ) -> tuple[dict[str, Tensor], TokenMetrics]:
        weight, tau = self.training.lm_prior_lambda, self.training.lm_prior_tau
        teacher = self.teacher.divergence(inputs, weight * tau**2, tau) if self.teacher else None
        loss, metrics = head.cross_entropy(hidden, inputs.labels, self.training.label_smoothing, teacher)
        if self._estimator is None:
            return {"loss": loss}, metrics
        return {"loss": loss, "estimator": self._squared_errors(hidden, inputs, self._estimator)}, metrics

    def _squared_errors(self, hidden: Tensor, inputs: ModelInputs, estimator: nn.Module) -> Tensor:
        """This rank's share of the sum over the sequences that have a score.

        The estimator runs even if none has one, so that all ranks use the same parameters.
        """
        batch, ranks = inputs.batch, self.sequence_ranks
        local, size = sequence_means(hidden, batch.target_lengths, inputs.places), ranks.size if ranks else 1
        means = ranks.all_reduce(local.detach()) if ranks else local.detach()
        # Every sequence rank runs the full estimator, and their gradients are summed. So the loss is divided
        # by their number, and the gradient of the local tokens is multiplied by it again.
        means = means + (local - local.detach()) * size
        given = np.full(len(means), np.nan, np.float32) if batch.scores is None else batch.scores
        scores = to_device(given, means.device).to(means.dtype)
        errors = estimator(means.to(hidden.dtype)).to(means.dtype) - scores.nan_to_num()
        return errors.where(~scores.isnan(), 0.0).square().sum() / size
