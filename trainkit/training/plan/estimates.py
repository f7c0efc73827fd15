"""Each rank's memory, traffic and shards, and the order of a pipeline's passes and of a ring's hops."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import product
from typing import Any

import numpy as np
import torch

from trainkit.config.recipe import Recipe
from trainkit.models.transformer import NativeModel
from trainkit.optim.muon import Muon
from trainkit.optim.optimizer import factory_for
from trainkit.parallel.costs import ModelParallelCosts
from trainkit.parallel.sequence.sharder import ulysses_size
from trainkit.parallel.stages import holders_of
from trainkit.records import Batch
from trainkit.resources import usable_cores
from trainkit.training.memory.fit import Describe, largest_step, summary
from trainkit.training.memory.footprint import Footprint
from trainkit.training.memory.planner import MemoryBudget, MemoryPlanner
from trainkit.training.metrics.entropy import measures_entropy
from trainkit.training.progress import PassLimit

logger = logging.getLogger(__name__)

# Which rank holds which part of a parameter, and the order of a pipeline's passes and of a ring's hops.


def parallel_plan(recipe: Recipe, model: NativeModel) -> dict[str, Any]:
    """The plan's keys of these names. `model` may be on the meta device."""
    splits = ModelParallelCosts(recipe, model)
    places = range(splits.grid.pipeline if splits.grid.pipeline > 1 else 0)
    return {
        "shards": _shards(splits),
        "pipeline_actions": [_actions(splits, place) for place in places],
        "ring_schedule": _ring_schedule(splits),
    }


def shard_at(place: dict[str, int], layout: dict[str, Any]) -> int:
    """ZeRO divides among the data and sequence ranks together, in groups of neighbours."""
    return (place["data"] * layout["sequence"] + place["sequence"]) % layout["shards"]


