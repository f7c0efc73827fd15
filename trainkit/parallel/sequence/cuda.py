"""CUDA's flash and memory-efficient attention, with the log-sum-exp that merging tiles needs.

The kernel takes no mask, only a batch of sequences that are all causal or all unmasked. Whatever pieces of
the packed sequences a rank holds, a few such batches cover exactly the pairs that are visible.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainkit.kernels.device import to_device
from trainkit.parallel.sequence.partition import KeyRanges
from trainkit.records import Integers

# CUDA's memory-efficient attention with its log-sum-exp, for one tile. It takes fp32, and a bias.
#
# Tensors are [batch, heads, tokens, width], and a bias is [batch or 1, heads or 1, queries or 1, keys].


# The kernel reads rows in vectors of this many values, and the log-sum-exp in blocks of this many queries.
_VECTOR = 8
_QUERY_BLOCK = 32


def efficient_supports(query: Tensor, capability: tuple[int, int]) -> bool:
    if query.dtype == torch.bfloat16:
        return capability >= (8, 0)
    return capability >= (5, 0) and query.dtype in (torch.float16, torch.float32)


def efficient_forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The output in fp32, and its log-sum-exp as [batch, heads, queries]."""
    output, total, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
        *(_laid_out(each, query) for each in (query, key, value)),
        _laid_out_bias(bias, query),
        compute_log_sumexp=True,
        scale=scale,
    )
    total = total[..., : query.shape[2]]
    if bias is not None:
        # The kernel reports 0 for a row that sees nothing, which would count as one key's weight. It scales
        # scores by log2(e), so the type's lowest numbers hide keys as -inf does.
        total = total.masked_fill(bias.amax(-1) < torch.finfo(bias.dtype).min / 2, -torch.inf)
    return output[..., : value.shape[-1]].float(), total


def efficient_backward(
    inputs: list[Tensor], ends: list[Tensor], bias: Tensor | None, scale: float
) -> tuple[Tensor, ...]:
    """The gradients of `inputs`: query, key and value. `ends` are an `Outcome`, over all ranks' keys."""
    query, (gradient, output, total) = inputs[0], ends
    no_dropout = torch.empty((), dtype=torch.int64, device="cpu")
    *gradients, _ = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
        *(_laid_out(each, query) for each in (gradient, *inputs)),
        _laid_out_bias(bias, query),
        _laid_out(output, query),
        _padded(total[..., 0], _QUERY_BLOCK, torch.inf),
        philox_seed=no_dropout,
        philox_offset=no_dropout,
        dropout_p=0.0,
        grad_input_mask=[True, True, True, False],
        scale=scale,
    )
    return tuple(_gathered(each, like) for each, like in zip(gradients, inputs, strict=True))


