"""Quantizes each block in turn, by GPTQ or AWQ, on inputs that have passed the quantized blocks before it."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from trainkit.adapters.groups import GroupQuantized, split_into_groups
from trainkit.config.quantization import Scheme
from trainkit.quantization.awq import smooth
from trainkit.quantization.clipping import clipped_grid
from trainkit.quantization.gptq import error_feedback, gptq_codes, is_singular
from trainkit.quantization.sites import Site
from trainkit.quantization.walk import CalibratedBlock, InputStats

logger = logging.getLogger(__name__)

_DEAD = "have inputs that were always zero, whose weights are rounded to nearest"
_SINGULAR = "have a singular Hessian, and so get more damping; more varied calibration data would help"
_PLAIN = "have a Hessian that no damping mends, and are rounded to nearest"


class Calibrator:
    """`dtype` is that of the scales."""

    def __init__(self, algorithm: str, schemes: Mapping[str, Scheme], dtype: torch.dtype) -> None:
        self._algorithm = algorithm
        self._schemes = schemes
        self._dtype = dtype
        self._troubles: dict[str, list[str]] = defaultdict(list)

    def tensors(self, stops: Iterable[CalibratedBlock]) -> Iterator[tuple[str, Tensor | GroupQuantized]]:
        """All of each block, by native name."""
        for stop in stops:
            inputs, packed = stop.observe(), dict[str, GroupQuantized]()
            if self._algorithm == "awq":
                for site in stop.sites:
                    smooth(stop, site, inputs[site], self._schemes[site.modules[0]])
            for site in stop.sites:
                packed |= self._quantize_site(stop, site, inputs.pop(site))
            for name, parameter in stop.block.named_parameters(stop.sites[0].block):
                yield name, packed.get(name.removesuffix(".weight")) or parameter.detach().clone()
        for trouble, modules in self._troubles.items():
            logger.warning("%d layer(s), such as %s, %s", len(modules), modules[0], trouble)

    def _quantize_site(
        self, stop: CalibratedBlock, site: Site, inputs: InputStats
    ) -> dict[str, GroupQuantized]:
        """Its layers go together, as one taller matrix."""
        weights, packed, first = stop.weights(site), {}, 0
        if not inputs.sizes.all():
            self._troubles[_DEAD] += site.modules
        whole = self._packed(torch.cat(weights), inputs.hessian, site)
        for module, weight in zip(site.modules, weights, strict=True):
            packed[module] = whole.rows(first, len(weight))
            weight.copy_(packed[module].to(torch.float32))
            first += len(weight)
        return packed

    def _packed(self, weight: Tensor, hessian: Tensor, site: Site) -> GroupQuantized:
        scheme, feedback = self._schemes[site.modules[0]], None
        if self._algorithm == "gptq":
            singular = is_singular(hessian)
            if (feedback := error_feedback(hessian, singular=singular)) is None:
                self._troubles[_PLAIN] += site.modules
                return GroupQuantized.nearest(weight, scheme, self._dtype)
            if singular or feedback.damping > 0.01:
                self._troubles[_SINGULAR] += site.modules
        # So that weights whose inputs were not seen still count for something.
        hessian.diagonal().add_(0.01 * hessian.diagonal().median())
        grid = clipped_grid(weight, hessian, scheme, self._dtype)
        codes = (
            gptq_codes(weight, grid, feedback)
            if feedback
            else grid.codes(split_into_groups(weight, scheme)).flatten(1)
        )
        return GroupQuantized.on(grid, codes, self._dtype)
