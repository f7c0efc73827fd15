"""A rank's forward and backward passes of one step."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from trainkit.adapters import LoraDropout
from trainkit.config.sections.training import TrainingConfig
from trainkit.kernels.device import autocast_to
from trainkit.kernels.dropout import Dropout
from trainkit.models.transformer import ModelInputs, NativeModel
from trainkit.objectives.cross_entropy import WHOLE_VOCABULARY, LossSums, Softmax, cross_entropy
from trainkit.objectives.sft import Teacher, squared_errors
from trainkit.parallel.activation_checkpoint import keeping_activations
from trainkit.parallel.state import ParallelState
from trainkit.parallel.timing import UNTIMED, PhaseTimer
from trainkit.records import Batch, Totals

if TYPE_CHECKING:
    from trainkit.parallel.sequence.sharder import SequenceSharder
    from trainkit.parallel.tensor import TensorParallel


@dataclass
class StepRunner:
    """Runs one micro-batch after the other, through all layers."""

    model: NativeModel
    layout: ParallelState
    config: TrainingConfig
    softmax: Softmax = WHOLE_VOCABULARY
    tensor: "TensorParallel | None" = None
    sequence: "SequenceSharder | None" = None
    adapter_dropout: LoraDropout | None = field(default=None, init=False)
    teacher: Teacher | None = field(default=None, init=False)
    clock: PhaseTimer = field(default=UNTIMED, init=False)
    _estimator_weight: float = field(default=0.0, init=False)
    _sums: list[LossSums] = field(default_factory=list, init=False)

    def run(
        self,
        batches: Sequence[Batch],
        dropouts: Sequence[Dropout],
        weight: float,
        estimator_weight: float = 0.0,
    ) -> Totals:
        """Leaves the combined gradient of `weight` times the summed loss. Each token counts on one rank.

        That loss includes `estimator_weight` times the estimator's squared errors.
        """
        self._sums, self._estimator_weight = [], estimator_weight
        self._run(batches, [self._own_masks(each) for each in dropouts], weight)
        counted = [] if self.tensor and self.tensor.rank else self._sums
        return sum((sums.totals() for sums in counted), Totals())

    def _run(self, batches: Sequence[Batch], dropouts: Sequence[Dropout], weight: float) -> None:
        for number, (batch, dropout) in enumerate(zip(batches, dropouts, strict=True), start=1):
            loss: Callable[[], Tensor] = partial(self._forward, self._feed(batch), dropout, weight)
            with self.clock.phase("backward"):
                self.layout.accumulate(loss, last=number == len(batches))

    def _forward(self, feed: ModelInputs, dropout: Dropout, weight: float) -> Tensor:
        if self.adapter_dropout:
            self.adapter_dropout.of_pass = dropout
        with self._computing():
            # Not through its hooks: the layout has run FSDP's, and a second run would free the embeddings.
            return self._loss(self.model.forward(feed, dropout), feed, weight)

    def _loss(self, hidden: Tensor, feed: ModelInputs, weight: float) -> Tensor:
        generator, smoothing = self.model.generator, self.config.label_smoothing
        with self.clock.phase("loss"):
            teacher_kl = self.teacher.kl_term(feed) if self.teacher else None
            sums = cross_entropy(hidden, generator, feed, smoothing, weight, self.softmax, teacher_kl)
        if self.model.estimator:
            errors = squared_errors(
                hidden,
                self.model.estimator,
                feed,
                summed=self.sequence.line.summed if self.sequence else None,
                sequence_ranks=self.sequence.line.size if self.sequence else 1,
                tensor_ranks=self.tensor.mesh.size() if self.tensor else 1,
            )
            sums = replace(sums, loss=sums.loss + self._estimator_weight * errors)
        self._sums.append(sums)
        return sums.loss * weight

    def _feed(self, batch: Batch) -> ModelInputs:
        with self.clock.phase("copying"):
            return self.sequence.feed(self.model, batch) if self.sequence else self.model.feed(batch)

    def _own_masks(self, dropout: Dropout) -> Dropout:
        dropout = dropout.at("share", self.sequence.line.rank) if self.sequence else dropout
        return self.tensor.dropout(dropout) if self.tensor else dropout

    def _computing(self) -> AbstractContextManager[object]:
        """The block within which the forward pass runs."""
        stack = ExitStack()
        stack.enter_context(self.clock.phase("forward"))
        stack.enter_context(autocast_to(self.config.torch_compute_dtype, self.model))
        if self.sequence:
            stack.enter_context(keeping_activations(self.sequence.config, self.model.device))
        return stack
