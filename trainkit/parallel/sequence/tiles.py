"""Attention of some queries to some keys, a tile at a time, so that no large score matrix ever exists.

A partial result is [queries, batch, heads, value width + 1]: the output, and last the log-sum-exp of the
scores behind it. `pairs` are keys and values, joined in their last dimension.

Where FlashAttention can take the whole, it makes the tiles itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainkit.comm import Meter
from trainkit.kernels.device import to_device
from trainkit.kernels.dropout import Dropout
from trainkit.parallel.sequence.cuda import (
    efficient_backward,
    efficient_forward,
    efficient_supports,
    flash_calls,
    flash_supports,
)
from trainkit.parallel.sequence.partition import KeyRanges
from trainkit.records import Integers

# Queries and keys in a tile. On the CPU it should stay in cache; an accelerator wants few, large kernels.
CPU_TILE = (512, 1024)
ACCELERATOR_TILE = (2048, 2048)


@dataclass(frozen=True)
class AttentionOptions:
    """What one call of attention computes.

    mask: [batch or 1, heads or 1, all queries or 1, all keys], True where visible or added to the scores.
    """

    key_ranges: KeyRanges
    scale: float
    dropout: Dropout
    skips: bool
    meter: Meter
    mask: Tensor | None = None
    allows_flash: bool = True


@dataclass(frozen=True)
class _Tile:
    """bias: added to its scores. dropout: seeded by its place, and so the same in both passes."""

    rows: slice
    columns: slice
    bias: Tensor | None
    dropout: Dropout


@dataclass(frozen=True)
class Tiles:
    """queries, keys: the numbers of the tokens at hand, in rising order."""

    rules: AttentionOptions
    queries: Integers
    keys: Integers

    def attend(self, query: Tensor, pairs: Tensor, result: Tensor) -> None:
        """Merges these keys' part into the partial `result`."""
        with self.rules.meter.attending(), torch.autocast(query.device.type, enabled=False):
            (self._attend_by_flash if self._takes_flash(query, pairs) else self._attend)(query, pairs, result)

    def backward(self, query: Tensor, pairs: Tensor, outcome: "Outcome", query_gradient: Tensor) -> Tensor:
        """Adds to `query_gradient`, and returns the gradient of `pairs`."""
        pairs_gradient = torch.zeros_like(pairs, dtype=query_gradient.dtype)
        with self.rules.meter.attending(), torch.autocast(query.device.type, enabled=False):
            add_gradients = self._backward_by_flash if self._takes_flash(query, pairs) else self._backward
            add_gradients(query, pairs, outcome, query_gradient, pairs_gradient)
        return pairs_gradient

    def _takes_flash(self, query: Tensor, pairs: Tensor) -> bool:
        rules = self.rules
        is_plain = rules.allows_flash and rules.mask is None and not rules.dropout.attention_rate
        return is_plain and flash_supports(
            query, _parted(pairs, query)[1], rules.key_ranges, _capability(query)
        )

    def _attend_by_flash(self, query: Tensor, pairs: Tensor, result: Tensor) -> None:
        for call in flash_calls(self.rules.key_ranges, self.queries, self.keys, query.device):
            parts = call.attend(query[call.rows], *_parted(pairs[call.columns], query), self.rules.scale)
            merged = result[call.rows]
            merge(merged, torch.cat(parts, -1))
            result[call.rows] = merged

    def _backward_by_flash(
        self, query: Tensor, pairs: Tensor, outcome: "Outcome", for_query: Tensor, for_pairs: Tensor
    ) -> None:
        for call in flash_calls(self.rules.key_ranges, self.queries, self.keys, query.device):
            inputs = [query[call.rows], *_parted(pairs[call.columns], query)]
            own, *others = call.backward(inputs, [each[call.rows] for each in outcome], self.rules.scale)
            for_query[call.rows] += own
            for_pairs[call.columns] += torch.cat(others, -1)

    def _attend(self, query: Tensor, pairs: Tensor, result: Tensor) -> None:
        for tile in self._tiles(query):
            own, key, value = _heads_first(query[tile.rows], *_parted(pairs[tile.columns], query))
            kernel = _fused if _can_fuse(own, value, tile) else _written_out
            output, total = kernel(own, key, value, tile, self.rules.scale)
            merge(result[tile.rows], torch.cat([output, total[..., None]], -1).permute(2, 0, 1, 3))

    def _backward(
        self, query: Tensor, pairs: Tensor, outcome: "Outcome", for_query: Tensor, for_pairs: Tensor
    ) -> None:
        for tile in self._tiles(query):
            inputs = _heads_first(query[tile.rows], *_parted(pairs[tile.columns], query))
            ends = _heads_first(*(each[tile.rows] for each in outcome))
            sums = for_query[tile.rows], *_parted(for_pairs[tile.columns], query)
            kernel = _fused_backward if _can_fuse(inputs[0], inputs[2], tile) else _written_out_backward
            for total, part in zip(
                _heads_first(*sums), kernel(inputs, ends, tile, self.rules.scale), strict=True
            ):
                total += part

    def _tiles(self, query: Tensor) -> Iterator[_Tile]:
        key_ranges, (height, width) = self.rules.key_ranges, CPU_TILE if query.is_cpu else ACCELERATOR_TILE
        firsts, stops = (
            np.searchsorted(self.keys, each[self.queries]) for each in (key_ranges.first, key_ranges.stop)
        )
        for top in range(0, len(self.queries), height):
            rows = slice(top, top + height)
            first, stop = firsts[rows], stops[rows]
            start, end = (int(first[0]), int(stop[-1])) if self.rules.skips else (0, len(self.keys))
            for left in range(start, end, width):
                columns = slice(left, min(left + width, end))
                dropout = self.rules.dropout.at(int(self.queries[top]), int(self.keys[left]))
                yield _Tile(rows, columns, self._bias(first, stop, rows, columns, query), dropout)

    def _bias(
        self, first: Integers, stop: Integers, rows: slice, columns: slice, like: Tensor
    ) -> Tensor | None:
        """[batch or 1, heads or 1, rows or 1, columns], or None if every pair is visible."""
        bias, device = None, like.device
        if first[-1] > columns.start or stop[0] < columns.stop:
            places = torch.arange(columns.start, columns.stop, device=device)
            lowest, beyond = (to_device(each, device)[:, None] for each in (first, stop))
            bias = _additive((places >= lowest) & (places < beyond), like)[None, None]
        if (mask := self.rules.mask) is None:
            return bias
        queries = self.queries[rows] if mask.shape[2] > 1 else np.zeros(1, np.int64)
        own = mask[:, :, to_device(queries, mask.device)[:, None], to_device(self.keys[columns], mask.device)]
        own = (
            own.pin_memory().to(device, non_blocking=True) if own.is_cpu and like.is_cuda else own.to(device)
        )
        return _additive(own, like) if bias is None else bias + _additive(own, like)