def _laid_out(heads: Tensor, query: Tensor) -> Tensor:
    """With the query's heads and a width padded with zeros, and in memory [batch, tokens, heads, width].

    A shared head is really copied: the kernel can misread one that is only broadcast.
    """
    shared = heads.transpose(1, 2).unsqueeze(3).expand(-1, -1, -1, query.shape[1] // heads.shape[1], -1)
    return _padded(shared.flatten(2, 3), _VECTOR).transpose(1, 2)


def _gathered(gradient: Tensor, like: Tensor) -> Tensor:
    """The gradient through `_laid_out`."""
    own = gradient[..., : like.shape[-1]]
    return own.unflatten(1, (like.shape[1], -1)).sum(2, dtype=torch.float32)


def _laid_out_bias(bias: Tensor | None, query: Tensor) -> Tensor | None:
    """Each row starts on a whole vector. The kernel broadcasts nothing by itself."""
    return (
        None if bias is None else _padded(bias, _VECTOR)[..., : bias.shape[-1]].expand(*query.shape[:3], -1)
    )


def _padded(values: Tensor, multiple: int, filler: float = 0.0) -> Tensor:
    """A dense copy. `contiguous` would leave any stride on a dimension of one, and the kernel checks them."""
    if spare := -values.shape[-1] % multiple:
        values = functional.pad(values, (0, spare), value=filler)
    return values.clone(memory_format=torch.contiguous_format)


# The backward pass of wider heads needs more shared memory than some GPUs have.
_MOST_WIDTH = 192


def flash_supports(query: Tensor, value: Tensor, key_ranges: KeyRanges, capability: tuple[int, int]) -> bool:
    width = query.shape[-1]
    return (
        capability >= (8, 0)
        and query.dtype in (torch.float16, torch.bfloat16)
        and width == value.shape[-1] <= _MOST_WIDTH
        and width % 8 == 0
        and not 0 < key_ranges.window < key_ranges.lengths.max()
    )


@dataclass(frozen=True)
class _Side:
    """The tokens of a call's sequences, end to end. bounds: [sequences + 1], in int32."""

    tokens: slice | Tensor
    bounds: Tensor
    longest: int


@dataclass(frozen=True)
class FlashCall:
    """One batch of sequences. No token is in two of them, and each query sees a key.

    If `causal`, a sequence's last query sees all its keys, and each earlier query one fewer.
    Tensors are [tokens, batch, heads, width], and hold the tokens of `rows` or `columns` alone.
    """

    queries: _Side
    keys: _Side
    causal: bool

    @property
    def rows(self) -> slice | Tensor:
        return self.queries.tokens

    @property
    def columns(self) -> slice | Tensor:
        return self.keys.tokens

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The output, and its log-sum-exp as [queries, batch, heads, 1]."""
        output, total, *_ = torch.ops.aten._flash_attention_forward(
            *_batch_as_heads(query, key, value), *self._sequences, 0.0, self.causal, False, scale=scale
        )
        return output.reshape(query.shape), total.T.reshape(*query.shape[:3], 1)

    def backward(self, inputs: list[Tensor], ends: list[Tensor], scale: float) -> list[Tensor]:
        """The gradients of `inputs`: query, key and value. `ends` are an `Outcome`, over all ranks' keys."""
        gradient, output, total = ends
        no_dropout = torch.empty(2, dtype=torch.uint64, device=total.device)
        gradients = torch.ops.aten._flash_attention_backward(
            *_batch_as_heads(gradient, *inputs, output),
            total.flatten(1).T.contiguous(),
            *self._sequences,
            0.0,
            self.causal,
            no_dropout,
            no_dropout,
            scale=scale,
        )
        return [each.reshape(like.shape) for each, like in zip(gradients, inputs, strict=True)]

    @property
    def _sequences(self) -> tuple[Tensor, Tensor, int, int]:
        # Told of single queries, the kernel takes its decoding path, which regroups the heads.
        return self.queries.bounds, self.keys.bounds, max(2, self.queries.longest), self.keys.longest


def flash_calls(
    key_ranges: KeyRanges, queries: Integers, keys: Integers, device: torch.device
) -> Iterator[FlashCall]:
    """queries, keys: the numbers of the tokens at hand, in rising order. No window may act."""
    first, stop = (np.searchsorted(keys, each[queries]) for each in (key_ranges.first, key_ranges.stop))
    rows = np.flatnonzero(first < stop)
    # Of a causal query that is itself among the keys, the next such sees one key more.
    on_diagonal = (keys[stop[rows] - 1] == queries[rows]) & key_ranges.causal
    for causal, own in ((True, rows[on_diagonal]), (False, rows[~on_diagonal])):
        if not len(own):
            continue
        opens_sequence = np.diff(first[own], prepend=-1) != 0
        opens_run = opens_sequence | (np.diff(stop[own], prepend=0) != causal)
        # The runs of one sequence share keys, so each takes its turn in another call.
        runs = np.cumsum(opens_run)
        turns = runs - np.maximum.accumulate(runs * opens_sequence)
        for turn in range(turns.max() + 1):
            taken = own[turns == turn]
            query_bounds = np.append(np.flatnonzero(opens_run[turns == turn]), len(taken))
            lasts = taken[query_bounds[1:] - 1]
            counts = stop[lasts] - first[lasts]
            key_bounds = np.append(0, np.cumsum(counts))
            seen = np.arange(key_bounds[-1]) + np.repeat(first[lasts] - key_bounds[:-1], counts)
            yield FlashCall(_side(taken, query_bounds, device), _side(seen, key_bounds, device), causal)


def _side(tokens: Integers, bounds: Integers, device: torch.device) -> _Side:
    start, stop = int(tokens[0]), int(tokens[-1]) + 1
    index = slice(start, stop) if stop - start == len(tokens) else to_device(tokens, device)
    return _Side(index, to_device(bounds.astype(np.int32), device), int(np.diff(bounds).max()))


def _batch_as_heads(*tensors: Tensor) -> list[Tensor]:
    """All rows of a batch have the same sequences. Each query head keeps its key head."""
    return [each.flatten(1, 2) for each in tensors]
