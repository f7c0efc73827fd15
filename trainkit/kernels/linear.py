"""Matrix products, through the fastest library for the machine.

PyTorch sends fp32 products on the CPU to MKL, which holds back its widest instructions on AMD
processors. oneDNN, which PyTorch also carries, does not, and is up to twice as fast on them.
"""

import os
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainkit.kernels.dispatch import Op

# Below this many multiplications, setting oneDNN up for a new shape costs more than it saves.
_MIN_ONEDNN_WORK = 2**22


class Product(Protocol):
    """A frozen weight, laid out for its product with [tokens, in]. It records no gradient."""

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor: ...


class Linear(nn.Linear):
    """`packed` is a second form of the weight, in a model that only decodes and scores."""

    packed: Product | None = None

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # Drawing nothing would be half of the time that building a model takes.
            super().reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        """[tokens, in] -> [tokens, out]"""
        return self.packed(input, self.bias) if self.packed else linear(input, self.weight, self.bias)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    is_large = left.is_cpu and left.numel() * right.shape[0] >= _MIN_ONEDNN_WORK
    return is_large and left.dtype == right.dtype == torch.float32 and onednn_is_faster()


@Op
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input @ weight.T + bias, for [tokens, in], [out, in] and [out]."""
    return functional.linear(input, weight, bias)


@linear.register("cpu", when=lambda x, w, *_: _suits_onednn(x, w) and not torch.is_autocast_enabled("cpu"))
def _onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return (_OneDnnLinear.apply if torch.is_grad_enabled() else matmul_nt)(input, weight, bias)


def matmul_nt(left: Tensor, right: Tensor, bias: Tensor | None = None, spare: Tensor | None = None) -> Tensor:
    """`linear`, for use where no gradient is recorded. The result may be written into `spare`."""
    if _suits_onednn(left, right):
        return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    if spare is None:
        return functional.linear(left, right, bias)
    return torch.mm(left, right.T, out=spare) if bias is None else torch.addmm(bias, left, right.T, out=spare)


def weight_gradient(output_gradient: Tensor, input: Tensor) -> Tensor:
    """output_gradient.T @ input, for [tokens, out] and [tokens, in]. It may be transposed in memory."""
    if _suits_onednn(output_gradient.T, input.T) and input.shape[1] < output_gradient.shape[1]:
        # oneDNN copies a transposed left operand, so the narrower one goes there.
        return matmul_nt(input.T, output_gradient.T).T
    return matmul_nt(output_gradient.T, input.T)


def add_weight_gradient(total: Tensor, output_gradient: Tensor, input: Tensor) -> None:
    """Adds `weight_gradient` to `total`, [out, in]: within the product, where the library can."""
    if total.dtype == input.dtype and not _suits_onednn(output_gradient.T, input.T):
        total.addmm_(output_gradient.T, input)
    else:
        total.add_(weight_gradient(output_gradient, input))


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(input, weight)
        return matmul_nt(input, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = context.saved_tensors
        for_input, for_weight, for_bias = context.needs_input_grad
        gradient = gradient.contiguous()
        return (
            matmul_nt(gradient, weight.T) if for_input else None,
            weight_gradient(gradient.flatten(0, -2), input.flatten(0, -2)) if for_weight else None,
            gradient.flatten(0, -2).sum(0) if for_bias else None,
        )


@cache
def onednn_is_faster() -> bool:
    """Decided from the processor's make, never by timing: a resumed run must choose the same kernels."""
    processor = Path("/proc/cpuinfo")
    is_amd = processor.exists() and "AuthenticAMD" in processor.read_text()
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    if not (is_amd and is_wide and torch.backends.mkldnn.is_available()):
        return False
    limit_onednn_caches()
    return True


def limit_onednn_caches() -> None:
    """Each new number of tokens makes new kernels, and the default caches of 1,024 would hold a gigabyte."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "16")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "16")
