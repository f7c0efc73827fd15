"""Odds ratio preference optimization (ORPO), which needs no reference."""

from typing import Any

from torch import Tensor
from torch.nn.functional import logsigmoid

from trainkit.config.sections.objective import Needs
from trainkit.objectives.parts.pairs import PAIR_NEEDS, PairObjective, Pairs, difference
from trainkit.options import Section, option

# A reply that is certain has infinite odds.
_MOST_LOGPROB = -1e-7


class ORPO(PairObjective):
    """The chosen replies' log loss - beta log sigmoid(o_chosen - o_rejected).

    o = a - log(1 - exp(a)), where a is a reply's mean log-probability.
    """

    class Options(Section):
        beta: float = option(0.1, "The weight of the odds ratio: the paper's lambda.", gt=0)

    @classmethod
    def needs(cls, options: Any) -> Needs:
        return PAIR_NEEDS

    @property
    def sft_weight(self) -> float:
        return 1.0

    def compare(self, pairs: Pairs) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        beta, means = self.options.beta, (pairs.logprobs / pairs.lengths).clamp(max=_MOST_LOGPROB)
        odds = difference(means - (-means.expm1()).log())
        ratio = logsigmoid(odds)
        return -beta * ratio, beta * means, {"log_odds_ratio": ratio, "log_odds_chosen": odds}
