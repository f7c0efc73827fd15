"""Quantized matrices, and bitsandbytes' forms. Only weights are quantized, so inputs never interact."""

from abc import ABC, abstractmethod
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainkit.optim.bnb import bitsandbytes

_BLOCK = 64
_SCALES_IN_A_BLOCK = 256


@dataclass(frozen=True)
class QuantizedWeight(ABC):
    """`values` are the codes of a matrix of that `shape`, [outputs, inputs]."""

    values: Tensor
    shape: torch.Size

    @abstractmethod
    def to(self, dtype: torch.dtype) -> Tensor:
        """The matrix that these codes stand for."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def rows(self, first: int, count: int) -> "QuantizedWeight":
        """Some of its outputs, as one of a fused layer's parts."""


@dataclass(frozen=True)
class BnbQuantized(QuantizedWeight):
    """`state` has the scales: one for each row in 8 bits, and bitsandbytes' `QuantState` in 4."""

    state: Any

    @classmethod
    def of(cls, weight: Tensor, quant_type: str, *, double: bool) -> "BnbQuantized":
        """weight: [outputs, inputs], on the device that will compute with it."""
        if quant_type == "bnb_8bit":
            values, scales, _ = bitsandbytes().functional.int8_vectorwise_quant(weight.half())
            return cls(values, weight.shape, scales)
        # One block a row: the CPU's kernel unpacks wrong values if a block crosses a row's end.
        blocks = functional.pad(weight.float().flatten(), (0, -weight.numel() % _BLOCK)).view(-1, _BLOCK)
        values, state = bitsandbytes().functional.quantize_4bit(
            blocks, blocksize=_BLOCK, compress_statistics=double, quant_type=quant_type[4:].lower()
        )
        if double:
            # One table for all layers, in place of a copy in each.
            state.state2.code = _shared(tuple(state.state2.code.tolist()), values.device)
        return cls(values, weight.shape, state)

    def to(self, dtype: torch.dtype) -> Tensor:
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
        library, scales = bitsandbytes().functional, state.absmax
        if state.nested:
            scales = library.dequantize_blockwise(scales, state.state2) + state.offset
        blocks = slice(first * shape[1] // state.blocksize, (first + count) * shape[1] // state.blocksize)
        values = self.values.view(len(scales), -1)[blocks].reshape(-1, 1)
        own_shape = torch.Size([shape.numel() // state.blocksize, state.blocksize])
        own = library.QuantState(
            scales[blocks], own_shape, state.code, state.blocksize, state.quant_type, state.dtype
        )
        return BnbQuantized(values, shape, own)


def packed_bytes(shape: torch.Size, quant_type: str, *, double: bool) -> int:
    """What `BnbQuantized.of` will hold, without its few bytes of tables."""
    if quant_type == "bnb_8bit":
        return shape.numel() + 4 * shape[0]
    blocks = -(-shape.numel() // _BLOCK)
    return blocks * _BLOCK // 2 + (blocks + 4 * -(-blocks // _SCALES_IN_A_BLOCK) if double else 4 * blocks)


@cache
def _shared(table: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(table, device=device)