Outcome = tuple[Tensor, Tensor, Tensor]
"""The output's gradient, the whole output, and its log-sum-exp as [queries, batch, heads, 1]."""


def no_result(query: Tensor, pairs: Tensor) -> Tensor:
    """The partial result of having seen no key."""
    value_width = pairs.shape[-1] - query.shape[-1]
    result = query.new_zeros(*query.shape[:-1], value_width + 1, dtype=wide(query))
    result[..., -1] = -torch.inf
    return result


def merge(result: Tensor, other: Tensor) -> None:
    """Makes `result` that of the keys of both."""
    own_total, other_total = result[..., -1:], other[..., -1:]
    # Where neither has seen a key, the difference is not a number.
    result[..., :-1].lerp_(other[..., :-1], (other_total - own_total).sigmoid_().nan_to_num_(0.0))
    own_total.copy_(torch.logaddexp(own_total, other_total))


def finished(result: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp. A query that saw no key gets 0 for both, and so no gradient."""
    total = result[..., -1:]
    return result[..., :-1].to(dtype, copy=True), total.masked_fill(total.isneginf(), 0.0)


def wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _parted(pairs: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    return pairs[..., : query.shape[-1]], pairs[..., query.shape[-1] :]


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [each.permute(1, 2, 0, 3) for each in tensors]


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    return (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask).to(like.dtype)


# The kernels take [batch, heads, tokens, width].


def _capability(tensor: Tensor) -> tuple[int, int]:
    """The compute capability of an NVIDIA GPU, and zeros on any other device."""
    is_nvidia = tensor.is_cuda and not torch.version.hip
    return torch.cuda.get_device_capability(tensor.device) if is_nvidia else (0, 0)


def _can_fuse(query: Tensor, value: Tensor, tile: _Tile) -> bool:
    """A kernel's own dropout cannot take our masks."""
    fits_cpu = query.is_cpu and query.shape[-1] == value.shape[-1]
    return not tile.dropout.attention_rate and (fits_cpu or efficient_supports(query, _capability(query)))


def _fused(query: Tensor, key: Tensor, value: Tensor, tile: _Tile, scale: float) -> tuple[Tensor, Tensor]:
    if efficient_supports(query, _capability(query)):
        return efficient_forward(query, key, value, tile.bias, scale)
    output, total = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, attn_mask=tile.bias, scale=scale
    )
    if tile.bias is not None:
        # The kernel reports 0 for a row that sees nothing, which would count as one key's weight.
        total = total.masked_fill(tile.bias.amax(-1).isneginf(), -torch.inf)
    return output.to(total.dtype), total


