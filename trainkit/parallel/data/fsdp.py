"""ZeRO stages 1 to 3, on FSDP2. Each parameter is sharded by rows across the ranks of a group."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard

from trainkit.parallel.data.comm import DataParallelComm, FsdpAllGather, FsdpReduceScatter
from trainkit.parallel.expert import ExpertParallel, LocalExperts, local_experts
from trainkit.parallel.state import DataGroup, Loss, ParallelState, local_tensor
from trainkit.resources import return_large_blocks

_CALL = "_trainkit_call"


class FSDPState(ParallelState):
    """FSDP2. The ZeRO stages differ in what is kept between the backward passes of a step.

    1: gathered weights and unsharded gradients. 2: gathered weights. 3: neither, and each of `blocks` is
    all-gathered only while it computes. `allocate` materializes a block just before it is sharded. Under
    expert parallelism a block's experts are a unit of their own, or else hidden from FSDP, if this rank does
    not shard them with any other. For the other arguments, see `apply_data_parallel`.
    """

    syncs_only_at_end = False

    def __init__(
        self,
        module: nn.Module,
        blocks: Sequence[nn.Module],
        device: torch.device,
        ranks: DataGroup,
        experts: ExpertParallel | None,
        dp_comm: DataParallelComm,
        allocate: Callable[[nn.Module], object],
        ranks_use_the_same: bool,
    ) -> None:
        self._dp_comm = dp_comm
        self._stage = dp_comm.config.zero_stage
        self.keeps_full_gradients = self._stage == 1
        self.data_group, self.experts = ranks, experts
        self._groups = [ranks, *([experts.data_group] if experts else [])]
        self._meshes = {
            group: DeviceMesh.from_group(group.shards.group, device.type)
            for group in self._groups
            if group.shards.size > 1
        }
        if device.type == "cpu":
            return_large_blocks()
        shards_experts = self._groups[-1] in self._meshes
        nested = [each for each in local_experts(module) if shards_experts and list(each.parameters())]
        self._units: list[Any] = [*nested, *blocks, module]
        for unit in self._units:
            allocate(unit)
            unsharded = [] if shards_experts else local_experts(unit)
            fully_shard(
                unit,
                mesh=self._meshes[self._groups[-1] if isinstance(unit, LocalExperts) else ranks],
                reshard_after_forward=self._stage == 3 and unit is not module,
                ignored_params={parameter for each in unsharded for parameter in each.parameters()},
            )
            # `dp_comm` alone decides between sum and mean.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_custom_all_gather(FsdpAllGather(dp_comm))
            unit.set_custom_reduce_scatter(FsdpReduceScatter(dp_comm))
            # A rank that left a parameter unused must still send as much as the others.
            if hasattr(unit, "set_reduce_scatter_unused_params"):
                unit.set_reduce_scatter_unused_params(not ranks_use_the_same)
        setattr(module, _CALL, lambda function: function())
        register_fsdp_forward_method(module, _CALL)
        super().__init__(module)
        self.local = {name: local_tensor(each) for name, each in self.parameters.items()}
        self._set_sync(last=False)

    def set_stages(self, stages: Sequence[Sequence[Any]]) -> None:
        # FSDP would prefetch whatever ran forward before, which may be another stage's last block.
        for unit in self._units:
            unit.set_modules_to_backward_prefetch([unit])
        for blocks in stages:
            for number, block in enumerate(blocks):
                block.set_modules_to_backward_prefetch([blocks[max(0, number - 1)]])

    def forward(self, function: Callable[[], Any]) -> Any:
        return getattr(self.module, _CALL)(function)

    def accumulate(self, loss: Loss, *, last: bool) -> Tensor:
        self._set_sync(last=last)
        value = super().accumulate(lambda: self.forward(loss), last=last)
        if last:
            self._finish_step()
        return value

    def combine(self, names: list[str]) -> None:
        if self.keeps_full_gradients:
            # At the end of any backward pass through the root, FSDP reduce-scatters what each block kept.
            device = self._meshes[self.data_group].device_type
            self.accumulate(lambda: torch.zeros((), device=device, requires_grad=True) * 1, last=True)
        else:
            self._finish_step()

    def _set_sync(self, *, last: bool) -> None:
        self._units[-1].set_requires_gradient_sync(last or self._stage > 1)
        self._units[-1].set_reshard_after_backward(last or self._stage == 3)

    def _finish_step(self) -> None:
        self._set_sync(last=False)
        self.release()
        for name, parameter in self.parameters.items():
            # Rebound, because FSDP may move a shard when it first runs.
            self.local[name].data = local_tensor(parameter)
            self.local[name].grad = None if parameter.grad is None else local_tensor(parameter.grad)
        for group in (each for each in self._groups if each.replicas.size > 1):
            # Once a step, however many micro-batches it has: this is the traffic that leaves a node.
            self._dp_comm.all_reduce_each(self.gradients_in(group), group.replicas.group)

    def add_gradient(self, name: str, full: Tensor) -> None:
        group, parameter = self.data_group, self.parameters[name]
        shard = full.new_empty(group.rows(len(full)), *full.shape[1:])
        padded = _padded(full, len(shard) * group.shards.size)
        self._dp_comm.reduce_scatter(shard.view(-1), padded.view(-1), group.shards.group)
        gradient = self.placed(name, shard[: len(self.local[name])])
        parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)

    def zero_gradients(self, *, were_finite: bool = True) -> None:
        for each in (*self.parameters.values(), *self.local.values()):
            each.grad = None

    def release(self) -> None:
        for unit in self._units:
            unit.reshard()

    def full_tensor(self, name: str, shard: Tensor | None) -> Tensor:
        assert shard is not None
        if (group := self.data_group_of(name)) not in self._meshes:
            return shard
        length = len(self.parameters[name])
        padded = _padded(shard, group.rows(length))
        full = shard.new_empty(len(padded) * group.shards.size, *shard.shape[1:])
        self._dp_comm.all_gather(full.view(-1), padded.view(-1), group.shards.group)
        return full[:length]

    def placed(self, name: str, shard: Tensor) -> Tensor:
        if (mesh := self._meshes.get(self.data_group_of(name))) is None:
            return shard
        like = self.parameters[name]
        return DTensor.from_local(shard, mesh, [Shard(0)], shape=like.shape, stride=like.stride())


def _padded(tensor: Tensor, rows: int) -> Tensor:
    return torch.cat([tensor.detach(), tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])])
