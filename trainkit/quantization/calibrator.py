"""The calibrated methods, applied to one block after another."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from trainkit.kernels.quantized import QuantizedWeight, nearest_codes, split_into_groups
from trainkit.kernels.w8a8 import packed_on
from trainkit.quantization.awq import best_scales, clipped_grid
from trainkit.quantization.calibration import CalibratedBlock, InputStats, warn_of_rare_experts
from trainkit.quantization.channels import smooth
from trainkit.quantization.gptq import error_feedback, gptq_codes, is_singular
from trainkit.quantization.smoothquant import smoothing_scales
from trainkit.specs.block import Site
from trainkit.specs.quantization import Scheme

logger = logging.getLogger(__name__)

_DEAD = "have inputs that were always zero, whose weights are rounded to nearest"
_SINGULAR = "have a singular Hessian, and so get more damping; more varied calibration data would help"
_PLAIN = "have a Hessian that no damping fixes, and are rounded to nearest"


class Calibrator:
    """Quantizes each block by GPTQ or AWQ, on inputs that have passed the quantized blocks before it.

    `dtype` is that of the scales, and `norm_dtype` that of what stays unquantized.
    """

    def __init__(
        self, algorithm: str, schemes: Mapping[str, Scheme], dtype: torch.dtype, norm_dtype: torch.dtype
    ) -> None:
        self._algorithm = algorithm
        self._schemes = schemes
        self._dtype, self._norm_dtype = dtype, norm_dtype
        self._warnings: dict[str, list[str]] = defaultdict(list)

    def tensors(self, blocks: Iterable[CalibratedBlock]) -> Iterator[tuple[str, Tensor | QuantizedWeight]]:
        """Every tensor of each block, by native name."""
        is_rare: list[bool] = []
        smooths = any(each.kind == "w8a8" for each in self._schemes.values())
        for calibrated in blocks:
            packed = dict[str, QuantizedWeight]()
            for inputs in calibrated.observe(with_samples=smooths):
                sites = list(inputs)
                is_rare += [inputs[sites[0]].is_rare] if sites[0].expert else []
                for site in sites if smooths or self._algorithm == "awq" else ():
                    by_awq = partial(best_scales, scheme=self._schemes[site.modules[0]])
                    choose = smoothing_scales if smooths else by_awq
                    smooth(calibrated, site, inputs[site], choose, self._norm_dtype)
                for site in sites:
                    packed |= self._quantize_site(calibrated, site, inputs.pop(site))
            for name, parameter in calibrated.block.named_parameters(calibrated.path):
                yield name, packed.get(name.removesuffix(".weight")) or parameter.detach().clone()
        warn_of_rare_experts(is_rare, calibrated.config.hidden_size)
        for warning, modules in self._warnings.items():
            logger.warning("%d layer(s), such as %s, %s", len(modules), modules[0], warning)

    def _quantize_site(
        self, calibrated: CalibratedBlock, site: Site, inputs: InputStats
    ) -> dict[str, QuantizedWeight]:
        """Quantizes the layers that share an input together, as one taller matrix."""
        weights, packed, first = calibrated.weights(site), {}, 0
        if not inputs.sizes.all():
            self._warnings[_DEAD] += site.modules
        stacked = self._packed(torch.cat(weights), inputs.hessian, site)
        for module, weight in zip(site.modules, weights, strict=True):
            packed[module] = stacked.rows(first, len(weight))
            weight.copy_(packed[module].to(torch.float32))
            first += len(weight)
        return packed

    def _packed(self, weight: Tensor, hessian: Tensor, site: Site) -> QuantizedWeight:
        scheme, feedback = self._schemes[site.modules[0]], None
        if self._algorithm == "gptq":
            singular = is_singular(hessian)
            if (feedback := error_feedback(hessian, singular=singular)) is None:
                self._warnings[_PLAIN] += site.modules
                return nearest(weight, scheme, self._dtype)
            if singular or feedback.damping > 0.01:
                self._warnings[_SINGULAR] += site.modules
        # So that weights whose inputs were not seen still count for something.
        hessian.diagonal().add_(0.01 * hessian.diagonal().median())
        grid = clipped_grid(weight, hessian, scheme, self._dtype)
        if feedback:
            return packed_on(grid, gptq_codes(weight, grid, feedback), scheme, self._dtype)
        return packed_on(grid, grid.codes(split_into_groups(weight, scheme)).flatten(1), scheme, self._dtype)


def nearest(weight: Tensor, scheme: Scheme, dtype: torch.dtype) -> QuantizedWeight:
    return packed_on(*nearest_codes(weight, scheme, dtype), scheme, dtype)
