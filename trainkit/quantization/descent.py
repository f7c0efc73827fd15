"""Learns a block's rounding and scales by gradient descent, as AutoRound and EfficientQAT do."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from trainkit.quantization.calibration import Activations, CalibratedBlock
from trainkit.quantization.refit import Rounding
from trainkit.seeds import derive_seed

# Adam's rates, over the root of the number of steps: for codes, and for the logarithms of scales.
# GPTQ's roundings cancel each other's errors, and faster rates undo that.
_CODE_RATE, _SCALE_RATE = 0.08, 0.024
_FEWEST_STEPS_FOR_RATES, _WARMUP = 64, 0.05


def descend(
    block: CalibratedBlock,
    targets: Sequence[Tensor],
    start: Mapping[str, Rounding],
    epochs: int,
    dtype: torch.dtype,
) -> Mapping[str, Rounding]:
    """Brings the block's outputs nearer to `targets`, with a step for each batch.

    `start` is by path in the block, and is returned if the result is no better. The scales get `dtype`.
    """
    layers = {
        path: _Layer(block.block.get_parameter(f"{path}.weight"), each, dtype) for path, each in start.items()
    }
    batches = list(zip(block.activations, targets, strict=True))
    before = sum(float(_loss(block, *each)) for each in batches)
    order = torch.Generator().manual_seed(derive_seed(0, block.path))
    steps = [each for _ in range(epochs) for each in torch.randperm(len(batches), generator=order).tolist()]
    unit = max(len(steps), _FEWEST_STEPS_FOR_RATES) ** -0.5
    groups = [
        {"params": [each.unrounded for each in layers.values()], "lr": _CODE_RATE * unit},
        {"params": [each.log_factors for each in layers.values()], "lr": _SCALE_RATE * unit},
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-15, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (_WARMUP * len(steps) + 1), 1 - step / len(steps))
    )
    weights = [each.weight.requires_grad_() for each in layers.values()]
    for number in steps:
        with torch.enable_grad():
            gradients = torch.autograd.grad(_loss(block, *batches[number]), weights, materialize_grads=True)
        for layer, gradient in zip(layers.values(), gradients, strict=True):
            layer.take(gradient)
        del gradients
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        for layer in layers.values():
            layer.update()
    block.block.requires_grad_(False)
    if sum(float(_loss(block, *each)) for each in batches) < before:
        return {path: each.rounding for path, each in layers.items()}
    return start


def _loss(block: CalibratedBlock, batch: Activations, target: Tensor) -> Tensor:
    """The sum of each token's squared error, relative to its squared norm. target: [tokens, hidden]."""
    return ((block.output(batch) - target).square().sum(1) / target.square().sum(1).clamp(min=1e-30)).sum()


class _Layer:
    """A linear layer's `weight`, which is kept equal to what its codes and scales stand for."""

    def __init__(self, weight: Tensor, start: Rounding, dtype: torch.dtype) -> None:
        self.weight, self._grid, self._dtype = weight, start.grid, dtype
        self._bounds = -0.49, 2**start.grid.bits - 0.51
        self.unrounded = start.unrounded.clamp(*self._bounds)
        self.log_factors = torch.zeros_like(start.grid.scales)

    @property
    def rounding(self) -> Rounding:
        scales = (self._grid.scales * self.log_factors.exp()).to(self._dtype).float()
        return Rounding(replace(self._grid, scales=scales), self.unrounded)

    def take(self, gradient: Tensor) -> None:
        """The weight's gradient goes straight through the rounding. Adam ignores the missing scale."""
        self.unrounded.grad = groups = gradient.contiguous().view_as(self.unrounded)
        self.log_factors.grad = torch.linalg.vecdot(groups, self.weight.view_as(groups))[..., None]

    def update(self) -> None:
        groups, grid = self.weight.view_as(self.unrounded), self.rounding.grid
        torch.round(self.unrounded.clamp_(*self._bounds), out=groups).sub_(grid.zeros).mul_(grid.scales)
