"""Direct preference optimization (DPO), with IPO's loss and a length-normalised one."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

from torch import Tensor
from torch.nn.functional import logsigmoid

from trainkit.config.sections.objective import Needs
from trainkit.kernels.device import to_device
from trainkit.objectives.base import ModelView
from trainkit.objectives.parts.pairs import PAIR_NEEDS, PairObjective, Pairs, difference
from trainkit.objectives.parts.sequences import sequence_logprobs, with_values
from trainkit.options import Diagnostic, OneOrMore, Section, option
from trainkit.records import Step


class DPO(PairObjective):
    """With r = log p - log p_ref of a reply, d = r_chosen - r_rejected, and n the same per token:

    sigmoid: -log sigmoid(beta d). sigmoid_norm: -log sigmoid(beta n). ipo: (n - 1 / (2 beta))^2.
    """

    class Options(Section):
        beta: float = option(0.1, "The higher, the closer the model stays to the reference.", gt=0)
        loss_type: OneOrMore[Literal["sigmoid", "ipo", "sigmoid_norm", "sft"]] = option(
            ["sigmoid"], "The losses to add up. `sft` is the log loss of the chosen replies.", min_length=1
        )
        loss_weights: OneOrMore[float] | None = option(None, "A weight for each. Unset: 1.")
        precompute_ref_log_probs: bool = option(
            False, "Score all pairs once at the start, and keep no reference model."
        )

        def conflicts(self) -> Iterator[Diagnostic]:
            if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
                yield Diagnostic(
                    "loss_weights", f"needs {len(self.loss_type)} value(s), one for each loss_type"
                )
            if len(set(self.loss_type)) < len(self.loss_type):
                yield Diagnostic("loss_type", "lists a loss twice; weigh it with loss_weights")

        def warnings(self) -> Iterator[Diagnostic]:
            if "sigmoid_norm" in self.loss_type and self.beta < 1:
                yield Diagnostic("beta", "is small for sigmoid_norm, which compares means over tokens; try 2")

    @classmethod
    def needs(cls, options: Any) -> Needs:
        return replace(PAIR_NEEDS, reference="cached" if options.precompute_ref_log_probs else "weights")

    @property
    def _weights(self) -> dict[str, float]:
        names = self.options.loss_type
        return dict(zip(names, self.options.loss_weights or [1.0] * len(names), strict=True))

    @property
    def sft_weight(self) -> float:
        return self._weights.get("sft", 0.0)

    def prepare(self, step: Step, policy: ModelView) -> Step:
        if cached := self.run.cached_logprobs:
            scores = list(map(cached, step.batches))
        else:
            with self.run.reference() as reference:
                scores = [sequence_logprobs(reference, each, self.run.divide) for each in step.batches]
        batches = [
            with_values(batch, reference=each) for batch, each in zip(step.batches, scores, strict=True)
        ]
        return super().prepare(replace(step, batches=batches), policy)

    def compare(self, pairs: Pairs) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        reference = to_device(pairs.batch.by_sequence["reference"], pairs.logprobs.device)
        beta, ratios = self.options.beta, pairs.logprobs - reference.view(-1, 2)
        whole, per_token = difference(ratios), difference(ratios / pairs.lengths)
        losses = {
            "sigmoid": -logsigmoid(beta * whole),
            "sigmoid_norm": -logsigmoid(beta * per_token),
            "ipo": (per_token - 1 / (2 * beta)).square(),
        }
        weighted = (weight * losses[name] for name, weight in self._weights.items() if name != "sft")
        return sum(weighted, 0 * whole), beta * ratios, {}
