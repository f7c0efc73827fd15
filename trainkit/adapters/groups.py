"""A matrix as small integers, with a scale and a zero for each group of a row's inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from trainkit.adapters.packing import QuantizedWeight
from trainkit.config.quantization import Scheme

# The least number that fp16 holds. It keeps a group of zeros from dividing by zero.
_LEAST_SCALE = 2.0**-24


@dataclass(frozen=True)
class QuantGrid:
    """scales, zeros: [outputs, groups, 1], in fp32. A code c stands for (c - zero) x scale."""

    scales: Tensor
    zeros: Tensor
    bits: int

    @classmethod
    def between(cls, low: Tensor, high: Tensor, scheme: Scheme, dtype: torch.dtype) -> "QuantGrid":
        """low <= 0 <= high. The scales are rounded to `dtype` first, so that the codes fit what is stored."""
        top = 2**scheme.bits - 1
        span = 2 * torch.maximum(-low, high) if scheme.symmetric else high - low
        scales = (span / top).to(dtype).float().clamp(min=_LEAST_SCALE)
        zeros = torch.full_like(scales, (top + 1) / 2) if scheme.symmetric else (-low / scales).round()
        return cls(scales, zeros.clamp(0, top), scheme.bits)

    @classmethod
    def around(cls, groups: Tensor, scheme: Scheme, dtype: torch.dtype) -> "QuantGrid":
        return cls.between(*min_max(groups), scheme, dtype)

    def codes(self, groups: Tensor) -> Tensor:
        """[outputs, groups, group size] -> the same, in fp32."""
        return (groups / self.scales).round_().add_(self.zeros).clamp_(0, 2**self.bits - 1)

    def rounded(self, groups: Tensor) -> Tensor:
        return self.codes(groups).sub_(self.zeros).mul_(self.scales)


def split_into_groups(weight: Tensor, scheme: Scheme) -> Tensor:
    """[outputs, inputs] -> [outputs, groups, group size]"""
    return weight.unflatten(1, (-1, scheme.group_size or weight.shape[1]))


def min_max(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Widened to take in zero, which then has a code."""
    return groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """[rows, columns] -> [rows, bytes], low bits first, with each row filled up to whole 32-bit words."""
    codes = functional.pad(codes.to(torch.uint8), (0, -codes.shape[1] % (32 // bits)))
    return (codes if bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4).contiguous()


def unpack_codes(packed: Tensor, bits: int, columns: int) -> Tensor:
    codes = packed if bits == 8 else torch.stack([packed & 15, packed >> 4], dim=2).flatten(1)
    return codes[:, :columns]


@dataclass(frozen=True)
class GroupQuantized(QuantizedWeight):
    """values: as `pack_codes` gives them. scales, zeros: [outputs, groups], the latter as bytes."""

    scales: Tensor
    zeros: Tensor
    bits: int

    @classmethod
    def on(cls, grid: QuantGrid, codes: Tensor, dtype: torch.dtype) -> "GroupQuantized":
        """codes: [outputs, inputs]"""
        scales, zeros = grid.scales.squeeze(2).to(dtype), grid.zeros.squeeze(2).to(torch.uint8)
        return cls(pack_codes(codes, grid.bits), codes.shape, scales, zeros, grid.bits)

    @classmethod
    def nearest(cls, weight: Tensor, scheme: Scheme, dtype: torch.dtype) -> "GroupQuantized":
        groups = split_into_groups(weight.float(), scheme)
        grid = QuantGrid.around(groups, scheme, dtype)
        return cls.on(grid, grid.codes(groups).flatten(1), dtype)

    @classmethod
    def joined(cls, parts: Sequence["GroupQuantized"]) -> "GroupQuantized":
        """The layer that has their outputs, in order."""
        values = torch.cat([each.values for each in parts])
        scales, zeros = torch.cat([each.scales for each in parts]), torch.cat([each.zeros for each in parts])
        return cls(values, torch.Size([len(values), parts[0].shape[1]]), scales, zeros, parts[0].bits)

    @property
    def codes(self) -> Tensor:
        return unpack_codes(self.values, self.bits, self.shape[1])

    def to(self, dtype: torch.dtype) -> Tensor:
        # Even bf16 holds a difference of two bytes exactly, so only the product is rounded.
        groups = self.codes.to(dtype).unflatten(1, (self.scales.shape[1], -1))
        scales = self.scales.to(torch.promote_types(self.scales.dtype, dtype))
        return groups.sub_(self.zeros[..., None].to(dtype)).mul_(scales[..., None]).flatten(1)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes + self.zeros.nbytes

    def rows(self, first: int, count: int) -> "GroupQuantized":
        values, scales, zeros = (
            each[first : first + count] for each in (self.values, self.scales, self.zeros)
        )
        return replace(
            self, values=values, shape=torch.Size([count, self.shape[1]]), scales=scales, zeros=zeros
        )
