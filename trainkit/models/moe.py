"""The mixture-of-experts layer. Tokens are grouped by expert, and none is dropped."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainkit.kernels.device import at_least_fp32, compute_dtype
from trainkit.kernels.dropout import Dropout
from trainkit.kernels.experts import Expert, ExpertLinear, Routing, routed_experts
from trainkit.kernels.linear import Linear
from trainkit.kernels.row_dropout import RowDropout
from trainkit.models.mlp import MLP
from trainkit.specs.block import MoESpec

EXPERT_DROPOUT: ContextVar[RowDropout | None] = ContextVar("expert_dropout", default=None)
"""While an expert runs, the dropout of its rows. Adapters on its layers take their masks from it."""


class Router(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, experts], in at least fp32, as rounding flips near ties."""
        wide = at_least_fp32(input.dtype)
        with torch.autocast(input.device.type, enabled=False):
            return functional.linear(input.to(wide), self.weight.to(wide))


@dataclass(frozen=True)
class Balance:
    """A layer's part in one step's balancing loss.

    slope: [experts], the loss's gradient for each token's probabilities, if it has one.
    sums: for each pass, [2, experts] of the rows that an expert took and of its probabilities. A pass that
        activation checkpointing runs again keeps its one entry.
    """

    slope: Tensor | None
    sums: dict[object, Tensor] = field(default_factory=dict)

    def __call__(self, probabilities: Tensor, counts: Tensor, dropout: Dropout) -> Tensor:
        """Counts a pass, and returns its `probabilities`, [tokens, experts], with the slope attached."""
        place = dropout.path, dropout.part.start if dropout.part else 0
        self.sums[place] = torch.stack([counts.to(probabilities.dtype), probabilities.detach().sum(0)])
        return probabilities if self.slope is None else _AddToGradient.apply(probabilities, self.slope)


class _AddToGradient(torch.autograd.Function):
    """As if (values x slope).sum() were added to the loss, which may be on another pipeline stage."""

    @staticmethod
    def forward(context: Any, values: Tensor, slope: Tensor) -> Tensor:
        context.slope = slope
        return values.view_as(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient + context.slope.to(gradient.dtype), None


class MoE(nn.Module):
    """`balance` is set while a training step runs."""

    def __init__(self, spec: MoESpec) -> None:
        super().__init__()
        self.spec = spec
        self.router = Router(spec.expert.width, spec.experts, bias=False)
        self.experts = nn.ModuleList(MLP(spec.expert) for _ in range(spec.experts))
        self.balance: Balance | None = None

    def forward(self, hidden: Tensor, dropout: Dropout) -> Tensor:
        """[tokens, hidden] -> the same."""
        top_k, count = self.spec.top_k, self.spec.experts
        probabilities = self.router(hidden).softmax(1)
        chosen = probabilities.detach().topk(top_k).indices
        experts, order = chosen.flatten().sort(stable=True)
        # Unlike bincount, this does not wait for the device.
        counts = torch.searchsorted(experts, torch.arange(count + 1, device=experts.device)).diff()
        if self.balance and dropout.path and not dropout.is_filler:
            probabilities = self.balance(probabilities, counts, dropout)
        weights = probabilities.gather(1, chosen)
        if self.spec.renormalizes:
            weights = weights / weights.sum(1, keepdim=True)
        hidden, tokens = hidden.to(compute_dtype(hidden)), order // top_k
        of_rows = RowDropout.of(dropout, tokens, experts, count)
        if len(plain := self._plain_in_training()) == count:
            routing = Routing(order, counts, of_rows)
            return routed_experts(hidden, weights, routing, plain, self.spec.expert.activation)
        # Each row has a place of its own, so the backward pass sums a token's rows in a fixed order.
        rows = hidden.expand(top_k, -1, -1)[order % top_k, tokens]
        outputs = self.run_experts(rows, counts, of_rows)[order.argsort()].unflatten(0, (-1, top_k))
        return (outputs * weights[..., None].to(outputs.dtype)).sum(1)

    def run_experts(self, rows: Tensor, counts: Tensor, dropout: RowDropout) -> Tensor:
        """[rows, hidden] -> the same, through the experts that this rank holds: those that are not None.

        The rows are sorted by expert. counts: [held experts], on the device. Expert parallelism wraps this
        method, and sends `dropout.seeds` along with the rows.
        """
        if plain := self._plain_in_training():
            routing = Routing(torch.arange(len(rows), device=rows.device), counts, dropout)
            ones = rows.new_ones(len(rows), 1)
            return routed_experts(rows, ones, routing, plain, self.spec.expert.activation)
        held, sizes = [each for each in self.experts if each is not None], counts.tolist()
        outputs: list[Tensor] = []
        for expert, group, drop in zip(held, rows.split(sizes), dropout.split(sizes), strict=True):
            # In training an idle expert gets a zero gradient, as all ranks must step the same weights.
            if len(group) or torch.is_grad_enabled():
                token = EXPERT_DROPOUT.set(drop)
                try:
                    outputs.append(expert(group, drop))
                finally:
                    EXPERT_DROPOUT.reset(token)
        return torch.cat(outputs) if outputs else rows

    def plain_experts(self) -> list[Expert]:
        """The experts that this rank holds, if `routed_experts` can stand in for all their modules."""
        plain: list[Expert] = []
        for expert in (each for each in self.experts if each is not None):
            layers = {name: _expert_linear(layer) for name, layer in expert.named_children()}
            if _is_wrapped(expert) or not all(layers.values()):
                return []
            plain.append({name: layer for name, layer in layers.items() if layer})
        return plain

    def _plain_in_training(self) -> list[Expert]:
        """Decoding has few rows, and looks only at the experts that have any."""
        return self.plain_experts() if torch.is_grad_enabled() else []


def _expert_linear(layer: Any) -> ExpertLinear | None:
    if _is_wrapped(layer) or layer.bias is not None:
        return None
    if type(layer) is Linear:
        return ExpertLinear(layer.weight)
    return layer.as_expert_linear() if hasattr(layer, "as_expert_linear") else None


def _is_wrapped(module: nn.Module) -> bool:
    """Whether something, such as tensor parallelism, has changed what a call of it does."""
    return bool("forward" in vars(module) or module._forward_pre_hooks or module._forward_hooks)
