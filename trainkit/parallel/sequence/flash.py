"""FlashAttention with its log-sum-exp, for the queries and keys that meet on a rank.

The kernel takes no mask, only a batch of sequences that are all causal or all unmasked. Whatever pieces of
the packed sequences a rank holds, a few such batches cover exactly the pairs that are visible.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainkit.model.placement import to_device
from trainkit.parallel.sequence.division import KeyRanges
from trainkit.records import Integers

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
