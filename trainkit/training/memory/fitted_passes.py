"""Runs each step's passes as they fit, and again in smaller ones if the device runs out after all."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from trainkit.config.sizes import shown_size
from trainkit.model.dropout import Dropout
from trainkit.parallel.heap import return_large_blocks
from trainkit.parallel.passes import Passes
from trainkit.parallel.recompute import BlockCheckpoints
from trainkit.peers import Peers
from trainkit.records import Batch, Totals
from trainkit.training.memory.fitting import Fitter, StepPlan

logger = logging.getLogger(__name__)

_LEAST_MAPPED_BYTES = 2**17


class FittedPasses:
    """All ranks call it, with equal fitters."""

    def __init__(self, passes: Passes, fitter: Fitter, peers: Peers) -> None:
        self.fitter = fitter
        self._passes = passes
        self._peers = peers
        self._checkpoints = BlockCheckpoints(passes.model)
        self._has_warned = False

    def run(self, batches: Sequence[Batch], dropouts: Sequence[Dropout], *weights: float) -> Totals:
        """As `Passes.run`."""
        layout = self._passes.layout
        while True:
            plan = None if self.fitter.has_ample_room(batches) else self.fitter.plan(batches)
            try:
                totals = self._passes.run(*self._arranged(plan, batches, dropouts), *weights)
                break
            except torch.OutOfMemoryError:
                smaller = self.fitter.smaller_than(plan or self.fitter.plan(batches), batches)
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
        if plan and plan.bytes > self.fitter.free and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A pass over %s tokens needs about %s, and %s is left for it; a lower"
                " training.context_length would keep it out",
                f"{plan.largest.tokens:,}",
                *map(shown_size, (plan.bytes, self.fitter.free)),
            )
        if plan and self._passes.model.device.type == "cpu" and self.fitter.is_tight(plan):
            return_large_blocks(_LEAST_MAPPED_BYTES)
        if not self._passes.layout.runs_alone:
            # Every pass has its exchanges, so all ranks make equally many.
            lacking = round(self._peers.max(len(passes))[0]) - len(passes)
            passes += [(Batch.filler(has_source=batches[0].source is not None), Dropout())] * lacking
        return [batch for batch, _ in passes], [dropout for _, dropout in passes]

    def _start_again(self, smaller: Fitter) -> None:
        self.fitter = smaller
        logger.warning(
            "The device ran out of memory, so the step is computed again, with activations of at most %s",
            shown_size(smaller.room),
        )
        self._passes.layout.zero_gradients()
        gc.collect()

    def _share_pass_limit(self) -> None:
        """A checkpoint records one for all ranks."""
        limit = self.fitter.pass_limit
        if (least := -round(self._peers.max(-limit.bytes)[0])) < limit.bytes:
            self.fitter = replace(self.fitter, pass_limit=replace(limit, bytes=least))