def _fused_backward(
    inputs: list[Tensor], ends: list[Tensor], tile: _Tile, scale: float
) -> tuple[Tensor, ...]:
    if efficient_supports(inputs[0], _capability(inputs[0])):
        return efficient_backward(inputs, ends, tile.bias, scale)
    gradient, output, total = ends
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        gradient, *inputs, output, total[..., 0], 0.0, False, attn_mask=tile.bias, scale=scale
    )


def _written_out(
    query: Tensor, key: Tensor, value: Tensor, tile: _Tile, scale: float
) -> tuple[Tensor, Tensor]:
    scores = _scores(query, key, tile, scale)
    total = scores.logsumexp(-1, keepdim=True)
    weights = scores.sub_(total.masked_fill(total.isneginf(), 0.0)).exp_()
    return tile.dropout.on_attention(weights) @ _for_each_head(value, query), total[..., 0]


def _written_out_backward(
    inputs: list[Tensor], ends: list[Tensor], tile: _Tile, scale: float
) -> tuple[Tensor, ...]:
    (query, key, value), (gradient, output, total) = inputs, (each.to(wide(each)) for each in ends)
    weights = _scores(query, key, tile, scale).sub_(total).exp_()
    kept = tile.dropout.on_attention(weights)
    for_kept = gradient @ _for_each_head(value, query).mT
    for_scores = (for_kept * kept - weights * (gradient * output).sum(-1, keepdim=True)).mul_(scale)
    for_key, for_value = (
        each.unflatten(1, (key.shape[1], -1)).sum(2)
        for each in (for_scores.mT @ query.to(wide(query)), kept.mT @ gradient)
    )
    return for_scores @ _for_each_head(key, query), for_key, for_value


def _scores(query: Tensor, key: Tensor, tile: _Tile, scale: float) -> Tensor:
    scores = (query.to(wide(query)) * scale) @ _for_each_head(key, query).mT
    return scores if tile.bias is None else scores.add_(tile.bias)


def _for_each_head(heads: Tensor, query: Tensor) -> Tensor:
    return heads.to(wide(heads)).repeat_interleave(query.shape[1] // heads.shape[1], dim=1)
