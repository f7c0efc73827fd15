"""Packed weights: group-wise integers, and bitsandbytes' forms. Neither quantizes activations."""

import logging
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainkit.kernels.dispatch import Op
from trainkit.specs.quantization import Scheme

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
_BLOCK = 64
_SCALES_IN_A_BLOCK = 256
# The smallest number that fp16 holds. It keeps a group of zeros from dividing by zero.
_MIN_SCALE = 2.0**-24


@cache
def bitsandbytes() -> Any:
    """Imports bitsandbytes on first use, since that takes seconds.

    The `kernels` package is hidden from it: with that, it would fetch and run code from the hub.
    """
    modules: dict[str, Any] = sys.modules
    loaded, noisy_logger = modules.get("kernels"), logging.getLogger("bitsandbytes.backends.cpu.ops")
    modules["kernels"], noisy_logger.disabled = None, True
    try:
        return import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        modules.update({"kernels": loaded} if loaded else {})
        noisy_logger.disabled = False


@dataclass(frozen=True)
class QuantizedWeight(ABC):
    """`values` are the codes of a matrix of that `shape`, [outputs, inputs]."""

    values: Tensor
    shape: torch.Size

    def to(self, dtype: torch.dtype) -> Tensor:
        """The matrix that these codes stand for."""
        return dequantize(self.values, self, dtype)

    def rounded_input(self, input: Tensor) -> Tensor:
        """[..., inputs] -> what the matrix is multiplied by."""
        return input

    @abstractmethod
    def _unpacked(self, dtype: torch.dtype) -> Tensor: ...

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def rows(self, first: int, count: int) -> "QuantizedWeight":
        """Some of its outputs, as one of a fused layer's parts."""


