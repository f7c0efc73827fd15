"""The base class of training objectives, and what the engine does with their terms."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from trainkit.config.sections.training import TrainingConfig
from trainkit.kernels.cross_entropy import TeacherKL
from trainkit.kernels.device import to_device
from trainkit.models.base import Model, ModelInputs
from trainkit.models.lm_head import LMHead, TokenMetrics
from trainkit.options import Section
from trainkit.parallel.activation_comm import ActivationComm
from trainkit.parallel.step_runner import LossFunction
from trainkit.records import IGNORED, Step


@dataclass(frozen=True)
class Term:
    """A part of a step's loss: `weight` x its sum over all ranks and micro-batches / `count`."""

    count: int
    weight: float = 1.0


@dataclass(frozen=True)
class Teacher:
    """A frozen language model. `start_ids` are the student's and its start tokens, if both have one."""

    model: Model
    weight: float
    temperature: float
    start_ids: tuple[int, int] | None = None

    @torch.no_grad()
    def kl_term(self, inputs: ModelInputs) -> TeacherKL:
        """The teacher reads the full target in its own dtype, whichever tokens of it `inputs` holds."""
        batch, device = inputs.batch, self.model.device
        ids, firsts = batch.inputs.copy(), np.cumsum(batch.target_lengths) - batch.target_lengths
        if self.start_ids:
            ids[firsts[ids[firsts] == self.start_ids[0]]] = self.start_ids[1]
        with torch.autocast(device.type, enabled=False):
            states = self.model(replace(batch, source=None, source_lengths=None, inputs=ids))
        supervised = to_device(np.arange(len(ids))[inputs.places][inputs.labels != IGNORED], device)
        return TeacherKL(states[supervised], self.model.lm_head.logits, self.weight, self.temperature)


@dataclass(frozen=True)
class Objective(ABC):
    """Turns hidden states into loss sums. `objective: {type: NAME}` picks the subclass in `NAME.py` here.

    options: the recipe's other keys under `objective:`, as an instance of `Options`.
    teacher: the recipe's `lm_prior_model`.
    sequence_ranks: those that share each sequence's tokens, under sequence parallelism.
    """

    class Options(Section):
        """Fields made with `option`. There are none by default."""

    reads: ClassVar[tuple[str, ...]] = ()
    """Those of `LOSS_KEYS` that it obeys. A recipe that sets another is rejected."""

    is_per_token: ClassVar[bool] = False
    """Whether `loss` is right on any subset of a sequence's tokens, as sequence parallelism needs."""

    options: Any
    training: TrainingConfig
    model: Model
    teacher: Teacher | None = None
    sequence_ranks: ActivationComm | None = None

    def terms(self, step: Step) -> dict[str, Term]:
        """By default there is one, `loss`, averaged as `training.normalization` says."""
        return {"loss": Term(self._count(step))}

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
        count = self._count(step)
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

    def _count(self, step: Step) -> int:
        return step.tokens if self.training.normalization == "tokens" else step.rows
