"""R-Drop (Liang et al. 2021): two passes with different dropout masks must predict alike."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from trainkit.config.sections.objective import Needs
from trainkit.kernels.cross_entropy import TwinKL
from trainkit.kernels.device import to_device
from trainkit.models.base import ModelInputs
from trainkit.models.lm_head import LMHead, TokenMetrics
from trainkit.objectives.base import ModelView, Objective
from trainkit.options import Section, option
from trainkit.records import Step


class RDrop(Objective):
    """(CE(p) + CE(q) + alpha x (KL(p || q) + KL(q || p)) / 2) / 2, for each token's two predictions.

    That is half of the paper's loss, so that it is plain cross-entropy where p and q agree.
    """

    class Options(Section):
        alpha: float = option(5.0, "The weight of the divergence between the two predictions.", gt=0)

    reads = ("training.label_smoothing",)

    @classmethod
    def needs(cls, options: Any) -> Needs:
        return Needs(has_twins=True, is_model_parallel=False)

    def prepare(self, step: Step, policy: ModelView) -> Step:
        return replace(step, batches=[each.twinned() for each in step.batches])

    def loss(
        self, hidden: Tensor, inputs: ModelInputs, head: LMHead
    ) -> tuple[dict[str, Tensor], TokenMetrics]:
        lengths, labels = inputs.batch.target_lengths, inputs.labels
        if inputs.batch.group == 2:  # A filler has no twin, and no loss.
            is_second = (np.arange(len(lengths)) % 2).repeat(lengths)
            side_by_side = np.argsort(is_second, kind="stable").reshape(2, -1).T.ravel()
            hidden = hidden.index_select(0, to_device(side_by_side, hidden.device))
            labels = labels[side_by_side]
        divergence = TwinKL(self.options.alpha / 2)
        loss, both = head.cross_entropy(hidden, labels, self.training.label_smoothing, divergence)
        return {"loss": loss / 2}, TokenMetrics(both.nll / 2, both.correct / 2, both.tokens // 2)
