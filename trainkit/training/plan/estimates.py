"""The parts of a plan that need torch: each rank's memory, traffic and shards, and the schedules."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import product
from typing import Any

import torch

from trainkit.config.sections.training import TrainingConfig
from trainkit.formats.weights import meta_model
from trainkit.optim.muon import Muon
from trainkit.optim.optimizer import factory_for
from trainkit.parallel.costs import ModelParallelCosts
from trainkit.parallel.sequence.sharder import ulysses_size
from trainkit.parallel.stages import holders_of
from trainkit.records import Batch
from trainkit.resources import usable_cores
from trainkit.training.memory.fit import largest_step, rollout_bytes, summary
from trainkit.training.memory.footprint import Footprint
from trainkit.training.memory.planner import MemoryBudget, MemoryPlanner
from trainkit.training.metrics.entropy import measures_entropy
from trainkit.training.run.resolve import ResolvedRun

logger = logging.getLogger(__name__)

_NO_LIMIT = 2**60


def estimates(
    resolved: ResolvedRun, device: torch.device, samples: Sequence[Batch], largest: Sequence[Batch]
) -> dict[str, Any]:
    """The estimates for the largest size of a step. The totals are those of the rank that has most.

    `samples` are the run's first micro-batches, and `largest` the largest that come next.
    """
    recipe, training = resolved.recipe, resolved.recipe.training
    footprint = Footprint(recipe, resolved.description, device, resolved.teacher)
    measures_entropy(training, training.world_size, meta_model(resolved.description))  # For its log message.
    costs, dims = replace(footprint.costs, samples=samples, are_real=True), footprint.dims
    for warning in training.idle_ranks(dims.ranks):
        logger.warning("%s", warning)
    traffic = dict(_traffic(footprint, costs))
    memory = _memory_budget(training, device)
    planner = MemoryPlanner.within(footprint, memory, resolved.progress.pass_limit)
    plan = largest_step(resolved, planner, largest)
    rollouts = rollout_bytes(footprint, largest)
    held = {
        (pipeline, tensor): footprint.state(pipeline, tensor)
        | {"activations": round(stage.peaks(plan.largest, plan.passes)[: plan.checkpointed + 1][-1])}
        | ({"rollouts": rollouts} if rollouts else {})
        | {"heap": planner.heap_bytes(plan), "runtime": memory.runtime}
        for (pipeline, stage), tensor in product(enumerate(footprint.activations), range(dims.tensor))
    }
    shards, expert_ranks = training.shards(dims.holders), training.expert_parallel_size
    ranks: list[dict[str, Any]] = [
        {
            "rank": rank,
            "place": place,
            "memory_bytes": held[place["pipeline"], place["tensor"]],
            "bytes_sent_per_step": traffic[tuple(place.values())],
            # ZeRO shards over the data and sequence axes, in contiguous groups.
            "shard": (holder := place["data"] * dims.sequence + place["sequence"]) % shards,
            "expert": holder % expert_ranks,
            "expert_shard": holder // expert_ranks % training.expert_shards(dims.holders),
        }
        for rank, place in enumerate(dims.places())
    ]
    return {
        "layout": {
            "ranks": dims.ranks,
            "zero_stage": training.zero_stage,
            "shards": shards,
            "replicas": dims.holders // shards,
            **asdict(dims),
            "expert": expert_ranks,
            "stages": list(map(str, costs.stages)),
            "pipeline_bubble": costs.bubble,
        },
        "fit": {"limit_bytes": None if memory.limit == _NO_LIMIT else memory.limit, **summary(planner, plan)},
        **{
            key: max((each[key] for each in ranks), key=lambda sizes: sum(sizes.values()))
            for key in ("memory_bytes", "bytes_sent_per_step")
        },
        "ranks": ranks,
        "shards": _shards(costs),
        "pipeline_actions": [_actions(costs, rank) for rank in range(dims.pipeline) if dims.pipeline > 1],
        "ring_schedule": _ring_schedule(costs),
    }


def _shards(costs: ModelParallelCosts) -> dict[str, dict[str, Any]]:
    dims, found = costs.grid, {}
    holders = holders_of(costs.model, costs.stages, dims.pipeline)
    for name, parameter in costs.model.named_parameters():
        if name in costs.left_out:
            continue
        shapes = [
            costs.tensor_plan.shard_shape(name, parameter.shape, place, dims.tensor)
            for place in range(dims.tensor)
        ]
        parts = {
            "shape": list(parameter.shape),
            "pipeline": holders[name],
            "cuts": shapes,
            "shard_rows": [-(-rows // costs.shards_of(name)) for rows, *_ in shapes],
        }
        for rank, peer in enumerate(costs.expert_peers.get(name, [name])):
            found[peer] = parts | {"expert": rank if name in costs.expert_peers else None}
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
    dims, training = costs.grid, costs.recipe.training
    config, ranks = training.sequence_parallel, dims.sequence
    # Cross-attention has no halo, and takes the ring.
    without_ring = ["tree_reduce"] if costs.model.architecture.encoder else ["tree_reduce", "point_to_point"]
    if ranks == 1 or config.communication_pattern in without_ring:
        return []
    group = ulysses_size(costs.model.architecture, config, ranks, dims.tensor, training.node_size)

    def transfer(sender: int, hop: int) -> dict[str, Any]:
        first = (sender // group - hop) * group % ranks
        return {
            "sender": sender,
            "receiver": (sender + group) % ranks,
            "chunks": [*range(first, first + group)],
        }

    return [[transfer(sender, hop) for sender in range(ranks)] for hop in range(ranks // group - 1)]


def _memory_budget(training: TrainingConfig, device: torch.device) -> MemoryBudget:
    """A rank's budget. With more ranks than cores or GPUs here, the job is for machines of unknown memory."""
    places = usable_cores() if device.type == "cpu" else torch.accelerator.device_count()
    limit = training.memory_limit_bytes or (_NO_LIMIT if training.node_size > places else None)
    return MemoryBudget.of(device, limit, training.node_size)


def _traffic(
    footprint: Footprint, costs: ModelParallelCosts
) -> Iterator[tuple[tuple[int, ...], dict[str, int]]]:
    """The bytes sent in a step, for each place on the device mesh."""
    dims, training = costs.grid, costs.recipe.training
    with_gradient, updated = footprint.trained_costs(costs)
    for pipeline, tensor in product(range(dims.pipeline), range(dims.tensor)):
        state, gradients = (each.state(pipeline, tensor) for each in (costs, with_gradient))
        shapes = updated.shapes_of(pipeline, tensor)
        muon_names = [
            name for name, shape in shapes.items() if factory_for(name, len(shape), training) is Muon
        ]
        sent = gradients.traffic_bytes() | {"weights": state.traffic_bytes()["weights"]}
        if base := footprint.base(pipeline, tensor):
            sent["weights"] += base.sent_bytes(state)
        traffic = with_gradient.traffic(pipeline, tensor, gradients) if dims.is_split else {}
        if training.expert_parallel_size > 1:
            traffic["experts"] = costs.expert_bytes(pipeline)
        for data, sequence in product(range(dims.data), range(dims.sequence)):
            local = sent | {name: round(each[data, sequence]) for name, each in traffic.items()}
            if muon_names:
                local["updates"] = costs.matrices(data, sequence, tensor).sent_bytes(muon_names)
            yield (pipeline, data, sequence, tensor), local
