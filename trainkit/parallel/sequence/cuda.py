"""CUDA's flash and memory-efficient attention, with the log-sum-exp that merging tiles needs.

The memory-efficient kernel computes one tile, and supports fp32 and a bias. Its tensors are [batch, heads,
tokens, dim], and a bias is [batch or 1, heads or 1, queries or 1, keys].

FlashAttention takes no mask, only a batch of sequences that are all causal or all unmasked. Whatever pieces
of the packed sequences a rank holds, a few such batches cover exactly the visible pairs.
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

# The memory-efficient kernel reads rows in vectors, and the log-sum-exp in blocks, of these sizes.
_VECTOR = 8
_QUERY_BLOCK = 32
# FlashAttention's backward pass for larger heads needs more shared memory than some GPUs have.
_MAX_FLASH_HEAD_DIM = 192


def efficient_supports(query: Tensor, capability: tuple[int, int]) -> bool:
    if query.dtype == torch.bfloat16:
        return capability >= (8, 0)
    return capability >= (5, 0) and query.dtype in (torch.float16, torch.float32)


def efficient_forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float
) -> tuple[Tensor, Tensor]:
    """The output in fp32, and its log-sum-exp as [batch, heads, queries]."""
    output, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
        *(_kernel_layout(each, query) for each in (query, key, value)),
        _kernel_bias(bias, query),
        compute_log_sumexp=True,
        scale=scale,
    )
    lse = lse[..., : query.shape[2]]
    if bias is not None:
        # The kernel reports 0 for a row that sees nothing, which would count as one key's weight. It scales
        # scores by log2(e), so the type's lowest numbers hide keys as -inf does.
        lse = lse.masked_fill(bias.amax(-1) < torch.finfo(bias.dtype).min / 2, -torch.inf)
    return output[..., : value.shape[-1]].float(), lse


def efficient_backward(
    inputs: list[Tensor], saved: list[Tensor], bias: Tensor | None, scale: float
) -> tuple[Tensor, ...]:
    """The gradients of `inputs`: query, key and value. `saved` is `BackwardInputs`, over all ranks' keys."""
    query, (gradient, output, lse) = inputs[0], saved
    no_dropout = torch.empty((), dtype=torch.int64, device="cpu")
    *gradients, _ = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
        *(_kernel_layout(each, query) for each in (gradient, *inputs)),
        _kernel_bias(bias, query),
        _kernel_layout(output, query),
        _padded(lse[..., 0], _QUERY_BLOCK, torch.inf),
        philox_seed=no_dropout,
        philox_offset=no_dropout,
        dropout_p=0.0,
        grad_input_mask=[True, True, True, False],
        scale=scale,
    )
    return tuple(_layout_gradient(each, like) for each, like in zip(gradients, inputs, strict=True))


