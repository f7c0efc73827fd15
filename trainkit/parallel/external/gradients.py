"""Tracks the gradients that a user's loop produces, until they are reduced across ranks."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from trainkit.comm import Comm
from trainkit.config.sections.distributed import ShardingConfig
from trainkit.errors import UserError
from trainkit.options import did_you_mean
from trainkit.parallel.activation_comm import ActivationComm
from trainkit.parallel.data.apply import blocks_of
from trainkit.parallel.data.comm import DataParallelComm
from trainkit.parallel.external.wrapped_module import WrappedModule
from trainkit.parallel.state import Loss, is_shard, local_tensor


class SequenceGradients:
    """All-reduces a user's gradients across the sequence-parallel ranks."""

    def __init__(self) -> None:
        self._versions = WeakTensorKeyDictionary()

    def all_reduce(self, gradients: Mapping[str, Tensor], comm: ActivationComm, last: bool | None) -> None:
        """Sum in place. `last` is None if the caller has not said whether more micro-batches follow."""
        if not comm.all_agree_on(repr([(name, each.shape, each.dtype) for name, each in gradients.items()])):
            raise UserError("the ranks passed gradients of different names or shapes")
        if last is None and (stale := [name for name, each in gradients.items() if self._holds_a_sum(each)]):
            raise UserError(
                f"the gradient of {stale[0]} still holds an earlier sum, which would count once for each"
                " rank; where gradients accumulate, pass last=False, and last=True after the last micro-batch"
            )
        dp_comm = DataParallelComm(ShardingConfig(), comm.meter)
        distinct = list(dict.fromkeys(gradients.values()))  # A tied weight's may come under two names.
        (dp_comm.sum_so_far if last is False else dp_comm.all_reduce_each)(distinct, comm.group)
        for each in distinct:
            self._versions[each] = each._version

    def _holds_a_sum(self, gradient: Tensor) -> bool:
        """Whether it is still an earlier all-reduce's result. Zeroing and refilling are two changes."""
        return gradient in self._versions and gradient._version - self._versions[gradient] < 2


