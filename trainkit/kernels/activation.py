"""The feed-forward layer's activation, gate and dropout, as one operation that saves little for backward."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainkit.kernels.compile import fusable, fusable_masking
from trainkit.kernels.dispatch import Op
from trainkit.kernels.dropout import Mask, masked
from trainkit.kernels.lora import Recomputable

_aten = torch.ops.aten
# Each function, and its backward pass, which takes the output's gradient and the input.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "relu": (functional.relu, partial(_aten.threshold_backward, threshold=0)),
    "gelu": (functional.gelu, _aten.gelu_backward),
    "gelu-tanh": (
        partial(functional.gelu, approximate="tanh"),
        partial(_aten.gelu_backward, approximate="tanh"),
    ),
    "silu": (functional.silu, _aten.silu_backward),
}


@Op
def gated_activation(gate: Tensor, up: Tensor | None, name: str, mask: Mask) -> Tensor:
    """dropout(activation(gate) x up), all [tokens, feed-forward]. A layer that is not gated has no `up`."""
    activation, _ = _ACTIVATIONS[name]
    inner = activation(gate) if up is None else activation(gate) * up
    return inner if mask.keep is None else inner * mask.keep * mask.scale


@gated_activation.register(None, when=lambda *_: True)
def _lean_activation(gate: Tensor, up: Tensor | None, name: str, mask: Mask) -> Tensor:
    if not torch.is_grad_enabled():
        return activate(gate, up, mask.keep, name=name, scale=mask.scale)
    if name == "relu" and up is None:
        return _ReLU.apply(gate, mask.keep, mask.scale)
    return _Activated.apply(gate, up, mask.keep, name, mask.scale)


def recomputable(gate: Tensor, up: Tensor | None, name: str, mask: Mask) -> Recomputable | None:
    """`gated_activation` from what it saves. A plain ReLU saves its output instead."""
    if name == "relu" and up is None:
        return None
    return Recomputable(partial(activate, name=name, scale=mask.scale), (gate, up, mask.keep))


@fusable
def activate(gate: Tensor, up: Tensor | None, keep: Tensor | None, *, name: str, scale: float) -> Tensor:
    activation, _ = _ACTIVATIONS[name]
    return masked(activation(gate) if up is None else activation(gate).mul_(up), keep, scale)


@fusable
def activation_gradients(
    gradient: Tensor, gate: Tensor, up: Tensor | None, keep: Tensor | None, *, name: str, scale: float
) -> tuple[Tensor, Tensor | None]:
    activation, activation_backward = _ACTIVATIONS[name]
    gradient = masked(gradient, keep, scale)
    for_gate = activation_backward(gradient, gate)
    return (for_gate, None) if up is None else (for_gate.mul_(up), activation(gate).mul_(gradient))


class _Activated(torch.autograd.Function):
    """Recomputes the activation in the backward pass, which is cheaper than saving it."""

    @staticmethod
    def forward(
        context: Any, gate: Tensor, up: Tensor | None, keep: Tensor | None, name: str, scale: float
    ) -> Tensor:
        context.save_for_backward(gate, up, keep)
        context.options = {"name": name, "scale": scale}
        return activate(gate, up, keep, **context.options)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *activation_gradients(gradient, *context.saved_tensors, **context.options), None, None, None


@fusable_masking
def _relu(gate: Tensor, keep: Tensor | None, *, scale: float) -> Tensor:
    return gate.relu() if keep is None else masked(gate, keep, scale).relu_()


@fusable
def _relu_backward(gradient: Tensor, output: Tensor, *, scale: float) -> Tensor:
    passed = _aten.threshold_backward(gradient, output, 0)
    return passed if scale == 1 else passed.mul_(scale)


class _ReLU(torch.autograd.Function):
    """Saves only its output, as the next layer does anyway. Its zeros mark what was negative or dropped."""

    @staticmethod
    def forward(context: Any, gate: Tensor, keep: Tensor | None, scale: float) -> Tensor:
        output = _relu(gate, keep, scale=scale)
        context.save_for_backward(output)
        context.scale = scale
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _relu_backward(gradient, *context.saved_tensors, scale=context.scale), None, None
