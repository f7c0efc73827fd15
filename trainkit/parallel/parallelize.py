"""Applies pipeline, tensor and sequence parallelism to a model, and keeps the state of its shards."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from trainkit.adapters.frozen import Frozen, FrozenLoaders, attach_frozen, frozen_names
from trainkit.comm import DistContext
from trainkit.config.recipe import Recipe
from trainkit.config.sections.distributed import AXES
from trainkit.kernels.cross_entropy import Softmax
from trainkit.models.transformer import NativeModel
from trainkit.optim.muon import FullMatrices
from trainkit.parallel.activation_comm import ActivationComm
from trainkit.parallel.data.apply import apply_data_parallel, blocks_of
from trainkit.parallel.data.comm import DataParallelComm
from trainkit.parallel.expert import ExpertParallel
from trainkit.parallel.full_matrices import Axis
from trainkit.parallel.group.init import new_subgroup
from trainkit.parallel.pipeline import PipelineRunner
from trainkit.parallel.sequence.sharder import SequenceSharder, ulysses_size
from trainkit.parallel.stages import holders_of, keep_only, partition_stages
from trainkit.parallel.state import Loss, ParallelState
from trainkit.parallel.step_runner import StepRunner
from trainkit.parallel.tensor import TensorParallel, TensorPlan

logger = logging.getLogger(__name__)

_SMALLER_LOSS_CHUNKS = 4


@dataclass(eq=False)
class _ModelParallelState(ParallelState):
    """Adds tensor and pipeline parallelism to `inner`, which is the data parallelism of this rank's part.

    All names are those of the full model.
    full: each weight on the meta device, in the dtype that it is gathered in.
    holders: the ranks of `pipeline` that have it.
    local_names: each local parameter's name in what is left of the model, where ties may be gone.
    base: the names of an adapter's frozen weights.
    frozen: this rank's shards of those that ZeRO leaves alone.
    each_pass: the ranks, if any, across which gradients are also all-reduced after every micro-batch.
    """

    syncs_only_at_end = False

    inner: ParallelState
    full: Mapping[str, Tensor]
    holders: Mapping[str, list[int]]
    local_names: Mapping[str, str]
    pipeline: ActivationComm
    tensor: TensorParallel | None
    dp_comm: DataParallelComm
    each_pass: ActivationComm | None
    base: Collection[str]
    frozen: Frozen

    def __post_init__(self) -> None:
        inner = self.inner
        self.module = inner.module
        self.parameters = {name: inner.parameters[local] for name, local in self.local_names.items()}
        self.local = {name: inner.local[local] for name, local in self.local_names.items()}
        self.all_names = [name for name in self.full if name not in self.base]
        self.data_group, self.experts = inner.data_group, inner.experts
        self.exchange_place = inner.exchange_place
        self._shard_dim = self.tensor.plan.shard_dim if self.tensor else lambda _: None
        self._storage_mesh = cache(self._make_storage_mesh)

    @property
    def frozen_bytes(self) -> int:
        return sum(each.nbytes for each in self.frozen.values())

    def forward(self, function: Callable[[], Any]) -> Any:
        return self.inner.forward(function)

    def accumulate(self, loss: Loss, *, last: bool) -> Tensor:
        value = self.inner.accumulate(loss, last=last)
        if last:
            self._sync_copies()
        else:
            self.end_pass()
        return value

    def exchange_state(self) -> dict[str, Tensor]:
        return self.inner.exchange_state()

    def restore_exchange(self, state: Mapping[str, Tensor]) -> None:
        self.inner.restore_exchange(state)

    def end_pass(self) -> None:
        if self.each_pass:
            self.dp_comm.sum_so_far(self.gradients_in(self.data_group), self.each_pass.group)

    def combine(self, names: list[str]) -> None:
        self.inner.combine([self.local_names[name] for name in names])
        self._sync_copies()

    def _sync_copies(self) -> None:
        """Gives all copies of a parameter the very same gradient, so that they can never drift apart."""
        gradients = {name: each.grad for name, each in self.local.items() if each.grad is not None}
        if self.tensor:
            self.tensor.sync_replicated_gradients(gradients)
        for name, gradient in gradients.items():
            if len(holders := self.holders[name]) > 1:
                self._sum_tied(gradient, holders)

    def _sum_tied(self, gradient: Tensor, holders: list[int]) -> None:
        others = {each: gradient.new_empty(gradient.shape) for each in holders if each != self.pipeline.rank}
        self.pipeline.send_recv(dict.fromkeys(others, gradient), others, wait=True)
        first, *rest = (others.get(each, gradient) for each in holders)
        gradient.copy_(sum(rest, first))

    def zero_gradients(self, *, were_finite: bool = True) -> None:
        self.inner.zero_gradients(were_finite=were_finite)

    def release(self) -> None:
        self.inner.release()

    def owns(self, name: str, *, unsharded: bool = False) -> bool:
        is_sharded = self._shard_dim(name) is not None and not unsharded
        is_tensor_copy = self.tensor is not None and self.tensor.rank > 0 and not is_sharded
        return self.holders[name][0] == self.pipeline.rank and not is_tensor_copy

    def fill(self, name: str, full: Tensor) -> None:
        self.inner.fill(self.local_names[name], self.tensor.local_shard(name, full) if self.tensor else full)

    def full_tensor(self, name: str, shard: Tensor | None) -> Tensor:
        like, source = self.full[name], self.holders[name][0]
        if source == self.pipeline.rank:
            if name in self.frozen:
                shard = self.frozen[name].to(like.dtype)
            else:
                shard = self.inner.full_tensor(self.local_names[name], shard)
            full = (self.tensor.full_tensor(name, shard, like) if self.tensor else shard).contiguous()
        else:
            full = torch.empty_like(like, device=next(self.module.parameters()).device)
        if self.pipeline.size > 1:
            self.pipeline.broadcast(full, source)
        return full

    def matrices(self) -> FullMatrices:
        groups = [self.tensor.mesh.get_group()] if self.tensor else []
        axes = [Axis.of(each, self.dp_comm.meter, self._shard_dim) for each in groups]
        return self._matrices({name: each.shape for name, each in self.full.items()}, *axes)

    def placed(self, name: str, shard: Tensor) -> Tensor:
        dimension, like = self._shard_dim(name), self.full[name]
        if self.tensor is None or dimension is None:
            return self.inner.placed(self.local_names[name], shard)
        mesh = self._storage_mesh(self.data_group_of(name).shards.group)
        placements = [Shard(dimension), Shard(0)][: mesh.ndim]
        return DTensor.from_local(shard, mesh, placements, shape=like.shape, stride=like.stride())

    def _make_storage_mesh(self, shard_group: Any) -> DeviceMesh:
        """The tensor axis and then ZeRO's shards: the order in which a parameter is sharded."""
        assert self.tensor
        mesh = self.tensor.mesh
        if shard_group is None:
            return mesh
        shards = torch.tensor(torch.distributed.get_process_group_ranks(shard_group))
        # Tensor-parallel ranks are consecutive.
        ranks = (torch.arange(mesh.size()) - self.tensor.rank)[:, None] + shards
        groups = [mesh.get_group(), shard_group]
        return DeviceMesh.from_group(groups, mesh.device_type, ranks, mesh_dim_names=("tensor", "shard"))


