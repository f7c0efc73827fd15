"""KV cache for incremental decoding.

A layer's first call, the prefill, gets full sequences. Each later call gets one token for each row, where a
row is one hypothesis of one request, and the rows of a request are neighbours. Each request has its slots to
itself, and its hypotheses attend to them together, as so many queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainkit.kernels.attention import Attend, softcapped
from trainkit.kernels.device import at_least_fp32, to_device
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.padded_groups import padded_indices
from trainkit.records import Booleans, Integers

_SPARE_TOKENS = 16
# CUDA's memory-efficient kernel copies a mask whose rows do not start at multiples of this.
_MASK_ALIGNMENT = 16


@dataclass
class KVCache:
    """The keys and values of some requests that have equally many rows. Nothing here waits for the device.

    `self_attention` has a cache for each sliding window, which serves the layers with that window.
    """

    device: torch.device
    self_attention: "dict[int, SelfAttentionCache]"
    cross_attention: "CrossAttentionCache | None" = None

    def advance(self) -> Integers:
        """Makes room for one more token in each row, and returns those tokens' positions: [rows]."""
        positions = [each.advance() for each in self.self_attention.values()]
        return positions[0]

    def select(self, parents: Integers, requests: Integers | None) -> None:
        """Row i becomes row parents[i], and request i becomes requests[i]. With None, all requests stay."""
        for each in self.self_attention.values():
            each.select(parents, requests)
        if self.cross_attention and requests is not None:
            self.cross_attention.select(requests)

    def merge(self, other: "KVCache") -> None:
        """Appends the other's requests, at the cost of one copy of both caches."""
        for window, each in self.self_attention.items():
            each.merge(other.self_attention[window])
        if self.cross_attention and other.cross_attention:
            self.cross_attention.merge(other.cross_attention)


