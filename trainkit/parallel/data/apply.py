"""Applies DDP or FSDP to a built module, as the config asks."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import nn

from trainkit.parallel.data.comm import DataParallelComm
from trainkit.parallel.data.group import join_data_group
from trainkit.parallel.expert import ExpertParallel
from trainkit.parallel.state import ParallelState


def apply_data_parallel(
    module: nn.Module,
    device: torch.device,
    holders: Sequence[Sequence[int]],
    dp_comm: DataParallelComm,
    allocate: Callable[[nn.Module], object] = lambda _: None,
    *,
    ranks_use_the_same: bool = False,
    experts: ExpertParallel | None = None,
) -> ParallelState:
    """Wrap `module` in FSDP, DDP or neither. `holders` are the job's data-parallel groups.

    `allocate` materializes the parts of a module that is still on the meta device. `ranks_use_the_same`
    promises that a group's ranks use the same parameters in each pass, so that unused ones need not be sent.
    The parameters of `experts` are reduced and sharded in a group of their own.
    """
    group = join_data_group(holders, dp_comm.config.shards(len(holders[0])), dp_comm.meter)
    # Imported late, because one process needs neither and they take a second to load.
    if group.shards.size > 1:
        from trainkit.parallel.data.fsdp import FSDPState

        blocks = blocks_of(module)
        return FSDPState(module, blocks, device, group, experts, dp_comm, allocate, ranks_use_the_same)
    allocate(module)
    if group.replicas.size > 1:
        from trainkit.parallel.data.ddp import DDPState

        return DDPState(module, dp_comm, group, experts)
    return ParallelState(module)


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The FSDP units: the members of the outermost `ModuleList`s and `Sequential`s.

    A member that shares a weight with another part stays with the root, where the two remain tied.
    """
    uses = _parameter_uses(module)
    return [
        block
        for block in _list_members(module)
        if (block_uses := _parameter_uses(block))
        and all(uses[parameter] == count for parameter, count in block_uses.items())
    ]


def _list_members(module: nn.Module) -> list[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    found = []
    for child in module.children():
        is_callable = type(child).forward is not nn.Module.forward
        found += [child] if is_list and is_callable else _list_members(child)
    return found


def _parameter_uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
