"""GPTQ: rounds one input channel at a time, and lets the remaining ones compensate for each error."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainkit.kernels.quantized import Fp8Grid, QuantGrid

_DAMPINGS = (0.01, 0.1, 1.0)
_BLOCK = 128


@dataclass(frozen=True)
class ErrorFeedback:
    """How GPTQ spreads rounding errors.

    `order` lists the inputs as they are rounded. shares[i, j], for i < j, is how much of the error of the
    i-th is added to the j-th. `damping` is the fraction of the mean diagonal that was added.
    """

    order: Tensor
    shares: Tensor
    damping: float


def is_singular(hessian: Tensor) -> bool:
    """Whether the inputs span under half of their directions, whatever their sizes."""
    scales = hessian.diagonal().clamp(min=1e-30).rsqrt()
    correlations = hessian * scales
    correlations.mul_(scales[:, None]).diagonal().add_(1e-4)
    factor, failed = torch.linalg.cholesky_ex(correlations)
    return bool(failed) or bool((factor.diagonal().square() < 1e-3).float().mean() > 0.5)


def error_feedback(hessian: Tensor, *, singular: bool = False) -> ErrorFeedback | None:
    """Factors a Hessian in activation order. None if no damping makes it positive definite.

    With H = R Rt for an upper triangle R, the shares are R's columns over their diagonal. That is the usual
    update by the Cholesky factor of H's inverse, with no inverse to compute.
    """
    backwards = hessian.diagonal().argsort(descending=True, stable=True).flip(0)
    for damping in _DAMPINGS[singular:]:
        damped = hessian[backwards[:, None], backwards]
        damped.diagonal().add_(damping * hessian.diagonal().mean())
        factor, failed = torch.linalg.cholesky_ex(damped)
        del damped
        if not failed and factor.diagonal().isfinite().all():
            return ErrorFeedback(
                backwards.flip(0), factor.div_(factor.diagonal().clone()).flip(0, 1), damping
            )
    return None


def gptq_codes(
    weight: Tensor, grid: QuantGrid, feedback: ErrorFeedback, unrounded: Tensor | None = None
) -> Tensor:
    """weight: [outputs, inputs] -> codes of that shape. The grid is fixed ahead, so no order is stored.

    `unrounded`, of that shape too, is filled with the numbers that were rounded to the codes.
    """
    order, shares = feedback.order, feedback.shares
    scales, zeros = (each.squeeze(2).T.contiguous() for each in (grid.scales, grid.zeros))
    inputs, groups = order.tolist(), (order // (len(order) // len(scales))).tolist()
    # Each input's row holds its weights at first, and their errors once it is rounded.
    errors = weight.T[order]
    codes = torch.empty_like(errors, dtype=torch.float16 if isinstance(grid, Fp8Grid) else torch.uint8)
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = torch.addmm(errors[block], shares[:start, block].T, errors[:start])
        within = shares[block, block].T.contiguous()
        for at, target in enumerate(wanted):
            scale, zero = scales[groups[start + at]], zeros[groups[start + at]]
            target.addmv_(errors[start : start + at].T, within[at, :at]).div_(scale)
            if unrounded is not None:
                unrounded[:, inputs[start + at]] = target + zero
            codes[start + at] = grid.snap(target, zero)
            errors[start + at].addcmul_(target.sub_(zero), scale, value=-1)
    return codes[order.argsort()].T
