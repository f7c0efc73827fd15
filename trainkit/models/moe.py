"""The mixture-of-experts layer. Tokens are grouped by expert, and none is dropped."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainkit.kernels.device import at_least_fp32
from trainkit.kernels.dropout import Dropout
from trainkit.models.mlp import MLP
from trainkit.specs.block import MoESpec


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
        top_k = self.spec.top_k
        weights, chosen = self.router(hidden).softmax(1).topk(top_k)
        if self.spec.renormalizes:
            weights = weights / weights.sum(1, keepdim=True)
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=self.spec.experts).tolist()
        outputs = self.run_experts(hidden[order // top_k], counts)[order.argsort()]
        return (outputs.unflatten(0, (-1, top_k)) * weights[..., None].to(outputs.dtype)).sum(1)

    def run_experts(self, rows: Tensor, counts: list[int]) -> Tensor:
        """[tokens x top_k, hidden] -> the same. The rows are sorted by expert, and each has its count.

        An idle expert runs too, and so gets a zero gradient: all ranks must reduce and step the same weights.
        """
        groups = zip(self.experts, rows.split(counts), strict=True)
        return torch.cat([expert(group, Dropout()) for expert, group in groups])
