"""Variable-length attention that stores no scores, with the CPU's dropout masks."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from trainkit.kernels.attention import PackedAttention, packed_attention
from trainkit.kernels.device import to_device
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.webgpu.generator import split_long
from trainkit.kernels.webgpu.gpu import gpu, unsupported
from trainkit.kernels.webgpu.operators.reductions import reduced
from trainkit.kernels.webgpu.shaders import MOST_TURNS, launch
from trainkit.records import Integers


@dataclass(frozen=True)
class _Ranges:
    """queries: [queries, 5]. keys: [keys, 2]. `attention.wgsl` describes their rows."""

    queries: Tensor
    keys: Tensor
    pairs: int

    @classmethod
    def of(cls, sequences: PackedAttention, heads: int, dropout: Dropout, device: torch.device) -> "_Ranges":
        queries, keys = sequences.query_lengths, sequences.key_lengths
        longest = int(max(queries.max(initial=0), keys.max(initial=0)))
        if longest > MOST_TURNS and gpu().adapter.kind == "software":
            raise unsupported(f"attention over {longest:,} tokens on a software adapter")
        behind = sequences.window - 1 if sequences.window else longest
        ahead = 0 if sequences.causal else behind
        seen = _met(queries, keys, behind, ahead)
        masks = np.zeros((len(seen), 3), np.int64)
        if dropout.attention_rate:
            first, height, width = dropout.attention_layout(queries, keys, heads)
            origins = (first - _starts(keys)).repeat(queries) + _places(queries) * width.repeat(queries)
            masks = np.stack([origins, origins >> 32, (height * width).repeat(queries)], axis=1)
        tables = np.concatenate([seen, masks], axis=1), _met(keys, queries, ahead, behind)
        of_queries, of_keys = (to_device(each.astype(np.int32), device) for each in tables)
        return cls(of_queries, of_keys, int(np.diff(seen).sum()))


def _starts(lengths: Integers) -> Integers:
    return np.cumsum(lengths) - lengths


def _places(lengths: Integers) -> Integers:
    return np.arange(lengths.sum()) - _starts(lengths).repeat(lengths)


def _met(own: Integers, other: Integers, before: int, after: int) -> Integers:
    """[own tokens, 2]: the range of the other side's tokens that lie so near each, in its sequence."""
    bounds = _places(own)[:, None] + [-before, after + 1]
    return _starts(other).repeat(own)[:, None] + bounds.clip(0, other.repeat(own)[:, None])


# All layers of a pass share them.
_RANGES: WeakKeyDictionary[PackedAttention, dict[tuple[int, bool], _Ranges]] = WeakKeyDictionary()


def _allows_fused(
    _query: Tensor, _key: Tensor, _value: Tensor, sequences: PackedAttention, _: Dropout
) -> bool:
    return sequences.allow_fused


@packed_attention.register("webgpu", when=_allows_fused)
def _attend(
    query: Tensor, key: Tensor, value: Tensor, sequences: PackedAttention, dropout: Dropout
) -> Tensor:
    _, heads, width = query.shape
    known, form = _RANGES.setdefault(sequences, {}), (heads, bool(dropout.attention_rate))
    if form not in known:
        known[form] = _Ranges.of(sequences, heads, dropout, query.device)
    stream = dropout.attention_stream(0, query.device)
    arguments = {
        "heads": heads,
        "sharing": heads // key.shape[1],
        "scale": width**-0.5,
        "cap": float(sequences.softcap or 0),
        "seed": split_long(stream.seed),
        "dropped_levels": stream.dropped_levels,
        "kept_scale": stream.scale,
    }
    inputs = (each if each.stride(2) == 1 else each.contiguous() for each in (query, key, value))
    return _Attention.apply(*inputs, known[form], arguments)


def _launch(
    result: str, ranges: _Ranges, arguments: dict[str, Any], tensors: dict[str, Tensor], **writes: Tensor
) -> Tensor:
    """Returns the output, or the gradient of the `result`, with all of the query's heads."""
    like, (_, heads, width) = tensors["query" if result == "output" else result], tensors["query"].shape
    out = like.new_empty(len(like), heads, width)
    strides = {name: tensors[name].stride()[:2] for name in ("query", "key", "value")}
    launch(
        "attention",
        len(out) * heads,
        {"queries": ranges.queries, "keys": ranges.keys, **tensors},
        {"out": out, **writes},
        {**arguments, **strides, "tokens": len(out)},
        # Each multiplication has a load of its own, so it takes as long as several in a matrix product.
        flops=16.0 * ranges.pairs * heads * width,
        result=result,
        width=width,
        drops=bool(arguments["dropped_levels"]),
        is_capped=bool(arguments["cap"]),
    )
    return out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, ranges: _Ranges, arguments: dict[str, Any]
    ) -> Tensor:
        log_totals = query.new_empty(query.shape[:2], dtype=torch.float32)
        tensors = {"query": query, "key": key, "value": value}
        output = _launch("output", ranges, arguments, tensors, log_totals=log_totals)
        context.save_for_backward(query, key, value, output, log_totals)
        context.options = ranges, arguments
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_totals = context.saved_tensors
        ranges, arguments = context.options
        tensors = {"query": query, "key": key, "value": value, "gradient": gradient.contiguous()}
        # Under its weights, the mean of a query's gradients with respect to them.
        means = reduced("sum", [2], "a * b", a=gradient, b=output)
        tensors |= {"log_totals": log_totals, "means": means}
        gradients: list[Tensor | None] = [None] * 5
        for place, name in enumerate(("query", "key", "value")):
            if context.needs_input_grad[place]:
                found, heads = _launch(name, ranges, arguments, tensors), tensors[name].shape[1]
                gradients[place] = (
                    found if found.shape[1] == heads else found.unflatten(1, (heads, -1)).sum(2)
                )
        return tuple(gradients)
