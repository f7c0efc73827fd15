"""Pads a micro-batch's sequences in a few groups of similar length, for kernels that need padded batches."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.kernels.device import to_device
from trainkit.records import Booleans, Integers

# One more group costs about as much as this many wasted query-key pairs.
_GROUP_COST = 2**14


def padded_indices(lengths: Integers, rows: Integers) -> tuple[Integers, Booleans]:
    """For the sequences `rows`: their flat token indices as [rows, longest], and which slots are real."""
    starts, sizes = (np.cumsum(lengths) - lengths)[rows, None], lengths[rows, None]
    slots = np.arange(sizes.max())
    return starts + np.minimum(slots, sizes - 1), slots < sizes


def group_by_length(query_lengths: Integers, key_lengths: Integers) -> list[Integers]:
    """Sorts the sequences by size, and starts a new group wherever padding would waste too much."""
    order = np.argsort(query_lengths * key_lengths, kind="stable")
    boundaries = []
    rows = most_queries = most_keys = useful = 0
    sizes = zip(query_lengths[order].tolist(), key_lengths[order].tolist(), strict=True)
    for place, (queries, keys) in enumerate(sizes):
        rows, useful = rows + 1, useful + queries * keys
        most_queries, most_keys = max(most_queries, queries), max(most_keys, keys)
        if rows * most_queries * most_keys - useful > max(_GROUP_COST, useful // 4):
            boundaries.append(place)
            rows, most_queries, most_keys, useful = 1, queries, keys, queries * keys
    return np.split(order, boundaries)


class PaddedGroups:
    """The queries or the keys of all groups. A padding slot repeats its sequence's last token.

    A group is [rows, heads, slots, width]. With `by_head` it is so in memory too, as batched products
    need it. Otherwise a token's heads stay together, as the fused kernels have them.
    """

    def __init__(self, lengths: Integers, groups: list[Integers], device: torch.device) -> None:
        padded = [padded_indices(lengths, rows) for rows in groups]
        self.sequences = groups
        self._tokens = [tokens for tokens, _ in padded]
        self.is_real = [is_real for _, is_real in padded]
        self._device = device
        self._orders: dict[int, tuple[Tensor, Tensor]] = {}

    def pad(self, heads: Tensor, *, by_head: bool) -> list[Tensor]:
        """[tokens, heads, width] -> the groups. No gradient may reach the padding."""
        count, width = heads.shape[1:]
        if by_head:
            flat = _Pad.apply(heads.flatten(0, 1), *self._order(count))
        else:
            flat = heads if self._is_in_order else _Pad.apply(heads, *self._order(1))
        sizes = [each.size * (count if by_head else 1) for each in self._tokens]
        parts = zip(flat.split(sizes) if len(sizes) > 1 else [flat], self._tokens, strict=True)
        if by_head:
            return [part.view(len(tokens), count, -1, width) for part, tokens in parts]
        return [part.unflatten(0, tokens.shape).transpose(1, 2) for part, tokens in parts]

    def unpad(self, groups: list[Tensor], *, by_head: bool) -> Tensor:
        """The groups -> [tokens, heads, width]"""
        count = groups[0].shape[1]
        parts = [each.flatten(0, 2) if by_head else each.transpose(1, 2).flatten(0, 1) for each in groups]
        flat = torch.cat(parts) if len(parts) > 1 else parts[0]
        if self._is_in_order and not by_head:
            return flat
        _, slots = self._order(count if by_head else 1)
        rows = flat.index_select(0, slots)
        return rows.unflatten(0, (-1, count)) if by_head else rows

    @cached_property
    def _is_in_order(self) -> bool:
        """Whether padding changes nothing, as with windows of one length. No copy is needed then."""
        tokens = np.concatenate([each.ravel() for each in self._tokens])
        return bool((tokens == np.arange(len(tokens))).all())

    def _order(self, heads: int) -> tuple[Tensor, Tensor]:
        """Each slot's row, and each row's slot, for a flat tensor that has `heads` rows for each token."""
        if heads not in self._orders:
            numbers = np.arange(heads)[:, None]
            sources = np.concatenate([(each[:, None] * heads + numbers).ravel() for each in self._tokens])
            is_real = np.concatenate([each[:, None].repeat(heads, 1).ravel() for each in self.is_real])
            slots = np.empty(np.count_nonzero(is_real), np.int64)
            slots[sources[is_real]] = np.flatnonzero(is_real)
            self._orders[heads] = to_device(sources, self._device), to_device(slots, self._device)
        return self._orders[heads]


class _Pad(torch.autograd.Function):
    """The padding has no gradient, so the backward pass is a gather too, with nothing to add up."""

    @staticmethod
    def forward(context: Any, rows: Tensor, sources: Tensor, slots: Tensor) -> Tensor:
        context.slots = slots
        return rows.index_select(0, sources)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, context.slots), None, None
