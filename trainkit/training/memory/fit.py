"""Checks that a run fits in memory before any weight is read, and otherwise suggests options that would."""

import logging
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from typing import Any

import numpy as np
import torch

from trainkit.config.recipe import Recipe
from trainkit.errors import UserError
from trainkit.kernels.device import has_bf16_units
from trainkit.objectives.parts.sequences import Exchange, batch_of, exchanges_of
from trainkit.options import format_size
from trainkit.records import Batch
from trainkit.training.memory.activations import Lengths
from trainkit.training.memory.footprint import Footprint
from trainkit.training.memory.planner import MemoryBudget, MemoryPlanner, StepPlan
from trainkit.training.run.resolve import ResolvedRun, with_training

logger = logging.getLogger(__name__)

_LORA = {"lora_layers": ["all-linear"], "lora_rank": 16}
_QLORA = {"quant_layers": ["all-linear"], "quant_type": "bnb_NF4", "double_quantize": True}
_RANKS = (2, 4, 8, 16, 32, 64)
_SHORTEST_ADVISED = 32


def fit_run(resolved: ResolvedRun, device: torch.device) -> MemoryPlanner:
    """The planner for the rank with the least memory. All ranks call it, and get the same."""
    world, training, progress = resolved.world, resolved.recipe.training, resolved.progress
    recipe = with_training(resolved.recipe, world_size=world.size)
    footprint = Footprint(recipe, resolved.description, device, resolved.teacher)
    samples = resolved.stream.largest_batches(progress.cursor, progress.step)
    local = MemoryBudget.of(device, training.memory_limit_bytes, len(world.node_ranks))
    memories = [MemoryBudget(*each) for each in world.control.gather(astuple(local))]
    tightest = min(memories, key=lambda each: each.limit - each.runtime)
    memory = replace(tightest, capacity=min(each.capacity for each in memories))
    planner = MemoryPlanner.within(footprint, memory, progress.pass_limit)
    plan = largest_step(resolved, planner, samples)
    shown = summary(planner, plan)
    if plan.checkpointed or shown["passes"] > 1:
        logger.info(
            "To fit %s, the largest micro-batch checkpoints %d of %d blocks, in %d pass(es)",
            format_size(memory.limit),
            *(shown[key] for key in ("checkpointed_blocks", "blocks", "passes")),
        )
    return planner


def largest_step(resolved: ResolvedRun, planner: MemoryPlanner, samples: Sequence[Batch]) -> StepPlan:
    """The worst case over steps that each repeat one of the `samples`. It raises if that cannot fit."""
    if (rollouts := rollout_bytes(planner.footprint, samples)) > planner.free > 0:
        fault = (
            f"sampling a micro-batch needs {format_size(rollouts)}, and {format_size(planner.free)} is left"
        )
        hint = "lower objective.max_completion_length, or training.batch_size with more micro-batches"
        raise UserError(f"{fault}; {hint}")
    samples = [_as_prepared(each, resolved.recipe) for each in samples]
    steps = [[each] * planner.footprint.micro_batches for each in samples]
    plans = list(map(planner.plan, steps))
    batches, worst = max(zip(steps, plans, strict=True), key=lambda each: each[1].bytes)
    if worst.bytes > planner.free:
        raise _does_not_fit(resolved, planner, batches, worst)
    slices = max((each.slices for each in plans), key=lambda slices: len(slices[0]))
    return replace(worst, slices=slices, checkpointed=max(each.checkpointed for each in plans))


def rollout_bytes(footprint: Footprint, samples: Sequence[Batch]) -> int:
    """The most that sampling needs. It is free again before the step's first forward pass."""
    if not footprint.recipe.objective.needs.samples:
        return 0
    return max(footprint.rollout_bytes(_as_prepared(each, footprint.recipe)) for each in samples)


def _as_prepared(batch: Batch, recipe: Recipe) -> Batch:
    """The most that the objective may make of a batch: of prompts, their longest replies."""
    needs = recipe.objective.needs
    if needs.has_twins:
        return batch.twinned()
    if not (needs.samples and batch.supervised_tokens):
        return batch

    def longest(each: Exchange) -> Exchange:
        room = recipe.context_length + 1 - len(each.prompt)
        return replace(each, reply=[0] * max(len(each.reply), min(needs.sample_tokens, room)))

    return batch_of([longest(each) for each in exchanges_of(batch) for _ in range(needs.samples)])


