"""Position encodings. They are computed from the positions when needed, and hold no state."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.kernels.compile import fusable
from trainkit.kernels.device import to_device
from trainkit.kernels.dispatch import Op
from trainkit.records import Integers
from trainkit.specs.rope import RopeConfig


def positions_within(lengths: Integers, device: torch.device) -> Tensor:
    """Each token's position in its sequence: [2, 3] -> [0, 1, 0, 1, 2]."""
    starts = np.cumsum(lengths) - lengths
    return to_device(np.arange(lengths.sum()) - np.repeat(starts, lengths), device)


def sinusoids(positions: Tensor, width: int, encoding: str) -> Tensor:
    """[tokens] -> [tokens, width], in fp32. `encoding` is a sinusoidal `position_encoding_type`."""
    half = width // 2
    # The concatenated form spreads its wavelengths so that the last is exactly 10,000 x 2 pi.
    steps = max(half - 1, 1) if encoding == "SinusoidalConcat" else half
    frequencies = torch.exp(torch.arange(half, device=positions.device) * (-math.log(10000.0) / steps))
    angles = positions[:, None] * frequencies
    dimension = 2 if encoding == "SinusoidalInterleaved" else 1
    return torch.stack([angles.sin(), angles.cos()], dim=dimension).flatten(1)


@dataclass(frozen=True)
class RoPE:
    """Rotary encoding for some tokens. cosines, sines: [tokens, 1, rotary width / 2].

    `query_scales`, if any, are [tokens, 1, 1].
    """

    cosines: Tensor
    sines: Tensor
    interleaved: bool
    query_scales: Tensor | None = None

    @classmethod
    def at(cls, positions: Tensor, lengths: Integers, rope: RopeConfig, width: int) -> "RoPE":
        """positions: [tokens]. lengths: [tokens], of each one's full sequence. `width` channels rotate."""
        device, original = positions.device, rope.original_max_position_embeddings
        frequencies, scales = rope_frequencies(rope, width, device), None
        if rope.scaling_type == "longrope":
            # Each sequence picks its table by its own length, so that no other in the batch changes it.
            tables = to_device(np.array([rope.short_factor, rope.long_factor], np.float32), device)
            frequencies = (frequencies / tables)[
                to_device((lengths > original).astype(np.int64), device), None
            ]
        if rope.query_scaling_beta:
            scales = 1 + rope.query_scaling_beta * (positions // original).log1p()[:, None, None]
        angles = positions[:, None, None] * frequencies
        return cls(
            angles.cos() * rope.amplitude, angles.sin() * rope.amplitude, rope.rotary_interleave, scales
        )

    def __call__(self, heads: Tensor) -> Tensor:
        """[tokens, heads, head width] -> the same."""
        if torch.is_grad_enabled() or self.interleaved or not _is_whole_on_cpu(heads, self.cosines):
            return apply_rope(heads, self.cosines, self.sines, self.interleaved)
        # The same bits in half as many calls, each of which decoding on the CPU notices.
        halves, (cosines, sines) = torch.unflatten(heads, 2, (2, -1)), self._by_half
        return halves.flip(2).mul_(sines).add_(halves * cosines).flatten(2)

    @cached_property
    def _by_half(self) -> tuple[Tensor, Tensor]:
        """The factors of each half and of the other: [tokens, 1, 1 and 2, rotary width / 2]."""
        return self.cosines[:, :, None], torch.stack([-self.sines, self.sines], dim=2)


def _is_whole_on_cpu(heads: Tensor, cosines: Tensor) -> bool:
    return heads.is_cpu and heads.dtype == cosines.dtype and heads.shape[-1] == 2 * cosines.shape[-1]


@Op
def apply_rope(heads: Tensor, cosines: Tensor, sines: Tensor, interleaved: bool) -> Tensor:
    """heads: [tokens, heads, head width]. Channels beyond the rotary width pass through."""
    return _rotate(heads, cosines, sines, interleaved=interleaved)


@apply_rope.register(None, when=lambda *_: True)
def _lean_rope(heads: Tensor, cosines: Tensor, sines: Tensor, interleaved: bool) -> Tensor:
    return (_Rotation.apply if torch.is_grad_enabled() else rotated)(heads, cosines, sines, interleaved)


@Op
def rotated(heads: Tensor, cosines: Tensor, sines: Tensor, interleaved: bool) -> Tensor:
    """`apply_rope`, for use where no gradient is recorded."""
    if not (interleaved and heads.is_cpu and heads.shape[-1] == 2 * cosines.shape[-1]):
        return _rotate(heads, cosines, sines, interleaved=interleaved)
    # Neighbouring channels are a complex number, and one product replaces seven passes over strided halves.
    wide = heads.to(torch.promote_types(heads.dtype, cosines.dtype)).contiguous()
    pairs = torch.view_as_complex(wide.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(cosines, sines)).flatten(-2).to(heads.dtype)


@fusable
def _rotate(heads: Tensor, cosines: Tensor, sines: Tensor, *, interleaved: bool) -> Tensor:
    width = 2 * cosines.shape[-1]
    rotary = heads[..., :width]
    first, second = (rotary[..., 0::2], rotary[..., 1::2]) if interleaved else rotary.chunk(2, -1)
    pair = (first * cosines).sub_(second * sines), (first * sines).add_(second * cosines)
    turned = (torch.stack(pair, dim=-1).flatten(-2) if interleaved else torch.cat(pair, -1)).to(heads.dtype)
    return turned if width == heads.shape[-1] else torch.cat([turned, heads[..., width:]], dim=-1)


class _Rotation(torch.autograd.Function):
    """A rotation's gradient is the rotation the other way, so no input is saved."""

    @staticmethod
    def forward(context: Any, heads: Tensor, cosines: Tensor, sines: Tensor, interleaved: bool) -> Tensor:
        context.rotation = cosines, sines, interleaved
        return rotated(heads, cosines, sines, interleaved)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        cosines, sines, interleaved = context.rotation
        return rotated(gradient, cosines, -sines, interleaved), None, None, None


def rope_frequencies(rope: RopeConfig, width: int, device: torch.device) -> Tensor:
    """[width / 2]. LongRoPE's are those before either of its tables divides them."""
    frequencies = rope.rotary_theta ** (-torch.arange(0, width, 2, device=device) / width)
    if rope.scaling_type in (None, "longrope"):
        return frequencies
    stretched = frequencies / rope.scaling_factor
    if rope.scaling_type == "linear":
        return stretched
    if rope.scaling_type == "yarn":
        return torch.lerp(frequencies, stretched, _yarn_ramp(rope, width, device))
    turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
    kept_share = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    return torch.lerp(stretched, frequencies, kept_share.clamp(0, 1))


def _yarn_ramp(rope: RopeConfig, width: int, device: torch.device) -> Tensor:
    """How far each pair of channels is stretched, from 0 to 1. The ramp starts and ends on whole pairs."""

    def pair_that_makes(turns: float) -> float:
        wavelength = rope.original_max_position_embeddings / turns
        return width / 2 * math.log(wavelength / (2 * math.pi), rope.rotary_theta)

    fast, slow = rope.yarn_turns
    # Hugging Face models were trained with the end held to the count of channels, not of pairs.
    start, end = max(math.floor(pair_that_makes(fast)), 0), min(math.ceil(pair_that_makes(slow)), width - 1)
    return ((torch.arange(width // 2, device=device) - start) / (end - start or 1e-3)).clamp(0, 1)
