"""Muon: Nesterov momentum, orthogonalized by Newton-Schulz iteration."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from trainkit.optim.factories import STEP, Groups, OptimizerFactory

Product = Callable[[Tensor, Tensor], Tensor]
"""left @ right.T"""

# An iteration takes each singular value s to a s + b s^3 + c s^5. Five bring all but the tiniest near 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_MIN_NORM = 1e-7
# Each iteration multiplies a Gram matrix's rounding errors by twelve, so it is recomputed after this many.
_MAX_GRAM_ITERATIONS = 3
# The usual root mean square of AdamW's update. An orthogonal matrix has 1 / sqrt(its longer side).
_ADAMW_RMS = 0.2


def newton_schulz(
    matrix: Tensor, iterations: int, dtype: torch.dtype, product: Product = functional.linear
) -> Tensor:
    """[rows, columns] -> the same in `dtype`, with singular values near 1, by Newton-Schulz iteration."""
    is_tall = len(matrix) > matrix.shape[1]
    norm = torch.linalg.vector_norm(torch.linalg.vector_norm(matrix, dim=1))
    wide = (matrix / norm.clamp(min=_MIN_NORM)).to(dtype)
    wide = wide.T.contiguous() if is_tall else wide
    if dtype == torch.bfloat16:
        for _ in range(iterations):
            wide = _iterate_bf16(wide)
    else:
        at_once = _MAX_GRAM_ITERATIONS if wide.shape[1] >= 2 * len(wide) else 1
        for done in range(0, iterations, at_once):
            wide = _iterate_on_gram(wide, min(at_once, iterations - done), product)
    return wide.T if is_tall else wide


def _iterate_bf16(wide: Tensor) -> Tensor:
    """One iteration. `addmm` fuses each sum into its product, so that it is rounded once."""
    gram = wide @ wide.T
    return torch.addmm(wide, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), wide, beta=_A)


def _iterate_on_gram(wide: Tensor, times: int, product: Product) -> Tensor:
    """Iterate on the small [rows, rows] Gram matrix, and apply the combined factor once."""
    gram = product(wide, wide)
    combined = factor = _factor(gram, product)
    for _ in range(times - 1):
        gram = product(product(factor, gram), factor)
        factor = _factor(gram, product)
        combined = product(factor, combined.T)
    return product(combined, wide.T)


def _factor(gram: Tensor, product: Product) -> Tensor:
    """a I + b G + c G G, for a symmetric G."""
    factor = product(gram, gram).mul_(_C).add_(gram, alpha=_B)
    factor.diagonal().add_(_A)
    return factor


class FullMatrices:
    """Applies a function to full matrices of which a rank may hold shards. This base is for one process."""

    def rounds(self, names: Iterable[str]) -> list[list[str]]:
        """The matrices that are best given to `apply` together."""
        return [[name] for name in names]

    def apply(self, function: Callable[[Tensor], Tensor], parts: Mapping[str, Tensor]) -> None:
        """Overwrite each shard with its part of `function(full matrix)`. All ranks name the same ones."""
        for part in parts.values():
            part.copy_(function(part))


@dataclass(frozen=True)
class MatrixWork:
    """How Muon gathers and multiplies full matrices, and in which dtype."""

    matrices: FullMatrices = field(default_factory=FullMatrices)
    product: Product = functional.linear
    dtype: torch.dtype = torch.float32


class Muon(OptimizerFactory):
    """Muon on sharded matrices and in any dtype, which torch's version does not support.

    The update's direction overwrites the gradient, and so takes no extra memory.
    """

    moments = ("momentum",)
    work = MatrixWork()

    def _make(self, groups: Groups) -> torch.optim.Optimizer:
        """A bare optimizer, which only holds the groups and the state."""
        return torch.optim.Optimizer(groups, {})

    def start(self, parameter: Tensor, shape: Sequence[int]) -> dict[str, Tensor]:
        """Muon needs no step count."""
        return {key: each for key, each in super().start(parameter, shape).items() if key != STEP}

    def rounds(self, names: Iterable[str]) -> list[list[str]]:
        return self.work.matrices.rounds(names)

    @torch.no_grad()
    def step(self) -> None:
        active = {
            name: (weight, group)
            for group in self.optimizer.param_groups
            for name, weight in zip(group["param_names"], group["params"], strict=True)
            if weight.grad is not None
        }
        for names in self.rounds(active):
            directions = {name: self._nesterov(active[name][0]) for name in names}
            self.work.matrices.apply(self._direction, directions)
            for name, direction in directions.items():
                weight, group = active[name]
                if group["weight_decay"]:
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(direction, alpha=group["lr"])

    def _nesterov(self, weight: Tensor) -> Tensor:
        """Update the momentum, and overwrite the gradient with Nesterov's update."""
        assert weight.grad is not None
        decay, momentum = self._config.muon_momentum, self.optimizer.state[weight]["momentum"]
        return weight.grad.lerp_(momentum.lerp_(weight.grad, 1 - decay), decay)

    def _direction(self, matrix: Tensor) -> Tensor:
        """Orthogonalize [rows, columns], and scale it to the size of an AdamW update at a rate of 1."""
        unit = newton_schulz(matrix, self._config.muon_iterations, self.work.dtype, self.work.product)
        return unit.to(matrix.dtype).mul_(_ADAMW_RMS * max(matrix.shape) ** 0.5)
