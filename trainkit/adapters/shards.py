"""A tensor-parallel rank's shard of a frozen weight, with the very values that one process has.

A matrix is quantized whole, and its codes and scales are then divided. Quantizing a shard would give others.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainkit.kernels.quantized import BnbQuantized, GroupQuantized, QuantizedWeight, bitsandbytes, pack_codes


def divides_blocks(inputs: int, block: int, dimension: int, part: range) -> bool:
    """Whether that shard of a matrix with `inputs` columns is made of whole blocks of `block` weights."""
    edges = (inputs, part.start, part.stop) if dimension == 1 else (inputs,)
    return not any(each % block for each in edges)


def frozen_shard(weight: Tensor | QuantizedWeight, dimension: int, part: range) -> Tensor | QuantizedWeight:
    """That part of the weight, in memory of its own. One that would cut a block keeps all the codes."""

    def cut(values: Tensor, block: int = 1) -> Tensor:
        """values: [outputs, inputs / block, ...]"""
        unit = block if dimension == 1 else 1
        shard = values.narrow(dimension, part.start // unit, len(part) // unit)
        return shard.clone(memory_format=torch.contiguous_format)

    if isinstance(weight, Tensor):
        return cut(weight)
    (outputs, inputs), block = weight.shape, _block_size(weight)
    shape = torch.Size([len(part), inputs] if dimension == 0 else [outputs, len(part)])
    if not divides_blocks(inputs, block, dimension, part):
        return _Narrowed(weight.values, shape, weight, dimension, part.start)
    if isinstance(weight, GroupQuantized):
        scales, zeros = cut(weight.scales, block), cut(weight.zeros, block)
        return GroupQuantized(pack_codes(cut(weight.codes), weight.bits), shape, scales, zeros, weight.bits)
    assert isinstance(weight, BnbQuantized)
    if isinstance(state := weight.state, Tensor):
        return BnbQuantized(cut(weight.values), shape, cut(state) if dimension == 0 else state)
    # Double quantization's own blocks span many rows, so a shard holds its scales in fp32.
    library, scales = bitsandbytes().functional, weight.block_scales()
    values, scales = (cut(each.view(outputs, inputs // block, -1), block) for each in (weight.values, scales))
    blocks = torch.Size([scales.numel(), block])
    local = library.QuantState(scales.flatten(), blocks, state.code, block, state.quant_type, state.dtype)
    return BnbQuantized(values.view(-1, 1), shape, local)


def _block_size(weight: QuantizedWeight) -> int:
    """The consecutive weights that must stay together. 8-bit shards each take a copy of a row's scale."""
    if isinstance(weight, GroupQuantized):
        return weight.shape[1] // weight.scales.shape[1]
    assert isinstance(weight, BnbQuantized)
    return 1 if isinstance(weight.state, Tensor) else weight.state.blocksize


@dataclass(frozen=True)
class _Narrowed(QuantizedWeight):
    """A shard that unpacks the `full` matrix, and takes its part from `start` on."""

    full: QuantizedWeight
    dimension: int
    start: int

    def _unpacked(self, dtype: torch.dtype) -> Tensor:
        return self.full.to(dtype).narrow(self.dimension, self.start, self.shape[self.dimension]).contiguous()

    @property
    def nbytes(self) -> int:
        return self.full.nbytes

    def rows(self, first: int, count: int) -> QuantizedWeight:
        return _Narrowed(self.values, torch.Size([count, self.shape[1]]), self, 0, first)