@Op
def dequantize(codes: Tensor, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """`codes` are the weight's `values`, whose device picks the kernel."""
    return weight._unpacked(dtype)


@dataclass(frozen=True)
class BnbQuantized(QuantizedWeight):
    """`state` has the scales: one for each row in 8 bits, and bitsandbytes' `QuantState` in 4."""

    state: Any

    @classmethod
    def of(
        cls, weight: Tensor, quant_type: str, *, double: bool, device: torch.device | None = None
    ) -> "BnbQuantized":
        """weight: [outputs, inputs]. `device` will compute with it, and is the weight's by default."""
        device = device or weight.device
        # bitsandbytes has no kernels for WebGPU, which gets the CPU's codes.
        weight = weight.to("cpu" if device.type == "webgpu" else device)
        if quant_type == "bnb_8bit":
            values, scales, _ = bitsandbytes().functional.int8_vectorwise_quant(weight.half())
            return cls(values.to(device), weight.shape, scales.to(device))
        # One block a row: the CPU's kernel unpacks wrong values if a block crosses a row's end.
        blocks = functional.pad(weight.float().flatten(), (0, -weight.numel() % _BLOCK)).view(-1, _BLOCK)
        values, state = bitsandbytes().functional.quantize_4bit(
            blocks, blocksize=_BLOCK, compress_statistics=double, quant_type=quant_type[4:].lower()
        )
        # One codebook for all layers, in place of a copy in each.
        codebook = _shared(tuple(state.state2.code.tolist()), device) if double else None
        state.to(device)
        if double:
            state.state2.code = codebook
        return cls(values.to(device), weight.shape, state)

    def block_scales(self) -> Tensor:
        """[blocks], in 4 bits. Double quantization stores them as bytes, with scales of their own."""
        state = self.state
        if not state.nested:
            return state.absmax
        nested, count = state.state2, len(state.absmax)
        scales = nested.absmax.repeat_interleave(nested.blocksize)[:count]
        return nested.code.index_select(0, state.absmax.int()).mul_(scales).add_(state.offset)

    def _unpacked(self, dtype: torch.dtype) -> Tensor:
        library, values, state = bitsandbytes().functional, self.values, self.state
        if values.dtype == torch.int8:
            if dtype.itemsize >= 4:
                return library.int8_vectorwise_dequant(values, state).to(dtype)
            # The library unpacks to fp32 alone. An accelerator does this product and its cast in one kernel.
            return torch.mul(values, state[:, None] / 127, out=torch.empty_like(values, dtype=dtype))
        if dtype.itemsize < state.dtype.itemsize:
            # The kernel writes the type that the state names.
            state = copy(state)
            state.dtype = dtype
        blocks = library.dequantize_4bit(values, state)
        return blocks.flatten()[: self.shape.numel()].view(self.shape).to(dtype)

    def as_groups(self) -> "GroupQuantized | None":
        """The same matrix, if its levels are evenly spaced: those of 8 bits are."""
        if self.values.dtype != torch.int8:
            return None
        codes, scales = pack_codes(self.values.view(torch.uint8) ^ 128, 8), self.state[:, None] / 127
        return GroupQuantized(codes, self.shape, scales, torch.full_like(scales, 128, dtype=torch.uint8), 8)

    @property
    def nbytes(self) -> int:
        state = self.state
        if isinstance(state, Tensor):
            return self.values.nbytes + state.nbytes
        nested = [state.state2.absmax, state.offset] if state.nested else []
        return sum(each.nbytes for each in (self.values, state.absmax, state.code, *nested))

    def rows(self, first: int, count: int) -> "BnbQuantized":
        shape, state = torch.Size([count, self.shape[1]]), self.state
        if isinstance(state, Tensor):
            return BnbQuantized(self.values[first : first + count], shape, state[first : first + count])
        if shape.numel() % state.blocksize:
            raise ValueError("its blocks cross the parts of a fused layer")
        library, scales = bitsandbytes().functional, self.block_scales()
        blocks = slice(first * shape[1] // state.blocksize, (first + count) * shape[1] // state.blocksize)
        values = self.values.view(len(scales), -1)[blocks].reshape(-1, 1)
        local_shape = torch.Size([shape.numel() // state.blocksize, state.blocksize])
        local = library.QuantState(
            scales[blocks], local_shape, state.code, state.blocksize, state.quant_type, state.dtype
        )
        return BnbQuantized(values, shape, local)

    @classmethod
    def joined(cls, parts: Sequence["BnbQuantized"]) -> "BnbQuantized":
        """The layer that has their outputs, in order. Each part is a result of `rows`."""
        values, state = torch.cat([each.values for each in parts]), copy(parts[0].state)
        shape = torch.Size([sum(each.shape[0] for each in parts), parts[0].shape[1]])
        if isinstance(state, Tensor):
            return cls(values, shape, torch.cat([each.state for each in parts]))
        state.absmax = torch.cat([each.state.absmax for each in parts])
        state.shape = torch.Size([len(state.absmax), state.blocksize])
        return cls(values, shape, state)


def packed_bytes(shape: torch.Size, quant_type: str, *, double: bool) -> int:
    """What `BnbQuantized.of` will hold, without its few bytes of codebooks."""
    if quant_type == "bnb_8bit":
        return shape.numel() + 4 * shape[0]
    blocks = -(-shape.numel() // _BLOCK)
    return blocks * _BLOCK // 2 + (blocks + 4 * -(-blocks // _SCALES_IN_A_BLOCK) if double else 4 * blocks)


@cache
def _shared(codebook: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(codebook, device=device)


@dataclass(frozen=True)
class QuantGrid:
    """scales, zeros: [outputs, groups, 1], in fp32. A code c stands for (c - zero) x scale."""

    scales: Tensor
    zeros: Tensor
    bits: int

    @classmethod
    def between(cls, low: Tensor, high: Tensor, scheme: Scheme, dtype: torch.dtype) -> "QuantGrid":
        """low <= 0 <= high. The scales are rounded to `dtype` first, so that the codes fit what is stored."""
        if scheme.kind == "fp8":
            scales = (torch.maximum(-low, high) / FP8_MAX).to(dtype).float().clamp(min=_MIN_SCALE)
            return Fp8Grid(scales, torch.zeros_like(scales), 8)
        top = 2**scheme.bits - 1
        span = 2 * torch.maximum(-low, high) if scheme.symmetric else high - low
        scales = (span / top).to(dtype).float().clamp(min=_MIN_SCALE)
        zeros = torch.full_like(scales, (top + 1) / 2) if scheme.symmetric else (-low / scales).round()
        return cls(scales, zeros.clamp(0, top), scheme.bits)

    @classmethod
    def around(cls, groups: Tensor, scheme: Scheme, dtype: torch.dtype) -> "QuantGrid":
        return cls.between(*min_max(groups), scheme, dtype)

    def snap(self, scaled: Tensor, zeros: Tensor) -> Tensor:
        """Turns weights over their scales into their codes, in place."""
        return scaled.round_().add_(zeros).clamp_(0, 2**self.bits - 1)

    def codes(self, groups: Tensor) -> Tensor:
        """[outputs, groups, group size] -> the same, in fp32."""
        return self.snap(groups / self.scales, self.zeros)

    def rounded(self, groups: Tensor) -> Tensor:
        return self.codes(groups).sub_(self.zeros).mul_(self.scales)


class Fp8Grid(QuantGrid):
    """A code is an 8-bit float's value."""

    def snap(self, scaled: Tensor, zeros: Tensor) -> Tensor:
        return scaled.copy_(scaled.clamp_(-FP8_MAX, FP8_MAX).to(FP8))


def split_into_groups(weight: Tensor, scheme: Scheme) -> Tensor:
    """[outputs, inputs] -> [outputs, groups, group size]"""
    return weight.unflatten(1, (-1, scheme.group_size or weight.shape[1]))


def min_max(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's range, widened to include zero, which then has a code."""
    return groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)


def nearest_codes(weight: Tensor, scheme: Scheme, dtype: torch.dtype) -> tuple[QuantGrid, Tensor]:
    """Round-to-nearest. weight: [outputs, inputs] -> its grid, and codes of that shape."""
    groups = split_into_groups(weight.float(), scheme)
    grid = QuantGrid.around(groups, scheme, dtype)
    return grid, grid.codes(groups).flatten(1)


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """[rows, columns] -> [rows, bytes], low bits first, with each row padded to 32-bit words."""
    codes = functional.pad(codes.to(torch.uint8), (0, -codes.shape[1] % (32 // bits)))
    return (codes if bits == 8 else codes[:, 0::2] | codes[:, 1::2] << 4).contiguous()


def unpack_codes(packed: Tensor, bits: int, columns: int) -> Tensor:
    codes = packed if bits == 8 else torch.stack([packed & 15, packed >> 4], dim=2).flatten(1)
    return codes[:, :columns]


@dataclass(frozen=True)
class GroupQuantized(QuantizedWeight):
    """A matrix as small integers, with a scale and a zero point for each group of a row's inputs.

    values: as `pack_codes` gives them. scales, zeros: [outputs, groups], the latter as bytes.
    `bits` are 4 or 8, also where the codes need fewer.
    """

    scales: Tensor
    zeros: Tensor
    bits: int

    @classmethod
    def on(cls, grid: QuantGrid, codes: Tensor, dtype: torch.dtype) -> "GroupQuantized":
        """codes: [outputs, inputs]"""
        scales, zeros = grid.scales.squeeze(2).to(dtype), grid.zeros.squeeze(2).to(torch.uint8)
        bits = max(grid.bits, 4)
        return cls(pack_codes(codes, bits), codes.shape, scales, zeros, bits)

    @classmethod
    def nearest(cls, weight: Tensor, scheme: Scheme, dtype: torch.dtype) -> "GroupQuantized":
        return cls.on(*nearest_codes(weight, scheme, dtype), dtype)

    @classmethod
    def joined(cls, parts: Sequence["GroupQuantized"]) -> "GroupQuantized":
        """The layer that has their outputs, in order."""
        values = torch.cat([each.values for each in parts])
        scales, zeros = torch.cat([each.scales for each in parts]), torch.cat([each.zeros for each in parts])
        return cls(values, torch.Size([len(values), parts[0].shape[1]]), scales, zeros, parts[0].bits)

    @property
    def codes(self) -> Tensor:
        return unpack_codes(self.values, self.bits, self.shape[1])

    def _unpacked(self, dtype: torch.dtype) -> Tensor:
        # Even bf16 holds a difference of two bytes exactly, so only the product is rounded.
        groups = self.codes.to(dtype).unflatten(1, (self.scales.shape[1], -1))
        scales = self.scales.to(torch.promote_types(self.scales.dtype, dtype))
        return groups.sub_(self.zeros[..., None].to(dtype)).mul_(scales[..., None]).flatten(1)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes + self.zeros.nbytes

    def rows(self, first: int, count: int) -> "GroupQuantized":
        rows, shape = slice(first, first + count), torch.Size([count, self.shape[1]])
        return GroupQuantized(self.values[rows], shape, self.scales[rows], self.zeros[rows], self.bits)
