"""Weights laid out once for the products of decoding, which have few rows and no gradient.

Such a product takes as long as reading its weight. So a 16-bit weight is read as it is, and not from a copy
in fp32, and is widened in the processor's registers.
"""

import math
import warnings
from dataclasses import dataclass
from functools import cache
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from trainkit.kernels.linear import limit_onednn_caches, matmul_nt

# The largest weight must be from 2^-1 up to 2^15. fp16's smallest step, 2^-24, is then fp32's step at it.
_LEAST_EXPONENT, _TOP_EXPONENT = 0, 15
# It keeps the scale within fp32's range.
_LEAST = 2.0**-100
# A smaller matrix stays in the processor's cache, where MKL is as fast as oneDNN.
_LEAST_PACKED_FLOATS = 2**20
# Without VNNI, x86 adds two products in 16 bits, which a byte times a larger code would overflow.
_TOP_INPUT, _TOP_WEIGHT = 127, 63
# Layers are packed on several threads, and two that overlapped could leave all warnings off.
_FILTERING = Lock()


@dataclass(frozen=True)
class PackedHalf:
    """A 16-bit matrix in FBGEMM's fp16 layout. Products and sums are in fp32.

    fp16 has more digits than bf16, and less range. A weight keeps every bit, unless it is so far below the
    largest that it loses less than fp32 would round off that one. `scale`, a power of two, ensures this.
    """

    values: Any
    scale: float

    @classmethod
    def of(cls, weight: Tensor) -> "PackedHalf":
        """weight: [outputs, inputs]"""
        wide = weight.to(torch.float32, copy=True)
        largest = torch.stack(wide.aminmax()).abs().max().item()
        if not math.isfinite(largest):  # FBGEMM would clip it, and hide that the model is broken.
            return cls(torch.ops.quantized.linear_prepack_fp16(wide.zero_(), None), math.nan)
        exponent = math.frexp(max(largest, _LEAST))[1]
        fits = weight.dtype == torch.float16 or _LEAST_EXPONENT <= exponent <= _TOP_EXPONENT
        scale = 1.0 if fits else 2.0 ** (exponent - _TOP_EXPONENT)
        return cls(torch.ops.quantized.linear_prepack_fp16(wide.div_(scale), None), scale)

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]"""
        output: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(input, self.values)
        output = output if self.scale == 1 else output.mul_(self.scale)
        return output if bias is None else output.add_(bias)


class PackedFloat:
    """An fp32 matrix in oneDNN's layout. MKL would lay it out again for each product."""

    def __init__(self, weight: Tensor) -> None:
        limit_onednn_caches()
        self._values, self._outputs = torch.ops.mkldnn._reorder_linear_weight(weight, 64), len(weight)

    @staticmethod
    def fits(weight: Tensor) -> bool:
        is_large = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LEAST_PACKED_FLOATS
        return is_large and _is_wide_x86() and torch.backends.mkldnn.is_available()

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]"""
        if not input.numel():
            return input.new_empty(*input.shape[:-1], self._outputs)
        return torch.ops.mkldnn._linear_pointwise.default(input, self._values, bias, "none", [], "")


class PackedInt8:
    """Dynamic quantization: each row of the weight and of the input is rounded on a scale of its own.

    So no token changes another's result. Without FBGEMM, the same integers are multiplied in fp32.
    """

    def __init__(self, weight: Tensor) -> None:
        wide = weight.float()
        scales = _largest(wide) / _TOP_WEIGHT
        self._codes: Any = (wide / scales).round_().to(torch.int8)
        self._scales = scales[:, 0]
        if weight.is_cpu and _has_fbgemm():
            # torch warns that it is retiring its quantized tensors.
            with _FILTERING, warnings.catch_warnings(action="ignore"):
                zeros = torch.zeros(len(weight), dtype=torch.int64)
                codes = torch._make_per_channel_quantized_tensor(self._codes, self._scales.double(), zeros, 0)
            self._codes = torch.ops.quantized.linear_prepack(codes, None)

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs], in fp32."""
        largest = _largest(input)
        if isinstance(self._codes, Tensor) or not input.numel():
            codes = (input / largest * _TOP_INPUT).round_()
            weight = (
                self._codes.float() if input.numel() else input.new_empty(len(self._scales), codes.shape[-1])
            )
            output = matmul_nt(codes, weight).mul_(self._scales / _TOP_INPUT)
        else:
            product = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
            output = product(input / largest, 1 / _TOP_INPUT, _TOP_INPUT + 1, self._codes)
        return output.mul_(largest) if bias is None else torch.addcmul(bias, output, largest, out=output)


def _largest(rows: Tensor) -> Tensor:
    """[..., 1]. It is never 0, and is not finite if the row is not."""
    return rows.abs().amax(-1, keepdim=True).clamp_(min=_LEAST)


def packs(stored: torch.dtype, computed: torch.dtype, device: torch.device) -> bool:
    """Whether a weight of that dtype has a packed form there."""
    return device.type == "cpu" and stored.itemsize == 2 and computed == torch.float32 and _has_fbgemm()


def _is_wide_x86() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@cache
def _has_fbgemm() -> bool:
    # torch is retiring its quantized operators.
    has_operator = hasattr(torch.ops.quantized, "linear_prepack_fp16")
    return _is_wide_x86() and has_operator and torch.backends.quantized.engine in ("x86", "fbgemm")
