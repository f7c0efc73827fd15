"""Tiled matrix products."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainkit.kernels.webgpu.generator import broadcast_strides, elementwise, reduce
from trainkit.kernels.webgpu.registry import aten_kernel
from trainkit.kernels.webgpu.shaders import WORKGROUP, launch

# A workgroup is this many threads high and wide.
_SIDE = 8
# With fewer tiles than this most of a GPU would idle, so a deep product is summed in parts.
_ENOUGH_TILES = 128
_LEAST_PART_DEPTH = 1024
# It keeps a thread's loops within `MOST_TURNS`.
_MOST_PART_DEPTH = 2**14


@dataclass(frozen=True)
class Packed:
    """A quantized matrix, as `packed.wgsl` reads it."""

    packing: str
    tensors: Mapping[str, Tensor]
    arguments: Mapping[str, int]


def product(
    out: Tensor,
    left: Tensor,
    right: Tensor | Packed,
    *,
    transposed: bool = False,
    addend: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
) -> Tensor:
    """out = alpha x left @ right + beta x addend, for [batch, rows, depth] and [batch, depth, columns].

    `transposed` says that a packed `right` is [columns, depth].
    """
    (batch, height, width), depth = out.shape, left.shape[2]
    addend = addend if beta else None
    rows, columns = (1 if size <= _SIDE else 4 if size <= 4 * _SIDE else 8 for size in (height, width))
    down, across = -(-height // (rows * _SIDE)), -(-width // (columns * _SIDE))
    if not (tiles := batch * down * across):
        return out
    parts = max(1, min(_ENOUGH_TILES // tiles, depth // _LEAST_PART_DEPTH), -(-depth // _MOST_PART_DEPTH))
    sums = out if parts == 1 else out.new_empty(batch * parts, height, width, dtype=torch.float32)
    reads = {"left": left}
    arguments: dict[str, Any] = {"height": height, "width": width, "depth": depth, "parts": parts}
    arguments |= {"part_depth": -(-depth // parts), "down": down, "across": across}
    arguments |= {"left": left.stride(), "out": sums.stride(), "alpha": float(alpha)}
    if isinstance(right, Packed):
        reads, arguments = {**reads, **right.tensors}, {**arguments, **right.arguments}
    else:
        reads["right"], arguments["right"], transposed = right, right.stride(), right.stride(1) == 1
    if addend is not None and parts == 1:
        reads["addend"] = addend
        arguments |= {"addend": broadcast_strides(addend, out.shape), "beta": float(beta)}
    launch(
        "matmul",
        tiles * parts * WORKGROUP,
        reads,
        {"out": sums},
        arguments,
        flops=2.0 * out.numel() * depth,
        cooperates=True,
        rows=rows,
        columns=columns,
        left_along_depth=left.stride(2) == 1,
        right_along_depth=transposed,
        packing=right.packing if isinstance(right, Packed) else None,
        has_addend="addend" in reads,
    )
    if parts > 1:
        total = out if addend is None else sums.new_empty(out.shape)
        reduce(total[:, None], "sum", [1], "part", part=sums.view(batch, parts, height, width))
        if addend is not None:
            elementwise(out, "a + beta * b", a=total, b=addend, beta=beta)
    return out


@aten_kernel("mm.out", "bmm.out")
def _multiply(left: Tensor, right: Tensor, *, out: Tensor, **options: Any) -> Tensor:
    if left.dtype != right.dtype:
        raise RuntimeError(f"a product's operands must have one dtype, not {left.dtype} and {right.dtype}")
    batched = (each if each.ndim == 3 else each.unsqueeze(0) for each in (out, left, right))
    product(*batched, **options)
    return out


@aten_kernel("addmm.out", "baddbmm.out")
def _multiply_and_add(addend: Tensor, left: Tensor, right: Tensor, **options: Any) -> Tensor:
    return _multiply(left, right, addend=addend, **options)


@aten_kernel("addmv.out")
def _multiply_vector(addend: Tensor, left: Tensor, right: Tensor, *, out: Tensor, **options: Any) -> Tensor:
    _multiply(left, right[:, None], addend=addend[..., None], out=out[:, None], **options)
    return out


@aten_kernel("dot")
def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left[None] @ right[:, None])[0, 0]
