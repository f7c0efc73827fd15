"""Our dropout masks, and torch's dropout for the `transformers` back end."""

from typing import Any

import torch
from torch import Tensor

from trainkit.kernels.dropout import MaskStream, masked
from trainkit.kernels.hashed_mask import hashed_mask
from trainkit.kernels.webgpu.generator import split_long
from trainkit.kernels.webgpu.registry import aten_kernel
from trainkit.kernels.webgpu.shaders import launch


@hashed_mask.register("webgpu", when=lambda *_: True)
def _hashed_mask(keep: Tensor, seed: int, start: int, dropped_levels: int) -> Tensor:
    arguments: dict[str, Any] = {"seed": split_long(seed), "start": split_long(start)}
    arguments |= {"dropped_levels": dropped_levels, "count": len(keep)}
    launch("dropout", -(-len(keep) // 4), {}, {"keep": keep}, arguments)
    return keep


@aten_kernel("native_dropout")
def _dropout(values: Tensor, rate: float, _trains: bool | None) -> tuple[Tensor, Tensor]:
    generator = torch.get_device_module(values.device)
    stream = MaskStream((generator.seed, generator.drawn), rate, values.numel(), values.device)
    generator.drawn += 1
    keep = stream.read(0, stream.size).view(values.shape)
    return masked(values, keep, 1 / (1 - rate)), keep.view(torch.bool)


@aten_kernel("native_dropout_backward")
def _dropout_backward(gradient: Tensor, keep: Tensor, scale: float) -> Tensor:
    return masked(gradient, keep, scale)
