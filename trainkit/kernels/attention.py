"""Attention over flat activations: the only code that knows where sequences begin and end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainkit.kernels.device import to_device
from trainkit.kernels.dispatch import Op
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.padded_groups import PaddedGroups, group_by_length
from trainkit.records import Booleans, Integers

# The CPU's kernel skips masked keys only in blocks of 512, so causal groups of these lengths go in bands.
_BANDED_SLOTS = range(256, 2049)
_BAND_SLOTS = 128
# The CPU's softmax is five times slower on rows that do not fill a vector register.
_VECTOR_SLOTS = 16
# cuDNN's attention builds a graph for each shape, and ours change with each batch.
WITHOUT_CUDNN = [
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.OVERRIDEABLE,
    SDPBackend.MATH,
]


class Attend(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
        """query: [queries, heads, width]. key, value: [keys, key heads, width]. Returns query's shape."""


@dataclass(frozen=True)
class AttendByWindow:
    """Self-attention in a stack whose layers have different `windows`. Those that agree share an `Attend`."""

    attends: Mapping[int, Attend]
    windows: Sequence[int]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
        return self.of(layer)(layer, query, key, value, dropout)

    def of(self, layer: int) -> Attend:
        return self.attends[self.windows[layer]]


def by_window(attends: Mapping[int, Attend], windows: Sequence[int]) -> Attend:
    return attends[windows[0]] if len(attends) == 1 else AttendByWindow(attends, windows)


def softcapped(scores: Tensor, cap: float) -> Tensor:
    return (scores / cap).tanh() * cap


