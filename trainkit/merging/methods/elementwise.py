"""The methods that decide value by value: linear merges, and task vectors with their sparsifiers."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from trainkit.merging.methods import Values, zero_sum_faults
from trainkit.merging.methods.operands import (
    Operands,
    Part,
    by_model,
    order_statistics,
    part_rows,
    to_device_of,
    top_k_threshold,
)

Mask = Callable[[Tensor, int], Tensor]
"""From a part of one model's difference [rows, columns], and that part's start, to ones where it keeps."""

_LEAST_NORM = 1e-7


def _magnitudes(part: Part) -> Tensor:
    return part.deltas[0].abs()


def by_magnitude(model: Operands, density: float) -> Mask:
    cut = top_k_threshold(model, _magnitudes, int(density * model.size))
    return lambda delta, start: cut.keeps(delta.abs(), start)


def by_band(model: Operands, density: float, gamma: float) -> Mask:
    kept = int(density * model.size)
    outliers = min(int(gamma * model.size), model.size - kept)
    top, both = (top_k_threshold(model, _magnitudes, count) for count in (outliers, outliers + kept))
    return lambda delta, start: both.keeps(delta.abs(), start) - top.keeps(delta.abs(), start)


def at_random(model: Operands, density: float) -> Mask:
    return lambda delta, start: _draws(model, delta, start).lt_(density)


def at_random_by_rank(model: Operands, density: float, epsilon: float) -> Mask:
    def mask(delta: Tensor, start: int) -> Tensor:
        columns = delta.shape[1]
        ladder = torch.linspace(-epsilon, epsilon, columns) if columns > 1 else torch.zeros(1)
        order = delta.abs().argsort(dim=1, stable=True)
        chances = torch.empty_like(delta).scatter_(1, order, to_device_of(ladder, delta).expand_as(delta))
        return _draws(model, delta, start).lt_(density + chances)

    return mask


def _draws(model: Operands, like: Tensor, start: int) -> Tensor:
    """Uniform, and drawn on the CPU for each of its own parts, so that every device drops the same values."""
    draws, columns = np.empty(like.shape, np.float32), like.shape[1]
    for first in range(0, len(draws), step := part_rows(columns)):
        generator = np.random.default_rng([model.seeds[0], start + first * columns])
        generator.random(dtype=np.float32, out=draws[first : first + step])
    return to_device_of(torch.from_numpy(draws), like)


def _rescaling(model: Operands, mask: Mask) -> float:
    """What gives the thinned difference its former L1 norm."""

    def norms(part: Part) -> Tensor:
        sizes = _magnitudes(part)
        return torch.stack([sizes.sum(-1), (sizes * mask(part.deltas[0], part.start)).sum(-1)])

    before, after = model.total(norms).tolist()
    return before / after if min(before, after) >= _LEAST_NORM else 1.0


def agreeing(deltas: Tensor) -> Tensor:
    """[models, rows, columns]: ones at the sign of the sum. A draw goes to plus, and zeros never count."""
    return (deltas * deltas.sum(0).ge_(0).mul_(2).sub_(1)).gt_(0)


def task_vectors(
    operands: Operands,
    *,
    sparsifier: Callable[..., Mask] | None = None,
    consensus: bool = False,
    weight: Sequence[float],
    normalize: bool,
    lambda_: float,
    rescale: bool = False,
    **thinning: Sequence[float],
) -> Tensor:
    masks = {
        model: sparsifier(operands.only(model), **{name: own[model] for name, own in thinning.items()})
        for model in range(len(weight))
        if sparsifier and thinning["density"][model] < 1
    }
    scales = [
        own * (_rescaling(operands.only(model), masks[model]) if rescale and model in masks else 1)
        for model, own in enumerate(weight)
    ]

    def merged(part: Part) -> Tensor:
        terms, weights = part.deltas * by_model(scales, part), by_model(weight, part)
        for model, mask in masks.items():
            terms[model] *= mask(part.deltas[model], part.start)
        counts = agreeing(terms) if consensus else None
        total = (terms if counts is None else terms.mul_(counts)).sum(0)
        if normalize:
            divisor = (weights if counts is None else counts.mul_(weights)).sum(0)
            total /= divisor.masked_fill(divisor.abs() < 1e-8, 1)
        return total.mul_(lambda_).add_(part.base)

    return operands.joined(merged)


def weight_faults(values: Values, size: int) -> Iterator[str]:
    if values["normalize"] and any(values["weight"]):
        yield from zero_sum_faults(values["weight"], "normalize")


def count_faults(values: Values, size: int) -> Iterator[str]:
    yield from weight_faults(values, size)
    for density in values["density"]:
        if int(density * size) == 0:
            yield f"density {density:g} keeps none of {size:,} values; raise it, or set the weight to 0"


def chance_faults(values: Values, size: int) -> Iterator[str]:
    yield from weight_faults(values, size)
    for density, epsilon in zip(values["density"], values["epsilon"], strict=True):
        if density < 1 and not 0 < density - epsilon <= density + epsilon < 1:
            yield f"density {density:g} plus or minus epsilon {epsilon:g} must lie between 0 and 1"


# The methods that decide value by value.


def linear(operands: Operands, *, weight: Sequence[float], normalize: bool) -> Tensor:
    return operands.combined([each / sum(weight) for each in weight] if normalize else weight)


def linear_faults(values: Values, size: int) -> Iterator[str]:
    if values["normalize"]:
        yield from zero_sum_faults(values["weight"], "normalize")


def passthrough(operands: Operands, *, scale: Sequence[float]) -> Tensor:
    return operands.combined(scale)


def nearswap(operands: Operands, *, t: float) -> Tensor:
    return operands.joined(
        lambda part: part.base + part.deltas[0] * (t / part.deltas[0].abs().clamp(min=1e-6)).clamp(0, 1)
    )


def arcee_fusion(operands: Operands) -> Tensor:
    """Takes the model's value where its change is an outlier, weighed by how much its row has changed."""

    def importance(part: Part) -> Tensor:
        ours, theirs = (each.softmax(-1) + 1e-8 for each in (part.models[0], part.base))
        return part.deltas[0].abs() * (ours * (ours / theirs).log()).sum(-1, keepdim=True)

    places = [int(share * (operands.size - 1)) for share in (0.25, 0.5, 0.75)]
    lower, median, upper = order_statistics(operands, importance, places)
    least = median + 1.5 * (upper - lower)
    return operands.joined(lambda part: torch.where(importance(part) >= least, part.models[0], part.base))


