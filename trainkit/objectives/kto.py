"""Kahneman-Tversky optimization (KTO), on single replies that are good or bad."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from trainkit.config.sections.objective import Needs
from trainkit.kernels.device import to_device
from trainkit.models.base import ModelInputs
from trainkit.models.lm_head import LMHead, TokenMetrics
from trainkit.objectives.base import ModelView, Objective
from trainkit.objectives.parts.pairs import PAIR_NEEDS
from trainkit.objectives.parts.sequences import (
    batch_of,
    exchanges_of,
    sequence_logprobs,
    sums_by_sequence,
    with_values,
)
from trainkit.options import Section, option
from trainkit.records import Batch, Step, Totals


class KTO(Objective):
    """With r = log p - log p_ref: sigmoid(beta (z - r)) for a good reply, else sigmoid(beta (r - z)).

    The baseline z is the step's mean r of prompts with other examples' replies, or 0 if that is negative.
    """

    class Options(Section):
        beta: float = option(0.1, "The higher, the closer the model stays to the reference.", gt=0)
        desirable_weight: float = option(1.0, "The weight of a good reply.", ge=0)
        undesirable_weight: float = option(1.0, "The weight of a bad reply.", ge=0)

    unit = "sents"

    @classmethod
    def needs(cls, options: Any) -> Needs:
        return replace(PAIR_NEEDS, reading="labels", reference="weights")

    def prepare(self, step: Step, policy: ModelView) -> Step:
        run, mismatched = self.run, self._mismatched(step)
        with run.reference() as reference:
            scores = [sequence_logprobs(reference, each, run.divide) for each in step.batches]
            before = [sequence_logprobs(reference, each, run.divide) for each in mismatched]
        with policy() as model:
            now = [sequence_logprobs(model, each, run.divide) for each in mismatched]
        ratios = sum(
            float((ours - theirs).sum(dtype=np.float64)) for ours, theirs in zip(now, before, strict=True)
        )
        baseline = max(0.0, run.comm.sum(ratios)[0] / step.rows)
        batches = [
            with_values(batch, reference=each, baseline=np.full_like(each, baseline))
            for batch, each in zip(step.batches, scores, strict=True)
        ]
        return replace(step, batches=batches, means={"kl": (baseline, 1.0)})

    def _mismatched(self, step: Step) -> list[Batch]:
        """Each prompt with the next example's reply, in an order that no division of the step changes."""
        local, limit = list(map(exchanges_of, step.batches)), self.run.description.context_length
        found = self.run.gather(step, [[(each.key, each.reply) for each in batch] for batch in local])
        ranked = sorted(
            (key, index, place, reply)
            for index, batch in found.items()
            for place, (key, reply) in enumerate(batch)
        )
        following = zip(ranked, ranked[1:] + ranked[:1], strict=True)
        replies = {(index, place): other[3] for (_, index, place, _), other in following}
        return [
            batch_of(
                [
                    replace(each, reply=replies[index, place][: limit + 1 - len(each.prompt)])
                    for place, each in enumerate(batch)
                ]
            )
            for index, batch in zip(step.indices, local, strict=True)
            if batch and len(ranked) > 1
        ]

    def loss(
        self, hidden: Tensor, inputs: ModelInputs, head: LMHead
    ) -> tuple[dict[str, Tensor], TokenMetrics]:
        (logprobs, metrics), batch, options = (
            head.token_logprobs(hidden, inputs.labels),
            inputs.batch,
            self.options,
        )
        if not batch.supervised_tokens:
            return {"loss": logprobs.sum()}, metrics
        sums, is_good = (
            sums_by_sequence(logprobs, batch),
            np.array([each["label"] for each in batch.by_sequence["extra"]]),
        )
        reference, baseline = (
            to_device(batch.by_sequence[key], hidden.device) for key in ("reference", "baseline")
        )
        good, bad = (to_device(np.flatnonzero(each), hidden.device) for each in (is_good, ~is_good))
        rewards, gains = options.beta * (sums - reference), options.beta * (sums - reference - baseline)
        loss = options.desirable_weight * (-gains[good]).sigmoid().sum()
        loss = loss + options.undesirable_weight * gains[bad].sigmoid().sum()
        values = {"rewards/chosen": rewards[good], "rewards/rejected": rewards[bad]}
        return {"loss": loss}, metrics.with_values(
            values | {"logps/chosen": sums[good], "logps/rejected": sums[bad]}
        )

    def figures(self, totals: Totals) -> dict[str, float]:
        figures = super().figures(totals)
        if {"rewards/chosen", "rewards/rejected"} <= figures.keys():
            figures["rewards/margins"] = figures["rewards/chosen"] - figures["rewards/rejected"]
        return figures
