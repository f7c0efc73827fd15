"""Elementwise operators, each as an expression for the shader generator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainkit.kernels.webgpu.generator import Operand, broadcast_shape, elementwise
from trainkit.kernels.webgpu.gpu import unsupported
from trainkit.kernels.webgpu.registry import aten_kernel, aten_operator
from trainkit.kernels.webgpu.storage import resized

_FLOOR_DIVIDE = "floor_divided(a, b)", "long_floor_div(a, b)"
_MAXIMUM, _MINIMUM = ("maximum(a, b)", "long_max(a, b)"), ("minimum(a, b)", "long_min(a, b)")
_COMPARISONS = {
    "eq": ("f32(are_ordered(a, b) && a == b)", "long_if(all(a == b))"),
    "ne": ("f32(!are_ordered(a, b) || a != b)", "long_if(any(a != b))"),
    "lt": ("f32(are_ordered(a, b) && a < b)", "long_if(long_less(a, b))"),
    "le": ("f32(are_ordered(a, b) && a <= b)", "long_if(!long_less(b, a))"),
    "gt": ("f32(are_ordered(a, b) && a > b)", "long_if(long_less(b, a))"),
    "ge": ("f32(are_ordered(a, b) && a >= b)", "long_if(!long_less(a, b))"),
}
# For each `out` overload: its expression in f32, and in integers. The arguments are a, b, c and d, in order.
EXPRESSIONS: dict[str, tuple[str | None, str | None]] = {
    "add.out": ("a + c * b", "long_add(a, long_mul(c, b))"),
    "sub.out": ("a - c * b", "long_sub(a, long_mul(c, b))"),
    "mul.out": ("a * b", "long_mul(a, b)"),
    "div.out": ("a / b", None),
    "floor_divide.out": _FLOOR_DIVIDE,
    "remainder.Tensor_out": ("a - b * floor_divided(a, b)", "long_sub(a, long_mul(b, long_floor_div(a, b)))"),
    "neg.out": ("-a", "long_neg(a)"),
    "abs.out": ("abs(a)", "long_abs(a)"),
    **dict.fromkeys(("sign.out", "sgn.out"), ("sign(a)", "long_max(long_min(a, Long(1u, 0u)), ~Long())")),
    **{f"{name}.out": (f"{name}(a)", "a") for name in ("floor", "ceil", "round", "trunc")},
    "reciprocal.out": ("1.0 / a", None),
    "sqrt.out": ("sqrt(a)", None),
    "rsqrt.out": ("1.0 / sqrt(a)", None),
    "exp.out": ("exponential(a)", None),
    "log.out": ("logarithm(a)", None),
    "sin.out": ("sine(a)", None),
    "cos.out": ("cosine(a)", None),
    "tanh.out": ("tanh_of(a)", None),
    **{f"{name}.out": (f"{name}(a)", None) for name in ("expm1", "log1p", "erf", "sigmoid")},
    **dict.fromkeys(("pow.Scalar_out", "pow.Tensor_Tensor_out"), ("power(a, b)", None)),
    "logaddexp.out": ("maximum(a, b) + log1p(exponential(select(-abs(a - b), 0.0, a == b)))", None),
    "special_entr.out": ("select(select(-a * logarithm(a), 0.0, a == 0.0), -infinity(), a < 0.0)", None),
    **dict.fromkeys(("maximum.out", "clamp_min.out", "clamp_min.Tensor_out"), _MAXIMUM),
    **dict.fromkeys(("minimum.out", "clamp_max.out", "clamp_max.Tensor_out"), _MINIMUM),
    **dict.fromkeys(
        ("lerp.Scalar_out", "lerp.Tensor_out"),
        ("select(b - (1.0 - c) * (b - a), a + c * (b - a), abs(c) < 0.5)", None),
    ),
    "addcmul.out": ("a + d * b * c", "long_add(a, long_mul(d, long_mul(b, c)))"),
    "addcdiv.out": ("a + d * b / c", None),
    "silu.out": ("a * sigmoid(a)", None),
    "silu_backward.grad_input": ("a * sigmoid(b) * (1.0 + b * sigmoid(-b))", None),
    "sigmoid_backward.grad_input": ("a * b * (1.0 - b)", None),
    "tanh_backward.grad_input": ("a * (1.0 - b * b)", None),
    "threshold_backward.grad_input": ("select(a, 0.0, !is_nan(b) && b <= c)", None),
    "where.self_out": ("select(c, b, a != 0.0)", "select(c, b, is_nonzero(a))"),
    "logical_not.out": ("f32(magnitude_bits(a) == 0u)", "long_if(!is_nonzero(a))"),
    "logical_and.out": ("f32(a != 0.0 && b != 0.0)", "long_if(is_nonzero(a) && is_nonzero(b))"),
    "logical_or.out": ("f32(a != 0.0 || b != 0.0)", "long_if(is_nonzero(a) || is_nonzero(b))"),
    "bitwise_and.Tensor_out": (None, "a & b"),
    "bitwise_or.Tensor_out": (None, "a | b"),
    "bitwise_xor.Tensor_out": (None, "a ^ b"),
    "bitwise_left_shift.Tensor_out": (None, "long_shift_left(a, b)"),
    "bitwise_right_shift.Tensor_out": (None, "long_shift_right(a, b)"),
    **{f"{name}.{kind}_out": each for name, each in _COMPARISONS.items() for kind in ("Tensor", "Scalar")},
}
# These are exact, where `power` goes through a logarithm.
_POWERS: dict[float, tuple[str, str | None]] = {
    1: ("a", "a"),
    2: ("a * a", "long_mul(a, a)"),
    3: ("a * a * a", "long_mul(a, long_mul(a, a))"),
    0.5: ("sqrt(a)", None),
    -0.5: ("1.0 / sqrt(a)", None),
    -1: ("1.0 / a", None),
}
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def _is_float(value: Operand) -> bool:
    return value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, float)


def _apply(name: str, expressions: tuple[str | None, str | None], out: Tensor, *operands: Operand) -> Tensor:
    """It computes in integers if the result and all operands are integers."""
    integers = not (out.is_floating_point() or any(map(_is_float, operands)))
    if (expression := expressions[integers]) is None:
        raise unsupported(f"operator aten::{name} for {out.dtype}")
    if not out.numel():
        resized(out, broadcast_shape([each for each in operands if isinstance(each, Tensor)]))
    return elementwise(out, expression, integers=integers, **dict(zip("abcd", operands, strict=False)))


def _register(name: str) -> None:
    *inputs, output = aten_operator(name)._schema.arguments
    defaults, expressions = [(each.name, each.default_value) for each in inputs], EXPRESSIONS[name]

    @aten_kernel(name)
    def kernel(*operands: Operand, **options: Any) -> Tensor:
        rest = (options.get(*each) for each in defaults[len(operands) :])
        return _apply(name, expressions, options[output.name], *operands, *rest)


for _name in EXPRESSIONS:
    _register(_name)


def _result_for(dtype: torch.dtype, *operands: Operand) -> Tensor:
    tensors = [each for each in operands if isinstance(each, Tensor)]
    return torch.empty(broadcast_shape(tensors), dtype=dtype, device="webgpu")


@aten_kernel("where.self")
def _where(condition: Tensor, first: Tensor, second: Tensor) -> Tensor:
    out = _result_for(torch.result_type(first, second), condition, first, second)
    return _apply("where", EXPRESSIONS["where.self_out"], out, condition, first, second)


@aten_kernel("masked_fill_.Scalar", "masked_fill_.Tensor")
def _masked_fill(values: Tensor, mask: Tensor, filler: Operand) -> Tensor:
    integers = not values.is_floating_point()
    expression = EXPRESSIONS["where.self_out"][integers]
    assert expression
    return elementwise(values, expression, integers=integers, a=mask, b=filler, c=values)


@aten_kernel("floor_divide")
def _floor_divide(first: Operand, second: Operand) -> Tensor:
    out = _result_for(torch.result_type(first, second), first, second)
    return _apply("floor_divide", _FLOOR_DIVIDE, out, first, second)


@aten_kernel("div.out_mode")
def _divide(first: Operand, second: Operand, *, rounding_mode: str | None, out: Tensor) -> Tensor:
    modes = {None: ("a / b", None), "floor": _FLOOR_DIVIDE, "trunc": ("trunc(a / b)", "long_div(a, b)")}
    return _apply("div", modes[rounding_mode], out, first, second)


@aten_kernel("pow.Tensor_Scalar_out")
def _power(base: Tensor, exponent: float, *, out: Tensor) -> Tensor:
    return _apply("pow", _POWERS.get(exponent, ("power(a, b)", None)), out, base, exponent)


@aten_kernel("clamp.out", "clamp.Tensor_out")
def _clamp(values: Tensor, low: Operand | None = None, high: Operand | None = None, *, out: Tensor) -> Tensor:
    expressions = "minimum(maximum(a, b), c)", "long_min(long_max(a, b), c)"
    if low is not None and high is not None:
        return _apply("clamp", expressions, out, values, low, high)
    bound = high if low is None else low
    assert bound is not None
    return _apply("clamp", _MINIMUM if low is None else _MAXIMUM, out, values, bound)


@aten_kernel("relu")
def _relu(values: Tensor) -> Tensor:
    return values.clamp_min(0)


@aten_kernel("relu_")
def _relu_in_place(values: Tensor) -> Tensor:
    return values.clamp_min_(0)


@aten_kernel("gelu.out")
def _gelu(values: Tensor, *, approximate: str = "none", out: Tensor) -> Tensor:
    return elementwise(out, f"{_GELUS[approximate]}(a)", a=values)


@aten_kernel("gelu_backward.grad_input")
def _gelu_backward(
    gradient: Tensor, values: Tensor, *, approximate: str = "none", grad_input: Tensor
) -> Tensor:
    return elementwise(grad_input, f"a * {_GELUS[approximate]}_slope(b)", a=gradient, b=values)


@aten_kernel("bitwise_not.out")
def _invert(values: Tensor, *, out: Tensor) -> Tensor:
    return elementwise(out, "a ^ b", integers=True, a=values, b=1 if values.dtype == torch.bool else -1)


@aten_kernel("__lshift__.Scalar", "__lshift__.Tensor")
def _shift_left(values: Tensor, count: Any) -> Tensor:
    return values.bitwise_left_shift(count)


@aten_kernel("__rshift__.Scalar", "__rshift__.Tensor")
def _shift_right(values: Tensor, count: Any) -> Tensor:
    return values.bitwise_right_shift(count)


@aten_kernel("isnan")
def _is_nan(values: Tensor) -> Tensor:
    return values != values


@aten_kernel("nan_to_num.out")
def _nan_to_number(
    values: Tensor,
    nan: float | None = None,
    high: float | None = None,
    low: float | None = None,
    *,
    out: Tensor,
) -> Tensor:
    largest = torch.finfo(values.dtype).max if values.is_floating_point() else 0
    fillers = nan or 0, largest if high is None else high, -largest if low is None else low
    expression = "select(select(a, select(c, d, a < 0.0), is_infinite(a)), b, is_nan(a))"
    return _apply("nan_to_num", (expression, "a"), out, values, *fillers)


@aten_kernel("fill_.Scalar", "fill_.Tensor")
def _fill(values: Tensor, filler: Operand) -> Tensor:
    return _apply("fill_", ("a", "a"), values, filler) if values.numel() else values


@aten_kernel("zero_")
def _zero(values: Tensor) -> Tensor:
    return _fill(values, 0)


@aten_kernel("arange.start_out")
def _arange(start: float, stop: float, step: float = 1, *, out: Tensor) -> Tensor:
    resized(out, [max(0, int(-((start - stop) // step)))])
    expressions = "a + f32(thread) * b", "long_add(a, long_mul(Long(thread, 0u), b))"
    return _apply("arange", expressions, out, start, step) if out.numel() else out


@aten_kernel("cat.out")
def _concatenate(parts: Sequence[Tensor], dimension: int = 0, *, out: Tensor) -> Tensor:
    start = 0
    for part in parts:
        if part.device != out.device:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {part.device} too")
        if part.numel():
            out.narrow(dimension, start, part.shape[dimension]).copy_(part)
            start += part.shape[dimension]
    return out


def _triangle(values: Tensor, diagonal: int, comparison: str, out: Tensor) -> Tensor:
    rows, columns = (torch.arange(each, device=values.device) for each in values.shape[-2:])
    is_kept = getattr(columns - rows[:, None], comparison)(diagonal)
    return _apply("where", EXPRESSIONS["where.self_out"], out, is_kept, values, 0)


@aten_kernel("tril.out")
def _lower_triangle(values: Tensor, diagonal: int = 0, *, out: Tensor) -> Tensor:
    return _triangle(values, diagonal, "le", out)


@aten_kernel("triu.out")
def _upper_triangle(values: Tensor, diagonal: int = 0, *, out: Tensor) -> Tensor:
    return _triangle(values, diagonal, "ge", out)
