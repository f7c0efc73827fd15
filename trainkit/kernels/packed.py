"""Weights laid out once for the products of decoding, which have few rows and no gradient.

Such a product takes as long as reading its weight. So a 16-bit weight is read as it is, and not from a copy
in fp32, and is widened in the processor's registers.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

# The largest weight must be from 2^-1 up to 2^15. fp16's smallest step, 2^-24, is then fp32's step at it.
_LEAST_EXPONENT, _TOP_EXPONENT = 0, 15
# It keeps the scale within fp32's range.
_LEAST = 2.0**-100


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

    def __call__(self, input: Tensor) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]"""
        output: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(input, self.values)
        return output if self.scale == 1 else output.mul_(self.scale)


def packs(stored: torch.dtype, computed: torch.dtype, device: torch.device) -> bool:
    """Whether a weight of that dtype has a packed form there."""
    return device.type == "cpu" and stored.itemsize == 2 and computed == torch.float32 and _has_fbgemm()


@cache
def _has_fbgemm() -> bool:
    is_wide = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    # torch is retiring its quantized operators.
    has_operator = hasattr(torch.ops.quantized, "linear_prepack_fp16")
    return is_wide and has_operator and torch.backends.quantized.engine in ("x86", "fbgemm")
