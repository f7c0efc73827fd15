"""Settles how a run fits its memory, before any weight is read. `train` and `check` both come here."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from trainkit.config.recipe import Recipe
from trainkit.data.stream import DataStream
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.kernels.device import has_bf16_units
from trainkit.options import format_size
from trainkit.records import Batch
from trainkit.training.memory.activations import Lengths
from trainkit.training.memory.footprint import Footprint
from trainkit.training.memory.planner import MemoryBudget, MemoryPlanner, StepPlan
from trainkit.training.progress import Progress
from trainkit.training.run.resolve import ResolvedRun
from trainkit.training.teacher import open_teacher

logger = logging.getLogger(__name__)

# Refuses a run that cannot fit its memory, and finds the options with which it would.


_LORA = {"lora_layers": ["all-linear"], "lora_rank": 16}
_QLORA = {"quant_layers": ["all-linear"], "quant_type": "bnb_NF4", "double_quantize": True}
_RANKS = (2, 4, 8, 16, 32, 64)
_SHORTEST_ADVISED = 32

Describe = Callable[[Recipe], ModelDescription]


def check_fits_memory(
    planner: MemoryPlanner, batches: Sequence[Batch], plan: StepPlan, describe: Describe | None
) -> None:
    """`plan` is that of `batches`. `describe` gives another recipe's model, unless the run has begun."""
    if plan.bytes <= planner.free:
        return
    footprint, memory, training = planner.footprint, planner.memory, planner.footprint.recipe.training
    parts = {
        "the model and its training state": footprint.state_bytes,
        f"a pass over {plan.largest.tokens:,} tokens with activation checkpointing": plan.bytes,
        "Python, torch and the data" if footprint.device.type == "cpu" else "workspaces": memory.runtime,
    }
    need = sum(parts.values())
    has = "training.memory_limit is" if training.memory_limit else f"the memory free on {footprint.device} is"
    options = [*_shorter(planner, plan), *_other_recipes(planner, batches, describe)]
    options += [f"training.memory_limit={format_size(1.1 * need, '')}"] if training.memory_limit else []
    lines = [
        f"the run needs {format_size(need)}{' for each rank' * (training.world_size > 1)}, but {has}"
        f" {format_size(memory.limit)}:",
        *(f"  {format_size(size)} for {what}" for what, size in parts.items()),
        "It would fit with any one of these:"
        if options
        else "No one option makes it fit: it needs more memory.",
        *(f"  {each}" for each in options),
    ]
    if not training.memory_limit:
        lines.append("To check it for another machine, or to count on swap, set training.memory_limit.")
    raise UserError("\n".join(lines))


def _shorter(planner: MemoryPlanner, plan: StepPlan) -> Iterator[str]:
    recipe, largest = planner.footprint.recipe, plan.largest

    def need(limit: int) -> float:
        source = None if largest.source is None else largest.source.clip(max=limit)
        lengths = Lengths(source, largest.target.clip(max=limit), np.minimum(largest.target, limit))
        return float(planner.footprint.pass_bytes(lengths, plan.passes).min())

    limits = range(_SHORTEST_ADVISED, recipe.context_length, _SHORTEST_ADVISED)
    if count := bisect_right(limits, planner.room, key=need):
        fate = "cut" if recipe.training.overlong == "truncate" else "dropped"
        loss = "" if recipe.packs_text else f" (longer examples are then {fate})"
        yield f"training.context_length={limits[count - 1]}{loss}"


def _other_recipes(
    planner: MemoryPlanner, batches: Sequence[Batch], describe: Describe | None
) -> Iterator[str]:
    footprint, training = planner.footprint, planner.footprint.recipe.training

    def fits(keys: dict[str, Any], *, is_other_model: bool = False) -> bool:
        recipe = footprint.recipe.model_copy(update={"training": training.model_copy(update=keys)})
        other = replace(footprint, recipe=recipe)
        try:
            recipe.fit.require(recipe.training.world_size)
            if is_other_model and describe:
                other = Footprint.of(recipe, describe(recipe), footprint.device, footprint.teacher)
        except UserError:
            return False
        trial = MemoryPlanner.within(other, planner.memory)
        return trial.plan(batches).bytes <= trial.room

    if any(training.attention_dropout) and fits({"attention_dropout": [0.0] * len(training.dropout_steps)}):
        yield "training.attention_dropout=0, with which attention keeps no score matrix"
    if training.train_from and describe:
        if not training.adapts and fits(_LORA, is_other_model=True):
            yield "`extends: lora`, which trains an adapter"
        if not training.quant_layers and fits(
            (_LORA if not training.adapts else {}) | _QLORA, is_other_model=True
        ):
            yield "`extends: qlora`, which trains an adapter on a 4-bit base"
    if training.optim in ("adam", "adamw") and fits({"optim": "adamw8bit"}):
        yield "training.optim=adamw8bit"
    if has_bf16_units(footprint.device):
        if training.compute_dtype == "fp32" and fits({"compute_dtype": "bf16"}):
            yield "training.compute_dtype=bf16"
        elif fits({"compute_dtype": "bf16", "use_amp": False}):
            yield "training.compute_dtype=bf16 training.use_amp=false, which keeps 16-bit weights"
    sizes = (training.world_size * each for each in (1, *_RANKS))
    if size := next(
        (each for each in sizes if each > 1 and fits({"world_size": each, "zero_stage": 3})), None
    ):
        yield f"training.world_size={size} training.zero_stage=3, where each rank has as much memory"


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
