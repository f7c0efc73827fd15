"""Runs each step's passes as they fit, and again in smaller ones if the device runs out after all."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from trainkit.config.sizes import format_size
from trainkit.model.dropout import Dropout
from trainkit.parallel.heap import return_large_blocks
from trainkit.parallel.passes import StepRunner
from trainkit.parallel.recompute import BlockCheckpoints
from trainkit.peers import Comm
from trainkit.records import Batch, Totals
from trainkit.training.memory.fitting import MemoryPlanner, StepPlan

logger = logging.getLogger(__name__)

_LEAST_MAPPED_BYTES = 2**17


class MemoryFittedRunner:
    """All ranks call it, with equal fitters."""

    def __init__(self, passes: StepRunner, planner: MemoryPlanner, comm: Comm) -> None:
        self.planner = planner
        self._passes = passes
        self._comm = comm
        self._checkpoints = BlockCheckpoints(passes.model)
        self._has_warned = False

    def run(self, batches: Sequence[Batch], dropouts: Sequence[Dropout], *weights: float) -> Totals:
        """As `StepRunner.run`."""
        layout = self._passes.layout
        while True:
            plan = None if self.planner.has_ample_room(batches) else self.planner.plan(batches)
            try:
                totals = self._passes.run(*self._arranged(plan, batches, dropouts), *weights)
                break
            except torch.OutOfMemoryError:
                smaller = self.planner.smaller_than(plan or self.planner.plan(batches), batches)
                if not (smaller and layout.can_restart_step):
                    raise
            # Only here has the exception let go of the failed pass's tensors.
            self._start_again(smaller)
        if layout.runs_alone:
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
        if not self._passes.layout.runs_alone:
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