def summary(planner: MemoryPlanner, plan: StepPlan) -> dict[str, Any]:
    footprint = planner.footprint
    asked = footprint.recipe.training.checkpointed_parts(footprint.dims.sequence)
    return {
        "blocks": footprint.blocks,
        "checkpointed_blocks": footprint.blocks if "block" in asked else plan.checkpointed,
        "passes": len(plan.slices[0]),
    }


def _does_not_fit(
    resolved: ResolvedRun, planner: MemoryPlanner, batches: Sequence[Batch], plan: StepPlan
) -> UserError:
    """The error, with the options that would help. `plan` is that of `batches`."""
    footprint, memory, training = planner.footprint, planner.memory, planner.footprint.recipe.training
    parts = {
        "the model and its training state": footprint.state_bytes,
        f"a pass over {plan.largest.tokens:,} tokens with activation checkpointing": plan.bytes,
        "Python, torch and the data" if footprint.device.type == "cpu" else "workspaces": memory.runtime,
    }
    need = sum(parts.values())
    has = "training.memory_limit is" if training.memory_limit else f"the memory free on {footprint.device} is"
    options = [*_shorter_context(planner, plan), *_other_options(resolved, planner, batches)]
    options += [f"training.memory_limit={format_size(1.1 * need, '')}"] if training.memory_limit else []
    lines = [
        f"the run needs {format_size(need)}{' for each rank' * (training.world_size > 1)}, but {has}"
        f" {format_size(memory.limit)}:",
        *(f"  {format_size(size)} for {what}" for what, size in parts.items()),
        "It would fit with any one of these:"
        if options
        else "No single option makes it fit: it needs more memory.",
        *(f"  {each}" for each in options),
    ]
    if not training.memory_limit:
        lines.append("To check it for another machine, or to count on swap, set training.memory_limit.")
    return UserError("\n".join(lines))


def _shorter_context(planner: MemoryPlanner, plan: StepPlan) -> Iterator[str]:
    recipe, largest = planner.footprint.recipe, plan.largest

    def need(limit: int) -> float:
        source = None if largest.source is None else largest.source.clip(max=limit)
        lengths = Lengths(source, largest.target.clip(max=limit), np.minimum(largest.target, limit))
        return float(planner.footprint.pass_bytes(lengths, plan.passes).min())

    limits = range(_SHORTEST_ADVISED, recipe.context_length, _SHORTEST_ADVISED)
    if count := bisect_right(limits, planner.room, key=need):
        fate = "truncated" if recipe.training.overlong == "truncate" else "dropped"
        loss = "" if recipe.packs_text else f" (longer examples are then {fate})"
        yield f"training.context_length={limits[count - 1]}{loss}"


def _other_options(resolved: ResolvedRun, planner: MemoryPlanner, batches: Sequence[Batch]) -> Iterator[str]:
    footprint, training = planner.footprint, planner.footprint.recipe.training

    def fits(keys: dict[str, Any], *, is_other_model: bool = False) -> bool:
        recipe, description = with_training(footprint.recipe, **keys), footprint.description
        try:
            recipe.fit.check(recipe.training.world_size)
            if is_other_model:
                description = resolved.init_from.describe(recipe, resolved.codec, resolved.corpora)
        except UserError:
            return False
        other = replace(footprint, recipe=recipe, description=description)
        trial = MemoryPlanner.within(other, planner.memory)
        return trial.plan(batches).bytes <= trial.room

    if any(training.attention_dropout) and fits({"attention_dropout": [0.0] * len(training.dropout_steps)}):
        yield "training.attention_dropout=0, with which attention keeps no score matrix"
    if training.train_from and not resolved.saved:
        if not training.adapts and fits(_LORA, is_other_model=True):
            yield "`extends: lora`, which trains an adapter"
        qlora = _QLORA if training.adapts else _LORA | _QLORA
        if not training.quant_layers and fits(qlora, is_other_model=True):
            yield "`extends: qlora`, which trains an adapter on a 4-bit base"
    if training.optim in ("adam", "adamw") and fits({"optim": "adamw8bit"}):
        yield "training.optim=adamw8bit"
    if has_bf16_units(footprint.device):
        if training.compute_dtype == "fp32" and fits({"compute_dtype": "bf16"}):
            yield "training.compute_dtype=bf16"
        elif fits({"compute_dtype": "bf16", "use_amp": False}):
            yield "training.compute_dtype=bf16 training.use_amp=false, which keeps 16-bit weights"
    for size in (training.world_size * each for each in (1, *_RANKS)):
        if size > 1 and fits({"world_size": size, "zero_stage": 3}):
            yield f"training.world_size={size} training.zero_stage=3, where each rank has as much memory"
            break
