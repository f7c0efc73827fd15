"""Rotary position encoding."""

from torch import Tensor

from trainkit.kernels.positions import rotated
from trainkit.kernels.webgpu.generator import elementwise


@rotated.register("webgpu", when=lambda *_: True)
def _rotated(heads: Tensor, cosines: Tensor, sines: Tensor, interleaved: bool) -> Tensor:
    half = cosines.shape[-1]
    out = heads.new_empty(heads.shape) if 2 * half == heads.shape[-1] else heads.clone()
    firsts, seconds = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
        if interleaved
        else (slice(half), slice(half, 2 * half))
    )
    inputs = {"a": heads[..., firsts], "b": heads[..., seconds], "c": cosines, "s": sines}
    elementwise(out[..., firsts], "a * c - b * s", integers=False, **inputs)
    elementwise(out[..., seconds], "a * s + b * c", integers=False, **inputs)
    return out
