"""The mixture-of-experts layer. Tokens are grouped by expert, and none is dropped."""

from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainkit.kernels.device import at_least_fp32
from trainkit.kernels.dropout import Dropout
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


class MoE(nn.Module):
    def __init__(self, spec: MoESpec) -> None:
        super().__init__()
        self.spec = spec
        self.router = Router(spec.expert.width, spec.experts, bias=False)
        self.experts = nn.ModuleList(MLP(spec.expert) for _ in range(spec.experts))

    def forward(self, hidden: Tensor, dropout: Dropout) -> Tensor:
        """[tokens, hidden] -> the same."""
        top_k, count = self.spec.top_k, self.spec.experts
        weights, chosen = self.router(hidden).softmax(1).topk(top_k)
        if self.spec.renormalizes:
            weights = weights / weights.sum(1, keepdim=True)
        experts, order = chosen.flatten().sort(stable=True)
        # Unlike bincount, this does not wait for the device.
        counts = torch.searchsorted(experts, torch.arange(count + 1, device=experts.device)).diff()
        tokens = order // top_k
        outputs = self.run_experts(hidden[tokens], counts, RowDropout.of(dropout, tokens, experts, count))
        outputs = outputs[order.argsort()].unflatten(0, (-1, top_k))
        return (outputs * weights[..., None].to(outputs.dtype)).sum(1)

    def run_experts(self, rows: Tensor, counts: Tensor, dropout: RowDropout) -> Tensor:
        """[rows, hidden] -> the same, through the experts that this rank holds: those that are not None.

        The rows are sorted by expert. counts: [held experts], on the device. Expert parallelism wraps this
        method, and sends `dropout.seeds` along with the rows.
        """
        held, sizes = [each for each in self.experts if each is not None], counts.tolist()
        outputs = []
        for expert, group, drop in zip(held, rows.split(sizes), dropout.split(sizes), strict=True):
            # In training an idle expert gets a zero gradient, as all ranks must step the same weights.
            if len(group) or torch.is_grad_enabled() or not outputs:
                token = EXPERT_DROPOUT.set(drop)
                try:
                    outputs.append(expert(group, drop))
                finally:
                    EXPERT_DROPOUT.reset(token)
        return torch.cat(outputs)
