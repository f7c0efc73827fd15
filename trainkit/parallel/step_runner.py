"""Runs a rank's forward and backward passes of one step."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from trainkit.adapters.layers import LoraDropout
from trainkit.config.sections.training import TrainingConfig
from trainkit.kernels.cross_entropy import Softmax
from trainkit.kernels.device import autocast_to
from trainkit.kernels.dropout import Dropout
from trainkit.models.base import Model, ModelInputs
from trainkit.models.lm_head import LMHead, TokenMetrics
from trainkit.models.shared_prefixes import begin_alike
from trainkit.parallel.activation_checkpoint import offloading_activations
from trainkit.parallel.state import ParallelState
from trainkit.parallel.timing import UNTIMED, PhaseTimer
from trainkit.records import Batch, Totals

if TYPE_CHECKING:
    from trainkit.parallel.sequence.sharder import SequenceSharder
    from trainkit.parallel.tensor import TensorParallel

LossFunction = Callable[[Tensor, ModelInputs, LMHead], tuple[Tensor, TokenMetrics]]
"""From a pass's hidden states, [target tokens, hidden], to its summed loss."""

WeightedLoss = Callable[[Tensor, ModelInputs], Tensor]


@dataclass
class StepRunner:
    """Runs the micro-batches one by one, through all layers. `PipelineRunner` overrides that."""

    model: Model
    layout: ParallelState
    config: TrainingConfig
    softmax: Softmax = field(default_factory=Softmax)
    tensor: "TensorParallel | None" = None
    sequence: "SequenceSharder | None" = None
    adapter_dropout: LoraDropout | None = field(default=None, init=False)
    clock: PhaseTimer = field(default=UNTIMED, init=False)

    def run(
        self, batches: Sequence[Batch], dropouts: Sequence[Dropout], loss: LossFunction, weight: float
    ) -> Totals:
        """Leaves the gradient of `weight` times the summed loss, reduced over all ranks.

        Each token counts in the totals of only one rank.
        """
        results: list[tuple[TokenMetrics, Tensor, int]] = []

        def weighted(hidden: Tensor, inputs: ModelInputs) -> Tensor:
            head = replace(self.model.lm_head, softmax=self.softmax, loss_weight=weight)
            with self.clock.phase("loss"):
                summed, metrics = loss(hidden, inputs, head)
            results.append((metrics, summed.detach(), inputs.rows))
            return summed * weight

        self._run(batches, [self._local_dropout(each) for each in dropouts], weighted)
        counted = [] if self.tensor and self.tensor.rank else results
        return sum((metrics.totals(summed, rows) for metrics, summed, rows in counted), Totals())

    def _run(self, batches: Sequence[Batch], dropouts: Sequence[Dropout], loss: WeightedLoss) -> None:
        for number, (batch, dropout) in enumerate(zip(batches, dropouts, strict=True), start=1):
            forward = partial(self._forward, self._inputs(self._sharing(batch, dropout)), dropout, loss)
            with self.clock.phase("backward"):
                self.layout.accumulate(forward, last=number == len(batches))

    def _sharing(self, batch: Batch, dropout: Dropout) -> Batch:
        """Lets the model compute a system prompt once. Dropout would give each copy a mask of its own."""
        drops = dropout.drops or (self.adapter_dropout and self.adapter_dropout.rate)
        if batch.shares_prefixes or drops or self.tensor or self.sequence or not begin_alike(batch):
            return batch
        return replace(batch, shares_prefixes=True)

    def _forward(self, inputs: ModelInputs, dropout: Dropout, loss: WeightedLoss) -> Tensor:
        self._set_adapter_dropout(dropout)
        with self._forward_context():
            # Not through its hooks: FSDP's have run already, and a second run would free the embeddings.
            return loss(self.model.forward(inputs, dropout), inputs)

    def _set_adapter_dropout(self, dropout: Dropout) -> None:
        """For a micro-batch's forward pass, and for its backward pass, which may compute blocks again."""
        if self.adapter_dropout:
            self.adapter_dropout.of_pass = dropout

    def _inputs(self, batch: Batch) -> ModelInputs:
        with self.clock.phase("copying"):
            return self.sequence.inputs(self.model, batch) if self.sequence else self.model.inputs(batch)

    def _local_dropout(self, dropout: Dropout) -> Dropout:
        dropout = dropout.at("share", self.sequence.comm.rank) if self.sequence else dropout
        return self.tensor.dropout(dropout) if self.tensor else dropout

    def _forward_context(self) -> AbstractContextManager[object]:
        stack = ExitStack()
        stack.enter_context(self.clock.phase("forward"))
        stack.enter_context(autocast_to(self.config.torch_compute_dtype, self.model))
        if self.sequence:
            stack.enter_context(offloading_activations(self.sequence.config, self.model.device))
        return stack
