"""A running average of the weights."""

from collections.abc import Mapping

import torch
from torch import Tensor


class WeightAverage:
    """Starts at the current weights, and is kept in fp32. With a decay of 0 it is off, and holds nothing."""

    def __init__(self, parameters: Mapping[str, Tensor], decay: float, every: int) -> None:
        self._parameters = parameters if decay else {}
        self._decay = decay
        self._every = every
        self.tensors = {
            name: each.detach().to(torch.float32, copy=True) for name, each in self._parameters.items()
        }

    def restart(self) -> None:
        for name, parameter in self._parameters.items():
            self.tensors[name].copy_(parameter.detach())

    def update(self, step: int) -> None:
        if step % self._every == 0:
            # Early on the newest weights count for more, so that the random start soon fades.
            share = max(self._decay, 9 / (step + 10))
            for name, parameter in self._parameters.items():
                self.tensors[name].lerp_(parameter.detach().float(), share)
