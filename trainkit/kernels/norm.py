"""RMSNorm and LayerNorm."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainkit.kernels.compile import fusable
from trainkit.kernels.device import at_least_fp32
from trainkit.kernels.dispatch import Op
from trainkit.specs.block import NormSpec


def make_norm(spec: NormSpec) -> nn.RMSNorm | nn.LayerNorm:
    kind = {"standard": nn.LayerNorm, "rms": RmsNorm, "gemma-rms": GemmaRmsNorm}[spec.kind]
    return kind(spec.width, eps=spec.eps)


class RmsNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class GemmaRmsNorm(RmsNorm):
    """Its gain is 1 + weight, in at least fp32: in 16 bits that sum would round the weight away."""

    def forward(self, x: Tensor) -> Tensor:
        wide = at_least_fp32(x.dtype)
        return rms_norm(x.to(wide), 1 + self.weight.to(wide), self.eps).to(x.dtype)


@Op
def rms_norm(input: Tensor, gain: Tensor, eps: float) -> Tensor:
    """input: [tokens, ..., width]. gain: [width]."""
    return functional.rms_norm(input, gain.shape, gain, eps)


def _trains_in_full_precision(input: Tensor, gain: Tensor, _eps: float) -> bool:
    return torch.is_grad_enabled() and input.itemsize >= 4 and input.dtype == gain.dtype


@rms_norm.register("cpu", when=_trains_in_full_precision)
def _lean_rms_norm(input: Tensor, gain: Tensor, eps: float) -> Tensor:
    """On the CPU torch has no kernel for it, and keeps a second copy of the input for the backward pass."""
    return _RmsNorm.apply(input, gain, eps)


def _decodes_one_token(input: Tensor, gain: Tensor, _eps: float) -> bool:
    return input.shape[0] == 1 and not torch.is_grad_enabled() and input.dtype is gain.dtype is torch.float32


@rms_norm.register("cpu", when=_decodes_one_token)
def _short_rms_norm(input: Tensor, gain: Tensor, eps: float) -> Tensor:
    """For one token the time is that of the calls, and torch's own makes twice as many."""
    norm = torch.linalg.vector_norm(input, 2, -1, True)
    inverse_rms = torch.addcmul(_scalar(eps), norm, norm, value=1 / gain.shape[0]).rsqrt_()
    return (input * inverse_rms).mul_(gain)


@cache
def _scalar(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")


@fusable
def _forward(input: Tensor, *, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    squares = input * input
    inverse_rms = squares.mean(-1, keepdim=True).add_(eps).rsqrt_()
    return torch.mul(input, inverse_rms, out=squares).mul_(gain), inverse_rms


@fusable
def _backward(gradient: Tensor, input: Tensor, inverse_rms: Tensor, *, gain: Tensor) -> tuple[Tensor, Tensor]:
    along = (gradient * input).mul_(inverse_rms)
    for_gain = along.flatten(0, -2).sum(0)
    shrink = along.mul_(gain).mean(-1, keepdim=True).mul_(inverse_rms)
    return torch.mul(gradient, gain, out=along).addcmul_(input, -shrink).mul_(inverse_rms), for_gain


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, gain: Tensor, eps: float) -> Tensor:
        output, inverse_rms = _forward(input, gain=gain, eps=eps)
        context.save_for_backward(input, inverse_rms, gain)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        input, inverse_rms, gain = context.saved_tensors
        return *_backward(gradient, input, inverse_rms, gain=gain), None
