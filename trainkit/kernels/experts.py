"""The experts of a layer as one operation, which saves none of its rows' inputs and outputs for backward.

A row is a token at one of its experts. The CPU takes one expert at a time, whose rows then stay in the cache.
CUDA takes all at once in bf16, as grouped products, for which the experts' counts stay on the device.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainkit.kernels.activation import activate, activation_gradients, gated_activation
from trainkit.kernels.device import at_least_fp32, has_bf16_units
from trainkit.kernels.dispatch import Op
from trainkit.kernels.dropout import Mask, masked
from trainkit.kernels.linear import matmul_nt, weight_gradient
from trainkit.kernels.quantized import QuantizedWeight
from trainkit.kernels.row_dropout import RowDropout

GATE, UP, DOWN = "gate_up_proj", "up_proj", "down_proj"
_ALIGNMENT = 8  # Grouped products take rows of a multiple of 16 bytes.


@dataclass(frozen=True)
class ExpertLinear:
    """A linear layer without a bias: x W.T, and with LoRA also scale x dropout(x) A.T B.T."""

    weight: Tensor | QuantizedWeight
    lora_A: Tensor | None = None
    lora_B: Tensor | None = None
    scale: float = 0.0
    dropout: float = 0.0

    @property
    def trained(self) -> list[Tensor]:
        return [each for each in (self.weight, self.lora_A, self.lora_B) if _is_trained(each)]  # type: ignore[misc]


def _is_trained(matrix: Tensor | QuantizedWeight | None) -> bool:
    return isinstance(matrix, Tensor) and matrix.requires_grad


Expert = Mapping[str, ExpertLinear]
"""By the names `GATE`, `UP` (if it is gated) and `DOWN`."""


@dataclass(frozen=True)
class Routing:
    """The rows, sorted by expert. order: [rows], each one's index in [tokens, top_k]. counts: [experts]."""

    order: Tensor
    counts: Tensor
    dropout: RowDropout


