"""The element-wise merge methods: linear merges, and task vectors with their sparsifiers."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from trainkit.merging.methods.operands import (
    Chunk,
    Operands,
    by_model,
    chunk_rows,
    order_statistics,
    to_device_of,
    top_k_threshold,
)

Mask = Callable[[Tensor, int], Tensor]
"""Maps a chunk of a task vector [rows, columns], and its flat start index, to ones where values are kept."""

_MIN_NORM = 1e-7


def linear(operands: Operands, *, weight: Sequence[float], normalize: bool) -> Tensor:
    return operands.combined([each / sum(weight) for each in weight] if normalize else weight)


def passthrough(operands: Operands, *, scale: Sequence[float]) -> Tensor:
    return operands.combined(scale)


def task_vectors(
    operands: Operands,
    *,
    sparsifier: Callable[..., Mask] | None = None,
    consensus: bool = False,
    weight: Sequence[float],
    normalize: bool,
    lambda_: float,
    rescale: bool = False,
    **sparsity: Sequence[float],
) -> Tensor:
    """Adds the weighted task vectors to the base: task arithmetic, TIES, DARE, Breadcrumbs and DELLA."""
    masks = {
        model: sparsifier(operands.only(model), **{name: value[model] for name, value in sparsity.items()})
        for model in range(len(weight))
        if sparsifier and sparsity["density"][model] < 1
    }
    scales = [
        value * (_rescaling(operands.only(model), masks[model]) if rescale and model in masks else 1)
        for model, value in enumerate(weight)
    ]

    def merged(chunk: Chunk) -> Tensor:
        terms, weights = chunk.deltas * by_model(scales, chunk), by_model(weight, chunk)
        for model, mask in masks.items():
            terms[model] *= mask(chunk.deltas[model], chunk.start)
        counts = _sign_consensus(terms) if consensus else None
        total = (terms if counts is None else terms.mul_(counts)).sum(0)
        if normalize:
            divisor = (weights if counts is None else counts.mul_(weights)).sum(0)
            total /= divisor.masked_fill(divisor.abs() < 1e-8, 1)
        return total.mul_(lambda_).add_(chunk.base)

    return operands.joined(merged)


def _magnitudes(chunk: Chunk) -> Tensor:
    return chunk.deltas[0].abs()


def by_magnitude(model: Operands, density: float) -> Mask:
    threshold = top_k_threshold(model, _magnitudes, int(density * model.size))
    return lambda delta, start: threshold.keeps(delta.abs(), start)


def by_band(model: Operands, density: float, gamma: float) -> Mask:
    kept = int(density * model.size)
    outliers = min(int(gamma * model.size), model.size - kept)
    top, both = (top_k_threshold(model, _magnitudes, count) for count in (outliers, outliers + kept))
    return lambda delta, start: both.keeps(delta.abs(), start) - top.keeps(delta.abs(), start)


def at_random(model: Operands, density: float) -> Mask:
    return lambda delta, start: _uniform(model, delta, start).lt_(density)


def at_random_by_rank(model: Operands, density: float, epsilon: float) -> Mask:
    def mask(delta: Tensor, start: int) -> Tensor:
        columns = delta.shape[1]
        offsets = torch.linspace(-epsilon, epsilon, columns) if columns > 1 else torch.zeros(1)
        order = delta.abs().argsort(dim=1, stable=True)
        probabilities = torch.empty_like(delta).scatter_(
            1, order, to_device_of(offsets, delta).expand_as(delta)
        )
        return _uniform(model, delta, start).lt_(density + probabilities)

    return mask


def _uniform(model: Operands, like: Tensor, start: int) -> Tensor:
    """Uniform noise, drawn on the CPU and seeded by CPU chunk, so that every device drops the same values."""
    draws, columns = np.empty(like.shape, np.float32), like.shape[1]
    for first in range(0, len(draws), step := chunk_rows(columns)):
        generator = np.random.default_rng([model.seeds[0], start + first * columns])
        generator.random(dtype=np.float32, out=draws[first : first + step])
    return to_device_of(torch.from_numpy(draws), like)


def _rescaling(model: Operands, mask: Mask) -> float:
    """The factor that restores the L1 norm of a sparsified task vector."""

    def norms(chunk: Chunk) -> Tensor:
        sizes = _magnitudes(chunk)
        return torch.stack([sizes.sum(-1), (sizes * mask(chunk.deltas[0], chunk.start)).sum(-1)])

    before, after = model.total(norms).tolist()
    return before / after if min(before, after) >= _MIN_NORM else 1.0


def _sign_consensus(deltas: Tensor) -> Tensor:
    """The sign consensus of TIES, [models, rows, columns]. A tie goes to plus, and zeros never count."""
    return (deltas * deltas.sum(0).ge_(0).mul_(2).sub_(1)).gt_(0)


def nearswap(operands: Operands, *, t: float) -> Tensor:
    return operands.joined(
        lambda chunk: chunk.base + chunk.deltas[0] * (t / chunk.deltas[0].abs().clamp(min=1e-6)).clamp(0, 1)
    )


def arcee_fusion(operands: Operands) -> Tensor:
    """Takes the model's value where its change is an outlier, weighed by how much its row has changed."""

    def importance(chunk: Chunk) -> Tensor:
        p, q = (each.softmax(-1) + 1e-8 for each in (chunk.models[0], chunk.base))
        return chunk.deltas[0].abs() * (p * (p / q).log()).sum(-1, keepdim=True)

    ranks = [int(share * (operands.size - 1)) for share in (0.25, 0.5, 0.75)]
    lower, median, upper = order_statistics(operands, importance, ranks)
    threshold = median + 1.5 * (upper - lower)
    return operands.joined(
        lambda chunk: torch.where(importance(chunk) >= threshold, chunk.models[0], chunk.base)
    )


