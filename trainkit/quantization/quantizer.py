"""Quantizes one model into a folder, a tensor or a block at a time."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.console import progress_bar
from trainkit.errors import UserError
from trainkit.families.base import WeightMap
from trainkit.families.registry import linear_weight_maps, weight_maps
from trainkit.formats.description import CONFIG_FILE, ModelDescription
from trainkit.formats.hf.carried import carried_weights, copy_processor_files
from trainkit.formats.hf.folder import (
    hf_config,
    with_dtype,
    write_settings,
)
from trainkit.formats.hf.fusing import fused
from trainkit.formats.hf.quantization_config import QUANTIZATION_KEY, quantization_config
from trainkit.formats.hf.quantized_weights import MAX_PARTS, stored_parts
from trainkit.formats.hf.weights import AsHFWeights
from trainkit.formats.opening import StoredModel
from trainkit.formats.tensor_files import write_with_late_header
from trainkit.formats.weights import (
    WEIGHTS_FILE,
    WeightsView,
    canonical_name,
    checked_finite,
    is_finite,
    meta_model,
)
from trainkit.kernels.quantized import BnbQuantized, QuantizedWeight
from trainkit.quantization.calibration import CalibratedBlock, calibrate_blocks
from trainkit.quantization.calibrator import Calibrator, nearest
from trainkit.quantization.schemes import first_schemes, sensitivities, stored_bits, within_target
from trainkit.quantization.settings import QuantizeSettings
from trainkit.records import Batch
from trainkit.resources import return_free_pages
from trainkit.specs.block import Site
from trainkit.specs.modules import GENERATOR
from trainkit.specs.quantization import Quantization, Scheme
from trainkit.storage import write_json

logger = logging.getLogger(__name__)

_BITSANDBYTES = {"nf4": "bnb_NF4", "fp4": "bnb_FP4", "int8": "bnb_8bit"}
_BATCHES_FOR_SENSITIVITY = 2


class Quantizer:
    """Quantizes one model.

    `dtype` is that of the scales and of all that stays unquantized. Unset, it is the stored model's.
    """

    def __init__(
        self, model: StoredModel, settings: QuantizeSettings, dtype: torch.dtype | None, device: torch.device
    ) -> None:
        self._settings, self._device, self._description = settings, device, model.description.folded
        weights, architecture = model.weights(), self._description.architecture
        originals = {name: name for name in weights.meta_tensors}
        if settings.lm_head:
            # An embedding is never quantized, so a head that is tied to one gets a copy.
            untied = architecture.model_copy(update={"share_decoder_embeddings": False})
            self._description = replace(self._description, architecture=untied)
            names = (name for name, _ in meta_model(self._description).named_parameters())
            originals = {name: canonical_name(architecture, name) for name in names}
        self._weights = WeightsView(
            {name: weights.meta_tensors[each] for name, each in originals.items()},
            lambda name: checked_finite(weights.read(originals[name]), f"{model.name}: {name}"),
        )
        stored = (model.base().native_weights() if model.description.adapter else weights).meta_tensors
        stored_dtype = Counter(each.dtype for each in stored.values()).most_common(1)[0][0]
        self._dtype = dtype or stored_dtype
        self._scale_type = torch.float16 if settings.layout.startswith("awq") else self._dtype
        self._sites = self._description.architecture.quant_sites()
        modules = [module for site in self._sites for module in site.modules]
        self._shapes = {each: self._weights.meta_tensors[f"{each}.weight"].shape for each in modules}
        self._config = _hf_config(self._description if settings.lm_head else model.description, settings)
        experts = {module for site in self._sites if site.expert for module in site.modules}
        self._schemes = first_schemes(settings, self._shapes, experts if self.is_hf else ())
        if settings.lm_head:
            head = {GENERATOR: self._weights.meta_tensors[f"{GENERATOR}.weight"].shape}
            self._shapes, self._schemes = (
                self._shapes | head,
                self._schemes | first_schemes(replace(settings, bits=8), head),
            )
        self._carried = carried_weights(self._description.lineage)
        meta_tensors = {**weights.meta_tensors, **self._carried.meta_tensors}
        self.parameters = sum(each.numel() for each in meta_tensors.values())
        self.bytes_before = self.parameters * stored_dtype.itemsize
        self.quantized_parameters = sum(each.numel() for each in self._shapes.values())
        self.quantized_bytes = 0

    @property
    def is_hf(self) -> bool:
        return self._config is not None

    @property
    def fewest_bits(self) -> int:
        return min(each.bits for each in self._schemes.values())

    @property
    def expected_bytes(self) -> int:
        bits = sum(stored_bits(each, self._shapes[name], 32) for name, each in self._schemes.items())
        tensors = *self._weights.meta_tensors.values(), *self._carried.meta_tensors.values()
        others = sum(each.numel() for each in tensors) - self.quantized_parameters
        return int(bits / 8) + others * self._dtype.itemsize

    @torch.no_grad()
    def meet_target(self, batches: Sequence[Batch]) -> None:
        """Gives more bits to the most sensitive layers, as far as `target_bits` allows."""

        def measure(schemes: Mapping[str, Scheme]) -> dict[Site, float]:
            with progress_bar("Measuring", self.quantized_parameters) as advance:
                blocks = self._calibrate(batches[:_BATCHES_FOR_SENSITIVITY], advance)
                return sensitivities(blocks, schemes)

        if (target := self._settings.target_bits) is not None:
            scale_bits = 8 * self._scale_type.itemsize
            shapes = {module: each for module, each in self._shapes.items() if module != GENERATOR}
            schemes = {module: self._schemes[module] for module in shapes}
            self._schemes |= within_target(schemes, shapes, self._sites, target, scale_bits, measure)

    @torch.no_grad()
    def write(self, folder: Path, batches: Sequence[Batch]) -> None:
        """Writes the folder. The config comes last, so that an incomplete folder never opens."""
        settings, description = self._settings, self._description
        max_tensors = len(self._weights.meta_tensors) + MAX_PARTS * len(self._schemes) + 2
        max_tensors += len(self._carried.meta_tensors)
        with progress_bar("Quantizing", self.quantized_parameters) as advance:
            write_with_late_header(folder / WEIGHTS_FILE, self._tensors(batches, advance), max_tensors)
        quantization = Quantization(layout=settings.layout, schemes=self._schemes)
        if self._config is None:
            replace(description, quantization=quantization).write(folder)
            return
        write_settings(folder, description)
        copy_processor_files(description.lineage, folder)
        config = with_dtype(self._config, [self._dtype])
        section = quantization_config(quantization, config, config["dtype"], double=settings.double)
        write_json(folder / CONFIG_FILE, config | {QUANTIZATION_KEY: section})

    def _calibrate(
        self, batches: Sequence[Batch], advance: Callable[[int], None]
    ) -> Iterator[CalibratedBlock]:
        for calibrated in calibrate_blocks(self._description, self._weights, batches, self._device):
            yield calibrated
            advance(sum(self._shapes[module].numel() for site in calibrated.sites for module in site.modules))

    def _tensors(
        self, batches: Sequence[Batch], advance: Callable[[int], None]
    ) -> Iterator[tuple[str, Tensor]]:
        weights = self._weights
        view = self._config and AsHFWeights(self._config, weights)
        pending = {
            name: view.native_names(name) if view else (name,) for name in (view or weights).meta_tensors
        }

        def weight_map(name: str) -> WeightMap:
            return view.weight_map(name) if view else WeightMap(name, (name,))

        if self._settings.calibrates:
            calibrator = Calibrator(self._settings.algorithm, self._schemes, self._scale_type, self._dtype)
            for name, parts in _by_stored_name(
                calibrator.tensors(self._calibrate(batches, advance)), pending
            ):
                yield from self._stored(name, pending.pop(name)[0], _fused(weight_map(name), parts))
        for name, native_names in pending.items():
            if scheme := self._scheme(native_names[0]):
                matrix = _fused(weight_map(name), [weights.read(each) for each in native_names]).to(
                    self._device
                )
                yield from self._stored(name, native_names[0], self._rounded(matrix, scheme))
                advance(matrix.numel())
                return_free_pages()
            else:
                yield from self._stored(name, native_names[0], (view or weights).read(name))
        for name in self._carried.meta_tensors if view else ():
            yield from self._stored(name, name, self._carried.read(name))

    def _scheme(self, weight: str) -> Scheme | None:
        return self._schemes.get(weight.removesuffix(".weight"))

    def _rounded(self, matrix: Tensor, scheme: Scheme) -> QuantizedWeight:
        if scheme.kind in _BITSANDBYTES:
            return BnbQuantized.of(matrix, _BITSANDBYTES[scheme.kind], double=self._settings.double)
        return nearest(matrix, scheme, self._scale_type)

    def _stored(
        self, name: str, native: str, value: Tensor | QuantizedWeight
    ) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, Tensor):
            parts = {name: value.to(self._dtype)}
        else:
            scheme, module = self._scheme(native), name.removesuffix(".weight")
            assert scheme
            packed = stored_parts(value, self._settings.layout, scheme, self._dtype)
            parts = {f"{module}.{suffix}": each for suffix, each in packed.items()}
            self.quantized_bytes += sum(each.nbytes for each in parts.values())
        for part_name, tensor in parts.items():
            if not is_finite(tensor):
                raise UserError(f"{part_name} is too large for fp16; choose --dtype bf16, or --method rtn")
            yield part_name, tensor.cpu().contiguous()


def _by_stored_name(
    tensors: Iterable[tuple[str, Tensor | QuantizedWeight]], native_names: Mapping[str, tuple[str, ...]]
) -> Iterator[tuple[str, list[Any]]]:
    """The parts of each stored tensor. Those of a fused layer are buffered until all have come."""
    owners = {each: name for name, natives in native_names.items() for each in natives}
    waiting: dict[str, Any] = {}
    for native, value in tensors:
        waiting[native], wanted = value, native_names[owners[native]]
        if waiting.keys() >= set(wanted):
            yield owners[native], [waiting.pop(each) for each in wanted]


def _fused(weight_map: WeightMap, parts: Sequence[Any]) -> Any:
    """Tensors or packed matrices, with their rows in the stored order. A packed one is never transposed."""
    if isinstance(parts[0], Tensor):
        return fused(weight_map, parts, kind="rows")
    sizes = [each.shape[0] // weight_map.groups for each in parts]
    return type(parts[0]).joined(
        [
            part.rows(group * size, size)
            for group in range(weight_map.groups)
            for part, size in zip(parts, sizes, strict=True)
        ]
    )


def _hf_config(description: ModelDescription, settings: QuantizeSettings) -> dict[str, Any] | None:
    """The output's config.json, or None if transformers could not load it and the folder must be native."""
    try:
        config = hf_config(description)
    except UserError as error:
        if description.lineage:
            logger.warning("Only trainkit can load the output: %s", str(error).partition("\n")[0])
        return None
    if problem := _why_unloadable(config, settings.layout, settings.method):
        logger.warning("Only trainkit can load the output, as %s", problem)
        return None
    return config


def _why_unloadable(config: dict[str, Any], layout: str, method: str) -> str | None:
    """Where transformers cannot unpack a layer, it fails, or else leaves random weights there."""
    layers, family = linear_weight_maps(config), config["model_type"]
    if layout != "bitsandbytes" and any(each.transposed for each in layers):
        return f"{layout} does not support {family}'s layers; nf4, fp4 and int8 load in transformers"
    if any(each.stacked for each in layers):
        hint = "for llama.cpp, export with --format gguf --dtype q4_0"
        return f"no format packs {family}'s stacked experts; {hint}"
    has_experts = any(each.stacked for each in weight_maps(config, in_memory=True))
    if has_experts and (layout != "compressed-tensors" or method == "w8a8"):
        return f"transformers reads no experts in {method}'s format; it loads rtn, gptq, awq and fp8"
    return None
