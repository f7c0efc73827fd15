"""AWQ's scaling of the weights that meet large inputs, and the search for each group's clipping range."""

import torch
from torch import Tensor

from trainkit.kernels.norm import GemmaRmsNorm
from trainkit.kernels.quantized import QuantGrid, min_max, split_into_groups
from trainkit.quantization.calibration import CalibratedBlock, InputStats
from trainkit.specs.block import Site
from trainkit.specs.quantization import Scheme

_EXPONENTS = tuple(step / 20 for step in range(1, 20))
_SHARES = tuple(1 - 0.05 * step for step in range(1, 10))
# Rows are taken in chunks of about this many values, which stay in the cache.
_CHUNK_VALUES = 2**18


def _row_chunks(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(_CHUNK_VALUES // weight.shape[1], 128)) if weight.is_cpu else (weight,)


def clipped_grid(weight: Tensor, hessian: Tensor, scheme: Scheme, dtype: torch.dtype) -> QuantGrid:
    """weight: [outputs, inputs]. Each group's range is the one with the least error in its own outputs."""
    size = scheme.group_size or weight.shape[1]
    blocks = hessian.unflatten(0, (-1, size)).unflatten(2, (-1, size)).diagonal(dim1=0, dim2=2)
    hessians = blocks.permute(2, 0, 1).contiguous()
    ranges = [
        _best_range(split_into_groups(chunk, scheme), hessians, scheme, dtype)
        for chunk in _row_chunks(weight)
    ]
    low, high = map(torch.cat, zip(*ranges, strict=True))
    return QuantGrid.between(low, high, scheme, dtype)


def _best_range(
    groups: Tensor, hessians: Tensor, scheme: Scheme, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """groups: [outputs, groups, size]. hessians: [groups, size, size]. The two ends move in turn."""

    def loss_at(ends: list[Tensor]) -> Tensor:
        grid = QuantGrid.between(ends[0], ends[1], scheme, dtype)
        errors = grid.rounded(groups).sub_(groups).transpose(0, 1)
        return (errors @ hessians).mul_(errors).sum(2).T[..., None]

    widest = min_max(groups)
    best = list(widest)
    # In 8 bits the steps are fine already.
    if scheme.bits == 8:
        return widest
    least = loss_at(best)
    for moving in [(0, 1)] if scheme.symmetric else [(0,), (1,)]:
        for share in _SHARES:
            ends = [share * widest[end] if end in moving else best[end] for end in (0, 1)]
            is_better = (loss := loss_at(ends)) < least
            best = [torch.where(is_better, new, old) for new, old in zip(ends, best, strict=True)]
            least = torch.minimum(loss, least)
    return best[0], best[1]


def smooth(
    calibrated: CalibratedBlock,
    site: Site,
    inputs: InputStats,
    scheme: Scheme,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Changes the block's weights and `inputs`, but not what the block computes.

    `dtype` is the one that norms will be stored in.
    """
    if site.feeder is None:
        return
    feeder, weights = calibrated.block.get_submodule(site.feeder), calibrated.weights(site)
    channels = torch.arange(len(inputs.sizes), device=inputs.sizes.device)
    if site.per_kv_head:
        # Grouped heads read the same values, and so must share their scales.
        config = calibrated.config
        shape = (config.key_heads, config.heads // config.key_heads, config.head_width)
        channels = channels[: shape[0] * shape[2]].view(shape[0], 1, shape[2]).expand(shape).flatten()
    scales = best_scales(torch.cat(weights), inputs, channels, scheme)
    if isinstance(feeder, GemmaRmsNorm):
        # A small gain is a weight near -1, which 16 bits hold poorly. So the scales fit what is stored.
        gains = feeder.weight + 1
        stored = (gains / scales - 1).to(dtype).float()
        stored = torch.where(stored == -1, feeder.weight, stored)
        scales = torch.where(gains == 0, scales, gains / (stored + 1))
        feeder.weight.copy_(stored)
    else:
        for parameter in feeder.parameters():
            parameter.div_(scales.view(-1, *[1] * (parameter.ndim - 1)))
    for weight in weights:
        weight.mul_(scales[channels])
    inputs.hessian.div_(scales[channels]).div_(scales[channels, None])


def best_scales(weight: Tensor, inputs: InputStats, channels: Tensor, scheme: Scheme) -> Tensor:
    """weight: [outputs, inputs]. channels: [inputs], each one's index among the scales that are returned.

    The outputs' mean squared error follows from the Hessian, so no candidate runs on the calibration data.
    """

    def pooled(values: Tensor) -> Tensor:
        means = (
            values.new_zeros(int(channels.max()) + 1).index_add_(0, channels, values) / channels.bincount()
        )
        # A dead channel must not get a scale of zero.
        return means.clamp(min=1e-4 * float(means.mean()) or 1.0)

    def loss_at(scales: Tensor) -> float:
        by_input, total = scales[channels], 0.0
        for chunk in _row_chunks(weight):
            groups = split_into_groups(chunk * by_input, scheme)
            grid = QuantGrid.around(groups, scheme, torch.float32)
            errors = grid.rounded(groups).sub_(groups).flatten(1).div_(by_input)
            total += float((errors @ inputs.hessian).mul_(errors).sum())
        return total

    shares = split_into_groups(weight.abs(), scheme)
    shares = shares.div_(shares.amax(2, keepdim=True).clamp(min=1e-30)).flatten(1).mean(0)
    activations, weights = pooled(inputs.sizes), pooled(shares)
    candidates = [activations**each / weights ** (1 - each) for each in _EXPONENTS]
    centred = (each / (each.max() * each.min()).sqrt() for each in candidates)
    return min([torch.ones_like(activations), *centred], key=loss_at)
