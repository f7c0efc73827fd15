"""Samples replies from the model in training, with seeds that no layout changes."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainkit.errors import RunError
from trainkit.formats.hf.generation import TokenRules
from trainkit.generation.generator import Generator
from trainkit.generation.request import Request, SamplingParams
from trainkit.objectives.base import ModelView, RunContext
from trainkit.objectives.parts.sequences import Exchange
from trainkit.options import Diagnostic, Positive, Section, option
from trainkit.records import Means, Step, mean_of
from trainkit.seeds import derive_seed


class SamplingOptions(Section):
    max_completion_length: Positive = option(512, "The most tokens in a sample, within `context_length`.")
    temperature: float = option(1.0, "Divides the logits, in sampling and in the loss.", gt=0)
    top_p: float = option(1.0, "Nucleus sampling. Below 1, samples are slightly off-policy.", gt=0, le=1)
    top_k: int = option(0, "Sample among this many tokens, which is off-policy too. 0 is all.", ge=0)

    def unused_sampling(self, reason: str) -> Iterator[Diagnostic]:
        return self.unused(reason, "max_completion_length", "top_p", "top_k")


def seeds_of(run: RunContext, step: Step, prompts: Sequence[list[Exchange]]) -> list[list[int]]:
    """One for each prompt of each micro-batch, from the step and the prompt's tokens. Repeats get others."""
    seen, seeds = Counter[int](), {}
    for index, keys in run.gather(step, [[each.key for each in batch] for batch in prompts]).items():
        seeds[index] = [derive_seed(run.seed, "rollout", step.number, key, _count(seen, key)) for key in keys]
    return [seeds[index] for index in step.indices]


def _count(seen: Counter[int], key: int) -> int:
    seen[key] += 1
    return seen[key]


def sample(
    run: RunContext,
    policy: ModelView,
    options: SamplingOptions,
    prompts: Sequence[list[tuple[Exchange, int]]],
    *,
    is_greedy: bool = False,
) -> list[list[Exchange]]:
    """A reply to each prompt of each micro-batch, from its seed. A generation config plays no part."""
    codec, longest = run.description.codec, run.description.context_length
    params = SamplingParams(
        tuple(codec.end_ids),
        options.max_completion_length,
        temperature=0 if is_greedy else options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        token_rules=TokenRules(banned=tuple(codec.unwritable_ids())),
    )

    def request(prompt: Exchange, seed: int) -> Request:
        limit = min(params.max_length, longest + 1 - len(prompt.prompt))
        return Request(prompt.prompt, prompt.source, replace(params, max_length=limit), seed)

    with policy() as model:
        found = [Generator(model).generate(request(*each) for each in batch) for batch in prompts]
    if run.comm.max(any(not math.isfinite(each.score) for batch in found for each in batch))[0]:
        raise RunError(
            "the model's logits are not finite as it samples; lower the learning rate, or use bf16"
        )
    return [
        [replace(prompt, reply=each.tokens) for (prompt, _), each in zip(batch, completions, strict=True)]
        for batch, completions in zip(prompts, found, strict=True)
    ]


def is_truncated(run: RunContext, sampled: Exchange) -> bool:
    return sampled.reply[-1] not in run.description.codec.end_ids


def length_means(run: RunContext, samples: Sequence[Exchange]) -> Means:
    """This rank's."""
    return {
        "completions/mean_length": mean_of(len(each.reply) for each in samples),
        "completions/clipped_ratio": mean_of(is_truncated(run, each) for each in samples),
    }
