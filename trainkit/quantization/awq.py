"""AWQ's scaling of the weights that meet large inputs, and the search for each group's clipping range."""

import torch
from torch import Tensor

from trainkit.kernels.quantized import QuantGrid, min_max, split_into_groups
from trainkit.quantization.calibration import InputStats
from trainkit.quantization.channels import pooled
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


def best_scales(weight: Tensor, inputs: InputStats, channels: Tensor, scheme: Scheme) -> Tensor:
    """weight: [outputs, inputs]. channels: [inputs], each one's index among the scales that are returned.

    The outputs' mean squared error follows from the Hessian, so no candidate runs on the calibration data.
    """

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
    activations, weights = pooled(inputs.sizes, channels), pooled(shares, channels)
    candidates = [activations**each / weights ** (1 - each) for each in _EXPONENTS]
    centred = (each / (each.max() * each.min()).sqrt() for each in candidates)
    return min([torch.ones_like(activations), *centred], key=loss_at)