@Op
def routed_experts(
    hidden: Tensor, weights: Tensor, routing: Routing, experts: Sequence[Expert], activation: str
) -> Tensor:
    """[tokens, hidden] -> the same: the sum of each token's experts, by its `weights` of [tokens, top_k]."""

    def project(rows: Tensor, expert: Expert, name: str, dropout: RowDropout) -> Tensor:
        layer = expert[name]
        output = rows @ layer.weight.to(rows.dtype).T
        if layer.lora_A is None or layer.lora_B is None:
            return output
        dropped = replace(dropout, rate=layer.dropout)(rows, f"{name} adapter")
        return output + layer.scale * dropped @ layer.lora_A.to(rows.dtype).T @ layer.lora_B.to(rows.dtype).T

    sizes, outputs = routing.counts.tolist(), []
    groups = hidden[routing.order // weights.shape[1]].split(sizes)
    for expert, rows, drop in zip(experts, groups, routing.dropout.split(sizes), strict=True):
        gate, up = (project(rows, expert, name, drop) if name in expert else None for name in (GATE, UP))
        assert gate is not None
        inner = gated_activation.reference(gate, up, activation, drop.mask(gate, "hidden"))
        outputs.append(project(inner, expert, DOWN, drop))
    by_token = torch.cat(outputs)[routing.order.argsort()].unflatten(0, weights.shape)
    return (by_token * weights[..., None]).sum(1).to(hidden.dtype)


@routed_experts.register(None, when=lambda *_: True)
def _one_by_one(
    hidden: Tensor, weights: Tensor, routing: Routing, experts: Sequence[Expert], activation: str
) -> Tensor:
    sizes = routing.counts.tolist()
    parts = zip(experts, sizes, accumulate(sizes), routing.dropout.split(sizes), strict=True)
    groups = [_Group([expert], slice(end - size, end), drop) for expert, size, end, drop in parts if size]
    return _Experts.apply(hidden, weights, routing.order, groups, activation, *_trained(experts))


def can_group(dtype: torch.dtype, experts: Sequence[Expert]) -> bool:
    """Whether grouped products can run them: in bf16, with aligned widths, and all adapted alike."""

    def form(layer: ExpertLinear) -> tuple[Any, ...]:
        rank = 0 if layer.lora_A is None else len(layer.lora_A)
        return *layer.weight.shape, rank, layer.scale, _is_trained(layer.weight)

    forms = {tuple(map(form, each.values())) for each in experts}
    is_aligned = all(size % _ALIGNMENT == 0 for each in next(iter(forms)) for size in each[:3])
    return dtype == torch.bfloat16 and len(forms) == 1 and is_aligned


def _fits_grouped(
    hidden: Tensor, _weights: Tensor, _routing: Routing, experts: Sequence[Expert], _: str
) -> bool:
    return has_bf16_units(hidden.device) and can_group(hidden.dtype, experts)


@routed_experts.register("cuda", when=_fits_grouped)
def _grouped(
    hidden: Tensor, weights: Tensor, routing: Routing, experts: Sequence[Expert], activation: str
) -> Tensor:
    groups = [_Grouped(experts, slice(None), routing.dropout, routing.counts)] if len(hidden) else []
    return _Experts.apply(hidden, weights, routing.order, groups, activation, *_trained(experts))


def _trained(experts: Sequence[Expert]) -> list[Tensor]:
    return [matrix for expert in experts for layer in expert.values() for matrix in layer.trained]


@dataclass(frozen=True)
class _Group:
    """One expert and its `rows`. The methods record no gradient."""

    experts: Sequence[Expert]
    rows: slice
    dropout: RowDropout

    def product(self, rows: Tensor, matrices: Sequence[Any], *, backward: bool = False) -> Tensor:
        """rows @ matrix.T, or rows @ matrix. Frozen weights are widened each time, and never kept so."""
        matrix = matrices[0].to(rows.dtype)
        return matmul_nt(rows, matrix.T if backward else matrix)

    def weight_gradients(self, gradient: Tensor, rows: Tensor) -> Sequence[Tensor]:
        return [weight_gradient(gradient, rows)]

    def add_rows(self, total: Tensor, order: Tensor, top_k: int, rows: Tensor) -> None:
        """Adds each row to its token's. An expert has a token only once, so no order of sums is open."""
        total.index_add_(0, order // top_k, rows.to(total.dtype))

    def project(self, name: str, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """That layer's output, and LoRA's [rows, rank]."""
        layers = [each[name] for each in self.experts]
        output = self.product(rows, [each.weight for each in layers])
        if layers[0].lora_A is None:
            return output, None
        mask = self._adapter_mask(name, rows)
        low = self.product(masked(rows, mask.keep, mask.scale), [each.lora_A for each in layers])
        return output.add_(self.product(low.mul_(layers[0].scale), [each.lora_B for each in layers])), low

    def project_back(
        self, name: str, gradient: Tensor, rows: Tensor, low: Tensor | None, found: dict[int, Tensor]
    ) -> Tensor:
        """The gradient of `project`'s rows. Those of its matrices go into `found`, by their ids."""
        layers = [each[name] for each in self.experts]
        weights, downs, ups = zip(*((each.weight, each.lora_A, each.lora_B) for each in layers), strict=True)

        def record(matrices: Sequence[Any], of_output: Tensor, input: Tensor) -> None:
            if _is_trained(matrices[0]):
                found.update(zip(map(id, matrices), self.weight_gradients(of_output, input), strict=True))

        record(weights, gradient, rows)
        of_rows = self.product(gradient, weights, backward=True)
        if low is None:
            return of_rows
        mask = self._adapter_mask(name, rows)
        of_low = self.product(gradient, ups, backward=True).mul_(layers[0].scale)
        record(ups, gradient, low)
        record(downs, of_low, masked(rows, mask.keep, mask.scale))
        return of_rows.add_(masked(self.product(of_low, downs, backward=True), mask.keep, mask.scale))

    def _adapter_mask(self, name: str, rows: Tensor) -> Mask:
        rate = self.experts[0][name].dropout
        return replace(self.dropout, rate=rate).mask(rows, f"{name} adapter") if rate else Mask()


@dataclass(frozen=True)
class _Grouped(_Group):
    """All the experts, with their `counts` of rows on the device."""

    counts: Tensor

    @property
    def _ends(self) -> Tensor:
        return self.counts.cumsum(0, dtype=torch.int32)

    def product(self, rows: Tensor, matrices: Sequence[Any], *, backward: bool = False) -> Tensor:
        stacked = torch.stack([each.to(rows.dtype) for each in matrices])
        return functional.grouped_mm(rows, stacked if backward else stacked.mT, offs=self._ends)

    def weight_gradients(self, gradient: Tensor, rows: Tensor) -> Sequence[Tensor]:
        stacked = functional.grouped_mm(gradient.T, rows, offs=self._ends)
        # A group without rows may be left unwritten.
        return stacked.masked_fill_((self.counts == 0)[:, None, None], 0).unbind()

    def add_rows(self, total: Tensor, order: Tensor, top_k: int, rows: Tensor) -> None:
        """By a permutation and a sum: `index_add_` would add a token's rows in any order."""
        by_token = rows.index_select(0, order.argsort()).unflatten(0, (-1, top_k))
        total.add_(by_token.sum(1, dtype=total.dtype))


class _Experts(torch.autograd.Function):
    """Saves the first layers' outputs and LoRA's narrow ones. The rest is gathered or computed again.

    The router's weights scale the last layer's input, so that their gradient does without its output.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weights: Tensor,
        order: Tensor,
        groups: Sequence[_Group],
        activation: str,
        *trained: Tensor,
    ) -> Tensor:
        top_k, saved = weights.shape[1], []
        total = torch.zeros_like(hidden, dtype=at_least_fp32(hidden.dtype))
        for group, places, scales in _with_rows(groups, order, weights):
            rows = hidden.index_select(0, places // top_k)
            gate, gate_low = group.project(GATE, rows)
            up, up_low = group.project(UP, rows) if UP in group.experts[0] else (None, None)
            mask = group.dropout.mask(gate, "hidden")
            inner = activate(gate, up, mask.keep, name=activation, scale=mask.scale)
            output, down_low = group.project(DOWN, inner.mul_(scales))
            group.add_rows(total, places, top_k, output)
            saved += [gate, up, gate_low, up_low, down_low]
        context.save_for_backward(hidden, weights, order, *saved)
        context.groups, context.activation, context.trained = groups, activation, trained
        return total.to(hidden.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weights, order, *saved = context.saved_tensors
        top_k, found = weights.shape[1], dict[int, Tensor]()
        of_hidden = torch.zeros_like(hidden, dtype=at_least_fp32(hidden.dtype))
        of_weights = weights.new_empty(weights.numel())
        for number, (group, places, scales) in enumerate(_with_rows(context.groups, order, weights)):
            gate, up, gate_low, up_low, down_low = saved[5 * number : 5 * number + 5]
            mask, tokens = group.dropout.mask(gate, "hidden"), places // top_k
            options = {"name": context.activation, "scale": mask.scale}
            inner = activate(gate, up, mask.keep, **options)
            scaled = inner.clone().mul_(scales)
            of_inner = group.project_back(DOWN, gradient.index_select(0, tokens), scaled, down_low, found)
            of_weights[places] = inner.mul_(of_inner).sum(1, dtype=weights.dtype)
            del inner, scaled
            of_gate, of_up = activation_gradients(of_inner.mul_(scales), gate, up, mask.keep, **options)
            rows = hidden.index_select(0, tokens)
            of_rows = group.project_back(GATE, of_gate, rows, gate_low, found)
            if of_up is not None:
                of_rows.add_(group.project_back(UP, of_up, rows, up_low, found))
            group.add_rows(of_hidden, places, top_k, of_rows)
        # An idle expert gets zeros, as all ranks must reduce and step the same weights.
        of_matrices = (
            found[id(each)] if id(each) in found else torch.zeros_like(each) for each in context.trained
        )
        return of_hidden.to(hidden.dtype), of_weights.view_as(weights), None, None, None, *of_matrices


def _with_rows(
    groups: Sequence[_Group], order: Tensor, weights: Tensor
) -> Iterator[tuple[_Group, Tensor, Tensor]]:
    """Each group, its part of `order`, and its rows' weights as [rows, 1]."""
    scales = weights.flatten()[order, None]
    return ((each, order[each.rows], scales[each.rows]) for each in groups)
