"""Settles how a run fits its memory, before any weight is read. `train` and `check` both come here."""

import logging
from collections.abc import Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import torch

from trainkit.config.sizes import format_size
from trainkit.data.stream import DataStream
from trainkit.records import Batch
from trainkit.training.memory.available import MemoryBudget
from trainkit.training.memory.fitting import MemoryPlanner, StepPlan
from trainkit.training.memory.footprint import Footprint
from trainkit.training.memory.refusal import Describe, check_fits_memory
from trainkit.training.preparation import ResolvedRun
from trainkit.training.prior_loading import open_teacher
from trainkit.training.progress import Progress

logger = logging.getLogger(__name__)


def fit_run(
    resolved: ResolvedRun, stream: DataStream, progress: Progress, device: torch.device
) -> MemoryPlanner:
    """All ranks call it, and get the same."""
    world, training = resolved.world, resolved.recipe.training
    recipe = resolved.recipe.model_copy(
        update={"training": training.model_copy(update={"world_size": world.size})}
    )
    footprint = Footprint.of(
        recipe, resolved.description, device, open_teacher(training, resolved.description)
    )
    samples = stream.largest_batches(progress.cursor, progress.step)
    own = MemoryBudget.of(device, training.memory_limit_bytes, len(world.node_ranks))
    memories = [MemoryBudget(*each) for each in world.control.gather(astuple(own))]
    tightest = min(memories, key=lambda each: each.limit - each.runtime)
    memory = MemoryBudget(tightest.limit, tightest.runtime, min(each.capacity for each in memories))
    planner = MemoryPlanner.within(footprint, memory, progress.pass_limit)
    describe = partial(resolved.init_from.describe, codec=resolved.codec, corpora=resolved.corpora)
    plan = largest_step(planner, samples, None if resolved.saved else describe)
    shown = summary(planner, plan)
    if plan.checkpointed or shown["passes"] > 1:
        logger.info(
            "To fit %s, the largest micro-batch checkpoints %d of %d blocks, in %d pass(es)",
            format_size(memory.limit),
            *(shown[key] for key in ("checkpointed_blocks", "blocks", "passes")),
        )
    return planner


def largest_step(
    planner: MemoryPlanner, samples: Sequence[Batch], describe: Describe | None, *, are_real: bool = True
) -> StepPlan:
    """The plan that needs most, of steps that are full of one of the `samples`. It refuses what cannot fit.

    Unless they `are_real`, the samples are only a bound, and only the state must fit.
    """
    steps = [[each] * planner.footprint.micro_batches for each in samples]
    plans = list(map(planner.plan, steps))
    for step, plan in sorted(zip(steps, plans, strict=True), key=lambda each: -each[1].bytes):
        if are_real or planner.free < 0:
            check_fits_memory(planner, step, plan, describe)
    return StepPlan(
        max((each.slices for each in plans), key=lambda slices: len(slices[0])),
        max(each.checkpointed for each in plans),
        *max(((each.largest, each.bytes) for each in plans), key=lambda each: each[1]),
    )


def summary(planner: MemoryPlanner, plan: StepPlan) -> dict[str, Any]:
    footprint = planner.footprint
    asked = footprint.recipe.training.recomputed(footprint.splits.grid.sequence)
    return {
        "blocks": footprint.blocks,
        "checkpointed_blocks": footprint.blocks if "block" in asked else plan.checkpointed,
        "passes": len(plan.slices[0]),
    }
