"""ZeRO stage 0: every rank holds a replica, and DDP all-reduces the gradients."""

import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from trainkit.parallel.data.comm import POWERSGD_RANK, DataParallelComm
from trainkit.parallel.expert import ExpertParallel
from trainkit.parallel.state import DataGroup, Loss, ParallelState
from trainkit.seeds import derive_seed

POWERSGD_EXACT_STEPS = 2
_POWERSGD_BUFFERS = ("error_dict", "p_memory_dict", "q_memory_dict")


class DDPState(ParallelState):
    """DDP, with optional gradient compression. The ranks must already hold equal weights."""

    def __init__(
        self, module: nn.Module, dp_comm: DataParallelComm, ranks: DataGroup, experts: ExpertParallel | None
    ) -> None:
        super().__init__(module)
        self.data_group, self.experts = ranks, experts
        self.syncs_only_at_end = experts is None
        self._group = group = ranks.replicas.group
        self._is_reducing = False
        self._dp_comm = dp_comm
        is_low_rank = dp_comm.config.gradient_compression == "powersgd"
        self._powersgd: Any = _powersgd_state(group) if is_low_rank else None
        shapes = [(each.shape, each.dtype) for each in self.parameters.values() if each.requires_grad]
        place = distributed.get_rank(), distributed.get_world_size(), group.size()
        buckets = str([dp_comm.config.gradient_bucket_size_mb, shapes])
        self.exchange_place = f"{derive_seed(*place, buckets):x}"
        # torch 2.13 renamed it.
        is_new = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        no_buffer_sync: dict[str, Any] = {"forward_sync_buffers" if is_new else "broadcast_buffers": False}
        caller = _Caller(module)
        if experts:
            ignored = [f"module.{name}" for name in experts.peers]
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(caller, ignored)
        self._ddp = DistributedDataParallel(
            caller,
            process_group=group,
            bucket_cap_mb=dp_comm.config.gradient_bucket_size_mb,
            gradient_as_bucket_view=True,
            init_sync=False,
            # Otherwise DDP rebuilds its buckets after a step, and a resumed run sums in another order.
            find_unused_parameters=True,
            **no_buffer_sync,
        )
        self._ddp.register_comm_hook(None, self._comm_hook)

    def accumulate(self, loss: Loss, *, last: bool) -> Tensor:
        with nullcontext() if last else self._ddp.no_sync():
            value = self._ddp(loss)
            self._is_reducing = last
            value.backward()
        self._is_reducing = False
        if last and self.experts and (group := self.experts.data_group).replicas.size > 1:
            self._dp_comm.all_reduce_each(self.gradients_in(group), group.replicas.group)
        return value.detach()

    @property
    def can_restart_step(self) -> bool:
        return self.syncs_only_at_end and not self._is_reducing

    def combine(self, names: list[str]) -> None:
        # DDP all-reduces only during a backward pass, so it gets one that adds nothing.
        if names:
            used = [self.parameters[name] for name in names]
            self.accumulate(lambda: 0 * torch.stack([each.sum().float() for each in used]).sum(), last=True)

    def zero_gradients(self, *, were_finite: bool = True) -> None:
        # In place: they live in DDP's buckets, and new ones would accumulate beside those.
        if gradients := [each.grad for each in self.parameters.values() if each.grad is not None]:
            torch._foreach_zero_(gradients)
        if self._powersgd and not were_finite:
            self._powersgd = _powersgd_state(self._group)  # Its error feedback would stay infinite.

    def exchange_state(self) -> dict[str, Tensor]:
        if not (state := self._powersgd):
            return {}
        kept = {
            f"{kind}.{bucket}": each
            for kind in _POWERSGD_BUFFERS
            for bucket, each in getattr(state, kind).items()
        }
        return kept | {"iter": torch.tensor(state.iter)}

    def restore_exchange(self, state: Mapping[str, Tensor]) -> None:
        if not (self._powersgd and state):
            return
        self._powersgd.iter, device = int(state["iter"]), next(iter(self.parameters.values())).device
        for key in state.keys() - {"iter"}:
            kind, bucket = key.split(".")
            getattr(self._powersgd, kind)[int(bucket)] = state[key].to(device)

    def _comm_hook(self, _state: Any, bucket: distributed.GradBucket) -> Future[Tensor]:
        if self._powersgd:
            return self._powersgd_hook(self._powersgd, bucket)
        future = self._dp_comm.all_reduce(bucket.buffer(), self._group)
        if bucket.is_last() or not self._dp_comm.config.overlap_comm_compute:
            with self._dp_comm.meter.waiting():
                future.wait()
        return future

    def _powersgd_hook(self, state: Any, bucket: distributed.GradBucket) -> Future[Tensor]:
        """One bucket at a time: its chain of all-reduces must not interleave with another's."""
        buffer, sent_before = bucket.buffer(), state.total_numel_after_compression
        is_exact = state.iter < POWERSGD_EXACT_STEPS
        with self._dp_comm.meter.waiting():
            future = powerSGD_hook.powerSGD_hook(state, bucket)
            mean = future.wait()
        if not self._dp_comm.averages:
            mean.mul_(self._group.size())
        sent = buffer.numel() if is_exact else state.total_numel_after_compression - sent_before
        self._dp_comm.count_gradients(sent * buffer.itemsize, buffer.nbytes, self._group.size(), passes=2)
        return future


class _Caller(nn.Module):
    """Runs any function as its forward pass, so that DDP's hooks span the model and its loss."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        # DDP prints a warning on every rank if it looks for unused parameters and finds none.
        trained = next(each for each in module.parameters() if each.requires_grad)
        self.unused = nn.Parameter(trained.new_zeros(1))

    def forward(self, function: Loss) -> Tensor:
        return function()


def _powersgd_state(group: Any) -> Any:
    return powerSGD_hook.PowerSGDState(
        group, POWERSGD_RANK, start_powerSGD_iter=POWERSGD_EXACT_STEPS, orthogonalization_epsilon=1e-8
    )
