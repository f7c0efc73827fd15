"""The shader generator: one expression over broadcast, strided tensors, element by element or reduced."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from trainkit.kernels.webgpu.shaders import launch

Operand = Tensor | float
Reduction = Literal["sum", "max", "min"]

# A thread reduces this many values. Passes then make a tree, whose order depends on the shape alone.
_FAN_IN = 64


def elementwise(out: Tensor, expression: str, *, integers: bool = False, **inputs: Operand) -> Tensor:
    """Fills `out` with a WGSL expression of the `inputs`: all f32, or with `integers` all `Long`."""
    tensors, scalars = _separated(inputs)
    _launch(out, expression, tensors, scalars, integers, out.shape, ())
    return out


def reduce(
    out: Tensor,
    reduction: Reduction,
    dimensions: Collection[int],
    expression: str,
    *,
    finish: str = "total",
    integers: bool = False,
    **inputs: Operand,
) -> Tensor:
    """Reduces the expression over those dimensions, which `out` keeps with a size of 1.

    `finish` is an expression of the `total` and the scalar inputs.
    """
    tensors, scalars = _separated(inputs)
    shape = broadcast_shape(list(tensors.values()))
    lanes = -(-math.prod(shape[each] for each in dimensions) // _FAN_IN)
    if lanes <= 1:
        _launch(out, expression, tensors, scalars, integers, shape, dimensions, reduction, finish)
        return out
    partial = out.new_empty(*out.shape, lanes, dtype=torch.int64 if integers else torch.float32)
    _launch(partial, expression, tensors, scalars, integers, shape, dimensions, reduction, lanes=lanes)
    options: dict[str, Any] = {"finish": finish, "integers": integers, "partial": partial, **scalars}
    reduce(out.unsqueeze(-1), reduction, [out.ndim], "partial", **options)
    return out


def broadcast_shape(tensors: Sequence[Tensor]) -> Sequence[int]:
    """As `torch.broadcast_shapes`, in a tenth of the time."""
    shape = list(max((each.shape for each in tensors), key=len, default=()))
    for tensor in tensors:
        for place, size in enumerate(tensor.shape, len(shape) - tensor.ndim):
            shape[place] = size if shape[place] == 1 else shape[place]
    return shape


def broadcast_strides(tensor: Tensor, shape: Sequence[int]) -> Sequence[int]:
    if tensor.shape == shape:
        return tensor.stride()
    strides, missing = [0] * len(shape), len(shape) - tensor.ndim
    for place, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True), missing):
        if place < 0 or size not in (1, shape[place]):
            raise RuntimeError(f"a tensor of {list(tensor.shape)} does not broadcast to {list(shape)}")
        strides[place] = stride if size > 1 else 0
    return strides


def walk(
    label: str, dimensions: Collection[int], shape: Sequence[int], strides: Mapping[str, Sequence[int]]
) -> dict[str, list[int]]:
    """The arguments of the macro in `walk.wgsl`, which visits those dimensions of each tensor.

    The first tensor's innermost dimension comes first. Those that are adjacent in all tensors are joined.
    """
    sizes: list[int] = []
    kept: list[int] = []
    columns = list(strides.values())
    for dimension in sorted(dimensions, key=lambda each: (columns[0][each], -each)):
        if shape[dimension] == 1:
            continue
        if kept and all(each[dimension] == each[kept[-1]] * sizes[-1] for each in columns):
            sizes[-1] *= shape[dimension]
        else:
            sizes.append(shape[dimension])
            kept.append(dimension)
    steps = {f"{label}_{name}": [each[dimension] for dimension in kept] for name, each in strides.items()}
    return {label: sizes, **steps}


def _separated(inputs: Mapping[str, Operand]) -> tuple[dict[str, Tensor], dict[str, float]]:
    """As on any accelerator, a CPU tensor without dimensions is a scalar."""
    tensors, scalars = {}, {}
    for name, value in inputs.items():
        if not isinstance(value, Tensor):
            scalars[name] = value
        elif value.is_cpu and not value.ndim:
            scalars[name] = value.item()
        else:
            tensors[name] = value
    return tensors, scalars


def _launch(
    out: Tensor,
    expression: str,
    tensors: dict[str, Tensor],
    scalars: dict[str, float],
    integers: bool,
    shape: Sequence[int],
    reduced: Collection[int],
    reduction: Reduction | None = None,
    finish: str = "total",
    lanes: int = 1,
) -> None:
    """With several `lanes`, `out` has one more dimension, and the lanes take the values in turn."""
    strides = {name: broadcast_strides(each, shape) for name, each in tensors.items()}
    kept = [each for each in range(len(shape)) if each not in reduced]
    arguments: dict[str, Any] = walk("kept", kept, shape, {"out": out.stride(), **strides})
    for name, value in scalars.items():
        arguments[name] = split_long(int(value)) if integers else float(value)
    constants: dict[str, Any] = {}
    if reduction:
        arguments |= walk("reduced", reduced, shape, strides)
        arguments |= {"length": math.prod(arguments["reduced"]), "lanes": lanes}
        # Neighbouring threads should read neighbouring memory.
        is_inner = arguments[f"reduced_{next(iter(tensors))}"][:1] == [1]
        constants = {"reduced_rank": len(arguments["reduced"]), "lanes_first": is_inner, "finish": finish}
    launch(
        "elementwise",
        out.numel(),
        tensors,
        {"out": out},
        arguments,
        expression=expression,
        inputs=tuple(tensors),
        scalars=tuple(scalars),
        integers=integers,
        kept_rank=len(arguments["kept"]),
        reduction=reduction,
        **constants,
    )


def split_long(value: int) -> tuple[int, int]:
    """The low and the high word."""
    return value & 0xFFFFFFFF, value >> 32 & 0xFFFFFFFF
