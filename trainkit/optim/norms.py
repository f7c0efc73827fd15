"""The L2 norms of many tensors, for one wait for the device."""

from collections.abc import Sequence

import torch
from torch import Tensor


@torch.no_grad()
def l2_norms(tensors: Sequence[Tensor]) -> list[float]:
    """One for each tensor, summed in fp32 or wider."""
    if not tensors:
        return []
    each_norm = list(map(_row_by_row, tensors)) if tensors[0].is_cpu else _at_once(tensors)
    return torch.stack(each_norm).tolist()


def _row_by_row(values: Tensor) -> Tensor:
    """On the CPU, one running fp32 sum over millions of squares comes out too low."""
    return torch.linalg.vector_norm(torch.linalg.vector_norm(values, dim=-1, dtype=_wide(values.dtype)))


def _at_once(tensors: Sequence[Tensor]) -> list[Tensor]:
    """An accelerator sums as a tree, and takes many tensors in a kernel if they have one type."""
    found = {
        dtype: iter(torch._foreach_norm([each for each in tensors if each.dtype == dtype], 2, _wide(dtype)))
        for dtype in dict.fromkeys(each.dtype for each in tensors)
    }
    return [next(found[each.dtype]) for each in tensors]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
