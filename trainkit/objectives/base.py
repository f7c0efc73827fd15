"""The base class of training objectives, and what the engine does with their terms."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from trainkit.comm import Comm
from trainkit.config.sections.objective import Needs
from trainkit.config.sections.training import TrainingConfig
from trainkit.formats.description import ModelDescription
from trainkit.models.base import Model, ModelInputs
from trainkit.models.lm_head import LMHead, TokenMetrics
from trainkit.objectives.parts.teacher import Teacher
from trainkit.options import Section
from trainkit.parallel.activation_comm import ActivationComm
from trainkit.parallel.step_runner import LossFunction
from trainkit.records import Batch, Step, Totals

ModelView = Callable[[], AbstractContextManager[Model]]
"""Lends an unsharded model without gradients. All ranks enter it, and make no collective call within it."""


@dataclass(frozen=True)
class Term:
    """A part of a step's loss: `weight` x its sum over all ranks and micro-batches / `count`."""

    count: int
    weight: float = 1.0


@dataclass(frozen=True)
class RunContext:
    """What an objective may use as it prepares a step. Each rank of `comm` has other micro-batches.

    divide: a batch in parts that fit in memory without gradients.
    reference: the model with the run's first weights.
    cached_logprobs: that model's for each of a batch's sequences, if they were computed at the start.
    """

    description: ModelDescription
    comm: Comm
    seed: int
    divide: Callable[[Batch], list[Batch]]
    reference: ModelView
    cached_logprobs: Callable[[Batch], Any] | None = None

    def gather(self, step: Step, values: Sequence[list[Any]]) -> dict[int, list[Any]]:
        """All-gathers a list for each of the rank's micro-batches, by their places in the step, in order."""
        shares = self.comm.gather(list(zip(step.indices, values, strict=True)))
        return dict(sorted((index, each) for share in shares for index, each in share))


@dataclass(frozen=True)
class Objective(ABC):
    """Turns hidden states into loss sums. `objective: {type: NAME}` picks the subclass in `NAME.py` here.

    options: the recipe's other keys under `objective:`, as an instance of `Options`.
    teacher: the model to distil, or the recipe's `lm_prior_model`.
    sequence_ranks: those that share each sequence's tokens, under sequence parallelism.
    """

    class Options(Section):
        """Fields made with `option`. There are none by default."""

    reads: ClassVar[tuple[str, ...]] = ()
    """Those of `LOSS_KEYS` that it obeys. A recipe that sets another is rejected."""

    is_per_token: ClassVar[bool] = False
    """Whether `loss` is right on any subset of a sequence's tokens, as sequence parallelism needs."""

    unit: ClassVar[Literal["tokens", "sents"] | None] = None
    """What its loss is a mean over, whatever `training.normalization` says."""

    options: Any
    training: TrainingConfig
    model: Model
    teacher: Teacher | None = None
    sequence_ranks: ActivationComm | None = None
    context: RunContext | None = None

    @classmethod
    def needs(cls, options: Any) -> Needs:
        return Needs()

    @classmethod  # noqa: B027
    def check(cls, options: Any, sample: Batch) -> None:
        """Refuses, before any weight is read, what would fail on that first batch."""

    @property
    def run(self) -> RunContext:
        assert self.context
        return self.context

    def prepare(self, step: Step, policy: ModelView) -> Step:
        """Adds what the loss needs but has no gradient: samples, advantages, a reference's scores."""
        return step

    def terms(self, step: Step) -> dict[str, Term]:
        """By default there is one, `loss`, averaged as `training.normalization` says."""
        return {"loss": Term(self.count(step))}

    @abstractmethod
    def loss(
        self, hidden: Tensor, inputs: ModelInputs, head: LMHead
    ) -> tuple[dict[str, Tensor], TokenMetrics]:
        """Each term's sum over this pass, never a mean. hidden: [target tokens, hidden].

        A pass may have no supervised token, and must call `head` even then: other ranks wait for it.
        """

    def for_step(self, step: Step, loss_scale: float) -> tuple[LossFunction, float]:
        """A pass's summed loss, and the weight that makes the sum over all passes the step's scaled loss.

        This is the only division of the loss: by the whole step's counts, however the ranks share it.
        """
        count = self.count(step)
        factors = {name: term.weight * count / max(1, term.count) for name, term in self.terms(step).items()}

        def summed(hidden: Tensor, inputs: ModelInputs, head: LMHead) -> tuple[Tensor, TokenMetrics]:
            sums, metrics = self.loss(hidden, inputs, head)
            if sums.keys() != factors.keys() or any(each.ndim for each in sums.values()):
                raise TypeError(
                    f"{type(self).__name__}.loss must return a scalar for each of {list(factors)}"
                )
            first, *others = (factors[name] * each for name, each in sums.items())
            return sum(others, first), metrics

        return summed, loss_scale / count

    @torch.no_grad()
    def validate(self, step: Step, policy: ModelView) -> Totals:
        """The totals over all ranks of some held-out batches, which make no update."""
        step = self.prepare(step, policy)
        summed, totals = self.for_step(step, 1.0)[0], Totals()
        with policy() as model:
            for batch in (part for each in step.batches for part in self.run.divide(each)):
                loss, metrics = summed(model(inputs := model.inputs(batch)), inputs, model.lm_head)
                totals += metrics.totals(loss, batch.rows)
        return totals.over(self.run.comm) + Totals(means=step.means)

    def count(self, counted: Step | Totals) -> int:
        """What the summed loss is divided by."""
        return counted.tokens if (self.unit or self.training.normalization) == "tokens" else counted.rows

    def figures(self, totals: Totals) -> dict[str, float]:
        """The metrics of a row of training, from `loss` on."""
        return {"loss": totals.loss / self.count(totals), **totals.per_token(), **totals.objective_metrics()}
