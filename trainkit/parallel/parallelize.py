"""Applies pipeline, tensor and sequence parallelism to a model, and keeps the state of its shards."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from trainkit.comm import DistContext
from trainkit.config.recipe import Recipe
from trainkit.config.sections.distributed import AXES, ParallelDims
from trainkit.kernels.cross_entropy import Softmax
from trainkit.models.transformer import NativeModel
from trainkit.parallel.activation_comm import ActivationComm
from trainkit.parallel.data.apply import apply_data_parallel
from trainkit.parallel.data.comm import DataParallelComm
from trainkit.parallel.full_matrices import Axis, ShardedMatrices
from trainkit.parallel.group.init import new_subgroup
from trainkit.parallel.pipeline import PipelineRunner
from trainkit.parallel.sequence.sharder import SequenceSharder, ulysses_size
from trainkit.parallel.stages import holders_of, keep_only, partition_stages
from trainkit.parallel.state import Loss, ParallelState
from trainkit.parallel.step_runner import StepRunner
from trainkit.parallel.tensor import TensorParallel, TensorPlan

logger = logging.getLogger(__name__)

_SMALLER_LOSS_CHUNKS = 4


@dataclass(frozen=True)
class ShardPlan:
    """How the whole model's parameters fall to the ranks.

    wholes: each parameter on the meta device. holders: the ranks of `pipeline` that have it.
    own_names: for each that this rank has, its name in what is left of the model, where ties may be gone.
    """

    wholes: Mapping[str, Tensor]
    holders: Mapping[str, list[int]]
    local_names: Mapping[str, str]
    pipeline: ActivationComm
    tensor: TensorParallel | None


class ModelParallelState(ParallelState):
    """`inner` lays this rank's cut out among the ranks that have the same. All names are the whole model's.

    With `each_pass`, gradients are also summed on that line after every micro-batch.
    """

    syncs_only_at_end = False

    def __init__(
        self,
        inner: ParallelState,
        cuts: ShardPlan,
        dp_comm: DataParallelComm,
        each_pass: ActivationComm | None,
    ) -> None:
        self.module = inner.module
        self.parameters = {name: inner.parameters[own] for name, own in cuts.local_names.items()}
        self.local = {name: inner.local[own] for name, own in cuts.local_names.items()}
        self.all_names = list(cuts.wholes)
        self.replica, self.replicas, self.shard_group = inner.replica, inner.replicas, inner.shard_group
        self._shard_dim = cuts.tensor.plan.shard_dim if cuts.tensor else lambda _: None
        tensor = (
            [Axis.of(cuts.tensor.mesh.get_group(), dp_comm.meter, self._shard_dim)] if cuts.tensor else []
        )
        self.axes = [*inner.axes, *tensor]
        self.exchange_place = inner.exchange_place
        self._inner = inner
        self._cuts = cuts
        self._dp_comm = dp_comm
        self._each_pass = each_pass

    def forward(self, function: Callable[[], Any]) -> Any:
        return self._inner.forward(function)

    def accumulate(self, loss: Loss, *, last: bool) -> Tensor:
        value = self._inner.accumulate(loss, last=last)
        if last:
            self._reconcile()
        else:
            self.end_pass()
        return value

    def exchange_state(self) -> dict[str, Tensor]:
        return self._inner.exchange_state()

    def restore_exchange(self, state: Mapping[str, Tensor]) -> None:
        self._inner.restore_exchange(state)

    def end_pass(self) -> None:
        if self._each_pass:
            gradients = [each.grad for each in self.local.values() if each.grad is not None]
            self._dp_comm.sum_so_far(gradients, self._each_pass.group)

    def combine(self, names: list[str]) -> None:
        self._inner.combine([self._cuts.local_names[name] for name in names])
        self._reconcile()

    def _reconcile(self) -> None:
        """Gives all copies of a parameter the very same gradient, so that they can never drift apart."""
        gradients = {name: each.grad for name, each in self.local.items() if each.grad is not None}
        if self._cuts.tensor:
            self._cuts.tensor.sync_replicated_gradients(gradients)
        for name, gradient in gradients.items():
            if len(holders := self._cuts.holders[name]) > 1:
                self._sum_tied(gradient, holders)

    def _sum_tied(self, gradient: Tensor, holders: list[int]) -> None:
        line = self._cuts.pipeline
        others = {each: gradient.new_empty(gradient.shape) for each in holders if each != line.rank}
        line.send_recv(dict.fromkeys(others, gradient), others, wait=True)
        first, *rest = (others.get(each, gradient) for each in holders)
        gradient.copy_(sum(rest, first))

    def zero_gradients(self, *, were_finite: bool = True) -> None:
        self._inner.zero_gradients(were_finite=were_finite)

    def release(self) -> None:
        self._inner.release()

    def owns(self, name: str, *, unsharded: bool = False) -> bool:
        cuts = self._cuts
        is_own_cut = self._shard_dim(name) is not None and not unsharded
        return cuts.holders[name][0] == cuts.pipeline.rank and (
            is_own_cut or not (cuts.tensor and cuts.tensor.rank)
        )

    def fill(self, name: str, whole: Tensor) -> None:
        tensor = self._cuts.tensor
        self._inner.fill(self._cuts.local_names[name], tensor.local_shard(name, whole) if tensor else whole)

    def full_tensor(self, name: str, part: Tensor | None) -> Tensor:
        cuts, like = self._cuts, self._cuts.wholes[name]
        if cuts.holders[name][0] == cuts.pipeline.rank:
            cut = self._inner.full_tensor(cuts.local_names[name], part)
            whole = (cuts.tensor.full_tensor(name, cut, like) if cuts.tensor else cut).contiguous()
        else:
            whole = next(iter(self.local.values())).new_empty(like.shape)
        if cuts.pipeline.size > 1:
            cuts.pipeline.broadcast(whole, cuts.holders[name][0])
        return whole

    def matrices(self) -> ShardedMatrices:
        return ShardedMatrices({name: each.shape for name, each in self._cuts.wholes.items()}, self.axes)

    def placed(self, name: str, part: Tensor) -> Tensor:
        dimension, like = self._shard_dim(name), self._cuts.wholes[name]
        if self._cuts.tensor is None or dimension is None:
            return self._inner.placed(self._cuts.local_names[name], part)
        placements = [Shard(dimension), Shard(0)][: self._storage_mesh.ndim]
        return DTensor.from_local(
            part, self._storage_mesh, placements, shape=like.shape, stride=like.stride()
        )

    @cached_property
    def _storage_mesh(self) -> DeviceMesh:
        """The tensor axis and then ZeRO's shards: the order in which a parameter is divided."""
        assert self._cuts.tensor
        mesh = self._cuts.tensor.mesh
        if self.shard_group is None:
            return mesh
        shards = torch.tensor(torch.distributed.get_process_group_ranks(self.shard_group))
        # The ranks of a tensor split are neighbours.
        ranks = (torch.arange(mesh.size()) - self._cuts.tensor.rank)[:, None] + shards
        groups = [mesh.get_group(), self.shard_group]
        return DeviceMesh.from_group(groups, mesh.device_type, ranks, mesh_dim_names=("tensor", "shard"))


