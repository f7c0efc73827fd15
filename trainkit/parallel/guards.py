"""Refuses the uses of someone else's module and optimizer that would give another model on another layout."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.config.distributed import ShardingConfig
from trainkit.errors import UserError
from trainkit.peers import DistContext, name_ranks

# These need a whole tensor, or a sparse one, to compute an update.
_UNSHARDABLE = {"LBFGS", "Adafactor", "Muon", "SparseAdam"}


def check_tensors(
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


def check_embeddings(module: nn.Module) -> None:
    """For more than one rank."""
    for name, each in module.named_modules():
        if isinstance(each, nn.Embedding | nn.EmbeddingBag):
            if each.max_norm is not None:
                raise UserError(f"{name} has max_norm, which would change other rows on each rank; unset it")
            if each.sparse:
                raise UserError(f"{name} has sparse gradients, but ranks exchange dense ones; unset sparse")


def check_same_model(given: Mapping[str, Tensor], config: ShardingConfig, world: DistContext) -> None:
    facts = [f"{key}={getattr(config, key)}" for key in ShardingConfig.model_fields]
    facts += [
        f"{name} as {'trained' if each.requires_grad else 'frozen'} {each.dtype} {list(each.shape)}"
        for name, each in given.items()
    ]
    first, *others = world.control.gather([*facts, "no more parameters"])
    for rank, own in enumerate(others, 1):
        for right, wrong in zip(first, own, strict=False):
            if right != wrong:
                raise UserError(
                    f"{name_ranks([rank], world.hosts)} has {wrong}, where rank 0 has {right};"
                    " build the same model and config on every rank"
                )


class _Replaced(nn.Parameter):
    """A parameter whose place a shard has taken. Clipping or changing it would quietly do nothing."""

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise UserError(
            "this tensor was taken from the module before register_parameters() sharded it;"
            " ask the module for its parameters again"
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<a parameter that sharding has replaced>"


def retire(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        parameter.grad, parameter.data = None, parameter.new_empty(0)
        parameter.__class__ = _Replaced
