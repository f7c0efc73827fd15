"""The two norms."""

from typing import Any

import torch
from torch import Tensor, nn

from trainkit.kernels.compile import fusable
from trainkit.specs.model import StackConfig


def make_norm(config: StackConfig, width: int) -> nn.RMSNorm | nn.LayerNorm:
    return (RmsNorm if config.layer_norm == "rms" else nn.LayerNorm)(width, eps=config.norm_eps)


class RmsNorm(nn.RMSNorm):
    """On the CPU torch has no kernel for it, and keeps a second copy of the input for the backward pass."""

    def forward(self, x: Tensor) -> Tensor:
        """[tokens, ..., width] -> the same."""
        if x.is_cpu and torch.is_grad_enabled() and x.itemsize >= 4 and x.dtype == self.weight.dtype:
            return _RmsNorm.apply(x, self.weight, self.eps)
        return super().forward(x)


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
