"""Attention that remembers its keys and values, so that each step computes only the newest token's.

A cache's first call to a layer gets whole sequences. Each later call gets one token for each row, where a
row is one hypothesis of one line, and the rows of a line are neighbours.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainkit.model.attention import Attend, padded_indices
from trainkit.model.dropout import Dropout
from trainkit.records import Integers

_SPARE_SLOTS = 16


def _attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    """query, key, value: [rows, their heads, their tokens, width]. visible: [rows, keys]."""
    grouped = query.shape[1] != key.shape[1]
    return functional.scaled_dot_product_attention(
        query, key, value, visible[:, None, None], enable_gqa=grouped
    )


class SelfAttentionCache:
    """Prefixes are aligned at their ends, so that every row writes its next token into the same slot."""

    def __init__(self, first_pass: Attend, lengths: Integers, window: int, device: torch.device) -> None:
        self._first_pass = first_pass
        self._window = window
        self._used = int(lengths.max())
        self._first_slots = torch.from_numpy(self._used - lengths).to(device)
        tokens = np.cumsum(lengths)[:, None] - self._used + np.arange(self._used)
        self._prefix_tokens = torch.from_numpy(
            np.maximum(tokens, (np.cumsum(lengths) - lengths)[:, None])
        ).to(device)
        self._layers: dict[int, list[Tensor]] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
        if layer not in self._layers:
            self._layers[layer] = [each[self._prefix_tokens].transpose(1, 2) for each in (key, value)]
            return self._first_pass(layer, query, key, value, dropout)
        keys, values = self._layers[layer]
        keys[:, :, self._used - 1], values[:, :, self._used - 1] = key, value
        seen = slice(max(0, self._used - self._window) if self._window else 0, self._used)
        visible = torch.arange(seen.start, seen.stop, device=query.device) >= self._first_slots[:, None]
        return _attend(query[:, :, None], keys[:, :, seen], values[:, :, seen], visible)[:, :, 0]

    def advance(self, parents: Tensor | None) -> None:
        """Row i continues row parents[i] (None keeps the rows), with room for one more token."""
        for stored in self._layers.values():
            for index, old in enumerate(stored):
                if parents is not None or old.shape[2] == self._used:
                    used = old[:, :, : self._used]
                    rows = used if parents is None else used.index_select(0, parents)
                    spare = max(_SPARE_SLOTS, self._used) if parents is None else 1
                    stored[index] = functional.pad(rows, (0, 0, 0, spare))
        if parents is not None:
            self._first_slots = self._first_slots[parents]
        self._used += 1


class CrossAttentionCache:
    """Holds each line's keys and values once. Its hypotheses attend to them as so many queries."""

    def __init__(self, first_pass: Attend, lengths: Integers, device: torch.device) -> None:
        self._first_pass = first_pass
        tokens, is_real = padded_indices(lengths, np.arange(len(lengths)))
        self._tokens, self._visible = (
            torch.from_numpy(tokens).to(device),
            torch.from_numpy(is_real).to(device),
        )
        self._layers: dict[int, list[Tensor]] = {}

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
        if layer not in self._layers:
            self._layers[layer] = [each[self._tokens].transpose(1, 2).contiguous() for each in (key, value)]
            return self._first_pass(layer, query, key, value, dropout)
        keys, values = self._layers[layer]
        by_line = query.unflatten(0, (len(keys), -1)).transpose(1, 2)
        return _attend(by_line, keys, values, self._visible).transpose(1, 2).flatten(0, 1)

    def keep(self, lines: Tensor) -> None:
        self._visible = self._visible[lines]
        self._layers = {layer: [each[lines] for each in stored] for layer, stored in self._layers.items()}
