"""Distillation: a student learns a teacher's distribution at each token of the data or of its own samples."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

from torch import Tensor

from trainkit.config.sections.objective import Needs
from trainkit.models.base import ModelInputs
from trainkit.models.lm_head import LMHead, TokenMetrics
from trainkit.objectives.base import ModelView, Objective
from trainkit.objectives.parts.rollouts import SamplingOptions, length_means, sample, seeds_of
from trainkit.objectives.parts.sequences import batch_of, exchanges_of
from trainkit.options import Diagnostic, Text, option
from trainkit.records import Reading, Step, Totals


class Distill(Objective):
    """The mean over tokens of the divergence that `TeacherKL` defines, plus `sft_weight` x cross-entropy."""

    class Options(SamplingOptions):
        teacher_model_name_or_path: Text = option(..., "The teacher: any model with the student's tokenizer.")
        beta: float = option(
            0.0, "0 is the forward KL divergence, 1 the reverse, and between them Jensen-Shannon.", ge=0, le=1
        )
        lmbda: float = option(
            0.0, "The share of examples whose reply the student samples itself.", ge=0, le=1
        )
        sft_weight: float = option(0.0, "The weight of cross-entropy on the data's own tokens.", ge=0)

        def conflicts(self) -> Iterator[Diagnostic]:
            if self.sft_weight and self.lmbda:
                yield Diagnostic("sft_weight", "would teach the student its own samples; it needs lmbda: 0")

        def warnings(self) -> Iterator[Diagnostic]:
            if not self.lmbda:
                yield from self.unused_sampling("with lmbda: 0, which samples nothing")

    reads = ("training.label_smoothing",)
    is_per_token = True
    unit = "tokens"

    @classmethod
    def needs(cls, options: Any) -> Needs:
        reading: Reading = "prompts" if options.lmbda == 1 else "replies" if options.lmbda else "supervised"
        return Needs(
            reading=reading,
            teacher=getattr(options, "teacher_model_name_or_path", None),
            samples=int(options.lmbda > 0),
            sample_tokens=options.max_completion_length,
            criterion="loss" if options.lmbda else "ppl",
            is_model_parallel=False,
        )

    def prepare(self, step: Step, policy: ModelView) -> Step:
        if not self.options.lmbda:
            return step
        run, examples = self.run, list(map(exchanges_of, step.batches))
        chosen = [
            {
                place: (each, seed)
                for place, (each, seed) in enumerate(zip(*batch, strict=True))
                if self._samples(seed)
            }
            for batch in zip(examples, seeds_of(run, step, examples), strict=True)
        ]
        sampled = sample(run, policy, self.options, [list(each.values()) for each in chosen])
        for batch, places, replies in zip(examples, chosen, sampled, strict=True):
            for place, each in zip(places, replies, strict=True):
                batch[place] = each
        batches = [
            batch_of(each) if each else filler for each, filler in zip(examples, step.batches, strict=True)
        ]
        means = length_means(run, [each for batch in sampled for each in batch])
        found = Totals(tokens=sum(each.supervised_tokens for each in batches), means=means).over(run.comm)
        return replace(step, batches=batches, tokens=found.tokens, means=found.means)

    def _samples(self, seed: int) -> bool:
        """The toss of an example's coin, which is not the first number that it samples with."""
        return bool(Random(f"coin {seed}").random() < self.options.lmbda)

    def loss(
        self, hidden: Tensor, inputs: ModelInputs, head: LMHead
    ) -> tuple[dict[str, Tensor], TokenMetrics]:
        assert self.teacher
        options = self.options
        teacher = self.teacher.divergence(inputs, 1.0, options.temperature, options.beta, options.sft_weight)
        loss, metrics = head.cross_entropy(hidden, inputs.labels, self.training.label_smoothing, teacher)
        return {"loss": loss}, metrics
