"""Gives each linear layer its scheme, and spends a budget of bits on the most sensitive ones."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from trainkit.errors import UserError
from trainkit.kernels.quantized import GroupQuantized
from trainkit.quantization.calibration import CalibratedBlock
from trainkit.quantization.settings import QuantizeSettings
from trainkit.specs.block import Site
from trainkit.specs.quantization import Scheme, fitting_group

logger = logging.getLogger(__name__)

Shapes = Mapping[str, torch.Size]
"""[outputs, inputs] by module."""


def sensitivities(blocks: Iterable[CalibratedBlock], schemes: Mapping[str, Scheme]) -> dict[Site, float]:
    """For each dense site, the relative squared change of its block's output when it alone is rounded."""
    found = {}
    for calibrated in blocks:
        exact = [calibrated.output(each) for each in calibrated.activations]
        for site in (each for each in calibrated.sites if not each.expert):
            weights = calibrated.weights(site)
            originals = [each.clone() for each in weights]
            for weight in weights:
                weight.copy_(
                    GroupQuantized.nearest(weight, schemes[site.modules[0]], torch.float32).to(torch.float32)
                )
            found[site] = sum(map(_relative_change, map(calibrated.output, calibrated.activations), exact))
            for weight, original in zip(weights, originals, strict=True):
                weight.copy_(original)
    return found


def _relative_change(changed: Tensor, exact: Tensor) -> float:
    """[tokens, hidden] each."""
    return float(((changed - exact).square().sum(1) / exact.square().sum(1).clamp(min=1e-30)).sum())


def _widened(sensitivity: Mapping[Site, float], costs: Mapping[Site, float], budget: float) -> list[Site]:
    """The sites to give 8 bits: those that gain most for their cost, while the budget lasts."""
    chosen = []
    for site in sorted(sensitivity, key=lambda each: -sensitivity[each] / costs[each]):
        if costs[site] <= budget:
            budget -= costs[site]
            chosen.append(site)
    return chosen


def first_schemes(
    settings: QuantizeSettings, shapes: Shapes, alike: Collection[str] = ()
) -> dict[str, Scheme]:
    """Each layer's initial scheme. A width that the group size does not divide gets smaller groups.

    The layers in `alike` share one symmetric scheme, which is all that transformers reads of experts.
    """
    if settings.layout == "bitsandbytes":
        return dict.fromkeys(shapes, Scheme.model_validate({"kind": settings.method, "bits": settings.bits}))
    widths = {module: shape[1] for module, shape in shapes.items()}
    if settings.layout != "compressed-tensors":
        for module, shape in shapes.items():
            if shape[0] % 8 or shape[1] % 8:
                problem = f"{settings.layout} needs widths that 8 divides, and {module} is {list(shape)}"
                raise UserError(f"{problem}; choose --method awq")
        # These layouts have one size for the whole model.
        widths = dict.fromkeys(widths, math.gcd(*widths.values()))
    widths |= dict.fromkeys(alike, math.gcd(*(widths[each] for each in alike)))
    sizes = {module: fitting_group(settings.group_size, width) for module, width in widths.items()}
    for size, count in Counter(each for each in sizes.values() if each != settings.group_size).items():
        problem = f"Groups of {settings.group_size} do not divide the model's widths"
        logger.warning("%s, so %d layer(s) have groups of %d", problem, count, size)
    if alike and not settings.symmetric:
        logger.info("The experts get symmetric groups, as transformers reads no zero points for them")
    shared = {"kind": "groups", "bits": settings.bits}
    return {
        module: Scheme.model_validate(
            shared | {"group_size": size, "symmetric": settings.symmetric or module in alike}
        )
        for module, size in sizes.items()
    }


def stored_bits(scheme: Scheme, shape: torch.Size, scale_bits: int) -> float:
    """The size of a quantized matrix, with its scales and zero points."""
    if scheme.kind != "groups":
        return shape.numel() * scheme.bits + 32 * (shape[0] if scheme.bits == 8 else shape.numel() / 64)
    groups = shape.numel() / (scheme.group_size or shape[1])
    return shape.numel() * scheme.bits + groups * (scale_bits + scheme.bits * (not scheme.symmetric))


def within_target(
    schemes: Mapping[str, Scheme],
    shapes: Shapes,
    sites: Sequence[Site],
    target: float,
    scale_bits: int,
    measure: Callable[[], Mapping[Site, float]],
) -> dict[str, Scheme]:
    """Mixes 4 and 8 bits within a mean of `target` bits a weight. Layers that share an input go together.

    Experts all have one scheme, so they get 8 bits only if every layer does.
    """
    wide = {module: each.model_copy(update={"bits": 8}) for module, each in schemes.items()}
    least, most = (
        {key: stored_bits(option[key], shapes[key], scale_bits) for key in option}
        for option in (schemes, wide)
    )
    count = sum(each.numel() for each in shapes.values())
    if not (low := sum(least.values()) / count) <= target < math.inf:
        problem = (
            f"--target-bits is {target:g}, but 4 bits take {math.ceil(low * 100) / 100} with their scales"
        )
        raise UserError(f"{problem}; raise it, or the --group-size")
    costs = {site: sum(most[each] - least[each] for each in site.modules) for site in sites}
    budget = (target - low) * count
    chosen = sites if budget >= sum(costs.values()) else _widened(measure(), costs, budget)
    modules = [module for site in chosen for module in site.modules]
    logger.info("%d of %d layers get 8 bits", len(modules), len(schemes))
    return dict(schemes) | {module: wide[module] for module in modules}
