"""Attention that remembers its keys and values, so that each step computes only the newest token's.

A cache's first call to a layer gets whole sequences. Each later call gets one token for each row, where a
row is one hypothesis of one line, and the rows of a line are neighbours. Keys and values are held by line,
and its hypotheses attend to them together, as so many queries.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainkit.model.attention import Attend
from trainkit.model.dropout import Dropout
from trainkit.model.rectangles import padded_indices
from trainkit.records import Booleans, Integers

_SPARE_TOKENS = 16


class _Cache:
    """`_layers` holds each layer's keys and values, both [lines, key heads, slots, width].

    `_mask` is [lines, hypotheses or 1, slots in use]: 0 where a hypothesis sees a slot, and -inf elsewhere.
    """

    def __init__(self, first_pass: Attend, tokens: Integers, is_real: Booleans, device: torch.device) -> None:
        """tokens, is_real: [lines, slots]. They say which token of the first pass each slot holds."""
        self._first_pass = first_pass
        self._tokens = torch.from_numpy(tokens).to(device)
        self._mask = torch.where(torch.from_numpy(is_real).to(device), 0.0, -torch.inf)[:, None]
        self._layers: dict[int, list[Tensor]] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
        if layer in self._layers:
            return self._step(self._layers[layer], query, key, value)
        self._layers[layer] = [each[self._tokens].transpose(1, 2).contiguous() for each in (key, value)]
        return self._first_pass(layer, query, key, value, dropout)

    def _step(self, stored: list[Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = stored
        return _attend(query, keys, values, self._mask)

    def _keep_stored(self, lines: Tensor) -> None:
        """Line i becomes line lines[i]. Only those that change places are copied."""
        (places,) = (lines != torch.arange(len(lines), device=lines.device)).nonzero(as_tuple=True)
        movers, used = lines[places], self._mask.shape[2]
        for stored in self._layers.values():
            for index, each in enumerate(stored):
                each[places, :, :used] = each[movers, :, :used]
                stored[index] = each[: len(lines)]


class CrossAttentionCache(_Cache):
    def __init__(self, first_pass: Attend, lengths: Integers, device: torch.device) -> None:
        super().__init__(first_pass, *padded_indices(lengths, np.arange(len(lengths))), device)

    def keep(self, lines: Tensor) -> None:
        self._keep_stored(lines)
        self._mask = self._mask[lines]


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
        return _attend(query, keys, values, self._mask[:, :, first:])

    def advance(self, parents: Tensor | None, lines: Tensor | None) -> None:
        """Makes room for one more token. The arguments are those of `Stepper.advance`."""
        if lines is not None:
            self._keep_stored(lines)
        mask, count = self._mask, len(self._mask if lines is None else lines)
        if parents is not None:
            mask = mask.flatten(0, 1)[parents].unflatten(0, (count, -1))
        _, hypotheses, used = mask.shape
        own_slots = mask.new_full((hypotheses, hypotheses), -torch.inf).fill_diagonal_(0)
        self._mask = torch.cat([mask, own_slots.expand(count, -1, -1)], dim=2)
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


def _attend(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """query: [rows, heads, width]. keys, values and mask are as a cache holds them. Returns query's shape."""
    (lines, key_heads, slots, width), heads = keys.shape, query.shape[1]
    by_line = query.unflatten(0, (lines, -1)).transpose(1, 2)
    if query.is_cpu and query.dtype == torch.float32:
        # For so few queries, two batched products take half the time of the CPU's fused kernel.
        scores = by_line.reshape(lines, key_heads, -1, width) @ keys.transpose(2, 3)
        weights = torch.add(mask[:, None], scores.view(lines, heads, -1, slots), alpha=width**-0.5).softmax(3)
        attended = (weights.view_as(scores) @ values).view_as(by_line)
    else:
        attended = functional.scaled_dot_product_attention(
            by_line, keys, values, mask[:, None] == 0, enable_gqa=heads != key_heads
        )
    return attended.transpose(1, 2).flatten(0, 1)
