"""CUDA's two attention kernels, written out for the CPU, with the checks and the quirks of torch's own.

They are registered under the real operators, so every call goes through the real schema.
"""

from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import torch
from torch.nn import functional

from trainkit.parallel.sequence import tiles

CALLS = Counter()


@contextmanager
def emulated(capability=(9, 0)):
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch.object(tiles, "_capability", lambda _: capability),
    ):
        for kernel in KERNELS:
            library.impl(kernel.__name__, kernel, "CPU")
        CALLS.clear()
        yield CALLS


def _scores(query, key, bias, scale):
    """query, key: [..., tokens, heads, width]. Returns [..., heads, queries, keys]."""
    return torch.einsum("...qhw,...khw->...hqk", query.double(), key.double()) * scale + bias


def _forward(query, key, value, bias, scale):
    scores = _scores(query, key, bias, scale)
    total = scores.logsumexp(-1).nan_to_num(neginf=0.0)
    output = torch.einsum("...hqk,...khw->...qhw", (scores - total[..., None]).exp(), value.double())
    return output.to(query.dtype).contiguous(), total.float()


def _backward(gradient, query, key, value, output, total, bias, scale):
    """It trusts the output and the log-sum-exp that it is given, as the kernels do."""
    gradient, query, key, value, output = (each.double() for each in (gradient, query, key, value, output))
    weights = (_scores(query, key, bias, scale) - total[..., None]).exp()
    shift = (gradient * output).sum(-1).mT[..., None]
    for_scores = weights * (_scores(gradient, value, 0, 1) - shift) * scale
    return (
        torch.einsum("...hqk,...khw->...qhw", for_scores, key),
        torch.einsum("...hqk,...qhw->...khw", for_scores, query),
        torch.einsum("...hqk,...qhw->...khw", weights, gradient),
    )


def _check_vectors(*tensors):
    for each in tensors:
        assert each.dtype == tensors[0].dtype and each.stride(-1) == 1 and each.storage_offset() % 8 == 0
        assert all(stride % 8 == 0 for stride in each.stride()[:-1])


def _sequences(query, key, value, query_bounds, key_bounds, most_queries, most_keys, causal):
    """Each one's rows, columns and bias. A causal mask is aligned to the bottom right."""
    _check_vectors(query, key, value)
    assert query.dtype in (torch.float16, torch.bfloat16) and query.ndim == 3 and key.shape == value.shape
    assert query.shape[2] == key.shape[2] <= 256 and query.shape[2] % 8 == query.shape[1] % key.shape[1] == 0
    assert most_queries > 1, "the decoding path lays the log-sum-exp out otherwise"
    for bounds, tokens, most in ((query_bounds, query, most_queries), (key_bounds, key, most_keys)):
        assert bounds.dtype == torch.int32 and bounds.is_contiguous()
        assert (bounds[0], bounds[-1]) == (
            0,
            len(tokens),
        ) and 0 < bounds.diff().min() <= bounds.diff().max() <= most
    for (top, bottom), (left, right) in zip(pairwise(query_bounds), pairwise(key_bounds), strict=True):
        hidden = torch.full((bottom - top, right - left), -torch.inf if causal else 0.0)
        bias = hidden.triu(hidden.shape[1] - len(hidden) + 1)
        assert bias[0, 0] == 0, "a query that sees no key gets a log-sum-exp of +inf"
        yield slice(top, bottom), slice(left, right), bias


def _repeated(heads, query):
    return heads.repeat_interleave(query.shape[1] // heads.shape[1], 1)


def _flash_attention_forward(query, key, value, *options, scale):
    *bounds, dropout, causal, _ = options
    assert not dropout
    CALLS["flash"] += 1
    output, total = torch.empty_like(query), torch.empty(query.shape[1], len(query))
    for rows, columns, bias in _sequences(query, key, value, *bounds, causal):
        own = (_repeated(each[columns], query) for each in (key, value))
        output[rows], total[:, rows] = _forward(query[rows], *own, bias, scale)
    return output, total, *[torch.empty(0)] * 3


def _flash_attention_backward(gradient, query, key, value, output, total, *options, scale):
    *bounds, dropout, causal, _, _ = options
    assert not dropout and gradient.dtype == output.dtype == query.dtype
    assert gradient.shape == output.shape == query.shape
    assert total.is_contiguous() and total.dtype == torch.float32 and total.shape == query.shape[1::-1]
    CALLS["flash backward"] += 1
    for_query, for_key, for_value = map(torch.empty_like, (query, key, value))
    for rows, columns, bias in _sequences(query, key, value, *bounds, causal):
        own = (_repeated(each[columns], query) for each in (key, value))
        for_query[rows], *shared = _backward(
            gradient[rows], query[rows], *own, output[rows], total[:, rows], bias, scale
        )
        for_key[columns], for_value[columns] = (
            each.unflatten(1, (key.shape[1], -1)).sum(2) for each in shared
        )
    return for_query, for_key, for_value


def _checked_bias(query, key, value, bias):
    _check_vectors(query, key, value, *[bias] * (bias is not None))
    assert query.dtype != torch.float64 and query.shape[::2] == key.shape[::2] == value.shape[::2]
    assert query.shape[3] == key.shape[3] and query.shape[3] % 8 == value.shape[3] % 8 == 0
    if bias is None:
        return 0.0
    assert bias.shape == (len(query), query.shape[2], query.shape[1], key.shape[1])
    return bias.float() * 1.4427 / 1.4427  # The kernel works in base 2, where the lowest numbers overflow.


def _tokens_first(*tensors):
    return [each.transpose(1, 2) for each in tensors]


def _scaled_dot_product_efficient_attention(query, key, value, bias, gives_total, *, scale):
    assert gives_total
    CALLS["efficient"] += 1
    inputs = _tokens_first(query, key, value)
    output, total = _forward(*inputs, _checked_bias(*inputs, bias), scale)
    total = functional.pad(total, (0, -query.shape[2] % 32), value=torch.inf)
    return output.transpose(1, 2), total, torch.empty(()), torch.empty(())


def _scaled_dot_product_efficient_attention_backward(gradient, query, key, value, bias, output, *rest, scale):
    total, _, _, dropout, wanted = rest
    gradient, query, key, value, output = tensors = _tokens_first(gradient, query, key, value, output)
    rows = query.shape[1]
    assert not dropout and wanted == [True, True, True, False]
    _check_vectors(*tensors)
    assert output.is_contiguous() and gradient.shape == output.shape == (*query.shape[:3], value.shape[3])
    assert total.dtype == torch.float32 and total.is_contiguous() and total[..., rows:].isposinf().all()
    assert total.shape == (len(query), query.shape[2], rows + -rows % 32)
    CALLS["efficient backward"] += 1
    gradients = _backward(*tensors, total[..., :rows], _checked_bias(query, key, value, bias), scale)
    return *_tokens_first(*(each.to(query.dtype).contiguous() for each in gradients)), torch.empty(0)


KERNELS = (
    _flash_attention_forward,
    _flash_attention_backward,
    _scaled_dot_product_efficient_attention,
    _scaled_dot_product_efficient_attention_backward,
)
