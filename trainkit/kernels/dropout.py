"""Dropout whose masks are a function of where they are used, so that no generator has state to save."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.kernels.compile import fusable_masking
from trainkit.kernels.device import to_device
from trainkit.kernels.hashed_mask import hashed_mask
from trainkit.kernels.padded_groups import group_by_length
from trainkit.records import BatchSlice, Integers, TokenKind, token_counts
from trainkit.seeds import derive_seed

_LEVELS = 2**16
# These compute one mask. Elsewhere torch's generator is one kernel, where the hash would be a dozen.
_HASHING_DEVICES = ("cpu", "webgpu")
# A generator gives other numbers for another count, so it always draws the same blocks.
_BLOCK = 2**24
# Rows that lie closer than this many decisions are read together.
_GAP = 2**18
# The masks of attention's padded groups start this far apart in one stream.
_GROUP_SPACING = 2**40


@dataclass(frozen=True)
class MaskStream:
    """The `size` random decisions of one mask. Any slice of them can be read alone.

    They are those from `origin` on, of the stream that `path` seeds. The rate is rounded to a multiple of
    1/65,536.
    """

    path: tuple[int | str, ...]
    rate: float
    size: int
    device: torch.device
    origin: int = 0

    @property
    def seed(self) -> int:
        return derive_seed(*self.path)

    @property
    def scale(self) -> float:
        """The factor on the values that are kept."""
        return _LEVELS / (_LEVELS - self.dropped_levels)

    @property
    def dropped_levels(self) -> int:
        return min(round(self.rate * _LEVELS), _LEVELS - 1)

    def read(self, start: int, stop: int) -> Tensor:
        """[stop - start] bytes: 1 to keep, and 0 to drop."""
        if self.device.type in _HASHING_DEVICES:
            keep = torch.empty(stop - start, dtype=torch.uint8, device=self.device)
            return hashed_mask(keep, self.seed, self.origin + start, self.dropped_levels)
        firsts = range(start - start % _BLOCK, max(stop, start + 1), _BLOCK)
        return _joined([self._block(first)[max(0, start - first) : stop - first] for first in firsts])

    def rows(self, numbers: Integers, shape: tuple[int, ...]) -> Tensor:
        """[len(numbers), *shape], where the stream is rows of that shape. `numbers` ascend."""
        width, parts = math.prod(shape), []
        for run in np.split(numbers, np.flatnonzero((np.diff(numbers) - 1) * width > _GAP) + 1):
            covered = self.read(int(run[0]) * width, int(run[-1] + 1) * width).view(-1, *shape)
            if len(covered) > len(run):
                covered = covered.index_select(0, to_device(run - run[0], self.device))
            parts.append(covered)
        return _joined(parts)

    def _block(self, first: int) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(derive_seed(*self.path, self.origin + first))
        uniform = torch.rand(min(_BLOCK, self.size - first), generator=generator, device=self.device)
        return (uniform >= self.dropped_levels / _LEVELS).view(torch.uint8)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


@dataclass(frozen=True)
class Mask:
    """`keep` holds bytes of 0 and 1, and kept values are multiplied by `scale`. The default drops nothing."""

    keep: Tensor | None = None
    scale: float = 1.0

    def applied_to(self, values: Tensor) -> Tensor:
        return values if self.keep is None else _Dropped.apply(values, self.keep, self.scale)


@dataclass(frozen=True)
class Dropout:
    """The rates of one micro-batch, and the path of names that seeds its masks. The default drops nothing.

    A pass that computes only a `part` of the micro-batch gets that part of the full masks. `tokens` then says
    what a tensor's rows are, and `keys` what attention's queries attend to. A filler's tokens add nothing
    to the experts' loads.
    """

    rate: float = 0.0
    attention_rate: float = 0.0
    path: tuple[int | str, ...] = ()
    part: BatchSlice | None = None
    tokens: TokenKind = "target"
    keys: TokenKind = "target"
    activation_rate: float | None = None
    is_filler: bool = False
    embedding_rate: float | None = None

    @property
    def tensor_rank(self) -> int:
        return 0

    @property
    def drops(self) -> bool:
        return bool(self.rate or self.attention_rate or self.activation_rate or self.embedding_rate)

    def at(self, *place: int | str, **changes: Any) -> "Dropout":
        if not (self.path or self.drops):
            return self  # Decoding comes here thrice in each block, and `replace` is slow.
        return replace(self, path=(*self.path, *place), **changes)

    def in_stack(self, name: str) -> "Dropout":
        kind = "source" if name == "encoder" else "target"
        return self.at(name, tokens=kind, keys=kind)

    def on_activations(self) -> "Dropout":
        return self if self.activation_rate is None else replace(self, rate=self.activation_rate)

    def on_embeddings(self) -> "Dropout":
        return self if self.embedding_rate is None else replace(self, rate=self.embedding_rate)

    def mask(self, like: Tensor, site: str) -> Mask:
        """like: [tokens, width]"""
        if not self.rate:
            return Mask()
        local, total = self.part.tokens(self.tokens) if self.part else (slice(0, len(like)), len(like))
        width = math.prod(like.shape[1:])
        stream = MaskStream((*self.path, site), self.rate, total * width, like.device)
        return Mask(stream.read(local.start * width, local.stop * width).view(like.shape), stream.scale)

    def __call__(self, values: Tensor, site: str) -> Tensor:
        return self.mask(values, site).applied_to(values)

    def added(self, residual: Tensor, values: Tensor) -> Tensor:
        """residual + self(values), in one pass. Both are [tokens, hidden]."""
        mask = self.mask(values, "output")
        if mask.keep is None:
            return residual + values
        return _DroppedSum.apply(residual, values, mask.keep, mask.scale)

    def on_attention(self, weights: Tensor, group: int = 0) -> Tensor:
        if not self.attention_rate:
            return weights
        stream = self.attention_stream(weights.numel(), weights.device, group)
        return _Dropped.apply(weights, stream.read(0, stream.size).view(weights.shape), stream.scale)

    def on_padded_group(self, weights: Tensor, number: int, sequences: Integers) -> Tensor:
        """weights: [rows, heads, query slots, key slots], of a pass's padded group with those `sequences`."""
        if self.part is None or not self.attention_rate:
            return self.on_attention(weights, number)
        # The full micro-batch is grouped differently, and each sequence takes its mask from its group there.
        queries, keys = (token_counts(self.part.full, each) for each in (self.tokens, self.keys))
        keep, heads = torch.zeros_like(weights, dtype=torch.uint8), weights.shape[1]
        for full_number, members in enumerate(group_by_length(queries, keys)):
            shape = heads, int(queries[members].max()), int(keys[members].max())
            size = len(members) * math.prod(shape)
            stream = self.attention_stream(size, weights.device, full_number)
            shared = np.flatnonzero(np.isin(members, sequences + self.part.start))
            if len(shared):
                # Both are in the order of size, so the rows that they share are neighbours in `keep`.
                first = int(np.flatnonzero(sequences + self.part.start == members[shared[0]])[0])
                height, width = min(shape[1], keep.shape[2]), min(shape[2], keep.shape[3])
                rows = stream.rows(shared, shape)[:, :, :height, :width]
                keep[first : first + len(shared), :, :height, :width] = rows
        return _Dropped.apply(weights, keep, stream.scale)

    def attention_layout(self, queries: Integers, keys: Integers, heads: int) -> Integers:
        """Where `on_padded_group` finds the masks of a pass's sequences, which have those lengths.

        Returns [3, sequences]: each one's first position in the stream, and its query slots and key slots.
        """
        own = slice(self.part.start, self.part.start + len(queries)) if self.part else slice(None)
        if self.part:
            queries, keys = (token_counts(self.part.full, each) for each in (self.tokens, self.keys))
        layout = np.empty((3, len(queries)), np.int64)
        for number, members in enumerate(group_by_length(queries, keys)):
            height, width = int(queries[members].max()), int(keys[members].max())
            layout[0, members] = number * _GROUP_SPACING + np.arange(len(members)) * heads * height * width
            layout[1:, members] = [[height], [width]]
        return layout[:, own]

    def attention_stream(self, size: int, device: torch.device, group: int = 0) -> MaskStream:
        return MaskStream((*self.path, "weights"), self.attention_rate, size, device, group * _GROUP_SPACING)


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
    """Saves one byte per element for the backward pass."""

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
