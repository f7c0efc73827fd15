"""8-bit weights whose inputs are rounded to 8 bits too, with a scale for each token.

The product is computed in the input's dtype. It is that of a server's 8-bit kernels, without their speed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trainkit.kernels.device import at_least_fp32
from trainkit.kernels.quantized import FP8, FP8_MAX, GroupQuantized, QuantGrid, QuantizedWeight
from trainkit.specs.quantization import Scheme

# compressed-tensors spreads a token's range over all 256 codes.
_INT8_MAX = 127.5


@dataclass(frozen=True)
class W8A8(QuantizedWeight):
    """values: [outputs, inputs], in int8 or FP8. scales: [outputs, 1]."""

    scales: Tensor

    @classmethod
    def joined(cls, parts: Sequence["W8A8"]) -> "W8A8":
        """The layer that has their outputs, in order."""
        values = torch.cat([each.values for each in parts])
        return cls(values, values.shape, torch.cat([each.scales for each in parts]))

    def rounded_input(self, input: Tensor) -> Tensor:
        wide, is_float = input.to(at_least_fp32(input.dtype)), self.values.dtype == FP8
        scales = (wide.abs().amax(-1, keepdim=True) / (FP8_MAX if is_float else _INT8_MAX)).clamp(min=1e-30)
        scaled = wide / scales
        codes = scaled.clamp_(-FP8_MAX, FP8_MAX).to(FP8) if is_float else scaled.round_().clamp_(-128, 127)
        return (codes.to(wide.dtype) * scales).to(input.dtype)

    def _unpacked(self, dtype: torch.dtype) -> Tensor:
        return self.values.to(dtype).mul_(self.scales.to(torch.promote_types(self.scales.dtype, dtype)))

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def rows(self, first: int, count: int) -> "W8A8":
        values = self.values[first : first + count]
        return W8A8(values, values.shape, self.scales[first : first + count])


def packed_on(grid: QuantGrid, codes: Tensor, scheme: Scheme, dtype: torch.dtype) -> GroupQuantized | W8A8:
    """codes: [outputs, inputs]. `dtype` is that of the scales."""
    if not scheme.rounds_inputs:
        return GroupQuantized.on(grid, codes, dtype)
    values = (codes - grid.zeros.squeeze(2)).to(FP8 if scheme.kind == "fp8" else torch.int8)
    return W8A8(values, values.shape, grid.scales.squeeze(2).to(dtype))
