"""Writes quantized weights as ggml's blocks of 32, with the codes that they have."""

import torch
from torch import Tensor

from trainkit.errors import UserError
from trainkit.formats.weights import is_finite
from trainkit.kernels.quantized import BnbQuantized, GroupQuantized, QuantizedWeight
from trainkit.kernels.w8a8 import W8A8
from trainkit.specs.quantization import Scheme

_BLOCK = 32


def block_type(scheme: Scheme, width: int, module: str) -> str:
    """Q4_0 and Q8_0 have a scale for each block, and Q4_1 has an offset too."""
    hint = "export the model that it was made from, or quantize that with gptq in groups of 32, 64 or 128"
    if scheme.kind in ("nf4", "fp4", "fp8") or (scheme.kind, scheme.bits, scheme.symmetric) == (
        "groups",
        8,
        False,
    ):
        kind = "8 bits with zero points" if scheme.kind == "groups" else scheme.kind
        raise UserError(f"GGUF has no type for the levels of {kind}; {hint}")
    if (size := scheme.group_size or width) % _BLOCK:
        raise UserError(f"GGUF's blocks have {_BLOCK} weights, and {module} has groups of {size}; {hint}")
    return "Q8_0" if scheme.bits == 8 else "Q4_0" if scheme.symmetric else "Q4_1"


def as_blocks(weight: QuantizedWeight, type_name: str, factor: float) -> Tensor:
    """[outputs, bytes] of `factor` times the weight. Only its scales and offsets are rounded, to fp16."""
    weight = (weight.as_groups() if isinstance(weight, BnbQuantized) else None) or weight
    if isinstance(weight, W8A8):
        codes, scales, zeros = weight.values, weight.scales, torch.zeros_like(weight.scales)
    else:
        assert isinstance(weight, GroupQuantized)
        codes, scales, zeros = weight.codes, weight.scales, weight.zeros
    blocks = codes.short().unflatten(1, (-1, _BLOCK))
    scales, zeros = (
        each.repeat_interleave(blocks.shape[1] // each.shape[1], 1)[..., None] for each in (scales, zeros)
    )
    header = [scales := (factor * scales.float()).half()]
    if type_name == "Q4_1":
        header.append((-scales.float() * zeros).half())
    else:
        blocks += 8 * (type_name == "Q4_0") - zeros.short()
    if not all(map(is_finite, header)):
        raise UserError("a scale of this model is too large for GGUF's fp16")
    if type_name != "Q8_0":
        blocks = blocks[..., : _BLOCK // 2] | blocks[..., _BLOCK // 2 :] << 4
    return torch.cat([*(each.view(torch.uint8) for each in header), blocks.to(torch.uint8)], dim=2).flatten(1)
