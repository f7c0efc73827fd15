"""Users' attention masks. Each covers the whole sequence, and is the same on every rank."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainkit.errors import UserError
from trainkit.model.placement import to_device
from trainkit.parallel.sequence.division import KeyRanges

# Adding this, or less, leaves a score no weight in any precision.
_HIDING = -1e4


def as_four_dimensions(mask: Tensor, batch: int, heads: int, length: int) -> Tensor:
    """[batch or 1, heads or 1, length or 1, length], boolean or to be added to the scores."""
    if mask.requires_grad:
        raise UserError("attention_mask gets no gradient here, so it cannot be a learnt bias")
    given = list(mask.shape)
    if given == [length, length] and batch == length > 1:
        raise UserError("attention_mask could be [batch, keys] or [queries, keys]; give it four dimensions")
    if mask.ndim == 2 and given != [length, length]:
        mask = mask[:, None, None]
    mask = mask[:, None] if mask.ndim == 3 else mask[(None,) * max(0, 4 - mask.ndim)]
    allowed = ((1, batch), (1, heads), (1, length), (length,))
    if mask.ndim > 4 or any(size not in sizes for size, sizes in zip(mask.shape, allowed, strict=True)):
        shapes = f"[{batch}, {length}], [{length}, {length}] or [{batch}, {heads}, {length}, {length}]"
        raise UserError(f"attention_mask is {given}, but must cover the whole sequence, as in {shapes}")
    if not mask.is_floating_point():
        return mask.bool()
    if mask.amax() == 1 and ((mask == 0) | (mask == 1)).all():
        raise UserError("a float attention_mask is added to the scores; for ones and zeros, pass mask.bool()")
    return mask


def check_mask_rows(mask: Tensor, key_ranges: KeyRanges) -> None:
    """Where a large finite number hides all of a query's keys, rounding alone decides what it attends to."""
    if mask.dtype == torch.bool or not (mask.isfinite() & (mask <= _HIDING)).any():
        return
    bounds = to_device(np.stack([key_ranges.first, key_ranges.stop], -1), mask.device)

    def any_in_sight(keys: Tensor) -> Tensor:
        before = functional.pad(keys.cumsum(-1, dtype=torch.int32), (1, 0)).expand(-1, -1, len(bounds), -1)
        return before.gather(-1, bounds.expand(*before.shape[:2], -1, -1)).diff() > 0

    if (any_in_sight(mask.isfinite()) & ~any_in_sight(mask > _HIDING)).any():
        raise UserError(
            "attention_mask hides all keys of some query with a large finite number, which leaves its result"
            " to rounding; pass a boolean mask, or -inf, under which such a query gets zeros"
        )


def stays_within(mask: Tensor, reach: int, *, causal: bool) -> bool:
    """Whether no query sees a key that is more than `reach` tokens away."""
    visible = (mask if mask.dtype == torch.bool else mask > _HIDING).flatten(0, 1).any(0)
    if len(visible) == 1:  # It hides keys from all queries alike, and so is no window.
        return False
    return not (visible.tril(-reach - 1).any() or (not causal and visible.triu(reach + 1).any()))
