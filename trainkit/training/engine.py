"""`Engine`: one training step's forward and backward passes, and its optimizer update."""

import gc
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from trainkit.checkpoint.state import TrainingState
from trainkit.comm import Comm
from trainkit.kernels.compile import compiling
from trainkit.kernels.device import deterministic_kernels, using_tf32
from trainkit.kernels.dropout import Dropout
from trainkit.objectives.base import ModelView, Objective
from trainkit.optim.schedules import LearningRate, LossScale
from trainkit.options import format_size
from trainkit.parallel.activation_checkpoint import BlockCheckpoints
from trainkit.parallel.step_runner import LossFunction, StepRunner
from trainkit.records import Batch, Step, Totals
from trainkit.resources import return_free_pages, return_large_blocks
from trainkit.training.balancing import LoadBalancer
from trainkit.training.memory.planner import MemoryPlanner, StepPlan
from trainkit.training.progress import Update

logger = logging.getLogger(__name__)

_LEAST_MAPPED_BYTES = 2**17
# More gradients than this, as adapters on experts have, leave holes in the heap that it does not reuse.
_MANY_GRADIENTS = 1024


@dataclass
class Engine:
    """All ranks call it, with equal planners. Running out of memory replaces `planner` by a smaller one."""

    state: TrainingState
    runner: StepRunner
    objective: Objective
    planner: MemoryPlanner
    learning_rate: LearningRate
    comm: Comm
    compiles: bool
    balancer: LoadBalancer | None = None
    _has_warned: bool = False

    def __post_init__(self) -> None:
        self._checkpoints = BlockCheckpoints(self.runner.model)

    def prepare(self, step: Step, policy: ModelView) -> Step:
        """The step with what its objective computes without a gradient."""
        device, config = self.state.model.device, self.runner.config
        with deterministic_kernels(device, config.deterministic), using_tf32(config.allow_tf32, device):
            return self.objective.prepare(step, policy)

    def forward_backward(self, step: Step, dropout: Dropout, scale: LossScale | None) -> Totals:
        """Leaves the gradient of the step's loss on the parameters, times the loss scale."""
        factor = scale.value if scale else 1.0
        loss, weight = self.objective.for_step(step, factor)
        if self.balancer:
            # It weighs as much against a token's loss under either normalization.
            self.balancer.begin(step, weight * step.tokens if self.objective.is_per_token else factor)
        dropouts = [
            dropout.at(index, is_filler=not batch.rows)
            for index, batch in zip(step.indices, step.batches, strict=True)
        ]
        device, config = self.state.model.device, self.runner.config
        with (
            deterministic_kernels(device, config.deterministic),
            using_tf32(config.allow_tf32, device),
            compiling(self.compiles),
        ):
            totals = self._run_within_memory(step.batches, dropouts, loss, weight)
        if self.balancer:
            self.balancer.end()
        return totals.over(self.comm)

    def apply(self, step: int, scale: LossScale | None) -> Update:
        """Clips the gradient and steps the optimizer, unless the gradient is not finite."""
        limit, unscale = self.runner.config.max_grad_norm, 1 / scale.value if scale else 1.0
        with self.runner.clock.phase("clipping"):
            update = Update(self.learning_rate(step), self._gradient_norm() * unscale)
        with self.runner.clock.phase("optimizer"):
            if update.was_applied:
                clip = limit / update.gradient_norm if 0 < limit < update.gradient_norm else 1.0
                self.state.optimizer.step(update.learning_rate, unscale * clip)
                self.state.average.update(step)
                if self.balancer:
                    self.balancer.accept()
            self.state.layout.zero_gradients(were_finite=update.was_applied)
            if len(self.state.layout.trained) > _MANY_GRADIENTS and self.state.model.device.type == "cpu":
                return_free_pages()
        return update

    def _gradient_norm(self) -> float:
        """The global norm. Each shard counts once, and all ranks get the same bits, so they clip alike."""
        local = self.state.optimizer.gradient_norm(self.state.layout.counts)
        return math.sqrt(self.comm.sum(local * local)[0])

    def _run_within_memory(
        self, batches: Sequence[Batch], dropouts: Sequence[Dropout], loss: LossFunction, weight: float
    ) -> Totals:
        """`StepRunner.run` under the memory plan, retried with a smaller plan if memory still runs out."""
        layout = self.state.layout
        while True:
            plan = None if self.planner.has_ample_room(batches) else self.planner.plan(batches)
            try:
                totals = self.runner.run(*self._apply_plan(plan, batches, dropouts), loss, weight)
                break
            except torch.OutOfMemoryError:
                smaller = self.planner.smaller_than(plan or self.planner.plan(batches), batches)
                if not (smaller and layout.can_restart_step):
                    raise
            # Only here has the exception released the failed pass's tensors.
            self.planner = smaller
            logger.warning(
                "The device ran out of memory, so the step is computed again, with activations of at most %s",
                format_size(smaller.room),
            )
            layout.zero_gradients()
            if self.balancer:
                self.balancer.restart()
            gc.collect()
        if layout.syncs_only_at_end:
            # A checkpoint records one limit for all ranks.
            limit = self.planner.pass_limit
            if (least := -round(self.comm.max(-limit.bytes)[0])) < limit.bytes:
                self.planner = replace(self.planner, pass_limit=replace(limit, bytes=least))
        return totals

    def _apply_plan(
        self, plan: StepPlan | None, batches: Sequence[Batch], dropouts: Sequence[Dropout]
    ) -> tuple[list[Batch], list[Dropout]]:
        """Sets activation checkpointing, and returns each pass's batch and dropout."""
        self._checkpoints.count = plan.checkpointed if plan else 0
        if self.state.layout.experts:
            # A recomputed block repeats its all-to-alls, so all ranks must recompute the same.
            self._checkpoints.count = round(self.comm.max(self._checkpoints.count)[0])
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
                " training.context_length would avoid such long sequences",
                f"{plan.largest.tokens:,}",
                *map(format_size, (plan.bytes, self.planner.free)),
            )
        if plan and self.state.model.device.type == "cpu" and self.planner.is_tight(plan):
            return_large_blocks(_LEAST_MAPPED_BYTES)
        if not self.state.layout.syncs_only_at_end:
            # Every pass runs collectives, so all ranks must make equally many.
            missing = round(self.comm.max(len(passes))[0]) - len(passes)
            # A filler has the step's dropout rates, as its experts may run the rows of other ranks.
            filler = Batch.filler(has_source=batches[0].source is not None)
            passes += [(filler, replace(dropouts[0], is_filler=True))] * missing
        return [batch for batch, _ in passes], [dropout for _, dropout in passes]
