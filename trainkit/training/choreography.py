"""Which rank holds which part of a parameter, and the order of a pipeline's passes and of a ring's hops."""

from typing import Any

from trainkit.config.recipe import Recipe
from trainkit.model.transformer import NativeModel
from trainkit.parallel.sequence.feeding import ulysses_size
from trainkit.parallel.split_costs import ModelParallelCosts
from trainkit.parallel.stages import holders_of
from trainkit.parallel.tensor import shard_shape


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
        cuts = [shard_shape(name, parameter.shape, place, grid.tensor) for place in range(grid.tensor)]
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
