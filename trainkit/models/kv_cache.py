"""KV cache for incremental decoding.

A cache's first call to a layer gets whole sequences. Each later call gets one token for each row, where a
row is one hypothesis of one line, and the rows of a line are neighbours. Keys and values are held by line,
and its hypotheses attend to them together, as so many queries.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainkit.kernels.attention import Attend
from trainkit.kernels.device import to_device
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.padded_groups import padded_indices
from trainkit.records import Booleans, Integers

_SPARE_TOKENS = 16
# CUDA's memory-efficient kernel copies a mask whose rows do not start at multiples of this.
_MASK_ALIGNMENT = 16


class _Cache:
    """`_layers` holds each layer's keys and values, both [lines, key heads, slots, width].

    `_mask` is [lines, hypotheses or 1, slots in use]: 0 where a hypothesis sees a slot, and -inf elsewhere.
    `_bias` is that mask as the fused kernel takes it, which a step's first layer makes for all.
    """

    def __init__(self, first_pass: Attend, tokens: Integers, is_real: Booleans, device: torch.device) -> None:
        """tokens, is_real: [lines, slots]. They say which token of the first pass each slot holds."""
        self._first_pass = first_pass
        self._tokens = to_device(tokens, device)
        self._mask = torch.where(to_device(is_real, device), 0.0, -torch.inf)[:, None]
        self._bias: Tensor | None = None
        self._layers: dict[int, list[Tensor]] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
        if layer in self._layers:
            return self._step(self._layers[layer], query, key, value)
        self._layers[layer] = [each[self._tokens].transpose(1, 2).contiguous() for each in (key, value)]
        return self._first_pass(layer, query, key, value, dropout)

    def _step(self, stored: list[Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = stored
        return self._attend(query, keys, values, self._mask)

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """query: [rows, heads, width]. The rest are as they are held here. Returns query's shape."""
        (lines, key_heads, slots, width), heads = keys.shape, query.shape[1]
        by_line = query.unflatten(0, (lines, -1)).transpose(1, 2)
        # Heads that share keys count as so many more queries. With `enable_gqa` and a mask, CUDA would take
        # its unfused kernel, and copy the whole cache for each head.
        grouped = by_line.reshape(lines, key_heads, -1, width)
        if query.is_cpu and query.dtype == torch.float32:
            # For so few queries, two batched products take half the time of the CPU's fused kernel.
            scores = grouped @ keys.transpose(2, 3)
            weights = torch.add(mask[:, None], scores.view(lines, heads, -1, slots), alpha=width**-0.5)
            attended = weights.softmax(3).view_as(scores) @ values
        else:
            if self._bias is None:
                self._bias = _as_bias(mask, heads // key_heads, query.dtype)
            attended = functional.scaled_dot_product_attention(grouped, keys, values, self._bias)
        return attended.reshape(by_line.shape).transpose(1, 2).flatten(0, 1)

    def _set_mask(self, mask: Tensor) -> None:
        self._mask, self._bias = mask, None

    def _keep_stored(self, lines: Integers) -> None:
        """Line i becomes line lines[i]. Only those that change places are copied."""
        changed, used = np.flatnonzero(lines != np.arange(len(lines))), self._mask.shape[2]
        places, movers = (to_device(each, self._mask.device) for each in (changed, lines[changed]))
        for stored in self._layers.values():
            for index, each in enumerate(stored):
                each[places, :, :used] = each[movers, :, :used]
                stored[index] = each[: len(lines)]


class CrossAttentionCache(_Cache):
    def __init__(self, first_pass: Attend, lengths: Integers, device: torch.device) -> None:
        super().__init__(first_pass, *padded_indices(lengths, np.arange(len(lengths))), device)

    def keep(self, lines: Integers) -> None:
        self._keep_stored(lines)
        self._set_mask(self._mask[to_device(lines, self._mask.device)])


class SelfAttentionCache(_Cache):
    """Each hypothesis writes its newest token into a fresh slot of its line, and sees its ancestors' slots.

    So reordering a beam moves only the mask, and a prefix is held once. Prefixes are aligned at their ends,
    which lets all lines write into the same slots.
    """

    def __init__(self, first_pass: Attend, lengths: Integers, window: int, device: torch.device) -> None:
        longest, ends = int(lengths.max()), np.cumsum(lengths)[:, None]
        tokens, starts = ends - longest + np.arange(longest), ends - lengths[:, None]
        super().__init__(first_pass, np.maximum(tokens, starts), tokens >= starts, device)
        self._window = window
        self._first_slots = list(range(longest))  # Of each position.

    def _step(self, stored: list[Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        lines, _, used = self._mask.shape
        for each, new in zip(stored, (key, value), strict=True):
            each[:, :, self._first_slots[-1] : used] = new.unflatten(0, (lines, -1)).transpose(1, 2)
        first = self._first_slots[-self._window] if 0 < self._window < len(self._first_slots) else 0
        keys, values = (each[:, :, first:used] for each in stored)
        return self._attend(query, keys, values, self._mask[:, :, first:])

    def advance(self, parents: Integers | None, lines: Integers | None) -> None:
        """Makes room for one more token. The arguments are those of `Stepper.advance`."""
        if lines is not None:
            self._keep_stored(lines)
        mask, count = self._mask, len(self._mask if lines is None else lines)
        if parents is not None:
            mask = mask.flatten(0, 1)[to_device(parents, mask.device)].unflatten(0, (count, -1))
        _, hypotheses, used = mask.shape
        own_slots = mask.new_full((hypotheses, hypotheses), -torch.inf).fill_diagonal_(0)
        self._set_mask(torch.cat([mask, own_slots.expand(count, -1, -1)], dim=2))
        self._first_slots.append(used)
        self._reserve(used, hypotheses)

    def _reserve(self, used: int, more: int) -> None:
        for stored in self._layers.values():
            for index, old in enumerate(stored):
                lines, heads, slots, width = old.shape
                if slots < used + more:
                    stored[index] = old.new_empty(
                        lines, heads, used + max(used // 2, _SPARE_TOKENS * more), width
                    )
                    stored[index][:, :, :used] = old[:, :, :used]


def _as_bias(mask: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    """[lines, hypotheses or 1, slots] -> [lines, 1, group x hypotheses or 1, slots]"""
    lines, hypotheses, slots = mask.shape
    copies = group if hypotheses > 1 else 1
    bias = mask.new_zeros(lines, copies, hypotheses, slots + -slots % _MASK_ALIGNMENT, dtype=dtype)
    bias[..., :slots] = mask[:, None]
    return bias.flatten(1, 2)[:, None, :, :slots]
