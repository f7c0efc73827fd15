"""Fits each layer to what the original model computes there, from the inputs that the quantized one has.

GPTQ imitates a layer, so the errors of the layers before it pass through. Here a ridge regression first moves
the weights to cancel those errors, as in GPTAQ and Qronos, and GPTQ then rounds the result.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from trainkit.kernels.linear import add_weight_gradient
from trainkit.kernels.quantized import QuantGrid, split_into_groups
from trainkit.models.base import NO_DROPOUT
from trainkit.quantization.awq import clipped_grid
from trainkit.quantization.calibration import (
    EXPERT_BATCH,
    CalibratedBlock,
    check_no_overflow,
    fewest_tokens,
    tokens_by_expert,
)
from trainkit.quantization.gptq import error_feedback, gptq_codes
from trainkit.specs.block import Site
from trainkit.specs.quantization import Scheme

# Shares of the Hessian's diagonal. With less, either step fits the calibration text and not others like it.
_RIDGE, _DAMPING = 0.4, 0.15


@dataclass(frozen=True)
class Rounding:
    """A matrix on its way to being packed. unrounded: [outputs, groups, group size], the codes as reals."""

    grid: QuantGrid
    unrounded: Tensor

    @property
    def codes(self) -> Tensor:
        return self.unrounded.round().clamp_(0, 2**self.grid.bits - 1)

    @property
    def matrix(self) -> Tensor:
        """[outputs, inputs]"""
        return self.codes.sub_(self.grid.zeros).mul_(self.grid.scales).flatten(1)


@dataclass(frozen=True)
class _Pass:
    """Some tokens, and the calls that run them in either model. importance: [tokens, 1]."""

    quantized: Callable[[], object]
    original: Callable[[], object]
    importance: Tensor


class Refit:
    """Rounds the layers of `block` in the order in which they compute, each on the inputs that it will have.

    `original` is the same block in the unquantized model, and `targets` are its outputs, for each batch.
    `dtype` is that of the scales. `is_rare` gets an entry for each expert.
    """

    def __init__(
        self,
        block: CalibratedBlock,
        original: CalibratedBlock,
        targets: Sequence[Tensor],
        schemes: Mapping[str, Scheme],
        dtype: torch.dtype,
    ) -> None:
        self._block, self._original, self._schemes, self._dtype = block, original, schemes, dtype
        self.is_rare: list[bool] = []
        # A few tokens have huge states, which would outweigh all the others. Norms make errors relative.
        sizes = [each.norm(dim=1, keepdim=True).clamp(min=1e-20) for each in targets]
        typical = torch.cat(sizes).median()
        self._passes = [
            _Pass(
                partial(block.output, ours), partial(original.output, theirs), (typical / size).clamp(max=1)
            )
            for ours, theirs, size in zip(block.activations, original.activations, sizes, strict=True)
        ]

    def roundings(self) -> dict[str, Rounding]:
        """By path in the block, whose weights are set to them."""
        found, sites = dict[str, Rounding](), self._block.sites
        for site in (each for each in sites if not each.expert):
            found |= self._rounded(site, self._passes)
        for expert, passes in self._expert_passes():
            for site in (each for each in sites if each.expert == expert):
                found |= self._rounded(site, passes)
        return found

    def _expert_passes(self) -> Iterator[tuple[str, list[_Pass]]]:
        """In both models an expert gets the tokens that the quantized one routes to it."""
        importance = torch.cat([each.importance for each in self._passes])
        for path, mixture in self._block.mixtures.items():
            twin = self._original.mixtures[path]
            ours = torch.cat([_inputs_of([mixture], each.quantized)[0] for each in self._passes])
            theirs = torch.cat([_inputs_of([twin], each.original)[0] for each in self._passes])
            for number, (tokens, routed) in enumerate(tokens_by_expert(mixture, ours)):
                self.is_rare.append(routed < fewest_tokens(mixture.spec.expert.width))
                passes = [
                    _Pass(
                        partial(mixture.experts[number], ours[each], NO_DROPOUT),
                        partial(twin.experts[number], theirs[each], NO_DROPOUT),
                        importance[each],
                    )
                    for each in tokens.split(EXPERT_BATCH)
                ]
                yield f"{path}.experts.{number}", passes

    def _rounded(self, site: Site, passes: Iterable[_Pass]) -> dict[str, Rounding]:
        weights, scheme = self._block.weights(site), self._schemes[site.modules[0]]
        weight = torch.cat(weights)
        hessian, errors = self._moments(site, weight, passes)
        weight += correction(hessian, errors)
        hessian.diagonal().mul_(1 + _DAMPING)
        feedback = error_feedback(hessian)
        hessian.diagonal().add_(0.01 * hessian.diagonal().median())
        grid = clipped_grid(weight, hessian, scheme, self._dtype)
        unrounded = split_into_groups(weight, scheme) / grid.scales + grid.zeros
        # There is none if all inputs are zero.
        if feedback:
            gptq_codes(weight, grid, feedback, unrounded.flatten(1))
        parts = (each.split([len(one) for one in weights]) for each in (grid.scales, grid.zeros, unrounded))
        found = {}
        for layer, own, scales, zeros, codes in zip(site.layers, weights, *parts, strict=True):
            found[layer] = Rounding(QuantGrid(scales, zeros, grid.bits), codes)
            own.copy_(found[layer].matrix)
        return found

    def _moments(self, site: Site, weight: Tensor, passes: Iterable[_Pass]) -> tuple[Tensor, Tensor]:
        """Sums of x xT, [inputs, inputs], and of x eT, [inputs, outputs], where e is the output's error."""
        spec, width = self._block.block.spec, weight.shape[1]
        paths = [*filter(None, [spec.stream_reader(site)]), site.layers[0]]
        modules = [list(map(each.block.get_submodule, paths)) for each in (self._block, self._original)]
        hessian, of_inputs = weight.new_zeros(width, width), weight.new_zeros(width, width)
        of_stream = weight.new_zeros(width, len(weight))
        for each in passes:
            ours, theirs = _inputs_of(modules[0], each.quantized), _inputs_of(modules[1], each.original)
            weighted = ours[-1] * each.importance.square() if site.is_output else ours[-1]
            add_weight_gradient(hessian, weighted, ours[-1])
            add_weight_gradient(of_inputs, weighted, theirs[-1] - ours[-1])
            if len(paths) > 1:
                add_weight_gradient(of_stream, weighted, (theirs[0] - ours[0]) / spec.residual_scale)
        check_no_overflow(hessian, site)
        return hessian, of_stream.addmm_(of_inputs, weight.T)


def correction(hessian: Tensor, errors: Tensor) -> Tensor:
    """The change of a weight, [outputs, inputs], that best cancels its errors: a ridge regression."""
    diagonal, damped = hessian.diagonal(), hessian.clone()
    damped.diagonal().add_(_RIDGE * (diagonal + diagonal.median()) / 2 + 1e-6 * diagonal.mean() + 1e-30)
    return torch.cholesky_solve(errors, torch.linalg.cholesky(damped)).T


class _Reached(Exception):
    """Ends a forward pass whose rest is not needed."""


def _inputs_of(modules: Sequence[nn.Module], run: Callable[[], object]) -> list[Tensor]:
    """What each module gets during `run`. They are in the order in which they compute."""
    found = []

    def keep(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        found.append(arguments[0])
        if module is modules[-1]:
            raise _Reached

    with ExitStack() as hooks, suppress(_Reached):
        for each in modules:
            hooks.enter_context(each.register_forward_pre_hook(keep))
        run()
    return found