def apply_model_parallel(
    model: NativeModel,
    recipe: Recipe,
    world: DistContext,
    device: torch.device,
    allocate: Callable[[nn.Module], object],
    loaders: FrozenLoaders,
    experts: ExpertParallel | None,
) -> StepRunner:
    """`model` is on the meta device. It is left with this rank's part, allocated but not initialized.

    Of the frozen weights that `loaders` give, that part is loaded too.
    """
    config, grid = recipe.training, recipe.training.parallel_dims(world.size)
    # The mesh is made of our groups, whose timeout is as long as a healthy job may need.
    ranks = torch.arange(grid.ranks).view([getattr(grid, axis) for axis in AXES])
    groups = [new_subgroup(grid.groups(axis)) for axis in AXES]
    mesh = DeviceMesh.from_group(groups, device.type, ranks, mesh_dim_names=AXES)
    vocabulary_size = model.generator.out_features
    pipeline = ActivationComm(mesh.get_group("pipeline"), world.meter, device)
    stages = partition_stages(model, config.stages(grid.pipeline), recipe.context_length)
    names = {parameter: name for name, parameter in model.named_parameters()}
    base = set(frozen_names(model) if config.adapts else ())
    full = {
        name: torch.empty_like(each, dtype=each.dtype if name in base else config.storage_dtype)
        for each, name in names.items()
    }
    holders = holders_of(model, stages, grid.pipeline)

    local_stages = stages[pipeline.rank :: grid.pipeline]
    keep_only(model, stages, local_stages)
    local_names = {names[parameter]: name for name, parameter in model.named_parameters()}
    tensor = None
    if grid.tensor > 1:
        tensor = TensorParallel(mesh["tensor"], world.meter, TensorPlan.of(model.architecture))
        tensor.apply(model)
    frozen = {
        name: tensor.frozen_shard(name, load()) if tensor else load()
        for name, load in loaders.items()
        if name in local_names
    }
    attach_frozen(model, {local_names.pop(name): each for name, each in frozen.items()}, config.storage_dtype)
    if not any(each.requires_grad for each in model.parameters()):
        # A stage may have nothing to train. DDP and FSDP need a parameter, which is never used or saved.
        model.placeholder = nn.Parameter(torch.empty(1, device="meta"))
    sequence = _sequence_sharder(model, recipe, mesh, world, device) if grid.sequence > 1 else None
    dp_comm = DataParallelComm(config.sharding, world.meter)
    inner = apply_data_parallel(
        model,
        device,
        grid.groups("data", "sequence"),
        dp_comm,
        allocate,
        ranks_use_the_same=True,
        experts=experts,
    )

    # ZeRO's reduce-scatter already sums them after each micro-batch.
    is_sharded = inner.data_group.shards.size > 1
    each_pass = sequence.comm if sequence and config.syncs_each_pass and not is_sharded else None
    layout = _ModelParallelState(
        inner, full, holders, local_names, pipeline, tensor, dp_comm, each_pass, base, frozen
    )
    finer = _SMALLER_LOSS_CHUNKS if sequence and sequence.config.memory_optimization != "none" else 1
    softmax = tensor.softmax(vocabulary_size, finer) if tensor else Softmax(finer)
    if grid.pipeline == 1:
        return StepRunner(model, layout, config, softmax, tensor, sequence)
    units = set(blocks_of(model))  # A block of an adapter's base may have no parameter left.
    inner.set_stages(
        [[each for each in map(model.get_submodule, stage.blocks) if each in units] for stage in local_stages]
    )
    logger.info("Pipeline stages: %s", " | ".join(map(str, stages)))
    return PipelineRunner(model, layout, config, softmax, tensor, sequence, comm=pipeline, stages=stages)


def _sequence_sharder(
    model: NativeModel, recipe: Recipe, mesh: DeviceMesh, world: DistContext, device: torch.device
) -> SequenceSharder:
    config = recipe.training.sequence_parallel
    comm = ActivationComm(mesh.get_group("sequence"), world.meter, device)
    if config.memory_optimization == "extreme" and device.type == "cpu":
        logger.warning(
            "On the CPU, activations are in host memory anyway, so `extreme` saves what `high` does"
        )
    smallest_node = min(Counter(world.nodes).values())
    size = ulysses_size(model.architecture, config, comm.size, mesh["tensor"].size(), smallest_node)
    return SequenceSharder(comm, config, size)
