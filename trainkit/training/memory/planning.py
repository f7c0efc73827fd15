"""Settles how a run fits its memory, before any weight is read. `train` and `check` both come here."""

import logging
from collections.abc import Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import torch

from trainkit.config.sizes import shown_size
from trainkit.data.stream import DataStream
from trainkit.records import Batch
from trainkit.training.memory.available import Memory
from trainkit.training.memory.fitting import Fitter, StepPlan
from trainkit.training.memory.footprint import Footprint
from trainkit.training.memory.refusal import Describe, require_room
from trainkit.training.preparation import Setup
from trainkit.training.prior_loading import open_prior
from trainkit.training.progress import Progress

logger = logging.getLogger(__name__)


def fit_run(setup: Setup, stream: DataStream, progress: Progress, device: torch.device) -> Fitter:
    """All ranks call it, and get the same."""
    team, training = setup.team, setup.recipe.training
    recipe = setup.recipe.model_copy(
        update={"training": training.model_copy(update={"world_size": team.size})}
    )
    footprint = Footprint.of(recipe, setup.description, device, open_prior(training, setup.description))
    samples = stream.largest_batches(progress.cursor, progress.step)
    own = Memory.of(device, training.memory_limit_bytes, len(team.node_ranks))
    memories = [Memory(*each) for each in team.control.gather(astuple(own))]
    tightest = min(memories, key=lambda each: each.limit - each.runtime)
    memory = Memory(tightest.limit, tightest.runtime, min(each.capacity for each in memories))
    fitter = Fitter.within(footprint, memory, progress.pass_limit)
    describe = partial(setup.parentage.describe, codec=setup.codec, corpora=setup.corpora)
    plan = largest_step(fitter, samples, None if setup.saved else describe)
    shown = summary(fitter, plan)
    if plan.checkpointed or shown["passes"] > 1:
        logger.info(
            "To fit %s, the largest micro-batch checkpoints %d of %d blocks, in %d pass(es)",
            shown_size(memory.limit),
            *(shown[key] for key in ("checkpointed_blocks", "blocks", "passes")),
        )
    return fitter


def largest_step(
    fitter: Fitter, samples: Sequence[Batch], describe: Describe | None, *, are_real: bool = True
) -> StepPlan:
    """The plan that needs most, of steps that are full of one of the `samples`. It refuses what cannot fit.

    Unless they `are_real`, the samples are only a bound, and only the state must fit.
    """
    steps = [[each] * fitter.footprint.micro_batches for each in samples]
    plans = list(map(fitter.plan, steps))
    for step, plan in sorted(zip(steps, plans, strict=True), key=lambda each: -each[1].bytes):
        if are_real or fitter.free < 0:
            require_room(fitter, step, plan, describe)
    return StepPlan(
        max((each.slices for each in plans), key=lambda slices: len(slices[0])),
        max(each.checkpointed for each in plans),
        *max(((each.largest, each.bytes) for each in plans), key=lambda each: each[1]),
    )


def summary(fitter: Fitter, plan: StepPlan) -> dict[str, Any]:
    footprint = fitter.footprint
    asked = footprint.recipe.training.recomputed(footprint.splits.grid.sequence)
    return {
        "blocks": footprint.blocks,
        "checkpointed_blocks": footprint.blocks if "block" in asked else plan.checkpointed,
        "passes": len(plan.slices[0]),
    }
