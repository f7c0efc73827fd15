"""Trains a reward model: one number for a prompt and a reply, by the Bradley-Terry loss."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import logsigmoid

from trainkit.config.sections.objective import Needs
from trainkit.kernels.device import to_device
from trainkit.models.base import ModelInputs
from trainkit.models.lm_head import LMHead, TokenMetrics
from trainkit.objectives.base import Objective
from trainkit.objectives.parts.pairs import PAIR_NEEDS, difference
from trainkit.options import Section, option
from trainkit.records import Totals


class Reward(Objective):
    """-log sigmoid(r_chosen - r_rejected - the row's margin) + c (r_chosen + r_rejected)^2"""

    class Options(Section):
        center_rewards_coefficient: float = option(
            0.0, "The weight of a term that centres rewards on 0.", ge=0
        )

    unit = "sents"

    @classmethod
    def needs(cls, options: Any) -> Needs:
        return replace(PAIR_NEEDS, reading="rankings", has_score=True)

    def loss(
        self, hidden: Tensor, inputs: ModelInputs, head: LMHead
    ) -> tuple[dict[str, Tensor], TokenMetrics]:
        assert head.reward
        batch, zero = inputs.batch, hidden.new_zeros(())
        rewards = head.reward(hidden, batch.target_lengths)
        metrics = TokenMetrics(zero, zero, batch.supervised_tokens)
        if not batch.supervised_tokens:
            return {"loss": 0 * rewards.sum()}, metrics
        rewards = rewards.view(-1, 2)
        asked = np.array([each.get("margin", 0) for each in batch.by_sequence["extra"][::2]], np.float32)
        margins = difference(rewards)
        loss = -logsigmoid(margins - to_device(asked, hidden.device)).sum()
        loss = loss + self.options.center_rewards_coefficient * rewards.sum(1).square().sum()
        values = {"accuracy": 100.0 * (margins > 0), "margin": margins, "mean_reward": rewards}
        return {"loss": loss}, metrics.with_values(values)

    def figures(self, totals: Totals) -> dict[str, float]:
        """It predicts no tokens."""
        return {"loss": totals.loss / totals.rows, **totals.objective_metrics()}
