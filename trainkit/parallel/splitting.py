"""Applies a recipe's splits to a finished model from outside: stages, tensors, shards."""

import logging
from collections import Counter
from collections.abc import Callable

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from trainkit.config.grid import AXES, ParallelDims
from trainkit.config.recipe import Recipe
from trainkit.model.transformer import NativeModel
from trainkit.objective.cross_entropy import Softmax
from trainkit.parallel.arranging import apply_data_parallel
from trainkit.parallel.groups import new_subgroup
from trainkit.parallel.line import ActivationComm
from trainkit.parallel.passes import StepRunner
from trainkit.parallel.pipeline import PipelineRunner
from trainkit.parallel.sequence.feeding import SequenceSharder, ulysses_size
from trainkit.parallel.split import ModelParallelState, ShardPlan
from trainkit.parallel.stages import cut_stages, holders_of, keep_only
from trainkit.parallel.tensor import TensorParallel
from trainkit.parallel.wire import DataParallelComm
from trainkit.peers import DistContext

logger = logging.getLogger(__name__)

_SMALLER_LOSS_CHUNKS = 4


def apply_model_parallel(
    model: NativeModel,
    recipe: Recipe,
    world: DistContext,
    device: torch.device,
    allocate: Callable[[nn.Module], object],
) -> StepRunner:
    """`model` is on the meta device. It is left with this rank's part, in memory but without values."""
    config, grid = recipe.training, recipe.training.grid(world.size)
    mesh, vocabulary_size = _mesh(grid, device), model.generator.out_features
    pipeline = ActivationComm(mesh.get_group("pipeline"), world.meter, device)
    stages = cut_stages(model, config.stages(grid.pipeline), recipe.context_length)
    names = {parameter: name for name, parameter in model.named_parameters()}
    wholes = {name: torch.empty_like(parameter) for parameter, name in names.items()}
    holders = holders_of(model, stages, grid.pipeline)

    own_stages = stages[pipeline.rank :: grid.pipeline]
    keep_only(model, stages, own_stages)
    own_names = {names[parameter]: name for name, parameter in model.named_parameters()}
    tensor = TensorParallel(mesh["tensor"], world.meter) if grid.tensor > 1 else None
    if tensor:
        tensor.apply(model)
    sequence = _sequence_split(model, recipe, mesh, world, device) if grid.sequence > 1 else None
    dp_comm = DataParallelComm(config.sharding, world.meter)
    inner = apply_data_parallel(
        model, device, grid.groups("data", "sequence"), dp_comm, allocate, ranks_use_the_same=True
    )

    # Shards are summed after each micro-batch as they are scattered.
    each_pass = sequence.line if sequence and config.syncs_each_pass and not inner.shard_group else None
    layout = ModelParallelState(
        inner, ShardPlan(wholes, holders, own_names, pipeline, tensor), dp_comm, each_pass
    )
    finer = _SMALLER_LOSS_CHUNKS if sequence and sequence.config.memory_optimization != "none" else 1
    softmax = tensor.softmax(vocabulary_size, finer) if tensor else Softmax(finer)
    if grid.pipeline == 1:
        return StepRunner(model, layout, config, softmax, tensor, sequence)
    inner.run_apart([[model.get_submodule(path) for path in stage.blocks] for stage in own_stages])
    logger.info("Pipeline stages: %s", " | ".join(map(str, stages)))
    return PipelineRunner(model, layout, config, softmax, tensor, sequence, line=pipeline, stages=stages)


def _mesh(grid: ParallelDims, device: torch.device) -> DeviceMesh:
    """From groups of our own, which wait as long as a healthy job may need."""
    ranks = torch.arange(grid.ranks).view([getattr(grid, axis) for axis in AXES])
    groups = [new_subgroup(grid.groups(axis)) for axis in AXES]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=AXES)


def _sequence_split(
    model: NativeModel, recipe: Recipe, mesh: DeviceMesh, world: DistContext, device: torch.device
) -> SequenceSharder:
    config, line = (
        recipe.training.sequence_parallel,
        ActivationComm(mesh.get_group("sequence"), world.meter, device),
    )
    if config.memory_optimization == "extreme" and device.type == "cpu":
        logger.warning(
            "On the CPU, activations are in host memory anyway, so `extreme` saves what `high` does"
        )
    smallest_node = min(Counter(world.nodes).values())
    return SequenceSharder(
        line,
        config,
        ulysses_size(model.architecture, config, line.size, mesh["tensor"].size(), smallest_node),
    )
