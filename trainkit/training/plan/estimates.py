"""The parts of a plan that need torch: each rank's memory, traffic and shards, and the schedules."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import product
from typing import Any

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

_NO_LIMIT = 2**60


def parallel_plan(recipe: Recipe, model: NativeModel) -> dict[str, Any]:
    """The shards, and the pipeline's and the ring's schedules. `model` may be on the meta device."""
    costs = ModelParallelCosts(recipe, model)
    places = range(costs.grid.pipeline if costs.grid.pipeline > 1 else 0)
    return {
        "shards": _shards(costs),
        "pipeline_actions": [_actions(costs, place) for place in places],
        "ring_schedule": _ring_schedule(costs),
    }


def zero_shard_at(place: dict[str, int], layout: dict[str, Any]) -> int:
    """The ZeRO shard at a place. ZeRO shards over the data and sequence axes, in contiguous groups."""
    return (place["data"] * layout["sequence"] + place["sequence"]) % layout["shards"]


def _shards(costs: ModelParallelCosts) -> dict[str, dict[str, Any]]:
    grid, found = costs.grid, {}
    holders = holders_of(costs.model, costs.stages, grid.pipeline)
    shards = costs.recipe.training.shards(grid.holders)
    for name, parameter in costs.model.named_parameters():
        shapes = [
            costs.tensor_plan.shard_shape(name, parameter.shape, place, grid.tensor)
            for place in range(grid.tensor)
        ]
        found[name] = {
            "shape": list(parameter.shape),
            "pipeline": holders[name],
            "cuts": shapes,
            "shard_rows": [-(-rows // shards) for rows, *_ in shapes],
        }
    return found


def _actions(costs: ModelParallelCosts, place: int) -> list[dict[str, Any]]:
    """A pipeline rank's passes: some warm-up forward passes, and then one of each kind in turn.

    torch's own schedules need a process group, and a single-stage one has no list of its passes to read.
    """
    ranks, count = costs.grid.pipeline, costs.passes
    stages, later_ranks = range(place, len(costs.stages), ranks), ranks - 1 - place

    def passes(direction: str, order: range) -> list[dict[str, Any]]:
        # A rank with several stages turns to the next after as many micro-batches as there are ranks.
        return [
            {"direction": direction, "stage": stage, "micro_batch": number}
            for first in range(0, count, ranks)
            for stage in order
            for number in range(first, min(first + ranks, count))
        ]

    forward, backward = passes("forward", stages), passes("backward", stages[::-1])
    warmup = {"gpipe": count, "1f1b": later_ranks, "interleaved": (len(stages) - 1) * ranks + 2 * later_ranks}
    ahead = min(warmup[costs.recipe.training.pipeline_schedule], len(forward))
    in_turn = [each for pair in zip(forward[ahead:], backward, strict=False) for each in pair]
    return [*forward[:ahead], *in_turn, *backward[len(forward) - ahead :]]


def _ring_schedule(costs: ModelParallelCosts) -> list[list[dict[str, Any]]]:
    """Ring attention's transfers by hop. A rank sends its heads of its Ulysses group's chunks."""
    grid, training = costs.grid, costs.recipe.training
    config, ranks = training.sequence_parallel, grid.sequence
    # Cross-attention has no halo, and takes the ring.
    without_ring = ["tree_reduce"] if costs.model.encoder else ["tree_reduce", "point_to_point"]
    if ranks == 1 or config.communication_pattern in without_ring:
        return []
    group = ulysses_size(costs.model.architecture, config, ranks, grid.tensor, training.node_size)

    def transfer(sender: int, hop: int) -> dict[str, Any]:
        first = (sender // group - hop) * group % ranks
        return {
            "sender": sender,
            "receiver": (sender + group) % ranks,
            "chunks": [*range(first, first + group)],
        }

    return [[transfer(sender, hop) for sender in range(ranks)] for hop in range(ranks // group - 1)]


def estimate_memory(
    footprint: Footprint,
    samples: Sequence[Batch],
    largest: Sequence[Batch],
    earlier: PassLimit | None,
    describe: Describe | None,
) -> dict[str, Any]:
    """Memory and traffic at the largest size of a step. The totals are those of the rank that has most.

    `samples` are the run's first micro-batches, and `largest` the largest in sight.
    """
    recipe, training = footprint.recipe, footprint.recipe.training
    measures_entropy(training, training.world_size, footprint.outline())  # Called for its log message.
    costs = replace(footprint.splits, samples=samples, are_real=True)
    grid = costs.grid
    for warning in training.idle_ranks(grid.ranks):
        logger.warning("%s", warning)
    traffic = dict(_traffic(footprint, costs))
    memory = _memory(recipe, footprint.device)
    planner = MemoryPlanner.within(footprint, memory, earlier)
    plan = largest_step(planner, largest, describe)
    held = {
        (pipeline, tensor): footprint.state(pipeline, tensor)
        | {"activations": round(stage.peaks(plan.largest, plan.passes)[: plan.checkpointed + 1][-1])}
        | {"heap": planner.heap_bytes(plan), "runtime": memory.runtime}
        for (pipeline, stage), tensor in product(enumerate(footprint.activations), range(grid.tensor))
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
            "stages": list(map(str, costs.stages)),
            "pipeline_bubble": costs.bubble,
        },
        "fit": {"limit_bytes": None if memory.limit == _NO_LIMIT else memory.limit, **summary(planner, plan)},
        **{
            key: max((each[key] for each in ranks), key=lambda sizes: sum(sizes.values()))
            for key in ("memory_bytes", "bytes_sent_per_step")
        },
        "ranks": ranks,
    }


def _memory(recipe: Recipe, device: torch.device) -> MemoryBudget:
    """A rank's budget. With more ranks than cores or GPUs here, the job is for machines of unknown memory."""
    training = recipe.training
    places = usable_cores() if device.type == "cpu" else torch.accelerator.device_count()
    limit = training.memory_limit_bytes or (_NO_LIMIT if training.node_size > places else None)
    return MemoryBudget.of(device, limit, training.node_size)


def _traffic(
    footprint: Footprint, costs: ModelParallelCosts
) -> Iterator[tuple[tuple[int, ...], dict[str, int]]]:
    """The bytes sent in a step, for each place on the device mesh."""
    grid, training, (derived, stepped) = costs.grid, costs.recipe.training, footprint.views(costs)
    for pipeline, tensor in product(range(grid.pipeline), range(grid.tensor)):
        state, gradients = (each.state(pipeline, tensor) for each in (costs, derived))
        moved = stepped.shapes_of(pipeline, tensor)
        muon_names = [
            name for name, shape in moved.items() if factory_for(name, len(shape), training) is Muon
        ]
        sent = gradients.traffic_bytes() | {"weights": state.traffic_bytes()["weights"]}
        if footprint.base:
            sent["weights"] += footprint.base.sent_bytes(state)
        traffic = derived.traffic(pipeline, tensor, gradients) if grid.is_split else {}
        for data, sequence in product(range(grid.data), range(grid.sequence)):
            local = sent | {name: round(each[data, sequence]) for name, each in traffic.items()}
            if muon_names:
                local["updates"] = costs.wholes(data, sequence, tensor).sent_bytes(muon_names)
            yield (pipeline, data, sequence, tensor), local
