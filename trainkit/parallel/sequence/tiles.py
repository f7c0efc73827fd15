"""Blockwise attention of some queries to some keys, so that no large score matrix ever exists.

A partial result is [queries, batch, heads, value dim + 1]: the output, then the log-sum-exp (`lse`) of its
scores. `kv` is keys and values, concatenated in their last dimension. The kernels at the end of this module
take [batch, heads, tokens, dim]. Where FlashAttention applies, it does the tiling itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainkit.comm import Meter
from trainkit.kernels.device import at_least_fp32, to_device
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

BackwardInputs = tuple[Tensor, Tensor, Tensor]
"""The output's gradient, the final output, and its log-sum-exp as [queries, batch, heads, 1]."""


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
    softcap: float | None = None


@dataclass(frozen=True)
class _Tile:
    """bias: added to its scores. dropout: seeded by its position, and so the same in both passes."""

    rows: slice
    columns: slice
    bias: Tensor | None
    dropout: Dropout
    softcap: float | None = None


@dataclass(frozen=True)
class Tiles:
    """Attention of one shard of queries to one of keys. queries, keys: their token indices, ascending."""

    options: AttentionOptions
    queries: Integers
    keys: Integers

    def attend(self, query: Tensor, kv: Tensor, result: Tensor) -> None:
        """Merge these keys' contribution into the partial `result`."""
        with self.options.meter.attending(), torch.autocast(query.device.type, enabled=False):
            (self._attend_by_flash if self._can_use_flash(query, kv) else self._attend)(query, kv, result)

    def backward(self, query: Tensor, kv: Tensor, saved: BackwardInputs, grad_query: Tensor) -> Tensor:
        """Add to `grad_query`, and return the gradient of `kv`."""
        grad_kv = torch.zeros_like(kv, dtype=grad_query.dtype)
        with self.options.meter.attending(), torch.autocast(query.device.type, enabled=False):
            add_gradients = self._backward_by_flash if self._can_use_flash(query, kv) else self._backward
            add_gradients(query, kv, saved, grad_query, grad_kv)
        return grad_kv

    def _can_use_flash(self, query: Tensor, kv: Tensor) -> bool:
        options = self.options
        is_plain = (
            options.allows_flash
            and options.mask is None
            and not (options.dropout.attention_rate or options.softcap)
        )
        _, value = _split_kv(kv, query)
        return is_plain and flash_supports(query, value, options.key_ranges, _capability(query))

    def _attend_by_flash(self, query: Tensor, kv: Tensor, result: Tensor) -> None:
        for call in flash_calls(self.options.key_ranges, self.queries, self.keys, query.device):
            parts = call.attend(query[call.rows], *_split_kv(kv[call.columns], query), self.options.scale)
            merged = result[call.rows]
            merge(merged, torch.cat(parts, -1))
            result[call.rows] = merged

    def _backward_by_flash(
        self, query: Tensor, kv: Tensor, saved: BackwardInputs, grad_query: Tensor, grad_kv: Tensor
    ) -> None:
        for call in flash_calls(self.options.key_ranges, self.queries, self.keys, query.device):
            inputs = [query[call.rows], *_split_kv(kv[call.columns], query)]
            local, *others = call.backward(inputs, [each[call.rows] for each in saved], self.options.scale)
            grad_query[call.rows] += local
            grad_kv[call.columns] += torch.cat(others, -1)

    def _attend(self, query: Tensor, kv: Tensor, result: Tensor) -> None:
        for tile in self._tiles(query):
            local, key, value = _heads_first(query[tile.rows], *_split_kv(kv[tile.columns], query))
            kernel = _fused if _can_fuse(local, value, tile) else _math
            output, lse = kernel(local, key, value, tile, self.options.scale)
            merge(result[tile.rows], torch.cat([output, lse[..., None]], -1).permute(2, 0, 1, 3))

    def _backward(
        self, query: Tensor, kv: Tensor, saved: BackwardInputs, grad_query: Tensor, grad_kv: Tensor
    ) -> None:
        for tile in self._tiles(query):
            inputs = _heads_first(query[tile.rows], *_split_kv(kv[tile.columns], query))
            tile_saved = _heads_first(*(each[tile.rows] for each in saved))
            sums = grad_query[tile.rows], *_split_kv(grad_kv[tile.columns], query)
            kernel = _fused_backward if _can_fuse(inputs[0], inputs[2], tile) else _math_backward
            parts = kernel(inputs, tile_saved, tile, self.options.scale)
            for gradient, part in zip(_heads_first(*sums), parts, strict=True):
                gradient += part

    def _tiles(self, query: Tensor) -> Iterator[_Tile]:
        key_ranges, (height, width) = self.options.key_ranges, CPU_TILE if query.is_cpu else ACCELERATOR_TILE
        firsts, stops = (
            np.searchsorted(self.keys, each[self.queries]) for each in (key_ranges.first, key_ranges.stop)
        )
        for top in range(0, len(self.queries), height):
            rows = slice(top, top + height)
            first, stop = firsts[rows], stops[rows]
            start, end = (int(first[0]), int(stop[-1])) if self.options.skips else (0, len(self.keys))
            for left in range(start, end, width):
                columns = slice(left, min(left + width, end))
                dropout = self.options.dropout.at(int(self.queries[top]), int(self.keys[left]))
                bias = self._bias(first, stop, rows, columns, query)
                yield _Tile(rows, columns, bias, dropout, self.options.softcap)

    def _bias(
        self, first: Integers, stop: Integers, rows: slice, columns: slice, like: Tensor
    ) -> Tensor | None:
        """[batch or 1, heads or 1, rows or 1, columns], or None if every pair is visible."""
        bias, device = None, like.device
        if first[-1] > columns.start or stop[0] < columns.stop:
            places = torch.arange(columns.start, columns.stop, device=device)
            lowest, beyond = (to_device(each, device)[:, None] for each in (first, stop))
            bias = _additive((places >= lowest) & (places < beyond), like)[None, None]
        if (mask := self.options.mask) is None:
            return bias
        queries = self.queries[rows] if mask.shape[2] > 1 else np.zeros(1, np.int64)
        mask_rows, mask_columns = (to_device(each, mask.device) for each in (queries, self.keys[columns]))
        mask = mask[:, :, mask_rows[:, None], mask_columns]
        if mask.is_cpu and like.is_cuda:
            mask = mask.pin_memory().to(device, non_blocking=True)
        mask = _additive(mask.to(device), like)
        return mask if bias is None else bias + mask


