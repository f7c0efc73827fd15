"""The random decisions behind one dropout mask, of which any stretch can be read alone."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from trainkit.model.placement import to_device
from trainkit.records import Integers
from trainkit.seeds import derive_seed

_LEVELS = 2**16
# An accelerator's generator gives other numbers for another count, so it always draws the same blocks.
_BLOCK = 2**24
# Rows that lie closer than this many decisions are read together.
_GAP = 2**18


@dataclass(frozen=True)
class MaskStream:
    """`size` decisions, seeded by `path`. The rate is rounded to a multiple of 1/65,536."""

    path: tuple[int | str, ...]
    rate: float
    size: int
    device: torch.device

    @property
    def scale(self) -> float:
        """What is kept grows by this."""
        return _LEVELS / (_LEVELS - self._dropped_levels)

    @property
    def _dropped_levels(self) -> int:
        return min(round(self.rate * _LEVELS), _LEVELS - 1)

    def read(self, start: int, stop: int) -> Tensor:
        """[stop - start] bytes: 1 to keep, and 0 to drop."""
        if self.device.type == "cpu":
            # Four decisions from each raw draw: ten times as fast as torch's own sampler.
            bits, (skipped, offset) = np.random.SFC64(derive_seed(*self.path)), divmod(start, 4)
            bits.random_raw(skipped, output=False)
            levels = bits.random_raw(-(-stop // 4) - skipped).view(np.uint16)[offset : offset + stop - start]
            return torch.from_numpy(levels >= self._dropped_levels).view(torch.uint8)
        firsts = range(start - start % _BLOCK, max(stop, start + 1), _BLOCK)
        return _joined([self._block(first)[max(0, start - first) : stop - first] for first in firsts])

    def rows(self, numbers: Integers, shape: tuple[int, ...]) -> Tensor:
        """[len(numbers), *shape], where the stream is rows of that shape. `numbers` rise."""
        width, parts = math.prod(shape), []
        for run in np.split(numbers, np.flatnonzero((np.diff(numbers) - 1) * width > _GAP) + 1):
            covered = self.read(int(run[0]) * width, int(run[-1] + 1) * width).view(-1, *shape)
            has_gaps = len(covered) > len(run)
            parts.append(
                covered.index_select(0, to_device(run - run[0], self.device)) if has_gaps else covered
            )
        return _joined(parts)

    def _block(self, first: int) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(derive_seed(*self.path, first))
        uniform = torch.rand(min(_BLOCK, self.size - first), generator=generator, device=self.device)
        return (uniform >= self._dropped_levels / _LEVELS).view(torch.uint8)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]