def sce(operands: Operands, *, select_topk: float) -> Tensor:
    def variance(part: Part) -> Tensor:
        # From the first model, so that models which agree give exactly zero.
        spread = part.deltas - part.deltas[0]
        return (spread - spread.mean(0)).square().mean(0)

    cut = None
    if select_topk < 1:
        varying = int(operands.total(lambda part: variance(part).count_nonzero(-1)))
        cut = top_k_threshold(operands, variance, int(select_topk * varying))

    def selected(part: Part) -> Tensor:
        return part.deltas * cut.keeps(variance(part), part.start) if cut else part.deltas

    energies = operands.total(lambda part: selected(part).square().sum(-1))
    weights = energies / energies.sum() if energies.any() else energies

    def merged(part: Part) -> Tensor:
        deltas = selected(part)
        counted = by_model(weights, part) * agreeing(deltas)
        return part.base + (counted * deltas).sum(0) / counted.sum(0).clamp(min=1e-6)

    return operands.joined(merged)


def ram(operands: Operands, *, epsilon: float, r: float = 0, alpha: float = 0) -> Tensor:
    """The mean of the differences that are active. `r` strengthens one that is active alone."""

    def overlaps(part: Part) -> Tensor:
        """[shared or alone, models, rows]"""
        active = part.deltas.abs() > epsilon
        is_alone = active.sum(0) == 1
        return torch.stack([(active & ~is_alone).sum(-1), (active & is_alone).sum(-1)])

    boosts = torch.zeros(len(operands.models))
    if r:
        shared, alone = operands.total(overlaps)
        boosts = r * (shared / alone.clamp(min=1)).clamp(max=alpha)

    def merged(part: Part) -> Tensor:
        active = part.deltas.abs() > epsilon
        count = active.sum(0)
        terms = part.deltas * active * (1 + by_model(boosts, part) * (count == 1))
        return part.base + terms.sum(0) / count.clamp(min=1)

    return operands.joined(merged)
