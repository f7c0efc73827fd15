"""Dropout whose masks are a function of where they are used, so that no generator has state to save."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.seeds import derive_seed

_LEVELS = 2**16


@dataclass(frozen=True)
class Dropout:
    """The rates of one micro-batch, and the path of names that seeds its masks. The default drops nothing."""

    rate: float = 0.0
    attention_rate: float = 0.0
    path: tuple[int | str, ...] = ()

    def at(self, *place: int | str) -> "Dropout":
        return replace(self, path=(*self.path, *place))

    def __call__(self, values: Tensor, site: str) -> Tensor:
        return _drop(values, self.rate, (*self.path, site))

    def on_attention(self, weights: Tensor) -> Tensor:
        return _drop(weights, self.attention_rate, (*self.path, "weights"))


def _drop(values: Tensor, rate: float, path: tuple[int | str, ...]) -> Tensor:
    if not rate:
        return values
    dropped_levels = min(round(rate * _LEVELS), _LEVELS - 1)
    keep = _keep_mask(values, dropped_levels, derive_seed(*path))
    return _MaskedScale.apply(values, keep, _LEVELS / (_LEVELS - dropped_levels))


def _keep_mask(like: Tensor, dropped_levels: int, seed: int) -> Tensor:
    """Bytes of 0 and 1 in the shape of `like`. 16 random bits decide each."""
    if like.is_cpu:
        # Four decisions from each raw draw: ten times as fast as torch's own sampler.
        levels = np.random.SFC64(seed).random_raw(-(-like.numel() // 4)).view(np.uint16)
        keep = torch.from_numpy(levels[: like.numel()] >= dropped_levels).view(like.shape)
    else:
        generator = torch.Generator(like.device).manual_seed(seed)
        keep = torch.rand(like.shape, generator=generator, device=like.device) >= dropped_levels / _LEVELS
    return keep.view(torch.uint8)


class _MaskedScale(torch.autograd.Function):
    """Keeps one byte an element for the backward pass, and makes one new tensor each way."""

    @staticmethod
    def forward(context: Any, values: Tensor, keep: Tensor, scale: float) -> Tensor:
        context.save_for_backward(keep)
        context.scale = scale
        return keep.to(values.dtype).mul_(values).mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (keep,) = context.saved_tensors
        return keep.to(gradient.dtype).mul_(gradient).mul_(context.scale), None, None
