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
from trainkit.specs.quantization import GROUP_BITS, Scheme, fitting_group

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
    """The sites to give more bits: those that gain most for their cost, while the budget lasts."""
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
    if settings.layout == "bitsandbytes" or settings.rounds_inputs:
        keys = {"kind": settings.method, "bits": settings.bits, "symmetric": settings.symmetric}
        return dict.fromkeys(shapes, Scheme.model_validate(keys))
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
    if alike and not settings.symmetric and settings.bits < 8:
        logger.info("The experts get symmetric groups, as transformers reads no zero points for them")
    return {
        module: with_bits(
            Scheme(kind="groups", group_size=size, symmetric=settings.symmetric or module in alike),
            settings.bits,
        )
        for module, size in sizes.items()
    }


def with_bits(scheme: Scheme, bits: int) -> Scheme:
    """vLLM's fast kernels take no zero points in 8 bits, where they gain next to nothing."""
    return scheme.model_copy(update={"bits": bits, "symmetric": scheme.symmetric or bits == 8})


def stored_bits(scheme: Scheme, shape: torch.Size, scale_bits: int) -> float:
    """The size of a quantized matrix, with its scales and zero points."""
    if scheme.kind != "groups" and not scheme.rounds_inputs:
        return shape.numel() * scheme.bits + 32 * (shape[0] if scheme.bits == 8 else shape.numel() / 64)
    groups = shape.numel() / (scheme.group_size or shape[1])
    return shape.numel() * scheme.bits + groups * (scale_bits + scheme.bits * (not scheme.symmetric))


def within_target(
    schemes: Mapping[str, Scheme],
    shapes: Shapes,
    sites: Sequence[Site],
    target: float,
    scale_bits: int,
    measure: Callable[[Mapping[str, Scheme]], Mapping[Site, float]],
) -> dict[str, Scheme]:
    """Mixes the two widths on either side of a mean of `target` bits a weight.

    Layers that share an input go together. Experts all have one scheme, so they get the narrower one.
    """
    count = sum(each.numel() for each in shapes.values())
    uniform = {bits: {key: with_bits(each, bits) for key, each in schemes.items()} for bits in GROUP_BITS}
    sizes = {
        bits: {key: stored_bits(each, shapes[key], scale_bits) for key, each in option.items()}
        for bits, option in uniform.items()
    }
    means = {bits: sum(each.values()) / count for bits, each in sizes.items()}
    if not (fitting := [bits for bits, mean in means.items() if mean <= target < math.inf]):
        fewest = f"{GROUP_BITS[0]} bits take {math.ceil(means[GROUP_BITS[0]] * 100) / 100} with their scales"
        raise UserError(f"--target-bits is {target:g}, but {fewest}; raise it, or the --group-size")
    if len(fitting) == len(GROUP_BITS):
        return uniform[fitting[-1]]
    narrow, wide = GROUP_BITS[len(fitting) - 1 :][:2]
    least, most = sizes[narrow], sizes[wide]
    costs = {site: sum(most[each] - least[each] for each in site.modules) for site in sites}
    chosen = _widened(measure(uniform[narrow]), costs, (target - means[narrow]) * count)
    modules = [module for site in chosen for module in site.modules]
    logger.info("%d of %d layers get %d bits, and the others %d", len(modules), len(schemes), wide, narrow)
    return uniform[narrow] | {module: uniform[wide][module] for module in modules}
