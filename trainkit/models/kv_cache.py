"""KV cache for incremental decoding.

A layer's first call, the prefill, gets full sequences. Each later call gets one token for each row, where a
row is one hypothesis of one request, and the rows of a request are neighbours. Each request has its slots to
itself, and its hypotheses attend to them together, as so many queries. Only the samples of one prompt share
slots: those of the prefill.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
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

    `_seen`, on the host, is [requests, hypotheses or 1, slots in use]: whether a hypothesis sees a slot.
    With `_shared`, it has those slots first, and `_layers` has only the later ones.
    `_masks` are the forms of `_seen` on the device, which a step's first layer makes for all.
    """

    def __init__(
        self, prefill: Attend, tokens: Integers, seen: Booleans, softcap: float | None, device: torch.device
    ) -> None:
        """tokens: [requests, slots], the token of the prefill that each slot holds."""
        self._prefill = prefill
        self._softcap = softcap
        self._device = device
        self._tokens = to_device(tokens, device)
        self._seen = seen
        self._masks: dict[str, Tensor] = {}
        self._layers: dict[int, list[Tensor]] = {}
        self._shared: _SharedPrompts | None = None

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
        if layer in self._layers:
            return self._decode(layer, query, key, value)
        self._layers[layer] = [each[self._tokens].transpose(1, 2).contiguous() for each in (key, value)]
        return self._prefill(layer, query, key, value, dropout)

    def fork(self, owners: Integers) -> None:
        """Shares the slots, unless that would leave most seats empty. A request has one row."""
        if not self._may_share or len(self._seen) * np.bincount(owners).max() > 2 * len(owners):
            self._select_stored(owners)
            self._set_seen(self._seen[owners])
            return
        self._shared = _SharedPrompts(self._layers, owners)
        self._set_seen(self._seen[owners])
        self._layers = {
            layer: [each.new_empty(len(owners), each.shape[1], 0, each.shape[3]) for each in stored]
            for layer, stored in self._layers.items()
        }

    @property
    def _may_share(self) -> bool:
        return True

    @property
    def _shared_slots(self) -> int:
        return self._shared.slots if self._shared else 0

    @property
    def _own_slots(self) -> int:
        """The slots in use in `_layers`."""
        return self._seen.shape[2] - self._shared_slots

    @property
    def _mask(self) -> Tensor:
        """[requests, 1, hypotheses or 1, slots in use]: 0 where a hypothesis sees a slot, else -inf."""
        if (mask := self._masks.get("added")) is None:
            mask = self._masks["added"] = torch.where(
                to_device(self._seen[:, None], self._device), 0.0, -torch.inf
            )
        return mask

    def _decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (keys, values), used = self._layers[layer], self._own_slots
        return self._attend(layer, query, keys.narrow(2, 0, used), values.narrow(2, 0, used))

    def _attend(self, layer: int, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """query: [rows, heads, width]. The rest are as they are held here. Returns query's shape."""
        (requests, key_heads, _, width), (rows, heads, _) = keys.shape, query.shape
        mask, slots = self._mask, self._seen.shape[2]
        is_fp32_cpu = query.is_cpu and query.dtype == torch.float32
        if rows == 1 and is_fp32_cpu and not (self._shared or self._softcap):
            # For one row the time is that of the calls.
            grouped = query.reshape(1, key_heads, -1, width)
            return functional.scaled_dot_product_attention(grouped, keys, values, mask).reshape(query.shape)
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
            weights = (scores.view(requests, heads, -1, slots) + mask).softmax(3)
            weights = weights.view_as(scores).to(values.dtype)
            attended = weights[..., slots - values.shape[2] :] @ values
            if shared:
                attended += shared.product(weights[..., : shared.slots], shared.layers[layer][1])
        elif is_fp32_cpu:
            # For so few queries, two batched matmuls take half the time of the CPU's fused kernel.
            scores = grouped @ keys.transpose(2, 3)
            weights = torch.add(mask, scores.view(requests, heads, -1, slots), alpha=width**-0.5)
            attended = weights.softmax(3).view_as(scores) @ values
        else:
            if "fused" not in self._masks:
                self._masks["fused"] = _as_bias(mask[:, 0], heads // key_heads, query.dtype)
            attended = functional.scaled_dot_product_attention(grouped, keys, values, self._masks["fused"])
        return attended.reshape(by_request.shape).transpose(1, 2).flatten(0, 1)

    def _set_seen(self, seen: Booleans) -> None:
        """The slots after the last that any row sees go out of use, so a batch can run for ever."""
        used = seen.shape[2] - int(np.argmax(np.flip(seen.any((0, 1)))))
        self._seen, self._masks = seen[:, :, : max(used, self._shared_slots)], {}

    def _select_stored(self, requests: Integers) -> None:
        """Request i becomes requests[i]. Unless there are more now, only those that move are copied."""
        grows, used = len(requests) > len(self._seen), self._own_slots
        if self._shared:
            self._shared.select(requests)
        changed = np.flatnonzero(grows | (requests != np.arange(len(requests))))
        targets, sources = (to_device(each, self._device) for each in (changed, requests[changed]))
        for stored in self._layers.values():
            for index, each in enumerate(stored):
                if not grows and len(changed):
                    in_use = each.narrow(2, 0, used)
                    in_use.index_copy_(0, targets, in_use.index_select(0, sources))
                stored[index] = each[sources] if grows else each[: len(requests)]

    def _stop_sharing(self) -> None:
        if shared := self._shared:
            for layer, stored in self._layers.items():
                stored[:] = [
                    torch.cat(pair, dim=2) for pair in zip(shared.copies(layer), stored, strict=True)
                ]
            self._shared = None

    def _merge_stored(self, other: Self, spare: int) -> None:
        self._stop_sharing()
        other._stop_sharing()
        used = self._own_slots, other._own_slots

        def join(first: Tensor, second: Tensor) -> Tensor:
            joined = first.new_zeros(
                len(first) + len(second), first.shape[1], max(used) + spare, first.shape[3]
            )
            halves = joined.split([len(first), len(second)])
            for rows, part, end in zip(halves, (first, second), used, strict=True):
                rows[:, :, :end] = part[:, :, :end]
            return joined

        for layer, stored in self._layers.items():
            stored[:] = [join(*pair) for pair in zip(stored, other._layers[layer], strict=True)]
        self._set_seen(np.concatenate([_with_slots(each._seen, max(used)) for each in (self, other)]))


class CrossAttentionCache(_AttentionCache):
    """The sources' keys and values, which never grow."""

    def __init__(
        self, prefill: Attend, lengths: Integers, softcap: float | None, device: torch.device
    ) -> None:
        tokens, is_real = padded_indices(lengths, np.arange(len(lengths)))
        super().__init__(prefill, tokens, is_real[:, None], softcap, device)

    def select(self, requests: Integers) -> None:
        self._select_stored(requests)
        self._set_seen(self._seen[requests])

    def merge(self, other: Self) -> None:
        self._merge_stored(other, spare=0)


class SelfAttentionCache(_AttentionCache):
    """Each hypothesis writes its newest token into a free slot of its request, and sees its ancestors'.

    So reordering a beam moves only the mask, and a shared prefix is held once. A slot is free again once no
    hypothesis sees it: its branch of the beam has died, or the sliding window has left it behind. Keys carry
    their positions with them, so the order of the slots does not matter.
    `_positions`, [requests, slots], are those of the tokens in the slots, and are kept only for a window.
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
        firsts = (prompts - window).clip(0)[:, None] if window else np.zeros_like(spans)
        slots = firsts + np.arange((spans - firsts).max())
        is_real, slots = slots < spans, np.minimum(slots, spans - 1)
        past_prompt = slots - prompts[:, None]
        steps, owners = np.divmod(past_prompt.clip(0), hypotheses)
        self._positions = np.minimum(slots, prompts[:, None]) + steps
        tokens = (hypotheses * (lengths.cumsum(0) - lengths) + owners * lengths) + self._positions
        is_own = (past_prompt < 0)[:, None] | (owners[:, None] == np.arange(hypotheses)[:, None])
        super().__init__(prefill, tokens, is_real[:, None] & is_own, softcap, device)
        self._window = window
        self._lengths = lengths[:, 0]
        self._targets: int | tuple[Tensor, Tensor] = 0
        self._cleared = slice(0)

    def fork(self, owners: Integers) -> None:
        super().fork(owners)
        self._lengths, self._positions = self._lengths[owners], self._positions[owners]

    @property
    def _may_share(self) -> bool:
        """A sliding window that has left the prompt behind would still read it."""
        return not self._window

    def _decode(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        targets = self._targets
        for each, new in zip(self._layers[layer], (key, value), strict=True):
            if isinstance(targets, int):
                each.select(2, targets).copy_(new)
                continue
            if self._cleared.stop:
                each[:, :, self._cleared] = 0  # No mask would hide a NaN that was left in the memory.
            each[targets[0], :, targets[1]] = new
        return super()._decode(layer, query, key, value)

    def select(self, parents: Integers, requests: Integers | None) -> None:
        if requests is not None:
            self._select_stored(requests)
            self._lengths, self._positions = self._lengths[requests], self._positions[requests]
        slots = self._seen.shape[2]
        self._set_seen(self._seen.reshape(-1, slots)[parents].reshape(len(self._lengths), -1, slots))

    def merge(self, other: Self) -> None:
        self._merge_stored(other, spare=_SPARE_TOKENS)
        slots = self._seen.shape[2] if self._window else 0
        self._positions = np.concatenate([_with_slots(each._positions, slots) for each in (self, other)])
        self._lengths = np.concatenate([self._lengths, other._lengths])

    def advance(self) -> Integers:
        """Finds a slot for one more token in each row, and returns those tokens' positions: [rows]."""
        (requests, hypotheses, slots), shared, used = self._seen.shape, self._shared_slots, self._own_slots
        seen, positions = _with_slots(self._seen, slots + hypotheses), self._lengths
        if self._window:
            self._positions = _with_slots(self._positions, slots + hypotheses)
            seen &= (self._positions > positions[:, None] - self._window)[:, None]
        owners, free = np.arange(requests), np.empty((requests, hypotheses), np.int64)
        is_taken = np.logical_or.reduce(seen[:, :, shared:], axis=1)
        for hypothesis in range(hypotheses):
            free[:, hypothesis] = slot = is_taken.argmin(1)
            is_taken[owners, slot] = seen[owners, hypothesis, shared + slot] = True
        if self._window:
            self._positions[owners[:, None], free] = positions[:, None]
        self._set_seen(seen)
        self._reserve(used)
        if free.min() == free.max():
            self._targets = int(free[0, 0])
        else:
            self._targets = (
                to_device(owners.repeat(hypotheses), self._device),
                to_device(free.ravel(), self._device),
            )
            self._cleared = slice(used, self._own_slots) if self._own_slots > used else slice(0)
        self._lengths = positions + 1
        return positions.repeat(hypotheses)

    def _reserve(self, filled: int) -> None:
        needed = self._own_slots
        for stored in self._layers.values():
            for index, old in enumerate(stored):
                requests, heads, slots, width = old.shape
                if slots < needed:
                    slots = needed + max(needed // 2, _SPARE_TOKENS * min(self._seen.shape[1], 3))
                    stored[index] = old.new_empty(requests, heads, slots, width)
                    stored[index][:, :, :filled] = old[:, :, :filled]


def _with_slots(values: NDArray[Any], slots: int) -> NDArray[Any]:
    """A copy with that many in its last dimension, cut or padded with zeros."""
    resized = np.zeros((*values.shape[:-1], slots), values.dtype)
    resized[..., : values.shape[-1]] = values[..., :slots]
    return resized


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
