"""Group relative policy optimization (GRPO), with the losses of DAPO and Dr. GRPO, and GSPO's ratio."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainkit.config.sections.objective import Needs
from trainkit.errors import RewardError
from trainkit.kernels.device import to_device
from trainkit.models.base import ModelInputs
from trainkit.models.lm_head import LMHead, TokenMetrics
from trainkit.objectives.base import ModelView, Objective, Term
from trainkit.objectives.parts.rewards import (
    Reward,
    RewardSpec,
    Sample,
    answer_needed,
    check_arguments,
    load_rewards,
)
from trainkit.objectives.parts.rollouts import SamplingOptions, is_truncated, length_means, sample, seeds_of
from trainkit.objectives.parts.sequences import (
    Exchange,
    batch_of,
    exchanges_of,
    reply_lengths,
    sums_by_sequence,
    token_logprobs,
)
from trainkit.options import Diagnostic, OneOrMore, Positive, option
from trainkit.readers.words import NEWLINE
from trainkit.records import IGNORED, Batch, Means, Step, Totals, mean_of, token_counts
from trainkit.seeds import derive_seed

logger = logging.getLogger(__name__)

_LEAST_SPREAD = 1e-4
_OWN_METRIC = re.compile(
    r"event|step|corpus|loss|nll|perplexity|accuracy|bleu|chrf|ter|kl|tokens|grad_norm|learning_rate"
    r"|reward|reward_std|completions/(mean_length|clipped_ratio)|rewards/.*/mean"
)


@dataclass
class _Scored:
    """Samples by micro-batch, and `rewards` of the whole step by its places: [samples, functions].

    A reward of None is NaN. `columns` are what the functions logged for this rank's first micro-batch.
    """

    samples: list[list[Sample]]
    rewards: dict[int, NDArray[np.float64]] = field(default_factory=dict)
    means: Means = field(default_factory=dict)
    columns: dict[str, Sequence[Any]] = field(default_factory=dict)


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
        return Needs(
            reading="prompts",
            answer=answer_needed(getattr(options, "rewards", ())),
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
        scored = self._score(step, sampled)
        rewards = self._summed(np.concatenate(list(scored.rewards.values())))
        if np.isnan(rewards).all():
            logger.warning("Step %d teaches nothing, as every reward is None", step.number)
        advantages, spreads = _advantages(rewards.reshape(-1, size), options.scale_rewards)
        ends = np.cumsum([len(each) for each in scored.rewards.values()])[:-1]
        by_place = dict(zip(scored.rewards, np.split(advantages.ravel(), ends), strict=True))
        batches = [
            self._batch(each, by_place[index]) if each else filler
            for each, index, filler in zip(sampled, step.indices, step.batches, strict=True)
        ]
        for name, view in (
            ("old", options.num_iterations > 1 and policy),
            ("reference", options.beta and run.reference),
        ):
            if view:
                with view() as model:
                    found = [token_logprobs(model, each, run.divide, options.temperature) for each in batches]
                batches = [
                    replace(batch, by_token={**batch.by_token, name: each})
                    for batch, each in zip(batches, found, strict=True)
                ]
        replies = [each for batch in sampled for each in batch]
        tokens, counted = map(
            round,
            run.comm.sum(
                sum(len(each.reply) for each in replies),
                sum(len(each.reply) for each in filter(self._counts, replies)),
            ),
        )
        spread = {"reward_std": (_deviation(rewards), 1.0), "frac_reward_zero_std": mean_of(spreads < 1e-8)}
        return replace(
            step,
            batches=batches,
            tokens=tokens,
            rows=len(rewards),
            sequences=len(rewards),
            counts={"trained": counted},
            means=scored.means | spread,
            completions=_shown(scored, rewards[:size], advantages[0]),
        )

    @torch.no_grad()
    def validate(self, step: Step, policy: ModelView) -> Totals:
        """Rewards one greedy reply to each prompt."""
        requests = [[(each, 0) for each in exchanges_of(batch)] for batch in step.batches]
        sampled = sample(self.run, policy, self.options, requests, is_greedy=True)
        return Totals(means=self._score(step, sampled).means)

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
    def _rewards(self) -> list[Reward]:
        return load_rewards(self.options.rewards, self.model.device)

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

    def _summed(self, rewards: NDArray[np.float64]) -> NDArray[np.float64]:
        """[samples, functions] -> [samples], and NaN for one that no function has rewarded."""
        sums = np.nansum(rewards * (self.options.reward_weights or 1), axis=1)
        return np.where(np.isnan(rewards).all(1), np.nan, sums)

    def _score(self, step: Step, sampled: list[list[Exchange]]) -> _Scored:
        """Calls each function once for each micro-batch. If one fails on any rank, all raise."""
        run, scored = self.run, _Scored([list(map(self._as_sample, batch)) for batch in sampled])
        logged, local, fault = (
            Totals(means=length_means(run, [each for batch in sampled for each in batch])),
            [],
            None,
        )

        def log_metric(name: str, value: float) -> None:
            nonlocal logged
            if _OWN_METRIC.fullmatch(name):
                raise ValueError(f"`{name}` is one of trainkit's metrics; log it under another name")
            logged += Totals(means={name: (float(value), 1.0)})

        state = SimpleNamespace(global_step=max(0, step.number - 1), max_steps=self.training.step_limit)
        others = {"trainer_state": state, "log_metric": log_metric, "log_extra": scored.columns.setdefault}
        try:
            for batch in scored.samples:
                local.append(
                    np.stack([each(batch, others) for each in self._rewards], 1).tolist() if batch else []
                )
        except RewardError as error:
            fault = str(error)
        if fault := next(filter(None, run.comm.gather(fault)), None):
            raise RewardError(fault)
        width = len(self._rewards)
        scored.rewards = {
            at: np.array(each).reshape(-1, width) for at, each in run.gather(step, local).items()
        }
        table = np.concatenate(list(scored.rewards.values()))
        columns = {"reward": self._summed(table)}
        columns |= {
            f"rewards/{each.name}/mean": column for each, column in zip(self._rewards, table.T, strict=True)
        }
        scored.means = {name: mean_of(each[~np.isnan(each)]) for name, each in columns.items()}
        scored.means |= logged.over(run.comm).means
        return scored

    def _as_sample(self, sampled: Exchange) -> Sample:
        codec, is_chat = self.run.description.codec, sampled.extra["is_chat"]
        ids = sampled.reply if is_truncated(self.run, sampled) else sampled.reply[:-1]
        pipeline, continued = self._pipelines[is_chat], [] if is_chat or sampled.source else sampled.prompt
        text = codec.cleaned_up(codec.decode_output(ids, pipeline, continued))
        return Sample(text.replace(NEWLINE, "\n"), sampled.reply, sampled.extra)

    @cached_property
    def _pipelines(self) -> tuple[Any, Any]:
        """What restores plain text, and what restores a reply in a chat."""
        pipeline = self.run.description.codec.pipeline()
        return pipeline, pipeline.only()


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


def _shown(
    scored: _Scored, rewards: NDArray[np.float64], advantages: NDArray[np.float64]
) -> list[dict[str, Any]]:
    """The step's first group, which is the leader's. Other ranks log nothing."""
    return [
        {
            "prompt": prompt
            if isinstance(prompt := each.extra["prompt"], str)
            else str(prompt[-1]["content"]),
            "completion": each.text,
            **{name: str(column[place]) for name, column in scored.columns.items() if place < len(column)},
            "reward": None if np.isnan(rewards[place]) else round(float(rewards[place]), 4),
            "advantage": round(float(advantages[place]), 4),
        }
        for place, each in enumerate(scored.samples[0][: len(rewards)])
    ]
