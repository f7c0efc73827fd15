"""SmoothQuant (Xiao et al. 2023), with a strength of its own for each layer."""

import torch
from torch import Tensor

from trainkit.quantization.calibration import InputStats
from trainkit.quantization.channels import pooled

_STRENGTHS = tuple(step / 10 for step in range(1, 10))


def smoothing_scales(weight: Tensor, inputs: InputStats, channels: Tensor) -> Tensor:
    """weight: [outputs, inputs]. channels: [inputs], each one's index among the scales that are returned.

    Rounding adds noise in proportion to the largest value of a token, or of a row. The scales with the least
    of it in the outputs win. Each token counts alike, or the few with huge activations would decide.
    """
    assert inputs.samples is not None
    sizes = (inputs.samples @ weight.T).norm(dim=1, keepdim=True)
    tokens = (inputs.samples / sizes.clamp(min=1e-3 * float(sizes.mean()) or 1.0)).abs()

    def noise_at(scales: Tensor) -> float:
        rows, scaled = (weight * scales[channels]).square_(), (tokens / scales[channels]).square_()
        return float(scaled.amax(1).sum() * rows.sum() + rows.amax(1).sum() * scaled.sum())

    weights = pooled(weight.abs().amax(0), channels, "amax")
    ranges = pooled(tokens.amax(0), channels, "amax"), pooled(tokens.norm(dim=0), channels)
    candidates = (each**strength / weights ** (1 - strength) for each in ranges for strength in _STRENGTHS)
    centred = (each / each.log().mean().exp() for each in candidates)
    return min([torch.ones_like(weights), *centred], key=noise_at)