class _AttentionCache:
    """`_layers` holds each layer's keys and values, both [requests, key heads, slots, width].

    `_mask` is [requests, hypotheses or 1, slots in use]: 0 where a hypothesis sees a slot, else -inf.
    `_bias` is that mask as the fused kernel takes it, which a step's first layer makes for all.
    `_starts`, [requests], has the first slot that each request still needs.
    """

    def __init__(
        self,
        prefill: Attend,
        tokens: Integers,
        is_real: Booleans,
        softcap: float | None,
        device: torch.device,
    ) -> None:
        """tokens, is_real: [requests, slots]. They say which token of the prefill each slot holds."""
        self._prefill = prefill
        self._softcap = softcap
        self._tokens = to_device(tokens, device)
        self._starts = is_real.argmax(1)
        self._mask = torch.where(to_device(is_real, device), 0.0, -torch.inf)[:, None]
        self._bias: Tensor | None = None
        self._layers: dict[int, list[Tensor]] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
        if layer in self._layers:
            return self._decode(self._layers[layer], query, key, value)
        self._layers[layer] = [each[self._tokens].transpose(1, 2).contiguous() for each in (key, value)]
        return self._prefill(layer, query, key, value, dropout)

    def _decode(self, stored: list[Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = stored
        return self._attend(query, keys, values, self._mask)

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """query: [rows, heads, width]. The rest are as they are held here. Returns query's shape."""
        (requests, key_heads, slots, width), heads = keys.shape, query.shape[1]
        by_request = query.unflatten(0, (requests, -1)).transpose(1, 2)
        # Heads that share keys count as so many more queries. With `enable_gqa` and a mask, CUDA would take
        # its unfused kernel, and copy the entire cache for each head.
        grouped = by_request.reshape(requests, key_heads, -1, width)
        if self._softcap:
            scores = softcapped(
                (grouped * width**-0.5 @ keys.mT).to(at_least_fp32(query.dtype)), self._softcap
            )
            weights = (scores.view(requests, heads, -1, slots) + mask[:, None]).softmax(3)
            attended = weights.view_as(scores).to(values.dtype) @ values
        elif query.is_cpu and query.dtype == torch.float32:
            # For so few queries, two batched matmuls take half the time of the CPU's fused kernel.
            scores = grouped @ keys.transpose(2, 3)
            weights = torch.add(mask[:, None], scores.view(requests, heads, -1, slots), alpha=width**-0.5)
            attended = weights.softmax(3).view_as(scores) @ values
        else:
            if self._bias is None:
                self._bias = _as_bias(mask, heads // key_heads, query.dtype)
            attended = functional.scaled_dot_product_attention(grouped, keys, values, self._bias)
        return attended.reshape(by_request.shape).transpose(1, 2).flatten(0, 1)

    def _set_mask(self, mask: Tensor) -> None:
        self._mask, self._bias = mask, None

    def _select_stored(self, requests: Integers) -> None:
        """Request i becomes requests[i]. Unless there are more now, only those that move are copied."""
        grows, used = len(requests) > len(self._starts), self._mask.shape[2]
        changed = np.flatnonzero(grows | (requests != np.arange(len(requests))))
        targets, sources = (to_device(each, self._mask.device) for each in (changed, requests[changed]))
        for stored in self._layers.values():
            for index, each in enumerate(stored):
                if not grows:
                    each[targets, :, :used] = each[sources, :, :used]
                stored[index] = each[sources] if grows else each[: len(requests)]
        self._starts = self._starts[requests]

    def _merge_stored(self, other: Self, spare: int) -> None:
        """Aligns both at their last slots. Slots that no request needs go, so a batch can run for ever."""
        used = self._mask.shape[2], other._mask.shape[2]
        spans = np.concatenate([used[0] - self._starts, used[1] - other._starts])
        slots = int(spans.max())

        def join(first: Tensor, second: Tensor, fill: float, spare: int) -> Tensor:
            joined = first.new_full((len(spans), first.shape[1], slots + spare, *first.shape[3:]), fill)
            halves = joined.split([len(first), len(second)])
            for rows, part, end in zip(halves, (first, second), used, strict=True):
                rows[:, :, max(slots - end, 0) : slots] = part[:, :, max(end - slots, 0) : end]
            return joined

        for layer, stored in self._layers.items():
            stored[:] = [join(*pair, 0, spare) for pair in zip(stored, other._layers[layer], strict=True)]
        self._set_mask(join(self._mask, other._mask, -torch.inf, 0))
        self._starts = slots - spans


class CrossAttentionCache(_AttentionCache):
    """The sources' keys and values, which never grow."""

    def __init__(
        self, prefill: Attend, lengths: Integers, softcap: float | None, device: torch.device
    ) -> None:
        super().__init__(prefill, *padded_indices(lengths, np.arange(len(lengths))), softcap, device)

    def select(self, requests: Integers) -> None:
        self._select_stored(requests)
        self._set_mask(self._mask[to_device(requests, self._mask.device)])

    def merge(self, other: Self) -> None:
        self._merge_stored(other, spare=0)


class SelfAttentionCache(_AttentionCache):
    """Each hypothesis writes its newest token into a fresh slot of its request, and sees its ancestors'.

    So reordering a beam moves only the mask, and a shared prefix is held once. Requests are padded on the
    left, whenever they joined, so a step writes one slice, and a sliding window reads one.
    """

    def __init__(
        self,
        prefill: Attend,
        prompts: Integers,
        outputs: Integers,
        hypotheses: int,
        window: int,
        softcap: float | None,
        device: torch.device,
    ) -> None:
        """prompts, outputs: [requests], their lengths. The prefill has both, for each hypothesis in turn."""
        lengths, spans = (prompts + outputs)[:, None], (prompts + hypotheses * outputs)[:, None]
        slots = np.arange(spans.max()) - (spans.max() - spans)
        past_prompt = slots - prompts[:, None]
        steps, owners = np.divmod(past_prompt.clip(0), hypotheses)
        places = slots.clip(0, prompts[:, None]) + steps
        tokens = (hypotheses * (lengths.cumsum(0) - lengths) + owners * lengths) + places
        super().__init__(prefill, tokens, slots >= 0, softcap, device)
        if hypotheses > 1:
            is_another_s = (past_prompt >= 0)[:, None] & (owners[:, None] != np.arange(hypotheses)[:, None])
            self._set_mask(torch.where(to_device(is_another_s, device), -torch.inf, self._mask))
        self._window = window
        self._window_start = 0
        self._prompt_lengths = prompts
        self._output_lengths = outputs.copy()

    def _decode(self, stored: list[Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        requests, hypotheses, used = self._mask.shape
        for each, new in zip(stored, (key, value), strict=True):
            each[:, :, used - hypotheses : used] = new.unflatten(0, (requests, -1)).transpose(1, 2)
        keys, values = (each[:, :, self._window_start : used] for each in stored)
        return self._attend(query, keys, values, self._mask[:, :, self._window_start :])

    def select(self, parents: Integers, requests: Integers | None) -> None:
        if requests is not None:
            self._select_stored(requests)
            self._prompt_lengths = self._prompt_lengths[requests]
            self._output_lengths = self._output_lengths[requests]
        rows = self._mask.flatten(0, 1)[to_device(parents, self._mask.device)]
        self._set_mask(rows.unflatten(0, (len(self._starts), -1)))

    def merge(self, other: Self) -> None:
        self._merge_stored(other, spare=_SPARE_TOKENS * self._mask.shape[1])
        self._prompt_lengths = np.concatenate([self._prompt_lengths, other._prompt_lengths])
        self._output_lengths = np.concatenate([self._output_lengths, other._output_lengths])

    def advance(self) -> Integers:
        """Makes room for one more token in each row, and returns those tokens' positions: [rows]."""
        requests, hypotheses, used = self._mask.shape
        if hypotheses == 1:
            self._set_mask(functional.pad(self._mask, (0, 1)))
        else:
            new_slots = self._mask.new_full((hypotheses, hypotheses), -torch.inf).fill_diagonal_(0)
            self._set_mask(torch.cat([self._mask, new_slots.expand(requests, -1, -1)], dim=2))
        self._reserve(used, hypotheses)
        self._output_lengths += 1
        if self._window:
            self._slide_window()
        return (self._prompt_lengths + self._output_lengths - 1).repeat(hypotheses)

    def _slide_window(self) -> None:
        _, hypotheses, used = self._mask.shape
        # A position of the prompt takes one slot, and a later one takes a slot for each hypothesis.
        spans = self._window + np.minimum(self._output_lengths, self._window) * (hypotheses - 1)
        starts = np.maximum(used - spans, 0)
        self._window_start, self._starts = int(starts.min()), np.maximum(self._starts, starts)
        if starts.max() > self._window_start:
            is_behind = np.arange(used) < starts[:, None, None]
            self._mask.masked_fill_(to_device(is_behind, self._mask.device), -torch.inf)

    def _reserve(self, used: int, more: int) -> None:
        for stored in self._layers.values():
            for index, old in enumerate(stored):
                requests, heads, slots, width = old.shape
                if slots < used + more:
                    slots = used + max(used // 2, _SPARE_TOKENS * more)
                    stored[index] = old.new_empty(requests, heads, slots, width)
                    stored[index][:, :, :used] = old[:, :, :used]


def attend_by_rows(caches: Sequence[Attend], rows: Sequence[int]) -> Attend:
    """Lets several caches share a decoding step: each in turn serves its number of `rows`."""
    if len(caches) == 1:
        return caches[0]
    parts = [slice(*bounds) for bounds in pairwise(accumulate(rows, initial=0))]

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
        pairs = zip(caches, parts, strict=True)
        return torch.cat([cache(layer, query[at], key[at], value[at], dropout) for cache, at in pairs])

    return attend


def _as_bias(mask: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    """[requests, hypotheses or 1, slots] -> [requests, 1, group x hypotheses or 1, slots]"""
    requests, hypotheses, slots = mask.shape
    copies = group if hypotheses > 1 else 1
    bias = mask.new_zeros(requests, copies, hypotheses, slots + -slots % _MASK_ALIGNMENT, dtype=dtype)
    bias[..., :slots] = mask[:, None]
    return bias.flatten(1, 2)[:, None, :, :slots]
