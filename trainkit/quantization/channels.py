"""Moves scale from a layer's input channels to its weights, as AWQ and SmoothQuant both do."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from trainkit.kernels.norm import GemmaRmsNorm
from trainkit.quantization.calibration import CalibratedBlock, InputStats
from trainkit.specs.block import Site


def smooth(
    calibrated: CalibratedBlock,
    site: Site,
    inputs: InputStats,
    choose: Callable[[Tensor, InputStats, Tensor], Tensor],
    dtype: torch.dtype = torch.float32,
) -> None:
    """Changes the block's weights and `inputs`, but not what the block computes.

    `choose` gets the weights, the inputs and each input's channel, and returns each channel's scale.
    `dtype` is the one that norms will be stored in.
    """
    if site.feeder is None:
        return
    feeder, weights = calibrated.block.get_submodule(site.feeder), calibrated.weights(site)
    channels = torch.arange(len(inputs.sizes), device=inputs.sizes.device)
    if site.per_kv_head:
        # Grouped heads read the same values, and so must share their scales.
        config = calibrated.config
        shape = (config.key_heads, config.heads // config.key_heads, config.head_width)
        channels = channels[: shape[0] * shape[2]].view(shape[0], 1, shape[2]).expand(shape).flatten()
    scales = choose(torch.cat(weights), inputs, channels)
    if isinstance(feeder, GemmaRmsNorm):
        # A small gain is a weight near -1, which 16 bits hold poorly. So the scales fit what is stored.
        gains = feeder.weight + 1
        stored = (gains / scales - 1).to(dtype).float()
        stored = torch.where(stored == -1, feeder.weight, stored)
        scales = torch.where(gains == 0, scales, gains / (stored + 1))
        feeder.weight.copy_(stored)
    else:
        for parameter in feeder.parameters():
            parameter.div_(scales.view(-1, *[1] * (parameter.ndim - 1)))
    for weight in weights:
        weight.mul_(scales[channels])
    inputs.hessian.div_(scales[channels]).div_(scales[channels, None])


def pooled(values: Tensor, channels: Tensor, how: Literal["mean", "amax"] = "mean") -> Tensor:
    """[inputs] -> [channels]"""
    found = values.new_zeros(int(channels.max()) + 1).scatter_reduce_(
        0, channels, values, how, include_self=False
    )
    # A dead channel must not get a scale of zero.
    return found.clamp(min=1e-4 * float(found.mean()) or 1.0)
