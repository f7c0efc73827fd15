"""The memory and traffic of each rank of a run, without starting it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import product
from typing import Any

import numpy as np

from trainkit.config.recipe import Recipe
from trainkit.config.training import TrainingConfig
from trainkit.formats.description import ModelDescription
from trainkit.model.transformer import Transformer
from trainkit.optim.muon import Muon
from trainkit.optim.optimizer import rule_for, state_bytes
from trainkit.parallel.costs import Costs
from trainkit.parallel.split_costs import SplitCosts
from trainkit.records import Batch
from trainkit.training.activations import Activations
from trainkit.training.entropy import measures_entropy
from trainkit.training.freezing import fixed_names
from trainkit.training.frozen_costs import FrozenCosts

logger = logging.getLogger(__name__)


def forecast(
    recipe: Recipe, model: Transformer, samples: Sequence[Batch], description: ModelDescription | None = None
) -> dict[str, Any]:
    """At the largest size of a step. The totals are those of the rank that has most.

    `model` may be on the meta device. `samples` are the run's first micro-batches, if they are known.
    An adapter's `description` says how its base is held, and `model` loses those parameters.
    """
    measures_entropy(recipe.training, recipe.training.world_size, model)  # It says so if not.
    base = (
        FrozenCosts.taken_from(model, description, recipe.training)
        if description and description.adapter
        else None
    )
    # Running text fills its windows, so its micro-batches are known without a tokenizer.
    are_real = bool(samples) or any(corpus.path_txt for corpus in recipe.training_corpora.values())
    training, splits = (
        recipe.training,
        SplitCosts(recipe, model, samples or [_full_batch(recipe)], are_real),
    )
    grid = splits.grid
    for notice in training.idle_ranks(grid.ranks):
        logger.warning("%s", notice)
    roles = dict(_roles(splits, base))
    ranks = [
        {"rank": rank, "place": place, **roles[tuple(place.values())]}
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
        **{
            key: max((each[key] for each in ranks), key=lambda sizes: sum(sizes.values()))
            for key in ("memory_bytes", "bytes_sent_per_step")
        },
        "ranks": ranks,
    }


def _full_batch(recipe: Recipe) -> Batch:
    """The largest that the recipe allows, in sequences as long as they may be."""
    training, longest = recipe.training, recipe.context_length
    tokens = training.batch_size * (1 if training.batch_type == "tokens" else longest)
    lengths, ids = np.diff([*range(0, tokens, longest), tokens]), np.broadcast_to(0, tokens)
    source, source_lengths = (ids, lengths) if recipe.model.has_encoder else (None, None)
    return Batch(source, source_lengths, ids, ids, lengths, len(lengths))


def _roles(splits: SplitCosts, base: FrozenCosts | None) -> Iterator[tuple[tuple[int, ...], dict[str, Any]]]:
    """Each place on the grid, with its memory and traffic."""
    grid, training, fixed = splits.grid, splits.recipe.training, fixed_names(splits.model, splits.recipe)
    stepped = replace(splits, left_out=fixed) if fixed else splits
    # In a pipeline, frozen weights get gradients too.
    derived = splits if grid.pipeline > 1 else stepped
    for pipeline, tensor in product(range(grid.pipeline), range(grid.tensor)):
        state, gradients = (each.state(pipeline, tensor) for each in (splits, derived))
        moved = stepped.shapes_of(pipeline, tensor)
        joined = [name for name, shape in moved.items() if rule_for(name, len(shape), training) is Muon]
        held = _state_memory(training, state, gradients, moved)
        sent = gradients.traffic_bytes() | {"weights": state.traffic_bytes()["weights"]}
        if base:
            held, sent = base.added_to(held, sent, state)
        traffic = derived.traffic(pipeline, tensor, gradients) if grid.is_split else {}
        activations = [_activation_bytes(splits, pipeline, sequence) for sequence in range(grid.sequence)]
        for data, sequence in product(range(grid.data), range(grid.sequence)):
            memory = held | {"activations": activations[sequence]}
            own = sent | {name: round(each[data, sequence]) for name, each in traffic.items()}
            if joined:
                own["updates"] = splits.wholes(data, sequence, tensor).sent_bytes(joined)
            yield (pipeline, data, sequence, tensor), {"memory_bytes": memory, "bytes_sent_per_step": own}


def _state_memory(
    training: TrainingConfig, costs: Costs, gradients: Costs, moved: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """Of all weights, those with gradients, and those that move. Exact but for `gathered`.

    Python and torch come on top.
    """
    own, stored = costs.own_elements, costs.stored
    shards = {name: [-(-rows // costs.shards), *rest] for name, (rows, *rest) in moved.items()}
    return {
        "weights": own * stored,
        "gradients": gradients.own_elements * stored,
        "optimizer": sum(state_bytes(training, shape, stored, name) for name, shape in shards.items()),
        "average": own * 4 if training.average_decay else 0,
        "gathered": costs.gathered_bytes(),
    }


def _activation_bytes(splits: SplitCosts, pipeline_rank: int, sequence_rank: int) -> int:
    training, grid, architecture = splits.recipe.training, splits.grid, splits.model.architecture
    keeps_weights = max(training.attention_dropout) and grid.sequence == 1
    activations = Activations(
        architecture,
        {name: tokens[sequence_rank] for name, tokens in splits.most_tokens.items()},
        splits.mean_rows if keeps_weights else None,
        grid.tensor,
        splits.recomputes,
    )
    stages = splits.stages_of(pipeline_rank)
    layers = {name: sum(len(stage.layers(name)) for stage in stages) for name in architecture.stacks}
    values = activations.kept(layers) * _in_flight(splits, pipeline_rank) + activations.recomputed()
    buffers = splits.boundary_bytes(pipeline_rank)[:, sequence_rank].max()
    return int(values * training.torch_compute_dtype.itemsize + buffers)


def _in_flight(splits: SplitCosts, pipeline_rank: int) -> float:
    """The most micro-batches that await their backward pass on that rank."""
    ranks, schedule = splits.grid.pipeline, splits.recipe.training.pipeline_schedule
    ahead = {
        "1f1b": ranks - pipeline_rank,
        "gpipe": splits.passes,
        "interleaved": ranks - pipeline_rank + (ranks - 1) / 2,
    }
    return min(splits.passes, ahead[schedule]) if ranks > 1 else 1