def _shards(splits: ModelParallelCosts) -> dict[str, dict[str, Any]]:
    grid, found = splits.grid, {}
    holders = holders_of(splits.model, splits.stages, grid.pipeline)
    shards = splits.recipe.training.shards(grid.holders)
    for name, parameter in splits.model.named_parameters():
        cuts = [
            splits.tensor_plan.shard_shape(name, parameter.shape, place, grid.tensor)
            for place in range(grid.tensor)
        ]
        found[name] = {
            "shape": list(parameter.shape),
            "pipeline": holders[name],
            "cuts": cuts,
            "shard_rows": [-(-rows // shards) for rows, *_ in cuts],
        }
    return found


def _actions(splits: ModelParallelCosts, place: int) -> list[dict[str, Any]]:
    """Every schedule runs some forward passes ahead, and then takes one of each kind in turn.

    torch's own schedules need a process group, and a single-stage one has no list of its passes to read.
    """
    ranks, count = splits.grid.pipeline, splits.passes
    stages, later_ranks = range(place, len(splits.stages), ranks), ranks - 1 - place

    def passes(direction: str, order: range) -> list[dict[str, Any]]:
        # A rank with several stages turns to the next after as many micro-batches as there are ranks.
        return [
            {"direction": direction, "stage": stage, "micro_batch": number}
            for first in range(0, count, ranks)
            for stage in order
            for number in range(first, min(first + ranks, count))
        ]

    forward, backward = passes("forward", stages), passes("backward", stages[::-1])
    lead = {"gpipe": count, "1f1b": later_ranks, "interleaved": (len(stages) - 1) * ranks + 2 * later_ranks}
    ahead = min(lead[splits.recipe.training.pipeline_schedule], len(forward))
    in_turn = [each for pair in zip(forward[ahead:], backward, strict=False) for each in pair]
    return [*forward[:ahead], *in_turn, *backward[len(forward) - ahead :]]


def _ring_schedule(splits: ModelParallelCosts) -> list[list[dict[str, Any]]]:
    """Runs of ranks that swap tokens for heads hold all of their chunks, and each passes on its own heads."""
    grid, training = splits.grid, splits.recipe.training
    config, ranks = training.sequence_parallel, grid.sequence
    # Cross-attention has no halo, and takes the ring.
    without_ring = ["tree_reduce"] if splits.model.encoder else ["tree_reduce", "point_to_point"]
    if ranks == 1 or config.communication_pattern in without_ring:
        return []
    run = ulysses_size(splits.model.architecture, config, ranks, grid.tensor, training.node_size)

    def transfer(sender: int, hop: int) -> dict[str, Any]:
        first = (sender // run - hop) * run % ranks
        return {"sender": sender, "receiver": (sender + run) % ranks, "chunks": [*range(first, first + run)]}

    return [[transfer(sender, hop) for sender in range(ranks)] for hop in range(ranks // run - 1)]


_NO_LIMIT = 2**60


def estimate_memory(
    footprint: Footprint,
    samples: Sequence[Batch],
    largest: Sequence[Batch],
    earlier: PassLimit | None,
    describe: Describe | None,
) -> dict[str, Any]:
    """At the largest size of a step. The totals are those of the rank that has most.

    `samples` are the run's first micro-batches, and `largest` the largest in sight, if they are known.
    """
    recipe, training = footprint.recipe, footprint.recipe.training
    measures_entropy(training, training.world_size, footprint.outline())  # It says so if not.
    # Running text fills its windows, so its micro-batches are known without a tokenizer.
    are_real = bool(samples) or any(corpus.path_txt for corpus in recipe.training_corpora.values())
    splits = replace(footprint.splits, samples=samples or [_full_batch(recipe)], are_real=are_real)
    grid = splits.grid
    for notice in training.idle_ranks(grid.ranks):
        logger.warning("%s", notice)
    traffic = dict(_traffic(footprint, splits))
    memory = _memory(recipe, footprint.device)
    planner = MemoryPlanner.within(footprint, memory, earlier)
    plan = largest_step(planner, largest or splits.samples, describe, are_real=are_real)
    held = {
        (pipeline, tensor): footprint.state(pipeline, tensor)
        | {"activations": round(own.peaks(plan.largest, plan.passes)[: plan.checkpointed + 1][-1])}
        | {"heap": planner.heap_bytes(plan), "runtime": memory.runtime}
        for (pipeline, own), tensor in product(enumerate(footprint.activations), range(grid.tensor))
    }
    ranks: list[dict[str, Any]] = [
        {
            "rank": rank,
            "place": place,
            "memory_bytes": held[place["pipeline"], place["tensor"]],
            "bytes_sent_per_step": traffic[tuple(place.values())],
        }
        for rank, place in enumerate(grid.places())
    ]
    shards = training.shards(grid.holders)
    return {
        "layout": {
            "ranks": grid.ranks,
            "zero_stage": training.zero_stage,
            "shards": shards,
            "replicas": grid.holders // shards,
            **asdict(grid),
            "stages": list(map(str, splits.stages)),
            "pipeline_bubble": splits.bubble,
        },
        "fit": {"limit_bytes": None if memory.limit == _NO_LIMIT else memory.limit, **summary(planner, plan)},
        **{
            key: max((each[key] for each in ranks), key=lambda sizes: sum(sizes.values()))
            for key in ("memory_bytes", "bytes_sent_per_step")
        },
        "ranks": ranks,
    }


def _memory(recipe: Recipe, device: torch.device) -> MemoryBudget:
    """With more ranks than this machine has cores or GPUs, the job is for others, whose memory is unknown."""
    training = recipe.training
    places = usable_cores() if device.type == "cpu" else torch.accelerator.device_count()
    limit = training.memory_limit_bytes or (_NO_LIMIT if training.node_size > places else None)
    return MemoryBudget.of(device, limit, training.node_size)


def _full_batch(recipe: Recipe) -> Batch:
    """The largest that the recipe allows, in sequences as long as they may be."""
    training, longest = recipe.training, recipe.context_length
    tokens = training.batch_size * (1 if training.batch_type == "tokens" else longest)
    lengths, ids = np.diff([*range(0, tokens, longest), tokens]), np.broadcast_to(0, tokens)
    source, source_lengths = (ids, lengths) if recipe.model.has_encoder else (None, None)
    return Batch(source, source_lengths, ids, ids, lengths, len(lengths))


def _traffic(
    footprint: Footprint, splits: ModelParallelCosts
) -> Iterator[tuple[tuple[int, ...], dict[str, int]]]:
    """Each place on the grid, with what it sends in a step."""
    grid, training, (derived, stepped) = splits.grid, splits.recipe.training, footprint.views(splits)
    for pipeline, tensor in product(range(grid.pipeline), range(grid.tensor)):
        state, gradients = (each.state(pipeline, tensor) for each in (splits, derived))
        moved = stepped.shapes_of(pipeline, tensor)
        joined = [name for name, shape in moved.items() if factory_for(name, len(shape), training) is Muon]
        sent = gradients.traffic_bytes() | {"weights": state.traffic_bytes()["weights"]}
        if footprint.base:
            sent["weights"] += footprint.base.sent_bytes(state)
        traffic = derived.traffic(pipeline, tensor, gradients) if grid.is_split else {}
        for data, sequence in product(range(grid.data), range(grid.sequence)):
            own = sent | {name: round(each[data, sequence]) for name, each in traffic.items()}
            if joined:
                own["updates"] = splits.wholes(data, sequence, tensor).sent_bytes(joined)
            yield (pipeline, data, sequence, tensor), own