def _kernel_layout(heads: Tensor, query: Tensor) -> Tensor:
    """Repeat to the query's heads, zero-pad the head dim, and store as [batch, tokens, heads, dim].

    A shared head is really copied: the kernel can misread one that is only broadcast.
    """
    shared = heads.transpose(1, 2).unsqueeze(3).expand(-1, -1, -1, query.shape[1] // heads.shape[1], -1)
    return _padded(shared.flatten(2, 3), _VECTOR).transpose(1, 2)


def _layout_gradient(gradient: Tensor, like: Tensor) -> Tensor:
    """The gradient through `_kernel_layout`."""
    selected = gradient[..., : like.shape[-1]]
    return selected.unflatten(1, (like.shape[1], -1)).sum(2, dtype=torch.float32)


def _kernel_bias(bias: Tensor | None, query: Tensor) -> Tensor | None:
    """Align each row to a vector, and expand, since the kernel does not broadcast."""
    return (
        None if bias is None else _padded(bias, _VECTOR)[..., : bias.shape[-1]].expand(*query.shape[:3], -1)
    )


def _padded(values: Tensor, multiple: int, fill: float = 0.0) -> Tensor:
    """A dense copy. `contiguous` would leave any stride on a dimension of one, and the kernel checks them."""
    if padding := -values.shape[-1] % multiple:
        values = functional.pad(values, (0, padding), value=fill)
    return values.clone(memory_format=torch.contiguous_format)


def flash_supports(query: Tensor, value: Tensor, key_ranges: KeyRanges, capability: tuple[int, int]) -> bool:
    width = query.shape[-1]
    return (
        capability >= (8, 0)
        and query.dtype in (torch.float16, torch.bfloat16)
        and width == value.shape[-1] <= _MAX_FLASH_HEAD_DIM
        and width % 8 == 0
        and not 0 < key_ranges.window < key_ranges.lengths.max()
    )


@dataclass(frozen=True)
class _VarlenTokens:
    """The tokens of a call's sequences, concatenated. bounds: `cu_seqlens`, [sequences + 1], in int32."""

    tokens: slice | Tensor
    bounds: Tensor
    longest: int


@dataclass(frozen=True)
class FlashCall:
    """One batch of sequences. No token is in two of them, and each query sees a key.

    If `causal`, a sequence's last query sees all its keys, and each earlier query one fewer.
    Tensors are [tokens, batch, heads, width], and hold the tokens of `rows` or `columns` alone.
    """

    queries: _VarlenTokens
    keys: _VarlenTokens
    causal: bool

    @property
    def rows(self) -> slice | Tensor:
        return self.queries.tokens

    @property
    def columns(self) -> slice | Tensor:
        return self.keys.tokens

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """The output, and its log-sum-exp as [queries, batch, heads, 1]."""
        output, lse, *_ = torch.ops.aten._flash_attention_forward(
            *_batch_as_heads(query, key, value), *self._sequences, 0.0, self.causal, False, scale=scale
        )
        return output.reshape(query.shape), lse.T.reshape(*query.shape[:3], 1)

    def backward(self, inputs: list[Tensor], saved: list[Tensor], scale: float) -> list[Tensor]:
        """The gradients of query, key and value. `saved` is `BackwardInputs`, over all ranks' keys."""
        gradient, output, lse = saved
        no_dropout = torch.empty(2, dtype=torch.uint64, device=lse.device)
        gradients = torch.ops.aten._flash_attention_backward(
            *_batch_as_heads(gradient, *inputs, output),
            lse.flatten(1).T.contiguous(),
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
        # With a maximum of one query, the kernel takes its decoding path, which regroups the heads.
        return self.queries.bounds, self.keys.bounds, max(2, self.queries.longest), self.keys.longest


def flash_calls(
    key_ranges: KeyRanges, queries: Integers, keys: Integers, device: torch.device
) -> Iterator[FlashCall]:
    """The calls that cover these tokens, given as ascending indices. No sliding window may apply."""
    first, stop = (np.searchsorted(keys, each[queries]) for each in (key_ranges.first, key_ranges.stop))
    rows = np.flatnonzero(first < stop)
    # Among causal queries that are themselves keys here, each sees one key more than the last.
    on_diagonal = (keys[stop[rows] - 1] == queries[rows]) & key_ranges.causal
    for causal, selected in ((True, rows[on_diagonal]), (False, rows[~on_diagonal])):
        if not len(selected):
            continue
        opens_sequence = np.diff(first[selected], prepend=-1) != 0
        opens_run = opens_sequence | (np.diff(stop[selected], prepend=0) != causal)
        # The runs of one sequence share keys, so each goes in a different call.
        runs = np.cumsum(opens_run)
        turns = runs - np.maximum.accumulate(runs * opens_sequence)
        for turn in range(turns.max() + 1):
            taken = selected[turns == turn]
            query_bounds = np.append(np.flatnonzero(opens_run[turns == turn]), len(taken))
            lasts = taken[query_bounds[1:] - 1]
            counts = stop[lasts] - first[lasts]
            key_bounds = np.append(0, np.cumsum(counts))
            seen = np.arange(key_bounds[-1]) + np.repeat(first[lasts] - key_bounds[:-1], counts)
            yield FlashCall(
                _varlen_tokens(taken, query_bounds, device), _varlen_tokens(seen, key_bounds, device), causal
            )


def _varlen_tokens(tokens: Integers, bounds: Integers, device: torch.device) -> _VarlenTokens:
    start, stop = int(tokens[0]), int(tokens[-1]) + 1
    index = slice(start, stop) if stop - start == len(tokens) else to_device(tokens, device)
    return _VarlenTokens(index, to_device(bounds.astype(np.int32), device), int(np.diff(bounds).max()))


def _batch_as_heads(*tensors: Tensor) -> list[Tensor]:
    """All rows of a batch have the same sequences. Each query head keeps its key head."""
    return [each.flatten(1, 2) for each in tensors]
