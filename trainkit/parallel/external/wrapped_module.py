"""Applies data parallelism to a user's module or bare tensors, and to their existing optimizer.

The checks reject any use that would give a different model on a different layout.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.utils._pytree import tree_any, tree_map

from trainkit.comm import DistContext, name_ranks
from trainkit.config.sections.distributed import ShardingConfig
from trainkit.errors import UserError
from trainkit.parallel.data.apply import apply_data_parallel, blocks_of
from trainkit.parallel.data.comm import DataParallelComm

# These need a full tensor, or a sparse one, to compute an update.
_UNSHARDABLE = {"LBFGS", "Adafactor", "Muon", "SparseAdam"}


def _check_tensors(
    given: Mapping[str, Tensor], optimizer: torch.optim.Optimizer, device: torch.device, *, is_sharded: bool
) -> None:
    known = set(given.values())
    if len(known) < len(given):
        raise UserError("one tensor is registered under two names; list a tied tensor once")
    if any(each not in known for group in optimizer.param_groups for each in group["params"]):
        raise UserError("the optimizer holds a tensor that is not registered; register all that it updates")
    for name, tensor in given.items():
        if tensor.device != device:
            raise UserError(
                f"{name} is on {tensor.device}, but this rank computes on {device}; move it there"
            )
        if is_sharded and not tensor.ndim:
            raise UserError(f"{name} is a scalar, which cannot be sharded; give it the shape [1]")
    if is_sharded and _UNSHARDABLE & {kind.__name__ for kind in type(optimizer).__mro__}:
        raise UserError(f"{type(optimizer).__name__} cannot work on shards; use zero_stage 0")


def _check_embeddings(module: nn.Module) -> None:
    """Reject the embedding options that do not work on more than one rank."""
    for name, each in module.named_modules():
        if isinstance(each, nn.Embedding | nn.EmbeddingBag):
            if each.max_norm is not None:
                raise UserError(f"{name} has max_norm, which would change other rows on each rank; unset it")
            if each.sparse:
                raise UserError(f"{name} has sparse gradients, but ranks exchange dense ones; unset sparse")


def _check_same_model(given: Mapping[str, Tensor], config: ShardingConfig, world: DistContext) -> None:
    facts = [f"{key}={getattr(config, key)}" for key in ShardingConfig.model_fields]
    facts += [
        f"{name} as {'trained' if each.requires_grad else 'frozen'} {each.dtype} {list(each.shape)}"
        for name, each in given.items()
    ]
    first, *others = world.control.gather([*facts, "no more parameters"])
    for rank, other in enumerate(others, 1):
        for right, wrong in zip(first, other, strict=False):
            if right != wrong:
                raise UserError(
                    f"{name_ranks([rank], world.hosts)} has {wrong}, where rank 0 has {right};"
                    " build the same model and config on every rank"
                )


class _Replaced(nn.Parameter):
    """A parameter that a shard has replaced. Clipping or changing it would silently do nothing."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise UserError(
            "this tensor was taken from the module before register_parameters() sharded it;"
            " ask the module for its parameters again"
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<a parameter that sharding has replaced>"


def _invalidate(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad, parameter.data = None, parameter.new_empty(0)
        parameter.__class__ = _Replaced


class WrappedModule:
    """A user's module under DDP or FSDP, starting from rank 0's values.

    `parameters` are what the optimizer now updates, by name. Nothing can all-gather a bare tensor just in
    time, so under sharding the user's tensors stay unsharded, as `mirrors`.
    """

    def __init__(
        self,
        source: nn.Module | Mapping[str, Tensor],
        optimizer: torch.optim.Optimizer,
        device: torch.device,
        world: DistContext,
        dp_comm: DataParallelComm,
    ) -> None:
        self.is_sharded = dp_comm.config.shards(world.size) > 1
        given = dict(source.to(device).named_parameters() if isinstance(source, nn.Module) else source)
        _check_same_model(given, dp_comm.config, world)
        _check_tensors(given, optimizer, device, is_sharded=self.is_sharded)
        self.module = source if isinstance(source, nn.Module) else _as_module(given)
        if world.size > 1:
            _check_embeddings(self.module)
            for tensor in (*self.module.parameters(), *self.module.buffers()):
                distributed.broadcast(tensor.detach(), 0)
        self.mirrors = given if self.is_sharded and self.module is not source else {}
        if self.mirrors:
            dp_comm = replace(dp_comm, config=dp_comm.config.model_copy(update={"zero_stage": 2}))
        elif self.is_sharded:
            _make_shardable(self.module)
        self.layout = apply_data_parallel(self.module, device, [range(world.size)], dp_comm)
        self.keys = dict(zip(given, self.layout.parameters, strict=True))
        """Each name's key in the layout."""
        self.parameters = {name: self.layout.parameters[key] for name, key in self.keys.items()}
        self.optimizer = optimizer
        if self.is_sharded:
            self._rebind({tensor: name for name, tensor in given.items()})
        if self.is_sharded and not self.mirrors:
            _invalidate(given.values())
            self.module.register_forward_hook(self._after_forward)

    def settle(self) -> None:
        """Reshard, and copy into `parameters` any change that the user has made to a mirror."""
        self.layout.release()
        for name, mirror in self.mirrors.items():
            self.layout.local[self.keys[name]].copy_(self.layout.local_shard(mirror.detach()))

    def refresh_mirrors(self) -> None:
        for name, mirror in self.mirrors.items():
            key = self.keys[name]
            mirror.detach().copy_(self.layout.full_tensor(key, self.layout.local[key]))

    def _after_forward(self, *_: object) -> None:
        """Reshard after a pass that has no backward, so that the user cannot clip or change a copy."""
        if not torch.is_grad_enabled():
            self.layout.release()

    def _rebind(self, names: Mapping[Tensor, str]) -> None:
        """Point the optimizer at the sharded parameters, and shard any state that it already has."""
        layout, optimizer = self.layout, self.optimizer
        for group in optimizer.param_groups:
            group["params"] = [self.parameters[names[old]] for old in group["params"]]
        for old in list(optimizer.state):
            key = self.keys[names[old]]
            optimizer.state[layout.parameters[key]] = {
                kind: layout.placed(key, layout.local_shard(value).clone())
                if getattr(value, "shape", None) == old.shape
                else value
                for kind, value in optimizer.state.pop(old).items()
            }


def _as_module(tensors: Mapping[str, Tensor]) -> nn.Module:
    holder = nn.Module()
    # Set directly, because `register_parameter` would take copies of plain tensors, or refuse them.
    for number, each in enumerate(tensors.values()):
        holder._parameters[str(number)] = each if isinstance(each, nn.Parameter) else each.requires_grad_()  # type: ignore[assignment]
    return holder


def _make_shardable(module: nn.Module) -> None:
    for parameter in module.parameters():
        parameter.data = parameter.data.contiguous()
    for unit in (*blocks_of(module), module):
        unit.register_forward_hook(_without_views)


def _without_views(_unit: nn.Module, _inputs: object, output: Any) -> Any:
    """Clone views: FSDP hooks a block's outputs for backward, and an in-place op on a view drops the hook."""

    def is_view(value: Any) -> bool:
        return isinstance(value, Tensor) and value.requires_grad and value._is_view()

    if tree_any(is_view, output):
        return tree_map(lambda each: each.clone() if is_view(each) else each, output)
    return output
