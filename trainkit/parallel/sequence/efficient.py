"""CUDA's memory-efficient attention with its log-sum-exp, for one tile. It takes fp32, and a bias.

Tensors are [batch, heads, tokens, width], and a bias is [batch or 1, heads or 1, queries or 1, keys].
"""

import torch
from torch import Tensor
from torch.nn import functional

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