class PackedAttention:
    """Attention within each sequence of a micro-batch. One instance serves all layers with that `window`."""

    def __init__(
        self,
        query_lengths: Integers,
        key_lengths: Integers,
        device: torch.device,
        *,
        causal: bool = False,
        window: int = 0,
        softcap: float | None = None,
        allow_fused: bool = True,
    ) -> None:
        self.query_lengths = query_lengths.astype(np.int64)
        self.key_lengths = key_lengths.astype(np.int64)
        self._device = device
        self.causal = causal
        self.window = window
        self.softcap = softcap
        self.allow_fused = allow_fused
        self._causal_biases: dict[torch.dtype, Tensor] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
        return packed_attention(query, key, value, self, dropout)

    def padded(self, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
        """Attends within each padded group of sequences."""
        # A fused kernel cannot take our dropout masks, nor cap its scores.
        is_unfused = bool(dropout.attention_rate or self.softcap)
        queries, keys = self._groups
        groups = zip(
            queries.pad(query, by_head=is_unfused),
            keys.pad(key, by_head=is_unfused),
            keys.pad(value, by_head=is_unfused),
            self._masks,
            strict=True,
        )
        outputs = [
            self._unfused(*each, dropout, number) if is_unfused else self._sdpa(*each)
            for number, each in enumerate(groups)
        ]
        return queries.unpad(outputs, by_head=is_unfused)

    def entropy(self, query: Tensor, key: Tensor) -> Tensor:
        """-sum a ln a over each query's weights, as [queries, heads]. It holds all of a group's weights."""
        queries, keys = self._groups
        groups = zip(queries.pad(query, by_head=True), keys.pad(key, by_head=True), self._masks, strict=True)
        entropies = [torch.special.entr(self._weights(*each)).sum(-1, keepdim=True) for each in groups]
        return queries.unpad(entropies, by_head=True)[..., 0]

    def weights_by_sequence(self, query: Tensor, key: Tensor) -> list[Tensor]:
        """Of attention without a window: each sequence's, as [heads, its queries, its keys]."""
        queries = query.transpose(0, 1)[None].split(self.query_lengths.tolist(), 2)
        keys = key.transpose(0, 1)[None].split(self.key_lengths.tolist(), 2)
        return [self._weights(ours, theirs, None)[0] for ours, theirs in zip(queries, keys, strict=True)]

    def varlen(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        key, value = (_repeat_heads(each, query.shape[1]) for each in (key, value))
        longest = int(self.query_lengths.max()), int(self.key_lengths.max())
        # A window that hides nothing still selects flash attention. Without one torch may take cuDNN, which
        # builds a graph for each shape, and whose backward pass does not repeat.
        reach = self.window - 1 if self.window else max(longest)
        window = (reach, 0 if self.causal else reach)
        output = varlen_attn(query, key, value, *self._cu_seqlens, *longest, window_size=window)
        assert isinstance(output, Tensor)
        return output

    def _sdpa(self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
        """query, key, value: [rows, heads, slots, width]. Returns query's shape."""
        if query.is_cpu and query.itemsize < 4 and torch.is_grad_enabled():
            # The CPU kernel's backward pass is up to ten times slower in 16 bits.
            with torch.autocast("cpu", enabled=False):
                return self._sdpa(query.float(), key.float(), value.float(), visible).to(query.dtype)
        causal, shares_keys = self.causal and visible is None, query.shape[1] != key.shape[1]
        attend = functional.scaled_dot_product_attention
        if not query.is_cpu:
            # With shared keys, fp32 or a mask would fall to the kernel that keeps every score.
            key, value = (_repeat_heads(each, query.shape[1]) for each in (key, value))
            with sdpa_kernel(WITHOUT_CUDNN):
                return attend(query, key, value, visible, is_causal=causal)
        if not (causal and is_banded(query.device, query.shape[2])):
            return attend(query, key, value, visible, is_causal=causal, enable_gqa=shares_keys)
        bands, stop = [], 0
        for band in query.split(_BAND_SLOTS, dim=2):
            start, stop = stop, stop + band.shape[2]
            seen = key[:, :, :stop], value[:, :, :stop], self._causal_bias(query.dtype)[start:stop, :stop]
            bands.append(attend(band, *seen, enable_gqa=shares_keys).transpose(1, 2))
        return torch.cat(bands, dim=1).transpose(1, 2)

    def _unfused(
        self, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, dropout: Dropout, number: int
    ) -> Tensor:
        weights = self._weights(query, key, visible).to(value.dtype)
        weights = dropout.on_padded_group(weights, number, self._groups[0].sequences[number])
        return (_by_key_head(weights, value) @ value).view(query.shape)

    def _weights(self, query: Tensor, key: Tensor, visible: Tensor | None) -> Tensor:
        """query, key: [rows, heads, slots, width]. Returns [rows, heads, query slots, key slots]."""
        slots, scale = key.shape[2], query.shape[-1] ** -0.5
        # In fp16 the unscaled products could overflow. Otherwise scaling the scores is less work.
        query, scale = (query * scale, 1.0) if query.dtype == torch.float16 else (query, scale)
        scores = (_by_key_head(query, key) @ key.mT).view(*query.shape[:3], slots)
        if visible is None and self.causal:
            visible = torch.ones(slots, slots, dtype=torch.bool, device=self._device).tril()
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        if self.softcap:
            scores, scale = (scores * (scale / self.softcap)).tanh(), self.softcap
        if visible is None:
            scores = scores * scale
        else:
            scores = torch.where(visible, 0.0, -torch.inf).to(scores.dtype).add(scores, alpha=scale)
        if scores.is_cpu and slots < _VECTOR_SLOTS:
            scores = functional.pad(scores, (0, _VECTOR_SLOTS - slots), value=-torch.inf)
            return scores.softmax(-1)[..., :slots]
        return scores.softmax(-1)

    def _causal_bias(self, dtype: torch.dtype) -> Tensor:
        """The causal mask to add to scores, made once for all layers."""
        if dtype not in self._causal_biases:
            slots = min(int(self.query_lengths.max()), _BANDED_SLOTS[-1])
            self._causal_biases[dtype] = torch.full((slots, slots), -torch.inf, dtype=dtype).triu_(1)
        return self._causal_biases[dtype]

    @cached_property
    def _cu_seqlens(self) -> tuple[Tensor, Tensor]:
        queries, keys = (
            to_device(np.cumsum(np.append(0, each), dtype=np.int32), self._device)
            for each in (self.query_lengths, self.key_lengths)
        )
        return queries, keys

    @cached_property
    def _groups(self) -> tuple[PaddedGroups, PaddedGroups]:
        """The padded groups of the queries, and of the keys."""
        groups = group_by_length(self.query_lengths, self.key_lengths)
        queries = PaddedGroups(self.query_lengths, groups, self._device)
        are_alike = np.array_equal(self.query_lengths, self.key_lengths)
        return queries, queries if are_alike else PaddedGroups(self.key_lengths, groups, self._device)

    @cached_property
    def _masks(self) -> list[Tensor | None]:
        """For each group: [rows or 1, 1, query slots or 1, key slots], or None if `causal` is enough."""
        return [self._mask(*each) for each in zip(*(side.is_real for side in self._groups), strict=True)]

    def _mask(self, is_real_query: Booleans, is_real_key: Booleans) -> Tensor | None:
        # Under a causal mask no real query reaches the padding, which all comes after it.
        needs_none = self.causal or is_real_key.all()
        real = None if needs_none else to_device(is_real_key, self._device)[:, None, None, :]
        slots = is_real_key.shape[1]
        if not 0 < self.window < slots:
            return real
        places = torch.arange(slots, device=self._device)
        behind = (places[:, None] - places)[None, None]
        near = (behind < self.window) & (behind >= 0 if self.causal else -behind < self.window)
        if real is None:
            return near
        # A padding query must see something, or its softmax would put NaN into the gradients.
        return near & (real | to_device(~is_real_query, self._device)[:, None, :, None])


@Op
def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, sequences: PackedAttention, dropout: Dropout
) -> Tensor:
    """query: [queries, heads, width]. key, value: [keys, key heads, width]. Returns query's shape."""
    return sequences.padded(query, key, value, dropout)


def _fits_flash(
    query: Tensor, _key: Tensor, _value: Tensor, sequences: PackedAttention, dropout: Dropout
) -> bool:
    may_fuse = sequences.allow_fused and not (dropout.attention_rate or sequences.softcap)
    return may_fuse and has_fused_kernel(query.device, query.dtype, query.shape[-1])


@packed_attention.register("cuda", when=_fits_flash)
def _flash_attention(
    query: Tensor, key: Tensor, value: Tensor, sequences: PackedAttention, dropout: Dropout
) -> Tensor:
    return sequences.varlen(query, key, value)


def has_fused_kernel(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    if device.type != "cuda" or torch.version.hip or dtype not in (torch.float16, torch.bfloat16):
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0) and head_width % 8 == 0 and head_width <= 128


def always_fuses(device: torch.device) -> bool:
    """Whether its fused kernel takes any dtype, dropout, a soft cap and shared keys."""
    return device.type == "webgpu"


def is_banded(device: torch.device, slots: int) -> bool:
    """Whether a causal group of that length is computed in bands of queries."""
    return device.type == "cpu" and slots in _BANDED_SLOTS


def _repeat_heads(heads: Tensor, count: int) -> Tensor:
    return heads if heads.shape[1] == count else heads.repeat_interleave(count // heads.shape[1], dim=1)


def _by_key_head(values: Tensor, key: Tensor) -> Tensor:
    """[rows, heads, slots, n] -> [rows, key heads, the slots of all heads that share one, n]"""
    return values.reshape(*key.shape[:2], -1, values.shape[-1])
