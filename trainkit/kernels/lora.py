"""A frozen weight's product and its adapter's, as one operation that saves little for the backward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainkit.kernels.dispatch import Op
from trainkit.kernels.linear import matmul_nt
from trainkit.kernels.quantized import QuantizedWeight


@dataclass(frozen=True)
class Recomputable:
    """How to compute a layer's input again, from tensors that the backward pass keeps anyway."""

    function: Callable[..., Tensor]
    tensors: tuple[Tensor | None, ...]


@Op
def frozen_matmul(input: Tensor, weight: Tensor | QuantizedWeight, *, transposed: bool) -> Tensor:
    """input @ weight.T if `transposed`, else input @ weight, in the input's dtype and without a gradient."""
    if transposed and isinstance(weight, QuantizedWeight):
        input = weight.rounded_input(input)
    matrix = weight.to(input.dtype)
    return matmul_nt(input, matrix if transposed else matrix.T)


def frozen_product(input: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
    """[..., in] -> [..., out]"""
    return _FrozenProduct.apply(input, weight)


def lora_product(
    input: Tensor,
    weight: Tensor | QuantizedWeight,
    down: Tensor,
    up: Tensor,
    scale: float,
    source: Recomputable | None = None,
) -> Tensor:
    """input @ (weight + scale x up @ down).T, in the input's dtype. With a `source`, it is not saved.

    input: [..., in]. down: [rank, in]. up: [out, rank].
    """
    rows = input.flatten(0, -2)
    output = _LoraProduct.apply(rows, down.to(input.dtype), up.to(input.dtype), weight, scale, source)
    return output if input.ndim == 2 else output.unflatten(0, input.shape[:-1])


class _FrozenProduct(torch.autograd.Function):
    """Upcasts or dequantizes the weight again in the backward pass, and so saves nothing for it."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor | QuantizedWeight) -> Tensor:
        context.weight = weight
        return frozen_matmul(input, weight, transposed=True)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return frozen_matmul(gradient.contiguous(), context.weight, transposed=False), None


class _LoraProduct(torch.autograd.Function):
    """In both passes the adapter's term is added within its product, so it never exists at full width."""

    @staticmethod
    def forward(
        context: Any,
        input: Tensor,
        down: Tensor,
        up: Tensor,
        weight: Tensor | QuantizedWeight,
        scale: float,
        source: Recomputable | None,
    ) -> Tensor:
        low = (input @ down.T).mul_(scale)
        context.save_for_backward(down, up, low, *(source.tensors if source else [input]))
        context.weight, context.scale, context.recompute = weight, scale, source and source.function
        return frozen_matmul(input, weight, transposed=True).addmm_(low, up.T)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        down, up, low, *saved = context.saved_tensors
        gradient, for_input = gradient.contiguous(), None
        for_low = (gradient @ up).mul_(context.scale)
        for_down = for_low.T @ (context.recompute(*saved) if context.recompute else saved[0])
        if context.needs_input_grad[0]:
            for_input = frozen_matmul(gradient, context.weight, transposed=False).addmm_(for_low, down)
        return for_input, for_down, (low.T @ gradient).T.contiguous(), None, None, None
