"""AWQ: scales up the weights that meet large inputs, and scales down what makes those inputs."""

import torch
from torch import Tensor

from trainkit.adapters.groups import QuantGrid, split_into_groups
from trainkit.config.quantization import Scheme
from trainkit.quantization.clipping import row_parts
from trainkit.quantization.sites import Site
from trainkit.quantization.walk import CalibratedBlock, InputStats

_EXPONENTS = tuple(step / 20 for step in range(1, 20))


def smooth(stop: CalibratedBlock, site: Site, inputs: InputStats, scheme: Scheme) -> None:
    """Changes the block's weights and `inputs`, but not what the block computes."""
    if site.feeder is None:
        return
    feeder, weights = stop.block.get_submodule(site.feeder), stop.weights(site)
    channels = torch.arange(len(inputs.sizes), device=inputs.sizes.device)
    if site.feeder.endswith("linear_values"):
        # Grouped heads read the same values, and so must share their scales.
        config = stop.config
        shape = (config.key_heads, config.heads // config.key_heads, config.head_width)
        channels = channels[: shape[0] * shape[2]].view(shape[0], 1, shape[2]).expand(shape).flatten()
    scales = best_scales(torch.cat(weights), inputs, channels, scheme)
    for parameter in feeder.parameters():
        parameter.div_(scales.view(-1, *[1] * (parameter.ndim - 1)))
    for weight in weights:
        weight.mul_(scales[channels])
    inputs.hessian.div_(scales[channels]).div_(scales[channels, None])


def best_scales(weight: Tensor, inputs: InputStats, channels: Tensor, scheme: Scheme) -> Tensor:
    """weight: [outputs, inputs]. channels: [inputs], each one's place among the scales that are returned.

    The outputs' mean squared error follows from the Hessian, so no candidate runs on the calibration data.
    """

    def pooled(values: Tensor) -> Tensor:
        means = (
            values.new_zeros(int(channels.max()) + 1).index_add_(0, channels, values) / channels.bincount()
        )
        # A dead channel must not get a scale of zero.
        return means.clamp(min=1e-4 * float(means.mean()) or 1.0)

    def loss_at(scales: Tensor) -> float:
        own, total = scales[channels], 0.0
        for part in row_parts(weight):
            groups = split_into_groups(part * own, scheme)
            errors = (
                QuantGrid.around(groups, scheme, torch.float32)
                .rounded(groups)
                .sub_(groups)
                .flatten(1)
                .div_(own)
            )
            total += float((errors @ inputs.hessian).mul_(errors).sum())
        return total

    shares = split_into_groups(weight.abs(), scheme)
    shares = shares.div_(shares.amax(2, keepdim=True).clamp(min=1e-30)).flatten(1).mean(0)
    activations, weights = pooled(inputs.sizes), pooled(shares)
    candidates = [activations**each / weights ** (1 - each) for each in _EXPONENTS]
    centred = (each / (each.max() * each.min()).sqrt() for each in candidates)
    return min([torch.ones_like(activations), *centred], key=loss_at)