def empty_result(query: Tensor, kv: Tensor) -> Tensor:
    """The partial result of having seen no key."""
    value_width = kv.shape[-1] - query.shape[-1]
    result = query.new_zeros(*query.shape[:-1], value_width + 1, dtype=accumulation_dtype(query))
    result[..., -1] = -torch.inf
    return result


def merge(result: Tensor, other: Tensor) -> None:
    """Merge `other` into `result`, in place, as online softmax does."""
    lse, other_lse = result[..., -1:], other[..., -1:]
    # Where neither has seen a key, the difference is not a number.
    result[..., :-1].lerp_(other[..., :-1], (other_lse - lse).sigmoid_().nan_to_num_(0.0))
    lse.copy_(torch.logaddexp(lse, other_lse))


def split_result(result: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp. A query that saw no key gets 0 for both, and so no gradient."""
    lse = result[..., -1:]
    return result[..., :-1].to(dtype, copy=True), lse.masked_fill(lse.isneginf(), 0.0)


def accumulation_dtype(tensor: Tensor) -> torch.dtype:
    return at_least_fp32(tensor.dtype)


def _split_kv(kv: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
    return kv[..., : query.shape[-1]], kv[..., query.shape[-1] :]


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [each.permute(1, 2, 0, 3) for each in tensors]


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    return (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask).to(like.dtype)


def _capability(tensor: Tensor) -> tuple[int, int]:
    """The compute capability of an NVIDIA GPU, and zeros on any other device."""
    is_nvidia = tensor.is_cuda and not torch.version.hip
    return torch.cuda.get_device_capability(tensor.device) if is_nvidia else (0, 0)


def _can_fuse(query: Tensor, value: Tensor, tile: _Tile) -> bool:
    """A fused kernel's dropout cannot reproduce our seeded masks, and none caps its scores."""
    if tile.dropout.attention_rate or tile.softcap:
        return False
    fits_cpu = query.is_cpu and query.shape[-1] == value.shape[-1]
    return fits_cpu or efficient_supports(query, _capability(query))


def _fused(query: Tensor, key: Tensor, value: Tensor, tile: _Tile, scale: float) -> tuple[Tensor, Tensor]:
    if efficient_supports(query, _capability(query)):
        return efficient_forward(query, key, value, tile.bias, scale)
    output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, attn_mask=tile.bias, scale=scale
    )
    if tile.bias is not None:
        # The kernel reports 0 for a row that sees nothing, which would count as one key's weight.
        lse = lse.masked_fill(tile.bias.amax(-1).isneginf(), -torch.inf)
    return output.to(lse.dtype), lse


