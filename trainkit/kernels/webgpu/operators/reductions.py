"""Sums, extremes, norms, the softmax and running sums."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainkit.kernels.webgpu.generator import Reduction, elementwise, reduce
from trainkit.kernels.webgpu.gpu import unsupported
from trainkit.kernels.webgpu.registry import aten_kernel
from trainkit.kernels.webgpu.shaders import launch
from trainkit.kernels.webgpu.storage import resized

Dimensions = Sequence[int] | int | None

# f32 counts this far.
_MOST_POSITIONS = 2**24
_LEAST_SCAN = 256


def _listed(values: Tensor, dimensions: Dimensions) -> list[int]:
    if isinstance(dimensions, int):
        dimensions = [dimensions]
    return sorted(each % values.ndim for each in dimensions or range(values.ndim)) if values.ndim else []


def kept_shape(values: Tensor, dimensions: Sequence[int]) -> list[int]:
    return [1 if place in dimensions else size for place, size in enumerate(values.shape)]


def reduced(
    reduction: Reduction, dimensions: Sequence[int], expression: str, /, a: Tensor, **options: Any
) -> Tensor:
    """A new fp32 tensor: `a`'s shape, with a size of 1 in those dimensions."""
    out = a.new_empty(kept_shape(a, dimensions), dtype=torch.float32)
    return reduce(out, reduction, dimensions, expression, a=a, **options)


def _into(
    out: Tensor,
    values: Tensor,
    dimensions: Dimensions,
    keeps: bool,
    reduction: Reduction,
    expression: str,
    **options: Any,
) -> Tensor:
    listed = _listed(values, dimensions)
    shape = kept_shape(values, listed)
    resized(out, [size for place, size in enumerate(shape) if keeps or place not in listed])
    options.setdefault("integers", not (values.is_floating_point() or out.is_floating_point()))
    reduce(out.view(shape), reduction, listed, expression, a=values, **options)
    return out


def _plain(
    reduction: Reduction,
    values: Tensor,
    dimensions: Dimensions = None,
    keeps: bool = False,
    *,
    out: Tensor,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if reduction == "sum" and not out.is_floating_point() and values.is_floating_point():
        values = values.to(out.dtype)
    return _into(out, values, dimensions, keeps, reduction, "a")


aten_kernel("sum.IntList_out")(partial(_plain, "sum"))
aten_kernel("amax.out")(partial(_plain, "max"))
aten_kernel("amin.out")(partial(_plain, "min"))
aten_kernel("max")(torch.amax)
aten_kernel("min")(torch.amin)


@aten_kernel("aminmax.out")
def _range(
    values: Tensor, *, dim: int | None = None, keepdim: bool = False, **out: Tensor
) -> tuple[Tensor, Tensor]:
    return _plain("min", values, dim, keepdim, out=out["min"]), _plain(
        "max", values, dim, keepdim, out=out["max"]
    )


@aten_kernel("mean.out")
def _mean(values: Tensor, dimensions: Dimensions, keeps: bool = False, *, out: Tensor, **_: Any) -> Tensor:
    count = math.prod(values.shape[each] for each in _listed(values, dimensions))
    return _into(out, values, dimensions, keeps, "sum", "a", finish="total / count", count=count)


@aten_kernel("any.out", "any.all_out", "any.dims_out")
def _any(values: Tensor, dimensions: Dimensions = None, keeps: bool = False, *, out: Tensor) -> Tensor:
    options = {"finish": "f32(total > 0.0)", "integers": False}
    return _into(out, values, dimensions, keeps, "max", "f32(magnitude_bits(a) != 0u)", **options)


@aten_kernel("all.out", "all.all_out", "all.dims_out")
def _all(values: Tensor, dimensions: Dimensions = None, keeps: bool = False, *, out: Tensor) -> Tensor:
    options = {"finish": "f32(total > 0.0)", "integers": False}
    return _into(out, values, dimensions, keeps, "min", "f32(magnitude_bits(a) != 0u)", **options)


@aten_kernel("histc")
def _histogram(values: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    """As `transformers` counts each expert's tokens, in few bins."""
    if low == high:
        raise unsupported("operator aten::histc without a range")
    edges, out = torch.arange(bins, device=values.device)[:, None], values.new_empty(bins, 1)
    place = "min(floor_divided((a - low) * bins, high - low), bins - 1.0)"
    options: dict[str, Any] = {"a": values.flatten(), "edge": edges, "low": low, "high": high, "bins": bins}
    return reduce(out, "sum", [1], f"f32(!is_nan(a) && a <= high && {place} == edge)", **options)[:, 0]


@aten_kernel("equal")
def _equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first == second).all())


