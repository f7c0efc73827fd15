"""Group relative policy optimization (GRPO), with the losses of DAPO and Dr. GRPO, and GSPO's ratio."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainkit.config.sections.objective import Needs
from trainkit.kernels.device import to_device
from trainkit.models.base import ModelInputs
from trainkit.models.lm_head import LMHead, TokenMetrics
from trainkit.objectives.base import ModelView, Objective, Term
from trainkit.objectives.parts.rollouts import SamplingOptions, is_truncated, sample, seeds_of
from trainkit.objectives.parts.scoring import StepScorer
from trainkit.objectives.parts.sequences import (
    Exchange,
    batch_of,
    exchanges_of,
    reply_lengths,
    sums_by_sequence,
    token_logprobs,
)
from trainkit.options import Diagnostic, OneOrMore, Positive, option
from trainkit.records import IGNORED, Batch, Step, Totals, mean_of, token_counts
from trainkit.rewards import (
    RewardSpec,
    answer_needed,
    check_arguments,
    load_rewards,
)
from trainkit.seeds import derive_seed

logger = logging.getLogger(__name__)

_LEAST_SPREAD = 1e-4


class GRPO(Objective):
    """A token's loss is -min(r A, clip(r) A) + beta r (exp(d) - d - 1), where d = log p_ref - log p.

    r is p over the p that sampled. A is the sample's reward less its group's mean, over their deviation.
    """

    class Options(SamplingOptions):
        rewards: OneOrMore[RewardSpec] = option(
            ..., "The reward functions, which are added up.", min_length=1
        )
        reward_weights: OneOrMore[float] | None = option(None, "A weight for each. Unset: 1.")
        num_generations: int = option(8, "The samples for each prompt.", ge=2)
        scale_rewards: Literal["group", "batch", "none"] = option(
            "group", "Whose deviation divides an advantage: its group's, the step's, or none."
        )
        loss_type: Literal["dapo", "grpo", "dr_grpo"] = option(
            "dapo",
            "Average over all tokens, over each sample's first, or over `max_completion_length` for each.",
        )
        mask_truncated_completions: bool = option(
            False, "Give no loss to samples that reach the length limit."
        )
        beta: float = option(0.0, "The weight of the KL term. 0 needs no reference.", ge=0)
        use_bias_correction_kl: bool = option(True, "Multiply the KL term by the probability ratio.")
        num_iterations: Positive = option(1, "The updates that each step makes from its samples.")
        epsilon: float = option(0.2, "How far the ratio may fall below 1 in later iterations.", gt=0)
        epsilon_high: float | None = option(None, "How far it may rise. Unset: `epsilon`.", gt=0)
        importance_sampling_level: Literal["token", "sequence"] = option(
            "token", "`sequence` is GSPO: one ratio for each sample."
        )

        def conflicts(self) -> Iterator[Diagnostic]:
            if self.reward_weights is not None and len(self.reward_weights) != len(self.rewards):
                yield Diagnostic("reward_weights", f"needs {len(self.rewards)} value(s), one for each reward")

        def warnings(self) -> Iterator[Diagnostic]:
            if self.num_iterations == 1:
                reason = "with num_iterations: 1, where the ratio is 1"
                yield from self.unused(reason, "epsilon", "epsilon_high", "importance_sampling_level")
            if not self.beta:
                yield from self.unused("without beta", "use_bias_correction_kl")

    unit = "sents"

    @classmethod
    def needs(cls, options: Any) -> Needs:
        rewards = getattr(options, "rewards", ())
        return Needs(
            reading="prompts",
            answer=answer_needed(rewards),
            reward_models=tuple(
                each["model"] for each in rewards if isinstance(each, dict) and "model" in each
            ),
            reference="weights" if options.beta else None,
            samples=options.num_generations,
            sample_tokens=options.max_completion_length,
            updates=options.num_iterations,
            criterion="reward",
            has_dropout=False,
            is_model_parallel=False,
        )

    @classmethod
    def check(cls, options: Any, sample: Batch) -> None:
        load_rewards(options.rewards, torch.device("cpu"))
        if prompts := exchanges_of(sample):
            check_arguments(options.rewards, {name for each in prompts for name in each.extra["columns"]})

    def prepare(self, step: Step, policy: ModelView) -> Step:
        options, run, size = self.options, self.run, self.options.num_generations
        prompts = list(map(exchanges_of, step.batches))
        requests = [
            [
                (each, derive_seed(seed, number))
                for each, seed in zip(*batch, strict=True)
                for number in range(size)
            ]
            for batch in zip(prompts, seeds_of(run, step, prompts), strict=True)
        ]
        sampled = sample(run, policy, options, requests)
        scored = self._scorer(step, sampled)
        if np.isnan(rewards := scored.rewards).all():
            logger.warning("Step %d teaches nothing, as every reward is None", step.number)
        advantages, spreads = _advantages(rewards.reshape(-1, size), options.scale_rewards)
        batches = [
            self._batch(each, advantages.ravel()[scored.places[index]]) if each else filler
            for each, index, filler in zip(sampled, step.indices, step.batches, strict=True)
        ]
        if options.num_iterations > 1:
            batches = self._with_logprobs(batches, "old", policy)
        if options.beta:
            batches = self._with_logprobs(batches, "reference", run.reference)
        counted = sum(len(each.reply) for batch in sampled for each in batch if self._counts(each))
        tokens, counted = map(round, run.comm.sum(sum(each.supervised_tokens for each in batches), counted))
        spread = {"reward_std": (_deviation(rewards), 1.0), "frac_reward_zero_std": mean_of(spreads < 1e-8)}
        return replace(
            step,
            batches=batches,
            tokens=tokens,
            rows=len(rewards),
            sequences=len(rewards),
            counts={"trained": counted},
            means=scored.means | spread,
            completions=scored.shown(advantages[0]),
        )

    @torch.no_grad()
    def validate(self, step: Step, policy: ModelView) -> Totals:
        """Rewards one greedy reply to each prompt."""
        requests = [[(each, 0) for each in exchanges_of(batch)] for batch in step.batches]
        sampled = sample(self.run, policy, self.options, requests, is_greedy=True)
        return Totals(means=self._scorer(step, sampled).means)

    def terms(self, step: Step) -> dict[str, Term]:
        return {"loss": Term(step.counts["trained"] if self.options.loss_type == "dapo" else step.rows)}

    def loss(
        self, hidden: Tensor, inputs: ModelInputs, head: LMHead
    ) -> tuple[dict[str, Tensor], TokenMetrics]:
        options, batch, device = self.options, inputs.batch, hidden.device
        logprobs, metrics = replace(head, temperature=options.temperature).token_logprobs(
            hidden, inputs.labels
        )
        if not batch.supervised_tokens:
            return {"loss": logprobs.sum()}, metrics
        counts, values = token_counts(batch, "supervised"), {}
        advantages, weights = (
            to_device(batch.by_sequence[key].repeat(counts), device) for key in ("advantage", "weight")
        )
        given = {
            name: to_device(each[batch.labels != IGNORED], device) for name, each in batch.by_token.items()
        }
        changes = by_token = logprobs - given.get("old", logprobs.detach())
        if options.importance_sampling_level == "sequence":
            means = sums_by_sequence(changes, batch) / reply_lengths(batch, device)
            changes = means.index_select(0, to_device(np.arange(len(counts)).repeat(counts), device))
        ratios, low, high = changes.exp(), 1 - options.epsilon, 1 + (options.epsilon_high or options.epsilon)
        losses = -torch.minimum(ratios * advantages, ratios.clamp(low, high) * advantages)
        if "old" in given:
            below, above = (ratios < low) & (advantages < 0), (ratios > high) & (advantages > 0)
            values = {
                f"clip_ratio/{key}_mean": each
                for key, each in (("low", below), ("high", above), ("region", below | above))
            }
        if options.beta:
            gaps = given["reference"] - logprobs
            correction = by_token.exp() if options.use_bias_correction_kl else 1
            values["kl"] = divergences = (gaps.expm1() - gaps) * correction
            losses = losses + options.beta * divergences
        return {"loss": (weights * losses).sum()}, metrics.with_values(values)

    def figures(self, totals: Totals) -> dict[str, float]:
        return super().figures(totals) if totals.tokens else totals.objective_metrics()

    @cached_property
    def _scorer(self) -> StepScorer:
        functions = load_rewards(self.options.rewards, self.model.device)
        weights = self.options.reward_weights or [1.0] * len(functions)
        return StepScorer(self.run, functions, weights, self.training.step_limit)

    def _with_logprobs(self, batches: list[Batch], name: str, view: ModelView) -> list[Batch]:
        with view() as model:
            found = [
                token_logprobs(model, each, self.run.divide, self.options.temperature) for each in batches
            ]
        return [
            replace(batch, by_token={**batch.by_token, name: each})
            for batch, each in zip(batches, found, strict=True)
        ]

    def _counts(self, sampled: Exchange) -> bool:
        return not (self.options.mask_truncated_completions and is_truncated(self.run, sampled))

    def _batch(self, sampled: list[Exchange], advantages: NDArray[np.float64]) -> Batch:
        options, weights = self.options, np.array(list(map(self._counts, sampled)), np.float32)
        if options.loss_type == "grpo":
            weights /= [len(each.reply) for each in sampled]
        elif options.loss_type == "dr_grpo":
            weights /= options.max_completion_length
        values = {"advantage": advantages.astype(np.float32), "weight": weights}
        return replace(batch_of(sampled), shares_prefixes=True, by_sequence=values)


def _deviation(values: NDArray[np.float64]) -> float:
    known = values[~np.isnan(values)]
    return float(known.std(ddof=1)) if len(known) > 1 else 0.0


def _advantages(rewards: NDArray[np.float64], scale: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """rewards: [groups, samples]. Returns their advantages, 0 for a NaN, and each group's deviation."""
    known = np.count_nonzero(~np.isnan(rewards), axis=1, keepdims=True)
    centred = np.nan_to_num(rewards - np.nansum(rewards, axis=1, keepdims=True) / known.clip(1))
    spreads = np.array(list(map(_deviation, rewards)))
    if scale == "none":
        return centred, spreads
    return centred / (
        (spreads[:, None] if scale == "group" else _deviation(rewards)) + _LEAST_SPREAD
    ), spreads
