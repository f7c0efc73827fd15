"""Sequence-parallel attention in place of a layer's calls to `scaled_dot_product_attention`.

A user's attention mask covers the full sequence, and is the same on every rank.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainkit.config.sections.distributed import SequenceParallelConfig, can_shard_heads
from trainkit.errors import UserError
from trainkit.kernels.device import compute_dtype, to_device
from trainkit.kernels.dropout import Dropout
from trainkit.parallel.activation_comm import ActivationComm
from trainkit.parallel.sequence.attention import SplitAttention
from trainkit.parallel.sequence.partition import KeyRanges, SequencePartition

# Adding this, or less, leaves a score no weight in any precision.
_MASKED = -1e4


class Interception(TorchFunctionMode):
    """Within the block, `attend` replaces `scaled_dot_product_attention`."""

    def __init__(self, attend: Callable[..., Tensor]) -> None:
        super().__init__()
        # A compiled layer must treat the exchange as one opaque call.
        self._attend = torch.compiler.disable(lambda *args, **options: attend(*args, **options))

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if function is functional.scaled_dot_product_attention:
            return self._attend(*args, **options)
        if function is functional.multi_head_attention_forward:
            if options.get("is_causal") and options.get("attn_mask") is not None:
                _check_plainly_causal(options["attn_mask"])
            # No rank has full rows of attention weights to return.
            return self._multi_head()(*args, **options | {"need_weights": False})
        return function(*args, **options)

    def _multi_head(self) -> Callable[..., Any]:
        """A copy of the function that calls ours, since a mode sees no call inside one that it handles."""
        original: Any = functional.multi_head_attention_forward
        names = original.__globals__ | {"scaled_dot_product_attention": self._attend}
        names[original.__name__] = FunctionType(original.__code__, names, argdefs=original.__defaults__)
        return names[original.__name__]


def _check_plainly_causal(mask: Tensor) -> None:
    """With `is_causal`, `nn.MultiheadAttention` drops the mask, so it must hold nothing else."""
    is_future = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).triu(1)
    if ((mask != 0) != is_future).any():
        raise UserError(
            "the layer's own mask is more than causal; pass the whole sequence's as attention_mask"
        )


def _as_4d(mask: Tensor, batch: int, heads: int, length: int) -> Tensor:
    """Reshape to [batch or 1, heads or 1, length or 1, length], boolean or additive."""
    if mask.requires_grad:
        raise UserError("attention_mask gets no gradient here, so it cannot be a learnt bias")
    given = list(mask.shape)
    if given == [length, length] and batch == length > 1:
        raise UserError("attention_mask could be [batch, keys] or [queries, keys]; give it four dimensions")
    if mask.ndim == 2 and given != [length, length]:
        mask = mask[:, None, None]
    mask = mask[:, None] if mask.ndim == 3 else mask[(None,) * max(0, 4 - mask.ndim)]
    allowed = ((1, batch), (1, heads), (1, length), (length,))
    if mask.ndim > 4 or any(size not in sizes for size, sizes in zip(mask.shape, allowed, strict=True)):
        shapes = f"[{batch}, {length}], [{length}, {length}] or [{batch}, {heads}, {length}, {length}]"
        raise UserError(f"attention_mask is {given}, but must cover the whole sequence, as in {shapes}")
    if not mask.is_floating_point():
        return mask.bool()
    if mask.amax() == 1 and ((mask == 0) | (mask == 1)).all():
        raise UserError("a float attention_mask is added to the scores; for ones and zeros, pass mask.bool()")
    return mask


def _check_mask_rows(mask: Tensor, key_ranges: KeyRanges) -> None:
    """Reject a query whose keys are all masked by a large finite number: rounding would decide its result."""
    if mask.dtype == torch.bool or not (mask.isfinite() & (mask <= _MASKED)).any():
        return
    bounds = to_device(np.stack([key_ranges.first, key_ranges.stop], -1), mask.device)

    def any_visible(keys: Tensor) -> Tensor:
        before = functional.pad(keys.cumsum(-1, dtype=torch.int32), (1, 0)).expand(-1, -1, len(bounds), -1)
        return before.gather(-1, bounds.expand(*before.shape[:2], -1, -1)).diff() > 0

    if (any_visible(mask.isfinite()) & ~any_visible(mask > _MASKED)).any():
        raise UserError(
            "attention_mask hides all keys of some query with a large finite number, which leaves its result"
            " to rounding; pass a boolean mask, or -inf, under which such a query gets zeros"
        )


def _stays_within(mask: Tensor, reach: int, *, causal: bool) -> bool:
    """Whether no query sees a key that is more than `reach` tokens away."""
    visible = (mask if mask.dtype == torch.bool else mask > _MASKED).flatten(0, 1).any(0)
    if len(visible) == 1:  # It hides keys from all queries alike, and so is no window.
        return False
    return not (visible.tril(-reach - 1).any() or (not causal and visible.triu(reach + 1).any()))


def _in_autograd_function() -> bool:
    """True inside a reentrant checkpoint, say. Unlike `no_grad`, it also turns forward-mode AD off."""
    return not torch._C._is_fwd_grad_enabled()


@dataclass
class SequenceParallelSDPA:
    """A drop-in `scaled_dot_product_attention` over a sharded sequence.

    connect: returns the communicator for a device, and the smallest number of its ranks on one host.
    used: the partition of the last call, or None before the first.
    """

    config: SequenceParallelConfig
    partition: SequencePartition
    rank: int
    mask: Tensor | None
    connect: Callable[[torch.device], tuple[ActivationComm, int]]
    used: SequencePartition | None = None
    _is_in_function: bool = field(default_factory=_in_autograd_function)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Tensors are [batch, heads, local tokens, dim]. The heads, or they and the batch, may be absent."""
        if attn_mask is not None:
            raise UserError(
                "the layer's own mask covers its chunk alone; pass one for the whole sequence as"
                " attention_mask, or let the layer pass is_causal=True"
            )
        if _in_autograd_function() and not self._is_in_function:
            raise UserError(
                "the layer attends inside a checkpoint of its own, whose backward pass would see this rank's"
                " tokens alone; turn that off, and use memory_optimization: high"
            )
        _check_shapes(query, key, value, len(self.partition.queries[self.rank]), enable_gqa)
        if query.ndim < 4:
            query, key, value = (each.unsqueeze(-3) for each in (query, key, value))
            return self(query, key, value, None, dropout_p, is_causal, scale=scale).squeeze(-3)
        key_ranges, mask = replace(self.partition.key_ranges, causal=is_causal), self.mask
        if mask is not None:
            mask = _as_4d(mask, len(query), query.shape[1], len(key_ranges.first))
            _check_mask_rows(mask, key_ranges)
        self._check_reach(key_ranges, mask)
        if self.used is None:
            self._check_agreement(key_ranges, query, key)
        self.used = replace(self.partition, key_ranges=key_ranges)
        attention = self._attention(self.used, query, key)
        # Drawn from torch's generator, so that `manual_seed` and activation checkpointing govern it.
        dropout = Dropout(0.0, dropout_p, (int(torch.randint(2**62, ())), self.rank) if dropout_p else ())
        query, key, value = (each.to(compute_dtype(each)).permute(2, 0, 1, 3) for each in (query, key, value))
        return attention.batched(query, key, value, dropout, scale, mask).permute(1, 2, 0, 3).contiguous()

    def _attention(self, partition: SequencePartition, query: Tensor, key: Tensor) -> SplitAttention:
        (comm, node_ranks), heads, key_heads = self.connect(query.device), query.shape[1], key.shape[1]
        ulysses_size = self.config.ulysses_size(comm.size, node_ranks, [(heads, key_heads)])
        if not can_shard_heads(ulysses_size, heads, key_heads):
            raise UserError(
                f"{self.config.communication_pattern} shards the heads, but {ulysses_size} ranks cannot"
                f" divide {heads} heads with {key_heads} key head(s); `ring` takes any heads"
            )
        return SplitAttention(comm, self.config, partition, ulysses_size)

    def _check_agreement(self, key_ranges: KeyRanges, query: Tensor, key: Tensor) -> None:
        """Check that the ranks agree. Otherwise they would hang, or misread each other's keys."""
        shard_lengths = [len(each) for each in self.partition.queries]
        shapes = query.shape[:2], key.shape[1], key.shape[3], query.dtype
        mask = key_ranges.lengths.tolist(), key_ranges.causal, key_ranges.window
        facts = self.config.model_dump(), mask, shard_lengths, shapes
        if not self.connect(query.device)[0].all_agree_on(repr(facts)):
            raise UserError(
                "the ranks differ in their config, their split_sequence call or their batch's shape"
            )

    def _check_reach(self, key_ranges: KeyRanges, mask: Tensor | None) -> None:
        overlap, has_halo = self.config.overlap_size, self.config.communication_pattern == "point_to_point"
        if not has_halo or key_ranges.window or key_ranges.lengths.max() <= overlap + 1:
            return
        if mask is None or not _stays_within(mask, overlap, causal=key_ranges.causal):
            raise UserError(
                f"point_to_point sees {overlap} tokens beyond a chunk (overlap_size); pass such a `window` to"
                " split_sequence, or an attention_mask that hides all further tokens, or use `ring`"
            )


def _check_shapes(query: Tensor, key: Tensor, value: Tensor, tokens: int, enable_gqa: bool) -> None:
    shapes = ", ".join(str(list(each.shape)) for each in (query, key, value))
    if not all(
        2 <= each.ndim == query.ndim <= 4 and each.shape[-2] == tokens for each in (query, key, value)
    ):
        expected = f"[batch, heads, {tokens}, width], for self-attention over this chunk's tokens"
        raise UserError(f"queries, keys and values are {shapes}, but must be {expected}")
    shares_heads = query.ndim == 4 and len(query) == len(key) and query.shape[1] % key.shape[1] == 0
    fits = key.shape[:-2] == query.shape[:-2] or (shares_heads and (enable_gqa or key.shape[1] == 1))
    if not fits or key.shape[:-1] != value.shape[:-1] or key.shape[-1] != query.shape[-1]:
        raise UserError(f"queries, keys and values do not fit each other: {shapes}")
