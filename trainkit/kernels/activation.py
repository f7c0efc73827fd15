"""The feed-forward layer's activation, gate and dropout, as one operation that keeps little for backward."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainkit.kernels.compile import fusable, fusable_masking
from trainkit.kernels.dispatch import Op
from trainkit.kernels.dropout import Mask, masked


@dataclass(frozen=True)
class _Activation:
    """`backward` takes the output's gradient and the input."""

    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]


_aten = torch.ops.aten
_ACTIVATIONS = {
    "relu": _Activation(functional.relu, partial(_aten.threshold_backward, threshold=0)),
    "gelu": _Activation(functional.gelu, _aten.gelu_backward),
    "gelu-tanh": _Activation(
        partial(functional.gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh")
    ),
    "silu": _Activation(functional.silu, _aten.silu_backward),
}


@Op
def gated_activation(gate: Tensor, up: Tensor | None, name: str, mask: Mask) -> Tensor:
    """dropout(activation(gate) x up), all [tokens, feed-forward]. A layer that is not gated has no `up`."""
    inner = _ACTIVATIONS[name].forward(gate)
    inner = inner if up is None else inner * up
    return inner if mask.keep is None else inner * mask.keep * mask.scale


@gated_activation.register(None, when=lambda *_: True)
def _lean_activation(gate: Tensor, up: Tensor | None, name: str, mask: Mask) -> Tensor:
    if not torch.is_grad_enabled():
        return _forward(gate, up, mask.keep, name=name, scale=mask.scale)
    if name == "relu" and up is None:
        return _Rectified.apply(gate, mask.keep, mask.scale)
    return _Activated.apply(gate, up, mask.keep, name, mask.scale)


@fusable
def _forward(gate: Tensor, up: Tensor | None, keep: Tensor | None, *, name: str, scale: float) -> Tensor:
    inner = _ACTIVATIONS[name].forward(gate)
    return masked(inner if up is None else inner.mul_(up), keep, scale)


@fusable
def _backward(
    gradient: Tensor, gate: Tensor, up: Tensor | None, keep: Tensor | None, *, name: str, scale: float
) -> tuple[Tensor, Tensor | None]:
    activation, gradient = _ACTIVATIONS[name], masked(gradient, keep, scale)
    for_gate = activation.backward(gradient, gate)
    if up is None:
        return for_gate, None
    return for_gate.mul_(up), activation.forward(gate).mul_(gradient)


class _Activated(torch.autograd.Function):
    """Computes the activation again for the backward pass, which is cheaper than keeping it."""

    @staticmethod
    def forward(
        context: Any, gate: Tensor, up: Tensor | None, keep: Tensor | None, name: str, scale: float
    ) -> Tensor:
        context.save_for_backward(gate, up, keep)
        context.options = {"name": name, "scale": scale}
        return _forward(gate, up, keep, **context.options)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward(gradient, *context.saved_tensors, **context.options), None, None, None


@fusable_masking
def _rectified(gate: Tensor, keep: Tensor | None, *, scale: float) -> Tensor:
    return gate.relu() if keep is None else masked(gate, keep, scale).relu_()


@fusable
def _rectified_backward(gradient: Tensor, output: Tensor, *, scale: float) -> Tensor:
    passed = _aten.threshold_backward(gradient, output, 0)
    return passed if scale == 1 else passed.mul_(scale)


class _Rectified(torch.autograd.Function):
    """Keeps only its output, which the next layer keeps anyway: its zeros tell what was cut or dropped."""

    @staticmethod
    def forward(context: Any, gate: Tensor, keep: Tensor | None, scale: float) -> Tensor:
        output = _rectified(gate, keep, scale=scale)
        context.save_for_backward(output)
        context.scale = scale
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _rectified_backward(gradient, *context.saved_tensors, scale=context.scale), None, None
