"""KV cache for incremental decoding.

A layer's first call, the prefill, gets full sequences. Each later call gets one token for each row, where a
row is one hypothesis of one request, and the rows of a request are neighbours. Each request has its slots to
itself, and its hypotheses attend to them together, as so many queries. Only the samples of one prompt share
slots: those of the prefill.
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

    def fork(self, owners: Integers) -> None:
        """Right after a prefill: request i becomes one more that has the prompt of request owners[i]."""
        for each in (*self.self_attention.values(), *filter(None, [self.cross_attention])):
            each.fork(owners)

    def merge(self, other: "KVCache") -> None:
        """Appends the other's requests, at the cost of one copy of both caches."""
        for window, each in self.self_attention.items():
            each.merge(other.self_attention[window])
        if self.cross_attention and other.cross_attention:
            self.cross_attention.merge(other.cross_attention)


class _SharedPrompts:
    """The keys and values of prompts that several requests have, each held and read once.

    `layers` has each layer's, both [prompts, key heads, slots, width]. `owners`, [requests], are indices of
    prompts.
    """

    def __init__(self, layers: dict[int, list[Tensor]], owners: Integers) -> None:
        self.layers = layers
        self._prompts, _, self.slots, _ = (keys := next(iter(layers.values()))[0]).shape
        self._device = keys.device
        self._seat(owners)

    def select(self, requests: Integers) -> None:
        needed, owners = np.unique(self._owners[requests], return_inverse=True)
        if 2 * len(needed) > self._prompts:
            self._seat(self._owners[requests])
            return
        self._prompts, kept = len(needed), to_device(needed, self._device)
        for stored in self.layers.values():
            stored[:] = [each[kept] for each in stored]
        self._seat(owners)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """[requests, key heads, queries, n] @ [prompts, key heads, n, m], each with its own prompt's."""
        seated = left[self._seats].transpose(1, 2)
        products = (seated.flatten(2, 3) @ right).unflatten(2, seated.shape[2:4])
        return products[self._places[0], :, self._places[1]]

    def copies(self, layer: int) -> list[Tensor]:
        """The layer's keys and values for each request."""
        return [each[self._places[0]] for each in self.layers[layer]]

    def _seat(self, owners: Integers) -> None:
        """Each prompt gets as many seats as the fullest needs. Request 0 stands in for an empty one."""
        order, numbers = np.argsort(owners, kind="stable"), np.empty_like(owners)
        numbers[order] = np.arange(len(owners)) - np.searchsorted(owners[order], owners[order])
        seats = np.zeros((self._prompts, numbers.max() + 1), np.int64)
        seats[owners, numbers] = np.arange(len(owners))
        self._owners, self._seats = owners, to_device(seats, self._device)
        self._places = to_device(owners, self._device), to_device(numbers, self._device)


