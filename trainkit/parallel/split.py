"""The layout of a model that is cut by tensor and by stage. Each cut's copies are then laid out by ZeRO."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from trainkit.parallel.layout import Loss, ParallelState
from trainkit.parallel.line import ActivationComm
from trainkit.parallel.tensor import TensorParallel, has_partial_gradient, shard_dim
from trainkit.parallel.wholes import Axis, ShardedMatrices
from trainkit.parallel.wire import DataParallelComm


@dataclass(frozen=True)
class ShardPlan:
    """How the whole model's parameters fall to the ranks.

    wholes: each parameter on the meta device. holders: the ranks of `pipeline` that have it.
    own_names: for each that this rank has, its name in what is left of the model, where ties may be gone.
    """

    wholes: Mapping[str, Tensor]
    holders: Mapping[str, list[int]]
    own_names: Mapping[str, str]
    pipeline: ActivationComm
    tensor: TensorParallel | None


class ModelParallelState(ParallelState):
    """`inner` lays this rank's cut out among the ranks that have the same. All names are the whole model's.

    With `each_pass`, gradients are also summed on that line after every micro-batch.
    """

    runs_alone = False

    def __init__(
        self,
        inner: ParallelState,
        cuts: ShardPlan,
        dp_comm: DataParallelComm,
        each_pass: ActivationComm | None,
    ) -> None:
        self.module = inner.module
        self.parameters = {name: inner.parameters[own] for name, own in cuts.own_names.items()}
        self.local = {name: inner.local[own] for name, own in cuts.own_names.items()}
        self.all_names = list(cuts.wholes)
        self.replica, self.replicas, self.shard_group = inner.replica, inner.replicas, inner.shard_group
        tensor = [Axis.of(cuts.tensor.mesh.get_group(), dp_comm.meter, shard_dim)] if cuts.tensor else []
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
        self._inner.combine([self._cuts.own_names[name] for name in names])
        self._reconcile()

    def _reconcile(self) -> None:
        """Gives all copies of a parameter the very same gradient, so that they can never drift apart."""
        gradients = {name: each.grad for name, each in self.local.items() if each.grad is not None}
        if tensor := self._cuts.tensor:
            uncut = {name: each for name, each in gradients.items() if shard_dim(name) is None}
            own = [
                each if tensor.rank == 0 or has_partial_gradient(name) else torch.zeros_like(each)
                for name, each in uncut.items()
            ]
            sums = tensor.summed(torch.cat([each.flatten() for each in own])) if own else torch.empty(0)
            for gradient, total in zip(
                uncut.values(), sums.split([each.numel() for each in own]), strict=True
            ):
                gradient.copy_(total.view_as(gradient))
        for name, gradient in gradients.items():
            if len(holders := self._cuts.holders[name]) > 1:
                self._sum_tied(gradient, holders)

    def _sum_tied(self, gradient: Tensor, holders: list[int]) -> None:
        line = self._cuts.pipeline
        others = {each: gradient.new_empty(gradient.shape) for each in holders if each != line.rank}
        line.trade(dict.fromkeys(others, gradient), others, wait=True)
        first, *rest = (others.get(each, gradient) for each in holders)
        gradient.copy_(sum(rest, first))

    def zero_gradients(self, *, were_finite: bool = True) -> None:
        self._inner.zero_gradients(were_finite=were_finite)

    def release(self) -> None:
        self._inner.release()

    def speaks_for(self, name: str, *, as_a_whole: bool = False) -> bool:
        cuts = self._cuts
        is_own_cut = shard_dim(name) is not None and not as_a_whole
        return cuts.holders[name][0] == cuts.pipeline.rank and (
            is_own_cut or not (cuts.tensor and cuts.tensor.rank)
        )

    def fill(self, name: str, whole: Tensor) -> None:
        tensor = self._cuts.tensor
        self._inner.fill(self._cuts.own_names[name], tensor.local_shard(name, whole) if tensor else whole)

    def whole(self, name: str, part: Tensor | None) -> Tensor:
        cuts, like = self._cuts, self._cuts.wholes[name]
        if cuts.holders[name][0] == cuts.pipeline.rank:
            cut = self._inner.whole(cuts.own_names[name], part)
            whole = (cuts.tensor.whole(name, cut, like) if cuts.tensor else cut).contiguous()
        else:
            whole = next(iter(self.local.values())).new_empty(like.shape)
        if cuts.pipeline.size > 1:
            cuts.pipeline.broadcast(whole, cuts.holders[name][0])
        return whole

    def wholes(self) -> ShardedMatrices:
        return ShardedMatrices({name: each.shape for name, each in self._cuts.wholes.items()}, self.axes)

    def placed(self, name: str, part: Tensor) -> Tensor:
        dimension, like = shard_dim(name), self._cuts.wholes[name]
        if self._cuts.tensor is None or dimension is None:
            return self._inner.placed(self._cuts.own_names[name], part)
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