def apply_model_parallel(
    model: NativeModel,
    recipe: Recipe,
    world: DistContext,
    device: torch.device,
    allocate: Callable[[nn.Module], object],
) -> StepRunner:
    """`model` is on the meta device. It is left with this rank's part, in memory but without values."""
    config, grid = recipe.training, recipe.training.parallel_dims(world.size)
    mesh, vocabulary_size = _mesh(grid, device), model.generator.out_features
    pipeline = ActivationComm(mesh.get_group("pipeline"), world.meter, device)
    stages = partition_stages(model, config.stages(grid.pipeline), recipe.context_length)
    names = {parameter: name for name, parameter in model.named_parameters()}
    wholes = {name: torch.empty_like(parameter) for parameter, name in names.items()}
    holders = holders_of(model, stages, grid.pipeline)

    own_stages = stages[pipeline.rank :: grid.pipeline]
    keep_only(model, stages, own_stages)
    local_names = {names[parameter]: name for name, parameter in model.named_parameters()}
    tensor = (
        TensorParallel(mesh["tensor"], world.meter, TensorPlan.of(model.architecture))
        if grid.tensor > 1
        else None
    )
    if tensor:
        tensor.apply(model)
    sequence = _sequence_sharder(model, recipe, mesh, world, device) if grid.sequence > 1 else None
    dp_comm = DataParallelComm(config.sharding, world.meter)
    inner = apply_data_parallel(
        model, device, grid.groups("data", "sequence"), dp_comm, allocate, ranks_use_the_same=True
    )

    # Shards are summed after each micro-batch as they are scattered.
    each_pass = sequence.comm if sequence and config.syncs_each_pass and not inner.shard_group else None
    layout = ModelParallelState(
        inner, ShardPlan(wholes, holders, local_names, pipeline, tensor), dp_comm, each_pass
    )
    finer = _SMALLER_LOSS_CHUNKS if sequence and sequence.config.memory_optimization != "none" else 1
    softmax = tensor.softmax(vocabulary_size, finer) if tensor else Softmax(finer)
    if grid.pipeline == 1:
        return StepRunner(model, layout, config, softmax, tensor, sequence)
    inner.set_stages([[model.get_submodule(path) for path in stage.blocks] for stage in own_stages])
    logger.info("Pipeline stages: %s", " | ".join(map(str, stages)))
    return PipelineRunner(model, layout, config, softmax, tensor, sequence, line=pipeline, stages=stages)


def _mesh(grid: ParallelDims, device: torch.device) -> DeviceMesh:
    """From groups of our own, which wait as long as a healthy job may need."""
    ranks = torch.arange(grid.ranks).view([getattr(grid, axis) for axis in AXES])
    groups = [new_subgroup(grid.groups(axis)) for axis in AXES]
    return DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=AXES)


def _sequence_sharder(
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
