"""The methods that decide value by value."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from trainkit.merging.methods.method import Values, zero_sum_faults
from trainkit.merging.methods.task_vectors import agreeing
from trainkit.merging.operands import Operands, Part, by_model
from trainkit.merging.selection import order_statistics, top_k_threshold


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