def _fused_backward(
    inputs: list[Tensor], saved: list[Tensor], tile: _Tile, scale: float
) -> tuple[Tensor, ...]:
    if efficient_supports(inputs[0], _capability(inputs[0])):
        return efficient_backward(inputs, saved, tile.bias, scale)
    gradient, output, lse = saved
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        gradient, *inputs, output, lse[..., 0], 0.0, False, attn_mask=tile.bias, scale=scale
    )


def _math(query: Tensor, key: Tensor, value: Tensor, tile: _Tile, scale: float) -> tuple[Tensor, Tensor]:
    scores, _ = _scores(query, key, tile, scale)
    lse = scores.logsumexp(-1, keepdim=True)
    weights = scores.sub_(lse.masked_fill(lse.isneginf(), 0.0)).exp_()
    return tile.dropout.on_attention(weights) @ _repeat_kv(value, query), lse[..., 0]


def _math_backward(
    inputs: list[Tensor], saved: list[Tensor], tile: _Tile, scale: float
) -> tuple[Tensor, ...]:
    query, key, value = inputs
    gradient, output, lse = (each.to(accumulation_dtype(each)) for each in saved)
    scores, tanh = _scores(query, key, tile, scale)
    weights = scores.sub_(lse).exp_()
    kept = tile.dropout.on_attention(weights)
    grad_kept = gradient @ _repeat_kv(value, query).mT
    grad_scores = (grad_kept * kept - weights * (gradient * output).sum(-1, keepdim=True)).mul_(scale)
    if tanh is not None:
        grad_scores = torch.ops.aten.tanh_backward(grad_scores, tanh)
    grad_key, grad_value = (
        each.unflatten(1, (key.shape[1], -1)).sum(2)
        for each in (grad_scores.mT @ query.to(accumulation_dtype(query)), kept.mT @ gradient)
    )
    return grad_scores @ _repeat_kv(key, query), grad_key, grad_value


def _scores(query: Tensor, key: Tensor, tile: _Tile, scale: float) -> tuple[Tensor, Tensor | None]:
    """The masked scores, and with a softcap also the tanh that they came through."""
    scores, tanh = (query.to(accumulation_dtype(query)) * scale) @ _repeat_kv(key, query).mT, None
    if tile.softcap:
        tanh = scores.div_(tile.softcap).tanh_()
        scores = tanh * tile.softcap
    return scores if tile.bias is None else scores.add_(tile.bias), tanh


def _repeat_kv(heads: Tensor, query: Tensor) -> Tensor:
    return heads.to(accumulation_dtype(heads)).repeat_interleave(query.shape[1] // heads.shape[1], dim=1)
