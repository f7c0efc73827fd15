"""Puts someone else's module, or bare tensors, and their ready-built optimizer under a layout."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor, distributed, nn

from trainkit.errors import UserError
from trainkit.parallel.arranging import arrange
from trainkit.parallel.wire import Wire

# These need a whole tensor, or a sparse one, to compute an update.
_UNSHARDABLE = (torch.optim.LBFGS, torch.optim.Adafactor, torch.optim.SparseAdam)


class Adoption:
    """Every rank starts from rank 0's values. `parameters` are what the optimizer now updates, by name.

    Nothing can gather a bare tensor just in time, so under sharding the caller's own stay whole as `mirrors`.
    """

    def __init__(
        self,
        source: nn.Module | Mapping[str, Tensor],
        optimizer: torch.optim.Optimizer,
        device: torch.device,
        ranks: int,
        wire: Wire,
    ) -> None:
        self.is_sharded = wire.config.shards(ranks) > 1
        given = dict(source.to(device).named_parameters() if isinstance(source, nn.Module) else source)
        _check(given, optimizer, device, is_sharded=self.is_sharded)
        self.module = source if isinstance(source, nn.Module) else _holder(given)
        if ranks > 1:
            for tensor in (*self.module.parameters(), *self.module.buffers()):
                distributed.broadcast(tensor.detach(), 0)
        self.mirrors = given if self.is_sharded and self.module is not source else {}
        if self.mirrors:
            wire = replace(wire, config=wire.config.model_copy(update={"zero_stage": 2}))
        self.layout = arrange(self.module, device, ranks, wire)
        self.keys = dict(zip(given, self.layout.parameters, strict=True))
        """Each name's key in the layout."""
        self.parameters = {name: self.layout.parameters[key] for name, key in self.keys.items()}
        self.optimizer = optimizer
        if self.is_sharded:
            self._rebind({tensor: name for name, tensor in given.items()})

    def refresh_mirrors(self) -> None:
        for name, mirror in self.mirrors.items():
            mirror.detach().copy_(self.layout.whole(self.keys[name], self.layout.local[self.keys[name]]))

    def _rebind(self, names: Mapping[Tensor, str]) -> None:
        """Sharding made new parameters. The optimizer follows, with its share of any state that it has."""
        layout, optimizer = self.layout, self.optimizer
        for group in optimizer.param_groups:
            group["params"] = [self.parameters[names[old]] for old in group["params"]]
        for old in list(optimizer.state):
            key = self.keys[names[old]]
            optimizer.state[layout.parameters[key]] = {
                kind: layout.placed(key, layout.own_part(value).clone())
                if getattr(value, "shape", None) == old.shape
                else value
                for kind, value in optimizer.state.pop(old).items()
            }


def _holder(tensors: Mapping[str, Tensor]) -> nn.Module:
    holder = nn.Module()
    # Set directly, because `register_parameter` would take copies of plain tensors, or refuse them.
    holder._parameters.update(
        {
            str(number): each if isinstance(each, nn.Parameter) else each.requires_grad_()  # type: ignore[misc]
            for number, each in enumerate(tensors.values())
        }
    )
    return holder


def _check(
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
    if is_sharded and isinstance(optimizer, _UNSHARDABLE):
        raise UserError(f"{type(optimizer).__name__} cannot work on shards; use zero_stage 0")
