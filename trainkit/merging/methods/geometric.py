"""The spherical merge methods. Each is a weighted sum, whose coefficients follow from inner products."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from trainkit.merging.methods import Undefined, sums_to_zero
from trainkit.merging.methods.operands import Chunk, Operands, row_products, to_device_of

_NEARLY_PARALLEL = 0.9995


def _cosine(products: Tensor, min_norm: float) -> Tensor:
    """[2, 2, ...] -> [...]"""
    first, second = (products[each, each].sqrt().clamp(min=min_norm) for each in (0, 1))
    return (products[0, 1] / (first * second)).clamp(-1, 1)


def _slerp_coefficients(cosine: Tensor, t: float, is_straight: Tensor) -> Tensor:
    """The SLERP coefficients of the two ends: [...] -> [2, ...]."""
    angle = cosine.acos()
    return torch.stack([torch.where(is_straight, at, (at * angle).sin() / angle.sin()) for at in (1 - t, t)])


def slerp(operands: Operands, *, t: float) -> Tensor:
    assert operands.base is not None
    ends = replace(operands, models=[operands.base, *operands.models], base=None)
    cosine = _cosine(ends.inner_products(), 1e-8)
    return ends.combined(_slerp_coefficients(cosine, t, cosine.abs() > _NEARLY_PARALLEL))


def nuslerp(
    operands: Operands, *, weight: Sequence[float], nuslerp_flatten: bool, nuslerp_row_wise: bool
) -> Tensor:
    t = 0.5 if sums_to_zero(weight) else weight[1] / sum(weight)

    def coefficients(products: Tensor) -> Tensor:
        cosine = _cosine(products, 1e-7)
        return _slerp_coefficients(cosine, t, cosine.abs() == 1)

    def by_vector(chunk: Chunk) -> Tensor:
        return chunk.base + (coefficients(row_products(chunk.deltas))[..., None] * chunk.deltas).sum(0)

    if nuslerp_flatten:
        return operands.combined(coefficients(operands.inner_products()))
    if nuslerp_row_wise:
        return operands.transposed().joined(by_vector).transpose(0, -1).contiguous()
    return operands.joined(by_vector)


def multislerp(operands: Operands, *, weight: Sequence[float], normalize_weights: bool, eps: float) -> Tensor:
    """The mean direction, at the mean length."""
    weights = torch.tensor(weight, dtype=torch.float64) / (sum(weight) if normalize_weights else 1)
    products = operands.inner_products()
    norms = products.diagonal().sqrt()
    direction = weights / (norms + eps).clamp(min=1e-30)
    length = (direction @ products @ direction).clamp(min=0).sqrt()
    if length > eps:
        return operands.combined(direction / length * (weights @ norms))
    if len(weight) > 2 and (weights * norms).any():
        raise Undefined("the models' directions cancel, so they have no mean; change the weights")
    return operands.combined(weights)


def karcher(operands: Operands, *, max_iter: float, tol: float) -> Tensor:
    """The point of the sphere that is nearest to all directions, at the mean length."""
    products = operands.inner_products()
    norms = products.diagonal().sqrt()
    units = torch.eye(len(norms), dtype=torch.float64)[norms > 0] / norms.clamp(min=1e-30)
    if not len(units):
        return operands.combined(norms)

    def length(coefficients: Tensor) -> Tensor:
        return (coefficients @ products @ coefficients).clamp(min=0).sqrt()

    mean = units.mean(0)
    mean = mean / length(mean) if length(mean) > tol else units[0]
    for _ in range(int(max_iter)):
        cosines = (units @ products @ mean).clamp(-1, 1)[:, None]
        stretch = torch.where(cosines.abs() < 1, cosines.acos() / cosines.acos().sin(), 0)
        tangent = (stretch * (units - cosines * mean)).mean(0)
        if (step := length(tangent)) <= tol:
            break
        mean = mean * step.cos() + tangent * step.sin() / step
        mean = mean / length(mean)
    return operands.combined(mean * norms.mean())


def model_stock(operands: Operands, *, filter_wise: bool) -> Tensor:
    count = len(operands.models)
    pairs = torch.triu_indices(count, count, 1)

    def share(products: Tensor) -> Tensor:
        """[models, models, ...] -> [...]: how far to go from the base to the models' mean."""
        first, second = to_device_of(pairs, products)
        norms = (products[first, first].sqrt() * products[second, second].sqrt()).clamp(min=1e-6)
        cosine = (products[first, second] / norms).clamp(-1, 1).mean(0)
        divisor = 1 + (count - 1) * cosine
        # At this pole the differences cancel, so the base is kept.
        return torch.where(divisor.abs() < 1e-6, 0, count * cosine / divisor)

    if not filter_wise:
        return operands.combined(share(operands.inner_products()).expand(count) / count)
    return operands.joined(
        lambda chunk: chunk.base + share(row_products(chunk.deltas))[:, None] * chunk.deltas.mean(0)
    )