class GradientTracker:
    """Collects a user's gradients, from backward passes or passed by name, and reduces each once.

    A parameter that no rank used keeps no gradient, so the optimizer skips it as it would in one process.
    """

    def __init__(self, wrapped: WrappedModule, comm: Comm) -> None:
        self._wrapped = wrapped
        self._comm = comm
        self._watched: dict[str, Tensor] = {}
        self._touched: set[str] = set()
        self._used: set[str] = set()
        self._full: dict[str, Tensor] = {}
        self._shards: dict[str, Tensor] = {}
        self._exposed: dict[str, Tensor] = {}
        self._versions: dict[str, int] = {}
        self._frozen = [name for name, each in wrapped.parameters.items() if not each.requires_grad]
        for owner in (wrapped.optimizer, *([wrapped.module] if wrapped.is_sharded else [])):
            vars(owner)["zero_grad"] = self._zero_grad
        if wrapped.is_sharded and not wrapped.mirrors:
            # Backward passes reach gathered copies, which first exist when their block runs.
            prefixes = {each: name for name, each in wrapped.module.named_modules()}
            for unit in (*blocks_of(wrapped.module), wrapped.module):
                unit.register_forward_pre_hook(partial(self._watch_unit, prefixes[unit]))
        else:
            self._watch(wrapped.mirrors or wrapped.parameters)
        for mirror in wrapped.mirrors.values():
            if mirror.requires_grad:
                mirror.register_hook(lambda _: self._hide_gradients())

    def take(self, gradients: Mapping[str, Tensor | None]) -> None:
        """Add gradients. Each replaces what backward left on its parameter, so `.grad` counts only once."""
        given = {
            name: gradient
            for name, gradient in gradients.items()
            if gradient is not None and not self._is_reduced(name, gradient)
        }
        for name, gradient in given.items():
            self._check(name, gradient)
        self._hide_gradients()
        for name, gradient in given.items():
            parameter = self._wrapped.parameters[name]
            pending = self._shards if is_shard(gradient) else self._full
            value = gradient.detach().to(parameter.dtype)
            pending[name] = pending[name] + value if name in pending else value.clone()
            if is_shard(gradient):
                parameter.grad = None
            elif self._replaces_grad(name, gradient):
                self._watched[name].grad = None

    def _is_reduced(self, name: str, gradient: Tensor) -> bool:
        is_settled = name in self._used and name in self._watched and name not in self._touched
        return is_settled and gradient is self._watched[name].grad

    def _replaces_grad(self, name: str, gradient: Tensor) -> bool:
        """Whether `gradient` replaces `.grad`, which may be passed in even if no pass touched it."""
        if name in self._touched:
            return True
        left = self._watched[name].grad if self._touched and name in self._watched else None
        return left is not None and left.equal(gradient.to(left.dtype))

    def accumulate(self, loss: Loss, *, last: bool) -> Tensor:
        if self._wrapped.mirrors:
            (value := loss()).backward()
            return value.detach()
        self._check_still_frozen()
        value = self._wrapped.layout.accumulate(loss, last=last)
        if last:
            self._mark_reduced(self._on_any_rank(self._touched))
        return value

    def combine(self) -> None:
        """Average across the ranks everything that is new since the last call."""
        wrapped, layout = self._wrapped, self._wrapped.layout
        self._check_still_frozen()
        self._check_copies_unchanged()
        self._hide_gradients()
        # A gradient that was assigned by hand has fired no hook.
        self._touched |= {
            name
            for name, each in self._watched.items()
            if each.grad is not None and (wrapped.is_sharded or name not in self._used)
        }
        if wrapped.mirrors or (wrapped.is_sharded and not layout.keeps_full_gradients):
            self.take({name: each.grad for name, each in self._watched.items()})
        for name, shard in self._shards.items():
            parameter = wrapped.parameters[name]
            parameter.grad = shard if parameter.grad is None else parameter.grad + shard
        self._shards.clear()
        # Shards are no sign of use: FSDP leaves zeros on a parameter that no rank used.
        fresh = self._on_any_rank({*self._touched, *self._full})
        if not fresh:
            return
        for name in self._on_any_rank(set(self._full)):
            parameter = wrapped.parameters[name]
            zeros = partial(torch.zeros, parameter.shape, dtype=parameter.dtype, device=parameter.device)
            layout.add_gradient(wrapped.keys[name], self._full[name] if name in self._full else zeros())
        layout.combine([wrapped.keys[name] for name in fresh])
        self._full.clear()
        self._mark_reduced(fresh)

    def expose_gradients(self) -> None:
        """Give each mirror its full reduced gradient, of which the shard's is then a view."""
        wrapped, layout = self._wrapped, self._wrapped.layout
        for name, mirror in wrapped.mirrors.items():
            if (shard := wrapped.parameters[name].grad) is not None:
                full = layout.full_tensor(wrapped.keys[name], local_tensor(shard))
                mirror.grad = self._exposed[name] = full
                self._share_memory(name, full)

    def _hide_gradients(self) -> None:
        """Clear the mirrors' gradients for new ones. The shards keep the reduced values."""
        while self._exposed:
            name, exposed = self._exposed.popitem()
            mirror = self._wrapped.mirrors[name]
            if mirror.grad is not exposed:
                self._share_memory(name, mirror.grad)
            mirror.grad = None

    def _share_memory(self, name: str, full: Tensor | None) -> None:
        layout, key = self._wrapped.layout, self._wrapped.keys[name]
        layout.parameters[key].grad = None if full is None else layout.placed(key, layout.local_shard(full))

    def clear(self) -> None:
        self._hide_gradients()
        self._wrapped.layout.zero_gradients()
        for parameter in self._wrapped.parameters.values():
            parameter.grad = None
        self._used.clear()

    def _zero_grad(self, set_to_none: bool = True) -> None:
        """Replaces `zero_grad`, which would miss either the shards or the gathered copies."""
        for tensor in self._watched.values():
            tensor.grad = None
        self._touched.clear()
        self.clear()

    def discard(self) -> None:
        self._full.clear()
        self._shards.clear()
        self._zero_grad()

    def _check_copies_unchanged(self) -> None:
        for name, version in self._versions.items():
            if self._watched[name]._version != version:
                hint = "change weights between steps, and evaluate under torch.no_grad()"
                raise UserError(
                    f"a gathered copy of {name} was changed in place, which would be lost; {hint}"
                )

    def _check_still_frozen(self) -> None:
        tensors = self._wrapped.mirrors or self._wrapped.parameters
        if unfrozen := next((name for name in self._frozen if tensors[name].requires_grad), None):
            hint = "register it unfrozen, and freeze it afterwards for as long as you need"
            raise UserError(
                f"{unfrozen} was frozen when it was registered, so no rank would share its gradient; {hint}"
            )

    def _mark_reduced(self, fresh: list[str]) -> None:
        self._used.update(fresh)
        self._touched.clear()
        for name, parameter in self._wrapped.parameters.items():
            if name not in self._used:
                parameter.grad = None

    def _on_any_rank(self, names: set[str]) -> list[str]:
        flags = self._comm.max(*(name in names for name in self._wrapped.parameters))
        return [name for name, flag in zip(self._wrapped.parameters, flags, strict=True) if flag]

    def _check(self, name: str, gradient: Tensor) -> None:
        parameters = self._wrapped.parameters
        if name not in parameters:
            raise UserError(
                f"`{name}` is not registered; {did_you_mean(name, parameters) or 'check its name'}"
            )
        if gradient.shape != parameters[name].shape:
            raise UserError(
                f"the gradient of {name} is {list(gradient.shape)}, not {list(parameters[name].shape)}"
            )
        if not parameters[name].requires_grad:
            raise UserError(f"{name} is frozen, so it takes no gradient")

    def _watch_unit(self, prefix: str, unit: nn.Module, _inputs: object) -> None:
        copies = {name: each for name, each in unit.named_parameters(prefix) if not is_shard(each)}
        for name, copy in copies.items():
            if copy.requires_grad and self._watched.get(name) is not copy:
                self._versions[name] = copy._version
        self._watch(copies)

    def _watch(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if tensor.requires_grad and self._watched.get(name) is not tensor:
                self._watched[name] = tensor
                tensor.register_post_accumulate_grad_hook(lambda _, name=name: self._touched.add(name))
