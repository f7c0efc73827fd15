"""The tensors that a method merges, upcast to fp32 one chunk at a time, and top-k selection over them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from trainkit.kernels.device import to_device

# Small enough to stay in the cache. Random draws are seeded for each chunk, so a change here changes them.
CHUNK_VALUES = 2**17
# An accelerator takes this many chunks at once, as the host waits for the result of each.
ACCELERATOR_CHUNKS = 2**7
_INTEGERS = {each.itemsize: each for each in (torch.int8, torch.int16, torch.int32, torch.int64)}


def chunk_rows(columns: int) -> int:
    """The rows of a chunk on the CPU."""
    return max(CHUNK_VALUES // columns, 1)


@dataclass(frozen=True)
class Chunk:
    """Some rows in fp32.

    models: [models, rows, columns]. base: [rows, columns], or 0. `start` is a flat index.
    """

    start: int
    models: Tensor
    base: Tensor

    @cached_property
    def deltas(self) -> Tensor:
        return self.models - self.base


@dataclass(frozen=True)
class Operands:
    """Tensors of one shape, in their stored dtypes. Rows run along the last axis, so a vector is one row.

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

    def chunks(self) -> Iterator[Chunk]:
        columns = self.models[0].shape[-1] if self.models[0].ndim else 1
        models = [each.reshape(-1, columns) for each in self.models]
        base = None if self.base is None else self.base.reshape(-1, columns)
        step = chunk_rows(columns) * (1 if self.device.type == "cpu" else ACCELERATOR_CHUNKS)
        for first in range(0, len(models[0]), step):
            rows = slice(first, first + step)
            stacked = torch.empty(len(models), *models[0][rows].shape, device=self.device)
            for wide, stored in zip(stacked, models, strict=True):
                wide.copy_(to_device_of(stored[rows], stacked))
            base_rows = stacked.new_zeros(()) if base is None else to_device_of(base[rows], stacked).float()
            yield Chunk(first * columns, stacked, base_rows)

    def joined(self, function: Callable[[Chunk], Tensor], dtype: torch.dtype | None = None) -> Tensor:
        """Applies `function` to each chunk, and assembles its [rows, columns] results on the CPU."""
        result = torch.empty(self.size, dtype=dtype or self.dtype)
        for chunk in self.chunks():
            values = function(chunk).flatten()
            result[chunk.start : chunk.start + len(values)] = (
                values if values.is_cpu else values.to(result.dtype)
            )
        return result.view(self.models[0].shape)

    def total(self, row_sums: Callable[[Chunk], Tensor]) -> Tensor:
        """Sums each chunk's [..., rows] to [...]. In fp64, so that the number of threads does not matter."""
        return sum((row_sums(chunk).cpu().double().sum(-1) for chunk in self.chunks()), torch.tensor(0.0))

    def combined(self, coefficients: Sequence[float] | Tensor) -> Tensor:
        """The base, plus a weighted sum of the models' differences from it."""
        return self.joined(lambda chunk: chunk.base + (by_model(coefficients, chunk) * chunk.deltas).sum(0))

    def inner_products(self) -> Tensor:
        """[models, models] in fp64, of the flattened differences from the base."""
        return self.total(lambda chunk: row_products(chunk.deltas))


def to_device_of(values: Tensor, like: Tensor) -> Tensor:
    """Copies host values to another tensor's device, in their dtype and without blocking."""
    if like.is_cpu:
        return values
    # As integers, since numpy has no bf16.
    return to_device(values.view(_INTEGERS[values.itemsize]).numpy(), like.device).view(values.dtype)


def by_model(values: Sequence[float] | Tensor, chunk: Chunk) -> Tensor:
    """[models] -> [models, 1, 1]"""
    return to_device_of(torch.as_tensor(values, dtype=torch.float32), chunk.models).view(-1, 1, 1)


def row_products(tensors: Tensor) -> Tensor:
    """[models, rows, columns] -> [models, models, rows]"""
    return torch.stack([(tensors * each).sum(-1) for each in tensors])


Score = Callable[[Chunk], Tensor]
"""Scores each value of a chunk: [rows, columns]."""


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


def order_statistics(operands: Operands, score: Score, ranks: Sequence[int]) -> list[float]:
    """The scores at those ranks, from the smallest up, found without sorting."""
    scores = operands.joined(score, torch.float32).view(-1).numpy()
    scores.partition(ranks)
    return scores[list(ranks)].tolist()


def top_k_threshold(operands: Operands, score: Score, count: int) -> Threshold:
    """The threshold that keeps exactly `count` scores. Ties abound in 16 bits, and the earlier ones win."""
    if count == 0:
        return Threshold(math.inf, 0)
    scores, rank = operands.joined(score, torch.float32).view(-1).numpy(), operands.size - count
    scores.partition(rank)
    least = scores[rank]
    dropped, kept = (int(np.count_nonzero(side == least)) for side in (scores[:rank], scores[rank:]))
    del scores
    return Threshold(
        float(least), _index_of_tie(operands, score, float(least), kept) if dropped else operands.size
    )


def _index_of_tie(operands: Operands, score: Score, value: float, earlier: int) -> int:
    """The flat index of the score that equals `value`, and has `earlier` equal ones before it."""
    for chunk in operands.chunks():
        ties = score(chunk).cpu().numpy() == value
        if earlier < (count := int(np.count_nonzero(ties))):
            return chunk.start + int(np.flatnonzero(ties)[earlier])
        earlier -= count
    raise AssertionError("the scores changed between two passes")
