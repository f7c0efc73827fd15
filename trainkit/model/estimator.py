"""A head that estimates a sequence's quality from the mean of its decoder states."""

import numpy as np
import torch
from torch import Tensor, nn

from trainkit.model.placement import to_device
from trainkit.model.products import Linear
from trainkit.records import Integers

_WIDTHS = (3072, 1024)


class Estimator(nn.Module):
    def __init__(self, hidden_size: int) -> None:
        super().__init__()
        self.first = Linear(hidden_size, _WIDTHS[0])
        self.second = Linear(*_WIDTHS)
        self.output = Linear(_WIDTHS[1], 1)

    def forward(self, means: Tensor) -> Tensor:
        """[sequences, hidden] -> [sequences]"""
        return self.output(self.second(self.first(means).relu()).relu())[:, 0]


def sequence_means(hidden: Tensor, lengths: Integers, places: Integers | slice = slice(None)) -> Tensor:
    """[tokens, hidden] -> [sequences, hidden], in at least fp32.

    If `hidden` holds only the tokens at `places`, this is their share of each mean.
    """
    wide = hidden.to(torch.promote_types(hidden.dtype, torch.float32))
    owners = to_device(np.repeat(np.arange(len(lengths)), lengths)[places], hidden.device)
    sums = wide.new_zeros(len(lengths), wide.shape[1]).index_add(0, owners, wide)
    return sums / to_device(lengths, hidden.device)[:, None]
