"""Contrastive preference optimization (CPO) and SimPO, which need no reference."""

from collections.abc import Iterator
from typing import Any, Literal

from torch import Tensor
from torch.nn.functional import logsigmoid

from trainkit.config.sections.objective import Needs
from trainkit.objectives.parts.pairs import PAIR_NEEDS, PairObjective, Pairs, difference
from trainkit.options import Diagnostic, Section, option


class CPO(PairObjective):
    """With d = log p_chosen - log p_rejected, and n the same per token:

    sigmoid: -log sigmoid(beta d). simpo: -log sigmoid(beta n - gamma).
    """

    class Options(Section):
        beta: float = option(0.1, "Multiplies the log-probabilities. SimPO needs 2 or more.", gt=0)
        loss_type: Literal["sigmoid", "simpo"] = option("sigmoid", "`simpo` compares means over tokens.")
        cpo_alpha: float = option(1.0, "The weight of the chosen replies' log loss. Plain SimPO has 0.", ge=0)
        simpo_gamma: float = option(0.5, "The margin that SimPO asks for.", ge=0)

        def warnings(self) -> Iterator[Diagnostic]:
            if self.loss_type != "simpo":
                yield from self.unused("without loss_type: simpo", "simpo_gamma")
            elif self.beta < 1:
                yield Diagnostic("beta", "is small for simpo, which compares means over tokens; try 2")

    @classmethod
    def needs(cls, options: Any) -> Needs:
        return PAIR_NEEDS

    @property
    def sft_weight(self) -> float:
        return float(self.options.cpo_alpha)

    def compare(self, pairs: Pairs) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        options, is_simpo = self.options, self.options.loss_type == "simpo"
        rewards = options.beta * (pairs.logprobs / pairs.lengths if is_simpo else pairs.logprobs)
        return -logsigmoid(difference(rewards) - options.simpo_gamma * is_simpo), rewards, {}