class _AttentionCache:
    """`_layers` holds each layer's keys and values, both [requests, key heads, slots, width].

    `_mask` is [requests, hypotheses or 1, slots in use]: 0 where a hypothesis sees a slot, else -inf.
    `_bias` is that mask as the fused kernel takes it, which a step's first layer makes for all.
    `_starts`, [requests], has the first slot that each request still needs.
    With `_shared`, these count its slots too, and `_layers` has only the later ones.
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
        self._shared: _SharedPrompts | None = None

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
        if layer in self._layers:
            return self._decode(layer, query, key, value)
        self._layers[layer] = [each[self._tokens].transpose(1, 2).contiguous() for each in (key, value)]
        return self._prefill(layer, query, key, value, dropout)

    def fork(self, owners: Integers) -> None:
        """Shares the slots, unless that would leave most seats empty. A request has one row."""
        self._set_mask(self._mask[to_device(owners, self._mask.device)])
        if not self._may_share or len(self._starts) * np.bincount(owners).max() > 2 * len(owners):
            self._select_stored(owners)
            return
        self._shared, self._starts = _SharedPrompts(self._layers, owners), self._starts[owners]
        self._layers = {
            layer: [each.new_empty(len(owners), each.shape[1], 0, each.shape[3]) for each in stored]
            for layer, stored in self._layers.items()
        }

    @property
    def _may_share(self) -> bool:
        return True

    @property
    def _own_slots(self) -> int:
        """The slots in use in `_layers`."""
        return self._mask.shape[2] - (self._shared.slots if self._shared else 0)

    def _decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._layers[layer]
        return self._attend(layer, query, keys, values, self._mask)

    def _attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """query: [rows, heads, width]. The rest are as they are held here. Returns query's shape."""
        (requests, key_heads, _, width), (rows, heads, _), slots = keys.shape, query.shape, mask.shape[2]
        is_fp32_cpu = query.is_cpu and query.dtype == torch.float32
        if rows == 1 and is_fp32_cpu and not (self._shared or self._softcap):
            # For one row the time is that of the calls.
            grouped = query.reshape(1, key_heads, -1, width)
            return functional.scaled_dot_product_attention(grouped, keys, values, mask[None]).reshape(
                query.shape
            )
        by_request = query.unflatten(0, (requests, -1)).transpose(1, 2)
        # Heads that share keys count as so many more queries. With `enable_gqa` and a mask, CUDA would take
        # its unfused kernel, and copy the entire cache for each head.
        grouped = by_request.reshape(requests, key_heads, -1, width)
        if (shared := self._shared) or self._softcap:
            scaled = grouped * width**-0.5
            scores = scaled @ keys.mT
            if shared:
                scores = torch.cat([shared.product(scaled, shared.layers[layer][0].mT), scores], dim=3)
            scores = scores.to(at_least_fp32(query.dtype))
            scores = softcapped(scores, self._softcap) if self._softcap else scores
            weights = (scores.view(requests, heads, -1, slots) + mask[:, None]).softmax(3)
            weights = weights.view_as(scores).to(values.dtype)
            attended = weights[..., slots - values.shape[2] :] @ values
            if shared:
                attended += shared.product(weights[..., : shared.slots], shared.layers[layer][1])
        elif is_fp32_cpu:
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
        grows, used = len(requests) > len(self._starts), self._own_slots
        if self._shared:
            self._shared.select(requests)
        changed = np.flatnonzero(grows | (requests != np.arange(len(requests))))
        targets, sources = (to_device(each, self._mask.device) for each in (changed, requests[changed]))
        for stored in self._layers.values():
            for index, each in enumerate(stored):
                if not grows:
                    each[targets, :, :used] = each[sources, :, :used]
                stored[index] = each[sources] if grows else each[: len(requests)]
        self._starts = self._starts[requests]

    def _stop_sharing(self) -> None:
        if shared := self._shared:
            for layer, stored in self._layers.items():
                stored[:] = [
                    torch.cat(pair, dim=2) for pair in zip(shared.copies(layer), stored, strict=True)
                ]
            self._shared = None

    def _merge_stored(self, other: Self, spare: int) -> None:
        """Aligns both at their last slots. Slots that no request needs go, so a batch can run for ever."""
        self._stop_sharing()
        other._stop_sharing()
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

    def fork(self, owners: Integers) -> None:
        super().fork(owners)
        self._prompt_lengths = self._prompt_lengths[owners]
        self._output_lengths = self._output_lengths[owners]

    @property
    def _may_share(self) -> bool:
        """A sliding window that has left the prompt behind would still read it."""
        return not self._window

    def _decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (requests, hypotheses, _), used, stored = self._mask.shape, self._own_slots, self._layers[layer]
        for each, new in zip(stored, (key, value), strict=True):
            if hypotheses == 1:
                each.select(2, used - 1).copy_(new)
            else:
                each[:, :, used - hypotheses : used] = new.unflatten(0, (requests, -1)).transpose(1, 2)
        start = self._window_start
        keys, values = stored[0].narrow(2, start, used - start), stored[1].narrow(2, start, used - start)
        return self._attend(layer, query, keys, values, self._mask[:, :, start:] if start else self._mask)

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
        (requests, hypotheses, _), used = self._mask.shape, self._own_slots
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
