"""How a module's parameters and gradients are distributed. The base class here is for a single process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from trainkit.optim.muon import FullMatrices
from trainkit.parallel.full_matrices import Axis, DenseAndExpertMatrices, ShardedMatrices, by_rows

if TYPE_CHECKING:
    from trainkit.parallel.expert import ExpertParallel

Loss = Callable[[], Tensor]


@dataclass(frozen=True, eq=False)
class DataGroup:
    """The ranks that hold the same parameters: by default this one. An axis of one has no process group.

    replicas: the ranks that hold copies of this rank's shards. shards: those that shard its replica, by rows.
    """

    replicas: Axis = field(default_factory=lambda: Axis(0, 1))
    shards: Axis = field(default_factory=lambda: Axis(0, 1, by_rows))

    @property
    def axes(self) -> list[Axis]:
        return [each for each in (self.replicas, self.shards) if each.size > 1]

    def rows(self, length: int) -> int:
        """The rows of a full shard. The last shards may have fewer, or none."""
        return -(-length // self.shards.size)

    def local_shard(self, full: Tensor) -> Tensor:
        if self.shards.size == 1:
            return full
        rows = self.rows(len(full))
        return full[self.shards.rank * rows : (self.shards.rank + 1) * rows]


class ParallelState:
    """Runs backward passes, and leaves the step's reduced gradient on `parameters`.

    parameters: by their plain names. Under FSDP these are DTensors.
    local: this rank's shard of each, as a plain tensor on the same memory.
    all_names: those of `parameters`, and of the saved ones that only other pipeline stages have.
    data_group: the ranks that hold the same parameters, but for those of `experts`.
    experts: the expert parallelism that has been applied to `module`, if any.
    keeps_full_gradients: whether they stay unsharded between the backward passes of a step.
    syncs_only_at_end: whether ranks communicate nothing until the last backward pass of a step.
    fixed: the names that a recipe freezes. Unlike an adapter's base, they are saved with the run.
    exchange_place: identifies this rank and the layout. Only an equal one can restore its `exchange_state`.
    """

    exchange_place = ""
    data_group = DataGroup()
    experts: "ExpertParallel | None" = None
    keeps_full_gradients = True
    syncs_only_at_end = True
    fixed: frozenset[str] = frozenset()

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parameters: dict[str, Tensor] = dict(module.named_parameters())
        self.local = self.parameters
        self.all_names = list(self.parameters)

    @property
    def can_restart_step(self) -> bool:
        """Whether this rank may drop its gradients now, and begin the step again."""
        return self.syncs_only_at_end

    @cached_property
    def trained(self) -> dict[str, Tensor]:
        """Those of `local` that are not in an adapter's base."""
        return {
            name: each
            for name, each in self.local.items()
            if self.parameters[name].requires_grad or name in self.fixed
        }

    @property
    def stepped(self) -> dict[str, Tensor]:
        """Those that the optimizer updates. A pipeline's stage may have none."""
        return {name: each for name, each in self.trained.items() if name not in self.fixed}

    @property
    def frozen_bytes(self) -> int:
        """Those of this rank's tensor or pipeline shards of an adapter's base, beside `parameters`."""
        return 0

    def data_group_of(self, name: str) -> DataGroup:
        return self.experts.data_group if self.experts and name in self.experts.peers else self.data_group

    def gradients_in(self, group: DataGroup) -> list[Tensor]:
        """The gradients of those of `local` that `group` holds."""
        held = (each.grad for name, each in self.local.items() if self.data_group_of(name) is group)
        return [each for each in held if each is not None]

    def set_stages(self, stages: Sequence[Sequence[nn.Module]]) -> None:
        """Declares the blocks of this rank's pipeline stages, whose passes may interleave in any order."""

    def forward(self, function: Callable[[], Any]) -> Any:
        """Calls `function`, which runs the module. `end_pass` or `combine` follows its backward pass."""
        return function()

    def end_pass(self) -> None:
        """Called after a micro-batch's backward pass, if more will follow."""

    def accumulate(self, loss: Loss, *, last: bool) -> Tensor:
        """Calls `loss`, which runs the module, and adds its gradient. The `last` call of a step reduces."""
        value = loss()
        value.backward()
        return value.detach()

    def combine(self, names: list[str]) -> None:
        """Reduces the gradients of backward passes outside `accumulate`. All ranks pass the same names."""

    def add_gradient(self, name: str, full: Tensor) -> None:
        """Adds a gradient that this rank computed by other means. Call it on all ranks, before `combine`."""
        parameter = self.parameters[name]
        parameter.grad = full if parameter.grad is None else parameter.grad.add_(full)

    def zero_gradients(self, *, were_finite: bool = True) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def exchange_state(self) -> dict[str, Tensor]:
        """The state that gradient compression keeps on this rank between steps."""
        return {}

    def restore_exchange(self, state: Mapping[str, Tensor]) -> None:
        """Takes what `exchange_state` gave, on the same layout."""

    def release(self) -> None:
        """Drops gathered copies of the weights, which would go stale when `parameters` change."""

    def local_shard(self, full: Tensor) -> Tensor:
        return self.data_group.local_shard(full)

    def fill(self, name: str, full: Tensor) -> None:
        self.local[name].detach().copy_(self.data_group_of(name).local_shard(full))

    def counts(self, name: str) -> bool:
        """Whether this rank's shard counts in a sum over all ranks, which must have each value once."""
        return self.owns(name) and self.data_group_of(name).replicas.rank == 0

    def owns(self, name: str, *, unsharded: bool = False) -> bool:
        """False if another pipeline or tensor-parallel rank holds a copy, and counts and saves that.

        `unsharded` asks about what all shards of the parameter have in common, such as its number of updates.
        """
        return True

    def full_tensor(self, name: str, shard: Tensor | None) -> Tensor:
        """All-gathers a tensor that is sharded like the parameter `name`. Ranks with no shard call it too."""
        assert shard is not None
        return shard

    def matrices(self) -> FullMatrices:
        """For an optimizer whose update is a function of a full matrix."""
        return self._matrices({name: each.shape for name, each in self.parameters.items()})

    def _matrices(self, shapes: Mapping[str, Sequence[int]], *model_axes: Axis) -> FullMatrices:
        dense = ShardedMatrices(shapes, [*self.data_group.axes, *model_axes])
        if self.experts is None:
            return dense
        of_experts = ShardedMatrices(shapes, [*self.experts.data_group.axes, *model_axes])
        return DenseAndExpertMatrices(dense, of_experts, self.experts.peers)

    def placed(self, name: str, shard: Tensor) -> Tensor:
        """`shard` as a checkpoint takes it: a DTensor, if it is part of a larger tensor."""
        return shard


def is_shard(tensor: Tensor) -> bool:
    """Whether it is a DTensor, without the import, which a single process never needs."""
    return hasattr(tensor, "to_local")


def local_tensor(tensor: Tensor) -> Tensor:
    """What this rank holds of it, as a plain tensor on the same memory."""
    with torch.no_grad():
        return (cast(Any, tensor).to_local() if is_shard(tensor) else tensor).detach()
