"""Split attention in the shape of torch's `scaled_dot_product_attention`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from trainkit.config.splits import SequenceParallelConfig, can_shard_heads
from trainkit.errors import UserError
from trainkit.model.dropout import Dropout
from trainkit.parallel.line import ActivationComm
from trainkit.parallel.sequence.attention import SplitAttention
from trainkit.parallel.sequence.division import KeyRanges, SequencePartition
from trainkit.parallel.sequence.masks import as_four_dimensions, check_mask_rows, stays_within


def _in_autograd_function() -> bool:
    """As a reentrant checkpoint is. Unlike `no_grad`, such a function turns forward gradients off too."""
    return not torch._C._is_fwd_grad_enabled()


@dataclass
class SequenceParallelSDPA:
    """`connect` gives the line for a device, and the fewest of its ranks on one host.

    `used` is the division of the last call, or None before the first.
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
        """[batch, heads, own tokens, width], where the heads, or they and the batch, may be left out."""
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
            mask = as_four_dimensions(mask, len(query), query.shape[1], len(key_ranges.first))
            check_mask_rows(mask, key_ranges)
        self._check_reach(key_ranges, mask)
        if self.used is None:
            self._check_agreement(key_ranges, query, key)
        self.used = replace(self.partition, key_ranges=key_ranges)
        attention = self._attention(self.used, query, key)
        # Drawn from torch's generator, so that `manual_seed` and recomputation govern it.
        dropout = Dropout(0.0, dropout_p, (int(torch.randint(2**62, ())), self.rank) if dropout_p else ())
        query, key, value = (
            each.to(_computed_type(each)).permute(2, 0, 1, 3) for each in (query, key, value)
        )
        return attention.batched(query, key, value, dropout, scale, mask).permute(1, 2, 0, 3).contiguous()

    def _attention(self, partition: SequencePartition, query: Tensor, key: Tensor) -> SplitAttention:
        (line, node_ranks), heads, key_heads = self.connect(query.device), query.shape[1], key.shape[1]
        ulysses_size = self.config.ulysses_size(line.size, node_ranks, [(heads, key_heads)])
        if not can_shard_heads(ulysses_size, heads, key_heads):
            raise UserError(
                f"{self.config.communication_pattern} swaps tokens for heads, but {ulysses_size} ranks cannot"
                f" divide {heads} heads with {key_heads} key head(s); `ring` takes any heads"
            )
        return SplitAttention(line, self.config, partition, ulysses_size)

    def _check_agreement(self, key_ranges: KeyRanges, query: Tensor, key: Tensor) -> None:
        """Otherwise the ranks would wait for ever, or mistake each other's keys."""
        shares = [len(each) for each in self.partition.queries]
        shapes = query.shape[:2], key.shape[1], key.shape[3], query.dtype
        facts = (
            self.config.model_dump(),
            key_ranges.lengths.tolist(),
            key_ranges.causal,
            key_ranges.window,
            shares,
            shapes,
        )
        if not self.connect(query.device)[0].all_say(repr(facts)):
            raise UserError(
                "the ranks differ in their config, their split_sequence call or their batch's shape"
            )

    def _check_reach(self, key_ranges: KeyRanges, mask: Tensor | None) -> None:
        overlap, has_halo = self.config.overlap_size, self.config.communication_pattern == "point_to_point"
        if not has_halo or key_ranges.window or key_ranges.lengths.max() <= overlap + 1:
            return
        if mask is None or not stays_within(mask, overlap, causal=key_ranges.causal):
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


def _computed_type(tensor: Tensor) -> torch.dtype:
    is_cast = torch.is_autocast_enabled(tensor.device.type) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(tensor.device.type) if is_cast else tensor.dtype
