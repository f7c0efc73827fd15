"""Narrows each group's grid where finer steps gain more than its clipped extremes lose."""

import torch
from torch import Tensor

from trainkit.adapters.groups import QuantGrid, min_max, split_into_groups
from trainkit.config.quantization import Scheme

_SHARES = tuple(1 - 0.05 * step for step in range(1, 10))
# Rows are taken in parts of about this many values, which stay in the cache.
_PART_VALUES = 2**18


def row_parts(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(_PART_VALUES // weight.shape[1], 128)) if weight.is_cpu else (weight,)


def clipped_grid(weight: Tensor, hessian: Tensor, scheme: Scheme, dtype: torch.dtype) -> QuantGrid:
    """weight: [outputs, inputs]. Each group's range is the one with the least error in its own outputs."""
    size = scheme.group_size or weight.shape[1]
    own = hessian.unflatten(0, (-1, size)).unflatten(2, (-1, size)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    ranges = [
        _best_range(split_into_groups(part, scheme), own.contiguous(), scheme, dtype)
        for part in row_parts(weight)
    ]
    low, high = map(torch.cat, zip(*ranges, strict=True))
    return QuantGrid.between(low, high, scheme, dtype)


def _best_range(
    groups: Tensor, hessians: Tensor, scheme: Scheme, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """groups: [outputs, groups, size]. hessians: [groups, size, size]. The two ends move in turn."""

    def loss_at(ends: list[Tensor]) -> Tensor:
        errors = (
            QuantGrid.between(ends[0], ends[1], scheme, dtype).rounded(groups).sub_(groups).transpose(0, 1)
        )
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
