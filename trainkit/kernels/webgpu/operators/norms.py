"""RMSNorm and LayerNorm, in few passes over memory."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainkit.kernels.norm import rms_norm
from trainkit.kernels.webgpu.generator import elementwise
from trainkit.kernels.webgpu.operators.reductions import reduced
from trainkit.kernels.webgpu.registry import aten_kernel

_MEAN = "total / width"
_INVERSE_ROOT = "1.0 / sqrt(total / width + eps)"


@rms_norm.register("webgpu", when=lambda *_: True)
def _rms_norm(input: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _RmsNorm.apply(input, gain, eps)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, gain: Tensor, eps: float) -> Tensor:
        last, width = [input.ndim - 1], len(gain)
        inverse = reduced("sum", last, "a * a", a=input, finish=_INVERSE_ROOT, width=width, eps=eps)
        context.save_for_backward(input, gain, inverse)
        out = input.new_empty(input.shape, dtype=torch.promote_types(input.dtype, gain.dtype))
        return elementwise(out, "x * inverse * gain", x=input, inverse=inverse, gain=gain)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        input, gain, inverse = context.saved_tensors
        last, given = input.ndim - 1, {"a": gradient, "x": input, "inverse": inverse}
        along = reduced(
            "sum", [last], "a * gain * x * inverse", **given, gain=gain, finish=_MEAN, width=len(gain)
        )
        expression = "inverse * (a * gain - x * inverse * along)"
        for_input = elementwise(input.new_empty(input.shape), expression, **given, gain=gain, along=along)
        if not context.needs_input_grad[1]:
            return for_input, None, None
        return for_input, reduced("sum", range(last), "a * x * inverse", **given).flatten(), None


@aten_kernel("native_layer_norm")
def _layer_norm(
    input: Tensor, shape: Sequence[int], gain: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    inner, width = range(input.ndim - len(shape), input.ndim), math.prod(shape)
    mean = reduced("sum", inner, "a", a=input, finish=_MEAN, width=width)
    options = {"mean": mean, "finish": _INVERSE_ROOT, "width": width, "eps": eps}
    inverse = reduced("sum", inner, "(a - mean) * (a - mean)", a=input, **options)
    affine: dict[str, Any] = {"gain": 1 if gain is None else gain, "bias": 0 if bias is None else bias}
    out = input.new_empty(input.shape)
    elementwise(out, "(x - mean) * inverse * gain + bias", x=input, mean=mean, inverse=inverse, **affine)
    return out, mean, inverse


@aten_kernel("native_layer_norm_backward")
def _layer_norm_backward(
    gradient: Tensor,
    input: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    inverse: Tensor,
    gain: Tensor | None,
    _bias: Tensor | None,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    outer, inner = range(input.ndim - len(shape)), range(input.ndim - len(shape), input.ndim)
    given: dict[str, Any] = {"a": gradient, "x": input, "mean": mean, "inverse": inverse}
    scaled: dict[str, Any] = {"gain": 1 if gain is None else gain, "width": math.prod(shape)}
    normed, for_input = "((x - mean) * inverse)", None
    if needs[0]:
        shift = reduced("sum", inner, "a * gain", a=gradient, finish=_MEAN, **scaled)
        along = reduced("sum", inner, f"a * gain * {normed}", finish=_MEAN, **given, **scaled)
        expression, out = f"inverse * (a * gain - shift - {normed} * along)", input.new_empty(input.shape)
        for_input = elementwise(out, expression, shift=shift, along=along, **given, **scaled)
    for_gain = reduced("sum", outer, f"a * {normed}", **given).view(shape) if needs[1] else None
    for_bias = reduced("sum", outer, "a", a=gradient).view(shape) if needs[2] else None
    return for_input, for_gain, for_bias