@aten_kernel("linalg_vector_norm.out")
def _norm(
    values: Tensor,
    order: float = 2,
    dimensions: Dimensions = None,
    keeps: bool = False,
    *,
    out: Tensor,
    **_: Any,
) -> Tensor:
    forms: dict[float, tuple[Reduction, str, str]] = {
        1: ("sum", "abs(a)", "total"),
        2: ("sum", "a * a", "sqrt(total)"),
        math.inf: ("max", "abs(a)", "total"),
    }
    if order not in forms:
        raise unsupported(f"operator aten::linalg_vector_norm of order {order}")
    reduction, expression, finish = forms[order]
    return _into(out, values, dimensions, keeps, reduction, expression, finish=finish)


def _position(
    reduction: Reduction, values: Tensor, dimension: int | None = None, keeps: bool = False, *, out: Tensor
) -> Tensor:
    """The first place of the extreme, which a NaN is."""
    if dimension is None or not values.ndim:
        _position(reduction, values.flatten(), 0, out=out.view(()))
        return out
    dimension %= values.ndim
    best = _plain(reduction, values, dimension, True, out=values.new_empty(0))
    places = torch.arange(count := values.shape[dimension], device=values.device)
    inputs = {"best": best, "place": places.view(-1, *[1] * (values.ndim - dimension - 1)), "count": count}
    if not values.is_floating_point():
        expression = "select(count, place, all(a == best))"
    elif count <= _MOST_POSITIONS:
        expression = "select(count, place, select(a == best, is_nan(a), is_nan(best)))"
    else:
        return _position("max", (values == best) | values.isnan(), dimension, keeps, out=out)
    return _into(out, values, dimension, keeps, "min", expression, **inputs)


def _extreme_and_position(
    reduction: Reduction, values: Tensor, dimension: int, keeps: bool = False, **outs: Tensor
) -> tuple[Tensor, Tensor]:
    extremes, places = outs.values()
    _plain(reduction, values, dimension, keeps, out=extremes)
    return extremes, _position(reduction, values, dimension, keeps, out=places)


aten_kernel("argmax.out")(partial(_position, "max"))
aten_kernel("argmin.out")(partial(_position, "min"))
aten_kernel("max.dim_max")(partial(_extreme_and_position, "max"))
aten_kernel("min.dim_min")(partial(_extreme_and_position, "min"))


def _softmax(expression: str, values: Tensor, dimension: int, _widens: bool, *, out: Tensor) -> Tensor:
    listed = _listed(values, dimension)
    highest = reduced("max", listed, "a", a=values)
    sums = reduced("sum", listed, "exponential(a - highest)", a=values, highest=highest)
    return elementwise(out, expression, a=values, highest=highest, sums=sums)


aten_kernel("_softmax.out")(partial(_softmax, "exponential(a - highest) / sums"))
aten_kernel("_log_softmax.out")(partial(_softmax, "a - highest - logarithm(sums)"))


@aten_kernel("_safe_softmax")
def _safe_softmax(values: Tensor, dimension: int, dtype: torch.dtype | None = None) -> Tensor:
    """Attention's: a query that sees no key has weights of 0."""
    expression = "select(exponential(a - highest) / sums, 0.0, is_infinite(highest) && highest < 0.0)"
    return _softmax(expression, values, dimension, False, out=torch.empty_like(values, dtype=dtype))


@aten_kernel("_softmax_backward_data.out")
def _softmax_backward(
    gradient: Tensor, output: Tensor, dimension: int, _: Any, *, grad_input: Tensor
) -> Tensor:
    mean = reduced("sum", _listed(output, dimension), "a * b", a=gradient, b=output)
    return elementwise(grad_input, "b * (a - mean)", a=gradient, b=output, mean=mean)


@aten_kernel("_log_softmax_backward_data.out")
def _log_softmax_backward(gradient: Tensor, output: Tensor, dimension: int, _: Any, *, out: Tensor) -> Tensor:
    sums = reduced("sum", _listed(output, dimension), "a", a=gradient)
    return elementwise(out, "a - exponential(b) * sums", a=gradient, b=output, sums=sums)


@aten_kernel("cumsum.out")
def _running_sums(values: Tensor, dimension: int, *, out: Tensor, **_: Any) -> Tensor:
    """Within blocks, and then over them. Adding a zero never changes a sum, which sampling relies on."""
    if not (values.ndim and values.numel()):
        return out.copy_(values)
    length, integers = values.shape[dimension], not out.is_floating_point()
    size = min(length, max(_LEAST_SCAN, math.isqrt(length)))
    rows = values.to(torch.int64 if integers else torch.float32).movedim(dimension, -1)
    blocks = _scanned(functional.pad(rows, (0, -length % size)).unflatten(-1, (-1, size)), integers)
    if blocks.shape[-2] > 1:
        blocks[..., 1:, :] += _scanned(blocks[..., :-1, -1], integers)[..., None]
    out.movedim(dimension, -1).copy_(blocks.flatten(-2)[..., :length])
    return out


def _scanned(rows: Tensor, integers: bool) -> Tensor:
    rows, length = rows.clone(memory_format=torch.contiguous_format), rows.shape[-1]
    launch("scan", rows.numel() // length, {}, {"values": rows}, {"length": length}, integers=integers)
    return rows
