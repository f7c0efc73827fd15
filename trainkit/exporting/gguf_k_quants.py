"""ggml's K-quants, whose blocks of 256 weights have quantized scales, and the mix that is called Q4_K_M."""

import torch
from torch import Tensor

SUPER_BLOCK = 256
K_TYPES = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
"""Each type, and the one that takes its place where 256 does not divide a width."""

# A group's range is tried with this many steps more or fewer, and its scale is then fitted to the codes.
_EXTRA_STEPS = (0, -1, -0.75, -0.5, -0.25, 0.25, 0.5, 0.75, 1)
_BLOCKS_AT_ONCE = 512


def q4_k_m_type(name: str, layers: int, *, is_head: bool) -> str:
    """The layers that lose most get more bits: values and down projections, near the ends and every third."""
    if is_head:
        return "Q6_K"
    if ".attn_qkv." in name:
        return "Q5_K"
    if ".attn_v." not in name and ".ffn_down" not in name:
        return "Q4_K"
    layer, edge = int(name.split(".")[1]), layers // 8
    return "Q6_K" if not edge <= layer < 7 * layers // 8 or (layer - edge) % 3 == 2 else "Q4_K"


def k_quantized(weight: Tensor, type_name: str) -> Tensor:
    """[..., inputs] -> [..., bytes]"""
    chunks = weight.float().reshape(-1, SUPER_BLOCK).split(_BLOCKS_AT_ONCE)
    packed = [
        _q6(each) if type_name == "Q6_K" else _with_minimums(each, int(type_name[1])) for each in chunks
    ]
    return torch.cat(packed).view(*weight.shape[:-1], -1)


def _with_minimums(blocks: Tensor, bits: int) -> Tensor:
    """A weight is scale x code - minimum, with 6 bits for each of the two in each group of 32."""
    groups, top = blocks.unflatten(1, (8, 32)), 2**bits - 1
    low, fits = groups.amin(2, keepdim=True).clamp(max=0), list[tuple[Tensor, ...]]()
    span = groups.amax(2, keepdim=True) - low
    # A large weight's error counts more.
    shares = groups.abs() + groups.square().mean(2, keepdim=True).sqrt()
    shares = _over(shares, _sum(shares))
    mean = _sum(shares * groups)
    for extra in _EXTRA_STEPS:
        codes = _over(groups - low, span / (top + extra)).round_().clamp_(0, top)
        mean_code = _sum(weighted := shares * codes)
        product, square = _sum(weighted * groups), _sum(weighted * codes)
        scale = _over(product - mean * mean_code, square - mean_code**2)
        minimum = (scale * mean_code - mean).clamp(min=0)
        scale = _over(product + minimum * mean_code, square).clamp(min=0)
        fits.append((_sum(shares * (scale * codes - minimum - groups).square_()), scale, minimum))
    (scale_unit, scales), (minimum_unit, minimums) = (_in_units(each, 63) for each in _best(fits))
    codes = _over(groups + minimum_unit * minimums, scale_unit * scales).round_().clamp_(0, top).byte()
    scales, minimums = scales.byte().squeeze(2), minimums.byte().squeeze(2)
    # The last four of each keep their top two bits above the first four.
    sixes = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, minimums)]
    sixes.append(_merged(torch.stack([scales[:, 4:], minimums[:, 4:]], 1), 4))
    fifth = [_merged(codes >> 4, 1)] * (bits == 5)
    nibbles = _merged(codes.unflatten(1, (4, 2)), 4).flatten(1)
    return torch.cat([_bytes(scale_unit), _bytes(minimum_unit), *sixes, *fifth, nibbles], 1)


def _q6(blocks: Tensor) -> Tensor:
    """A weight is scale x (code - 32), with a signed byte for the scale of each group of 16."""
    groups = blocks.unflatten(1, (16, 16))
    largest, shares = groups.gather(2, groups.abs().argmax(2, keepdim=True)), groups.square()
    fits: list[tuple[Tensor, ...]] = []
    for extra in _EXTRA_STEPS:
        codes = _over(groups, largest / (extra - 32)).round_().clamp_(-32, 31)
        scale = _over(_sum(shares * codes * groups), _sum(shares * codes.square()))
        fits.append((_sum(shares * (scale * codes - groups).square_()), scale))
    unit, scales = _in_units(_best(fits)[0], 127)
    codes = (_over(groups, unit * scales).round_().clamp_(-32, 31) + 32).byte().flatten(1)
    low, high = _merged(codes.view(-1, 2, 2, 64), 4), _merged(codes.view(-1, 2, 4, 32) >> 4, 2)
    return torch.cat(
        [low.flatten(1), high.flatten(1), scales.char().view(torch.uint8).flatten(1), _bytes(unit)], 1
    )


def _sum(values: Tensor) -> Tensor:
    return values.sum(2, keepdim=True)


def _over(values: Tensor, divisors: Tensor) -> Tensor:
    """Zero where the divisor is."""
    return values * divisors.reciprocal().nan_to_num_(posinf=0, neginf=0)


def _best(fits: list[tuple[Tensor, ...]]) -> list[Tensor]:
    """Each fit is an error and its parameters, all [blocks, groups, 1]."""
    errors, *parameters = (torch.cat(each, 2) for each in zip(*fits, strict=True))
    return [each.gather(2, errors.argmin(2, keepdim=True)) for each in parameters]


def _in_units(values: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """[blocks, groups, 1] -> each block's unit, which fp16 holds, and the whole numbers of it."""
    unit = (values.abs().amax(1, keepdim=True) / most).half().float()
    return unit, _over(values, unit).round_().clamp_(-most, most)


def _bytes(unit: Tensor) -> Tensor:
    return unit.half().flatten(1).view(torch.uint8)


def _merged(codes: Tensor, bits: int) -> Tensor:
    """[..., parts, columns] -> [..., columns]: a byte holds the low `bits` of each part, the first lowest."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return ((codes & 2**bits - 1) << shifts).sum(-2, dtype=torch.uint8)
