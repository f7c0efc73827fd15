"""Computes one step: its gradients, and the update that they make."""

import math

from trainkit.checkpoint.state import TrainingState
from trainkit.config.training import TrainingConfig
from trainkit.model.dropout import Dropout
from trainkit.model.fusion import compiling
from trainkit.model.placement import deterministic_kernels, using_tf32
from trainkit.optim.loss_scale import LossScale
from trainkit.optim.schedules import LearningRate, value_at
from trainkit.parallel.passes import StepRunner
from trainkit.peers import Comm
from trainkit.records import Step, Totals
from trainkit.training.memory.fitted_passes import MemoryFittedRunner
from trainkit.training.memory.fitting import MemoryPlanner
from trainkit.training.progress import Update


class Engine:
    def __init__(
        self,
        state: TrainingState,
        passes: StepRunner,
        planner: MemoryPlanner,
        config: TrainingConfig,
        learning_rate: LearningRate,
        comm: Comm,
        *,
        compiles: bool,
    ) -> None:
        self._state = state
        self._passes = passes
        self.fitted = MemoryFittedRunner(passes, planner, comm)
        self._config = config
        self._learning_rate = learning_rate
        self._comm = comm
        self._compiles = compiles

    def forward_backward(self, step: Step, dropout: Dropout, scale: LossScale | None) -> Totals:
        """Leaves the gradient of the whole step's loss on the parameters, times the loss scale."""
        # The only division of the loss: by the whole step's count, however it falls to ranks and batches.
        count = step.tokens if self._config.normalization == "tokens" else step.rows
        weight = (scale.value if scale else 1.0) / count
        # The estimator's errors are averaged over the scored sequences instead.
        share = value_at(step.number, self._config.estim_loss_lambda, self._config.estim_loss_lambda_steps)
        dropouts = [dropout.at(index) for index in step.indices]
        device, config = self._state.model.device, self._config
        with (
            deterministic_kernels(device, config.deterministic),
            using_tf32(config.allow_tf32, device),
            compiling(self._compiles),
        ):
            totals = self.fitted.run(step.batches, dropouts, weight, share * count / max(1, step.scored))
        return totals.over(self._comm)

    def apply(self, step: int, scale: LossScale | None) -> Update:
        """Clips and steps, unless the gradient is not finite."""
        optimizer, limit = self._state.optimizer, self._config.max_grad_norm
        unscale = 1 / scale.value if scale else 1.0
        with self._passes.clock.phase("clipping"):
            update = Update(self._learning_rate(step), self._gradient_norm() * unscale)
        with self._passes.clock.phase("optimizer"):
            if update.was_applied:
                clip = limit / update.gradient_norm if 0 < limit < update.gradient_norm else 1.0
                optimizer.step(update.learning_rate, unscale * clip)
                self._state.average.update(step)
            self._state.layout.zero_gradients(were_finite=update.was_applied)
        return update

    def _gradient_norm(self) -> float:
        """Each shard counts once. All ranks get the very same number, so they clip and skip alike."""
        layout = self._state.layout
        own = self._state.optimizer.gradient_norm(layout.speaks_for) if layout.replica == 0 else 0.0
        return math.sqrt(self._comm.sum(own * own)[0])