def sce(operands: Operands, *, select_topk: float) -> Tensor:
    def variance(chunk: Chunk) -> Tensor:
        # From the first model, so that models which agree give exactly zero.
        spread = chunk.deltas - chunk.deltas[0]
        return (spread - spread.mean(0)).square().mean(0)

    threshold = None
    if select_topk < 1:
        varying = int(operands.total(lambda chunk: variance(chunk).count_nonzero(-1)))
        threshold = top_k_threshold(operands, variance, int(select_topk * varying))

    def selected(chunk: Chunk) -> Tensor:
        return chunk.deltas * threshold.keeps(variance(chunk), chunk.start) if threshold else chunk.deltas

    energies = operands.total(lambda chunk: selected(chunk).square().sum(-1))
    weights = energies / energies.sum() if energies.any() else energies

    def merged(chunk: Chunk) -> Tensor:
        deltas = selected(chunk)
        counted = by_model(weights, chunk) * _sign_consensus(deltas)
        return chunk.base + (counted * deltas).sum(0) / counted.sum(0).clamp(min=1e-6)

    return operands.joined(merged)


def ram(operands: Operands, *, epsilon: float, r: float = 0, alpha: float = 0) -> Tensor:
    """The mean of the differences above `epsilon`. `r` boosts one where it is the only one."""

    def overlaps(chunk: Chunk) -> Tensor:
        """[shared or alone, models, rows]"""
        active = chunk.deltas.abs() > epsilon
        is_alone = active.sum(0) == 1
        return torch.stack([(active & ~is_alone).sum(-1), (active & is_alone).sum(-1)])

    boosts = torch.zeros(len(operands.models))
    if r:
        shared, alone = operands.total(overlaps)
        boosts = r * (shared / alone.clamp(min=1)).clamp(max=alpha)

    def merged(chunk: Chunk) -> Tensor:
        active = chunk.deltas.abs() > epsilon
        count = active.sum(0)
        terms = chunk.deltas * active * (1 + by_model(boosts, chunk) * (count == 1))
        return chunk.base + terms.sum(0) / count.clamp(min=1)

    return operands.joined(merged)
