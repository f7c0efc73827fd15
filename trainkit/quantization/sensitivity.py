"""Spends a budget of bits on the layers that suffer most in 4."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from trainkit.adapters.groups import GroupQuantized
from trainkit.config.quantization import Scheme
from trainkit.quantization.sites import Site
from trainkit.quantization.walk import CalibratedBlock


def sensitivities(stops: Iterable[CalibratedBlock], schemes: Mapping[str, Scheme]) -> dict[Site, float]:
    """The squared change of the block's output, over its size token by token, when one site is rounded."""
    found = {}
    for stop in stops:
        exact = [stop.output(each) for each in stop.flows]
        for site in stop.sites:
            weights = stop.weights(site)
            originals = [each.clone() for each in weights]
            for weight in weights:
                weight.copy_(
                    GroupQuantized.nearest(weight, schemes[site.modules[0]], torch.float32).to(torch.float32)
                )
            found[site] = sum(map(_relative_change, map(stop.output, stop.flows), exact))
            for weight, original in zip(weights, originals, strict=True):
                weight.copy_(original)
    return found


def _relative_change(changed: Tensor, exact: Tensor) -> float:
    """[tokens, hidden] each."""
    return float(((changed - exact).square().sum(1) / exact.square().sum(1).clamp(min=1e-30)).sum())


def widened(harms: Mapping[Site, float], costs: Mapping[Site, float], budget: float) -> list[Site]:
    """The sites to give 8 bits: those that gain most for their cost, while the budget lasts."""
    chosen = []
    for site in sorted(harms, key=lambda each: -harms[each] / costs[each]):
        if costs[site] <= budget:
            budget -= costs[site]
            chosen.append(site)
    return chosen
