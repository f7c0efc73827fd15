"""The tensors that a method merges, widened to fp32 a few rows at a time, and top-k selection over them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trainkit.kernels.device import to_device

# Small enough to stay in the cache. Random draws are seeded for each part, so a change here changes them.
PART_VALUES = 2**17
# An accelerator takes so many parts as one, as the host waits for the result of each.
ACCELERATOR_PARTS = 2**7
_INTEGERS = {each.itemsize: each for each in (torch.int8, torch.int16, torch.int32, torch.int64)}


def part_rows(columns: int) -> int:
    """The rows of a part on the CPU."""
    return max(PART_VALUES // columns, 1)


@dataclass(frozen=True)
class Part:
    """models: [models, rows, columns]. base: [rows, columns], or a zero. `start` is a flat index."""

    start: int
    models: Tensor
    base: Tensor

    @cached_property
    def deltas(self) -> Tensor:
        return self.models - self.base


@dataclass(frozen=True)
class Operands:
    """Tensors of one shape, in their stored types. Rows run along the last axis, so a vector is one row.

    There is a seed for each of `models`. `dtype` is that of the result.
    """

    models: Sequence[Tensor]
    base: Tensor | None = None
    seeds: Sequence[int] = ()
    dtype: torch.dtype = torch.float32
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (it is immutable)

    @property
    def size(self) -> int:
        return self.models[0].numel()

    def only(self, model: int) -> "Operands":
        return replace(self, models=self.models[model : model + 1], seeds=self.seeds[model : model + 1])

    def transposed(self) -> "Operands":
        base = None if self.base is None else self.base.transpose(0, -1)
        return replace(self, models=[each.transpose(0, -1) for each in self.models], base=base)

    def parts(self) -> Iterator[Part]:
        columns = self.models[0].shape[-1] if self.models[0].ndim else 1
        models = [each.reshape(-1, columns) for each in self.models]
        base = None if self.base is None else self.base.reshape(-1, columns)
        step = part_rows(columns) * (1 if self.device.type == "cpu" else ACCELERATOR_PARTS)
        for first in range(0, len(models[0]), step):
            rows = slice(first, first + step)
            stacked = torch.empty(len(models), *models[0][rows].shape, device=self.device)
            for wide, stored in zip(stacked, models, strict=True):
                wide.copy_(to_device_of(stored[rows], stacked))
            own = stacked.new_zeros(()) if base is None else to_device_of(base[rows], stacked).float()
            yield Part(first * columns, stacked, own)

    def joined(self, function: Callable[[Part], Tensor], dtype: torch.dtype | None = None) -> Tensor:
        """The whole tensor, on the CPU, whose [rows, columns] that function gives for each part."""
        result = torch.empty(self.size, dtype=dtype or self.dtype)
        for part in self.parts():
            values = function(part).flatten()
            result[part.start : part.start + len(values)] = (
                values if values.is_cpu else values.to(result.dtype)
            )
        return result.view(self.models[0].shape)

    def total(self, row_sums: Callable[[Part], Tensor]) -> Tensor:
        """[..., rows] of each part -> [...]. In fp64, so that the number of threads does not show."""
        return sum((row_sums(part).cpu().double().sum(-1) for part in self.parts()), torch.tensor(0.0))

    def combined(self, shares: Sequence[float] | Tensor) -> Tensor:
        """The base, plus those shares of the models' differences from it."""
        return self.joined(lambda part: part.base + (by_model(shares, part) * part.deltas).sum(0))

    def inner_products(self) -> Tensor:
        """[models, models] in fp64, of the flattened differences from the base."""
        return self.total(lambda part: row_products(part.deltas))


def to_device_of(values: Tensor, beside: Tensor) -> Tensor:
    """From the host to that tensor's device, in their own type, and without waiting for it."""
    if beside.is_cpu:
        return values
    # As integers, since numpy has no bf16.
    return to_device(values.view(_INTEGERS[values.itemsize]).numpy(), beside.device).view(values.dtype)


def by_model(values: Sequence[float] | Tensor, part: Part) -> Tensor:
    """[models] -> [models, 1, 1]"""
    return to_device_of(torch.as_tensor(values, dtype=torch.float32), part.models).view(-1, 1, 1)


def row_products(tensors: Tensor) -> Tensor:
    """[models, rows, columns] -> [models, models, rows]"""
    return torch.stack([(tensors * each).sum(-1) for each in tensors])


# Finds a tensor's largest scores without sorting it.


Score = Callable[[Part], Tensor]
"""[rows, columns]"""


@dataclass(frozen=True)
class Threshold:
    """Keeps the scores above `least`, and those equal to it whose flat index is below `edge`."""

    least: float
    edge: int

    def keeps(self, scores: Tensor, start: int) -> Tensor:
        """Overwrites the scores with ones and zeros, which CPUs handle much faster than booleans."""
        flat, edge = scores.view(-1), max(self.edge - start, 0)
        flat[:edge].ge_(self.least)
        flat[edge:].gt_(self.least)
        return scores


def order_statistics(operands: Operands, score: Score, places: Sequence[int]) -> list[float]:
    """The scores that would stand at those places, were all sorted from the smallest up."""
    scores = operands.joined(score, torch.float32).view(-1).numpy()
    scores.partition(places)
    return scores[list(places)].tolist()


def top_k_threshold(operands: Operands, score: Score, count: int) -> Threshold:
    """Exactly `count` scores. Equal ones abound among 16-bit weights, and the earlier of them win."""
    if count == 0:
        return Threshold(math.inf, 0)
    scores, place = operands.joined(score, torch.float32).view(-1).numpy(), operands.size - count
    scores.partition(place)
    least = scores[place]
    dropped, kept = (int(np.count_nonzero(side == least)) for side in (scores[:place], scores[place:]))
    del scores
    return Threshold(
        float(least), _index_of_tie(operands, score, float(least), kept) if dropped else operands.size
    )


def _index_of_tie(operands: Operands, score: Score, value: float, earlier: int) -> int:
    """The flat index of the score that equals `value`, and has so many like it before it."""
    for part in operands.parts():
        ties = score(part).cpu().numpy() == value
        if earlier < (count := int(np.count_nonzero(ties))):
            return part.start + int(np.flatnonzero(ties)[earlier])
        earlier -= count
    raise AssertionError("the scores changed between two passes")
