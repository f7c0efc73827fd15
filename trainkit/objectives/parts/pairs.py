"""What the losses on a chosen and a rejected reply have in common."""

from abc import abstractmethod
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from trainkit.config.sections.objective import Needs
from trainkit.kernels.device import to_device
from trainkit.models.base import ModelInputs
from trainkit.models.lm_head import LMHead, TokenMetrics
from trainkit.objectives.base import ModelView, Objective, Term
from trainkit.objectives.parts.sequences import reply_lengths, sums_by_sequence
from trainkit.records import Batch, Step, token_counts

PAIR_NEEDS = Needs(reading="preferences", criterion="loss", has_dropout=False, is_model_parallel=False)


@dataclass(frozen=True)
class Pairs:
    """A pass's summed log-probabilities and reply lengths. Both are [pairs, 2], the chosen reply first."""

    batch: Batch
    logprobs: Tensor
    lengths: Tensor


class PairObjective(Objective):
    """A mean over the step's pairs, plus `sft_weight` x the mean log loss of the chosen replies' tokens."""

    unit = "sents"

    @property
    @abstractmethod
    def sft_weight(self) -> float: ...

    @abstractmethod
    def compare(self, pairs: Pairs) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Each pair's loss, [pairs], the rewards that it implies, [pairs, 2], and any other metrics."""

    def prepare(self, step: Step, policy: ModelView) -> Step:
        local = sum(int(token_counts(each, "supervised")[::2].sum()) for each in step.batches)
        return replace(step, counts={"chosen": round(self.run.comm.sum(local)[0])})

    def terms(self, step: Step) -> dict[str, Term]:
        return {"pairs": Term(step.rows), "sft": Term(step.counts["chosen"], self.sft_weight)}

    def loss(
        self, hidden: Tensor, inputs: ModelInputs, head: LMHead
    ) -> tuple[dict[str, Tensor], TokenMetrics]:
        (logprobs, metrics), batch = head.token_logprobs(hidden, inputs.labels), inputs.batch
        if not batch.supervised_tokens:
            return dict.fromkeys(("pairs", "sft"), logprobs.sum()), metrics
        sums, lengths = sums_by_sequence(logprobs, batch).view(-1, 2), reply_lengths(batch, hidden.device)
        losses, rewards, others = self.compare(Pairs(batch, sums, lengths.view(-1, 2)))
        values = {
            "rewards/chosen": rewards[:, 0],
            "rewards/rejected": rewards[:, 1],
            "rewards/margins": difference(rewards),
            "rewards/accuracies": difference(rewards) > 0,
            "logps/chosen": sums[:, 0],
            "logps/rejected": sums[:, 1],
        }
        if self.sft_weight:
            is_chosen = (np.arange(len(lengths)) % 2 == 0).repeat(token_counts(batch, "supervised"))
            values["nll_loss"] = -logprobs[to_device(np.flatnonzero(is_chosen), hidden.device)]
        return {"pairs": losses.sum(), "sft": -sums[:, 0].sum()}, metrics.with_values(values | others)


def difference(values: Tensor) -> Tensor:
    """[pairs, 2] -> [pairs]: the chosen reply's, less the rejected one's."""
    return values[:, 0] - values[:, 1]
