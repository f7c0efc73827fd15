"""Computes one step: its gradients, and the update that they make."""

import math
from functools import partial

from torch import Tensor

from trainkit.checkpoint.state import TrainingState
from trainkit.config.training import TrainingConfig
from trainkit.model.dropout import Dropout
from trainkit.model.placement import computing_in, repeatable
from trainkit.objective.cross_entropy import LossSums, cross_entropy
from trainkit.optim.loss_scale import LossScale
from trainkit.optim.schedules import LearningRate
from trainkit.peers import Peers
from trainkit.records import Batch, Step, Totals
from trainkit.training.progress import Update


class Engine:
    def __init__(
        self, state: TrainingState, config: TrainingConfig, learning_rate: LearningRate, peers: Peers
    ) -> None:
        self._state = state
        self._config = config
        self._learning_rate = learning_rate
        self._peers = peers

    def forward_backward(self, step: Step, dropout: Dropout, scale: LossScale | None) -> Totals:
        """Leaves the gradient of the whole step's loss on the parameters, times the loss scale."""
        # The only division of the loss: by the whole step's count, however it falls to ranks and batches.
        count = step.tokens if self._config.normalization == "tokens" else step.rows
        weight = (scale.value if scale else 1.0) / count
        all_sums: list[LossSums] = []
        with repeatable(self._state.model.device):
            for index, batch in zip(step.indices, step.batches, strict=True):
                loss = partial(self._loss, batch, dropout.at(index), weight, all_sums)
                self._state.layout.accumulate(loss, last=index == step.indices[-1])
        return sum((sums.totals() for sums in all_sums), Totals()).over(self._peers)

    def _loss(self, batch: Batch, dropout: Dropout, weight: float, all_sums: list[LossSums]) -> Tensor:
        model, config = self._state.model, self._config
        with computing_in(config.torch_compute_dtype, model):
            hidden = model(batch, dropout)
            all_sums.append(cross_entropy(hidden, model.generator, batch, config.label_smoothing, weight))
        return all_sums[-1].loss * weight

    def apply(self, step: int, scale: LossScale | None) -> Update:
        """Clips and steps, unless the gradient is not finite."""
        optimizer, limit = self._state.optimizer, self._config.max_grad_norm
        unscale = 1 / scale.value if scale else 1.0
        update = Update(self._learning_rate(step), self._gradient_norm() * unscale)
        if update.was_applied:
            clip = limit / update.gradient_norm if 0 < limit < update.gradient_norm else 1.0
            optimizer.step(update.learning_rate, unscale * clip)
            self._state.average.update(step)
        self._state.layout.zero_gradients(were_finite=update.was_applied)
        return update

    def _gradient_norm(self) -> float:
        """Each shard counts once. All ranks get the very same number, so they clip and skip alike."""
        own = self._state.optimizer.gradient_norm() if self._state.layout.replica == 0 else 0.0
        return math.sqrt(self._peers.sum(own * own)[0])
