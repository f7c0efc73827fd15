"""Computes one step: its gradients, and the update that they make."""

import gc
import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from trainkit.checkpoint.state import TrainingState
from trainkit.comm import Comm
from trainkit.config.sections.training import TrainingConfig
from trainkit.kernels.compile import compiling
from trainkit.kernels.device import deterministic_kernels, using_tf32
from trainkit.kernels.dropout import Dropout
from trainkit.objectives.base import Objective
from trainkit.optim.schedules import LearningRate, LossScale
from trainkit.options import format_size
from trainkit.parallel.activation_checkpoint import BlockCheckpoints
from trainkit.parallel.step_runner import LossFunction, StepRunner
from trainkit.records import Batch, Step, Totals
from trainkit.resources import return_large_blocks
from trainkit.training.memory.planner import MemoryPlanner, StepPlan
from trainkit.training.progress import Update

logger = logging.getLogger(__name__)

_LEAST_MAPPED_BYTES = 2**17


class MemoryFittedRunner:
    """Runs a step's passes as they fit, and again in smaller ones if the device runs out of memory after all.

    All ranks call it, with equal planners.
    """

    def __init__(self, passes: StepRunner, planner: MemoryPlanner, comm: Comm) -> None:
        self.planner = planner
        self._passes = passes
        self._comm = comm
        self._checkpoints = BlockCheckpoints(passes.model)
        self._has_warned = False

    def run(
        self, batches: Sequence[Batch], dropouts: Sequence[Dropout], loss: LossFunction, weight: float
    ) -> Totals:
        """As `StepRunner.run`."""
        layout = self._passes.layout
        while True:
            plan = None if self.planner.has_ample_room(batches) else self.planner.plan(batches)
            try:
                totals = self._passes.run(*self._arranged(plan, batches, dropouts), loss, weight)
                break
            except torch.OutOfMemoryError:
                smaller = self.planner.smaller_than(plan or self.planner.plan(batches), batches)
                if not (smaller and layout.can_restart_step):
                    raise
            # Only here has the exception let go of the failed pass's tensors.
            self._start_again(smaller)
        if layout.syncs_only_at_end:
            self._share_pass_limit()
        return totals

    def _arranged(
        self, plan: StepPlan | None, batches: Sequence[Batch], dropouts: Sequence[Dropout]
    ) -> tuple[list[Batch], list[Dropout]]:
        self._checkpoints.count = plan.checkpointed if plan else 0
        passes = list(zip(batches, dropouts, strict=True))
        if plan and plan.passes > len(batches):
            passes = [
                (each.batch, replace(dropout, part=each))
                for slices, dropout in zip(plan.slices, dropouts, strict=True)
                for each in slices
            ]
        if plan and plan.bytes > self.planner.free and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A pass over %s tokens needs about %s, and %s is left for it; a lower"
                " training.context_length would keep it out",
                f"{plan.largest.tokens:,}",
                *map(format_size, (plan.bytes, self.planner.free)),
            )
        if plan and self._passes.model.device.type == "cpu" and self.planner.is_tight(plan):
            return_large_blocks(_LEAST_MAPPED_BYTES)
        if not self._passes.layout.syncs_only_at_end:
            # Every pass has its exchanges, so all ranks make equally many.
            lacking = round(self._comm.max(len(passes))[0]) - len(passes)
            passes += [(Batch.filler(has_source=batches[0].source is not None), Dropout())] * lacking
        return [batch for batch, _ in passes], [dropout for _, dropout in passes]

    def _start_again(self, smaller: MemoryPlanner) -> None:
        self.planner = smaller
        logger.warning(
            "The device ran out of memory, so the step is computed again, with activations of at most %s",
            format_size(smaller.room),
        )
        self._passes.layout.zero_gradients()
        gc.collect()

    def _share_pass_limit(self) -> None:
        """A checkpoint records one for all ranks."""
        limit = self.planner.pass_limit
        if (least := -round(self._comm.max(-limit.bytes)[0])) < limit.bytes:
            self.planner = replace(self.planner, pass_limit=replace(limit, bytes=least))


class Engine:
    def __init__(
        self,
        state: TrainingState,
        passes: StepRunner,
        objective: Objective,
        planner: MemoryPlanner,
        config: TrainingConfig,
        learning_rate: LearningRate,
        comm: Comm,
        *,
        compiles: bool,
    ) -> None:
        self._state = state
        self._objective = objective
        self._passes = passes
        self.fitted = MemoryFittedRunner(passes, planner, comm)
        self._config = config
        self._learning_rate = learning_rate
        self._comm = comm
        self._compiles = compiles

    def forward_backward(self, step: Step, dropout: Dropout, scale: LossScale | None) -> Totals:
        """Leaves the gradient of the whole step's loss on the parameters, times the loss scale."""
        loss, weight = self._objective.for_step(step, scale.value if scale else 1.0)
        dropouts = [dropout.at(index) for index in step.indices]
        device, config = self._state.model.device, self._config
        with (
            deterministic_kernels(device, config.deterministic),
            using_tf32(config.allow_tf32, device),
            compiling(self._compiles),
        ):
            totals = self.fitted.run(step.batches, dropouts, loss, weight)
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
        own = self._state.optimizer.gradient_norm(layout.owns) if layout.replica == 0 else 0.0
        return math.sqrt(self._comm.sum(own * own)[0])
