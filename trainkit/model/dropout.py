"""Dropout whose masks are a function of where they are used, so that no generator has state to save."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.model.fusion import fusable_masking
from trainkit.seeds import derive_seed

_LEVELS = 2**16


@dataclass(frozen=True)
class Mask:
    """`keep` holds bytes of 0 and 1, and what is kept grows by `scale`. The default drops nothing."""

    keep: Tensor | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class Dropout:
    """The rates of one micro-batch, and the path of names that seeds its masks. The default drops nothing."""

    rate: float = 0.0
    attention_rate: float = 0.0
    path: tuple[int | str, ...] = ()

    def at(self, *place: int | str) -> "Dropout":
        return replace(self, path=(*self.path, *place))

    def mask(self, like: Tensor, site: str) -> Mask:
        return _draw(like, self.rate, (*self.path, site))

    def __call__(self, values: Tensor, site: str) -> Tensor:
        mask = self.mask(values, site)
        return values if mask.keep is None else _Dropped.apply(values, mask.keep, mask.scale)

    def added(self, residual: Tensor, values: Tensor) -> Tensor:
        """residual + self(values), in one pass. Both are [tokens, hidden]."""
        mask = self.mask(values, "output")
        if mask.keep is None:
            return residual + values
        return _DroppedSum.apply(residual, values, mask.keep, mask.scale)

    def on_attention(self, weights: Tensor) -> Tensor:
        mask = _draw(weights, self.attention_rate, (*self.path, "weights"))
        return weights if mask.keep is None else _Dropped.apply(weights, mask.keep, mask.scale)


def _draw(like: Tensor, rate: float, path: tuple[int | str, ...]) -> Mask:
    """16 random bits decide each element."""
    if not rate:
        return Mask()
    dropped_levels, seed = min(round(rate * _LEVELS), _LEVELS - 1), derive_seed(*path)
    if like.is_cpu:
        # Four decisions from each raw draw: ten times as fast as torch's own sampler.
        levels = np.random.SFC64(seed).random_raw(-(-like.numel() // 4)).view(np.uint16)
        keep = torch.from_numpy(levels[: like.numel()] >= dropped_levels).view(like.shape)
    else:
        generator = torch.Generator(like.device).manual_seed(seed)
        keep = torch.rand(like.shape, generator=generator, device=like.device) >= dropped_levels / _LEVELS
    return Mask(keep.view(torch.uint8), _LEVELS / (_LEVELS - dropped_levels))


def masked(values: Tensor, keep: Tensor | None, scale: float) -> Tensor:
    """values x keep x scale, as one new tensor. Without `keep` it is `values` itself."""
    return values if keep is None else keep.to(values.dtype).mul_(values).mul_(scale)


@fusable_masking
def _masked_rows(values: Tensor, keep: Tensor, *, scale: float) -> Tensor:
    return masked(values, keep, scale)


@fusable_masking
def _masked_sum(residual: Tensor, values: Tensor, keep: Tensor, *, scale: float) -> Tensor:
    kept = keep.to(residual.dtype).mul_(values)
    return torch.add(residual, kept, alpha=scale, out=kept)


class _Dropped(torch.autograd.Function):
    """Keeps one byte an element for the backward pass."""

    @staticmethod
    def forward(context: Any, values: Tensor, keep: Tensor, scale: float) -> Tensor:
        context.save_for_backward(keep)
        context.scale = scale
        return masked(values, keep, scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (keep,) = context.saved_tensors
        return masked(gradient, keep, context.scale), None, None


class _DroppedSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, residual: Tensor, values: Tensor, keep: Tensor, scale: float) -> Tensor:
        context.save_for_backward(keep)
        context.scale = scale
        return _masked_sum(residual, values, keep, scale=scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return gradient, _masked_rows(gradient, *context.saved_tensors, scale=context.scale), None, None
