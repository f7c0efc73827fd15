"""How a module's state lies on the ranks. This is the layout of one process, which the others extend."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn

from trainkit.parallel.full_matrices import Axis, ShardedMatrices

Loss = Callable[[], Tensor]


class ParallelState:
    """Runs backward passes, and leaves the step's combined gradient on `parameters`.

    parameters: by their plain names. Under sharding these are DTensors.
    local: this rank's part of each, as a plain tensor on the same memory.
    all_names: those of `parameters`, and of the ones that only other pipeline stages have.
    replica, replicas: which copy of that part this rank holds, and how many there are.
    shard_group: the ranks among which ZeRO divides a copy, if it does.
    keeps_whole_gradients: whether they stay whole between the backward passes of a step.
    runs_alone: whether ranks exchange nothing until the last backward pass of a step.
    axes: the ranks that hold copies or other parts of a block's matrices.
    fixed: the names that a recipe freezes. Unlike an adapter's base, they are saved with the run.
    exchange_place: names this rank and all that shapes its `exchange_state`, which no other can take over.
    """

    exchange_place = ""
    replica = 0
    replicas = 1
    shard_group: Any = None
    keeps_full_gradients = True
    syncs_only_at_end = True
    axes: Sequence[Axis] = ()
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
        """Those of `local` that are no part of an adapter's base."""
        return {
            name: each
            for name, each in self.local.items()
            if self.parameters[name].requires_grad or name in self.fixed
        }

    @property
    def stepped(self) -> dict[str, Tensor]:
        """Those that the optimizer moves. A pipeline's stage may have none."""
        return {name: each for name, each in self.trained.items() if name not in self.fixed}

    def set_stages(self, runs: Sequence[Sequence[nn.Module]]) -> None:
        """Says that each of these runs of blocks has passes of its own, in any order with the others'."""

    def forward(self, function: Callable[[], Any]) -> Any:
        """Calls `function`, which runs the module. `end_pass` or `combine` follows its backward pass."""
        return function()

    def end_pass(self) -> None:
        """Says that a micro-batch's backward pass is over, and that more will follow."""

    def accumulate(self, loss: Loss, *, last: bool) -> Tensor:
        """Calls `loss`, which runs the module, and adds its gradient. The `last` call of a step combines."""
        value = loss()
        value.backward()
        return value.detach()

    def combine(self, names: list[str]) -> None:
        """Combines what backward passes outside `accumulate` left. All ranks name the same parameters."""

    def add_gradient(self, name: str, whole: Tensor) -> None:
        """Adds a gradient that this rank computed by other means. Call it on all ranks, before `combine`."""
        parameter = self.parameters[name]
        parameter.grad = whole if parameter.grad is None else parameter.grad.add_(whole)

    def zero_gradients(self, *, were_finite: bool = True) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def exchange_state(self) -> dict[str, Tensor]:
        """What this rank's compression of gradients remembers from step to step."""
        return {}

    def restore_exchange(self, state: Mapping[str, Tensor]) -> None:
        """Takes what `exchange_state` gave, on the same layout."""

    def release(self) -> None:
        """Drops gathered copies of the weights, which would go stale when `parameters` change."""

    def local_shard(self, whole: Tensor) -> Tensor:
        return whole

    def fill(self, name: str, whole: Tensor) -> None:
        self.local[name].detach().copy_(self.local_shard(whole))

    def owns(self, name: str, *, unsharded: bool = False) -> bool:
        """False if a rank of another stage or tensor cut holds the same, and counts and saves it.

        `unsharded` asks about what all cuts of the parameter have alike, such as its number of updates.
        """
        return True

    def full_tensor(self, name: str, part: Tensor | None) -> Tensor:
        """Gathers a tensor that is divided as the parameter `name` is. Ranks without a part call it too."""
        assert part is not None
        return part

    def matrices(self) -> ShardedMatrices:
        """For an optimizer whose update is a function of a whole matrix."""
        return ShardedMatrices({name: each.shape for name, each in self.parameters.items()}, self.axes)

    def placed(self, name: str, part: Tensor) -> Tensor:
        """`part`, marked with its place in the whole, for a checkpoint."""
        return part


def is_shard(tensor: Tensor) -> bool:
    """Asked of the tensor, so that one process never has to import DTensor."""
    return hasattr(tensor, "to_local")


def local_tensor(tensor: Tensor) -> Tensor:
    """What this rank holds of it, as a plain tensor on the same memory."""
    with torch.no_grad():
        return (cast(Any, tensor).to_local() if is_shard(tensor) else tensor).detach()
