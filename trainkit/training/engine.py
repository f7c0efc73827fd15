"""Computes one step: its gradients, and the update that they make."""

from trainkit.checkpoint.state import TrainingState
from trainkit.config.training import TrainingConfig
from trainkit.model.dropout import Dropout
from trainkit.model.placement import computing_in, repeatable
from trainkit.objective.cross_entropy import cross_entropy
from trainkit.optim.loss_scale import LossScale
from trainkit.optim.schedules import LearningRate
from trainkit.records import Batch, Totals
from trainkit.training.progress import Update


class Engine:
    def __init__(self, state: TrainingState, config: TrainingConfig, learning_rate: LearningRate) -> None:
        self._state = state
        self._config = config
        self._learning_rate = learning_rate

    def forward_backward(self, batches: list[Batch], dropout: Dropout, scale: LossScale | None) -> Totals:
        """Leaves the gradient of the whole step's loss on the parameters, times the loss scale."""
        model, config = self._state.model, self._config
        # The only division of the loss: by the whole step's count, however it falls into micro-batches.
        count = sum(
            each.supervised_tokens if config.normalization == "tokens" else each.rows for each in batches
        )
        weight = (scale.value if scale else 1.0) / count
        all_sums = []
        for index, batch in enumerate(batches):
            with repeatable(model.device):
                with computing_in(config.torch_compute_dtype, model):
                    hidden = model(batch, dropout.at(index))
                    sums = cross_entropy(hidden, model.generator, batch, config.label_smoothing, weight)
                (sums.loss * weight).backward()
            all_sums.append(sums)
        return sum((sums.totals() for sums in all_sums), Totals())

    def apply(self, step: int, scale: LossScale | None) -> Update:
        """Clips and steps, unless the gradient is not finite."""
        optimizer, limit = self._state.optimizer, self._config.max_grad_norm
        unscale = 1 / scale.value if scale else 1.0
        update = Update(self._learning_rate(step), optimizer.gradient_norm() * unscale)
        if update.was_applied:
            clip = limit / update.gradient_norm if 0 < limit < update.gradient_norm else 1.0
            optimizer.step(update.learning_rate, unscale * clip)
            self._state.average.update(step)
        optimizer.zero_gradients()
        return update
