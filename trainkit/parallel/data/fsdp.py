"""ZeRO stages 1 to 3, on FSDP2. Each parameter is sharded by rows across the ranks of a group."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Shard

from trainkit.errors import UserError
from trainkit.parallel.data.comm import DataParallelComm, FsdpAllGather, FsdpReduceScatter
from trainkit.parallel.full_matrices import Axis, by_rows
from trainkit.parallel.group.init import new_subgroup
from trainkit.parallel.state import Loss, ParallelState, local_tensor
from trainkit.resources import return_large_blocks

_CALL = "_trainkit_call"


class FSDPState(ParallelState):
    """FSDP2. The ZeRO stages differ in what is kept between the backward passes of a step.

    1: gathered weights and unsharded gradients. 2: gathered weights. 3: neither, and each of `blocks` is
    all-gathered only while it computes. `allocate` materializes a block just before it is sharded. For the
    other arguments, see `apply_data_parallel`.
    """

    syncs_only_at_end = False

    def __init__(
        self,
        module: nn.Module,
        blocks: Sequence[nn.Module],
        device: torch.device,
        holders: Sequence[Sequence[int]],
        dp_comm: DataParallelComm,
        allocate: Callable[[nn.Module], object],
        ranks_use_the_same: bool,
    ) -> None:
        self._dp_comm = dp_comm
        self._stage = dp_comm.config.zero_stage
        self.keeps_full_gradients = self._stage == 1
        self._make_groups(device, holders)
        if device.type == "cpu":
            return_large_blocks()
        self._units: list[Any] = [*blocks, module]
        for unit in self._units:
            allocate(unit)
            fully_shard(unit, mesh=self._mesh, reshard_after_forward=self._stage == 3 and unit is not module)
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

    def _make_groups(self, device: torch.device, holders: Sequence[Sequence[int]]) -> None:
        group = next(each for each in holders if distributed.get_rank() in each)
        rank, size = group.index(distributed.get_rank()), len(group)
        shards = self._dp_comm.config.shards(size)
        if size % shards:
            raise UserError(f"shard_size ({shards}) must divide the number of ranks ({size})")
        self.replica, self.replicas = rank // shards, size // shards
        self.shard_group = new_subgroup(
            [each[first : first + shards] for each in holders for first in range(0, size, shards)]
        )
        self.axes = [Axis.of(self.shard_group, self._dp_comm.meter, by_rows)]
        self._replica_group = None
        if self.replicas > 1:
            groups = [each[first::shards] for each in holders for first in range(shards)]
            self._replica_group = new_subgroup(groups)
            self.axes = [Axis.of(self._replica_group, self._dp_comm.meter), *self.axes]
        self._mesh = DeviceMesh.from_group(self.shard_group, device.type)

    def set_stages(self, stages: Sequence[Sequence[Any]]) -> None:
        # FSDP would prefetch whatever ran forward before, which may be another stage's last block.
        self._units[-1].set_modules_to_backward_prefetch(self._units[-1:])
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
            self.accumulate(
                lambda: torch.zeros((), device=self._mesh.device_type, requires_grad=True) * 1, last=True
            )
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
        if self._replica_group:
            # Once a step, however many micro-batches it has: this is the traffic that leaves a node.
            gradients = [each.grad for each in self.local.values() if each.grad is not None]
            self._dp_comm.all_reduce_each(gradients, self._replica_group)

    def add_gradient(self, name: str, full: Tensor) -> None:
        rows, parameter = self._rows(len(full)), self.parameters[name]
        shard = full.new_empty(rows, *full.shape[1:])
        padded = _padded(full, rows * self.shard_group.size())
        self._dp_comm.reduce_scatter(shard.view(-1), padded.view(-1), self.shard_group)
        gradient = self.placed(name, shard[: len(self.local[name])])
        parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)

    def zero_gradients(self, *, were_finite: bool = True) -> None:
        for each in (*self.parameters.values(), *self.local.values()):
            each.grad = None

    def release(self) -> None:
        for unit in self._units:
            unit.reshard()

    def local_shard(self, full: Tensor) -> Tensor:
        rows, index = self._rows(len(full)), self.shard_group.rank()
        return full[index * rows : (index + 1) * rows]

    def full_tensor(self, name: str, shard: Tensor | None) -> Tensor:
        assert shard is not None
        length = len(self.parameters[name])
        full = shard.new_empty(self._rows(length) * self.shard_group.size(), *shard.shape[1:])
        self._dp_comm.all_gather(full.view(-1), _padded(shard, self._rows(length)).view(-1), self.shard_group)
        return full[:length]

    def placed(self, name: str, shard: Tensor) -> Tensor:
        like = self.parameters[name]
        return DTensor.from_local(shard, self._mesh, [Shard(0)], shape=like.shape, stride=like.stride())

    def _rows(self, length: int) -> int:
        """The rows of a full shard. The last shards may have fewer, or none."""
        return -(-length // self.shard_group.size())


def _padded(tensor: Tensor, rows: int) -> Tensor:
    return torch.cat([tensor.detach(), tensor.new_zeros(rows - len(tensor), *tensor.shape[1:])])
