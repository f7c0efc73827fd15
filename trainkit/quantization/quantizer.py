"""Quantizes one model into a folder, a tensor or a block at a time."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.console import progress_bar
from trainkit.errors import UserError
from trainkit.families.base import WeightMap
from trainkit.formats.description import CONFIG_FILE
from trainkit.formats.hf.carried import carried_weights, copy_processor_files
from trainkit.formats.hf.folder import (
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
    checked_finite,
    is_finite,
)
from trainkit.kernels.device import deterministic_kernels
from trainkit.kernels.quantized import BnbQuantized, QuantizedWeight
from trainkit.quantization.calibration import CalibratedBlock, calibrate_blocks
from trainkit.quantization.calibrator import Calibrator, nearest
from trainkit.quantization.output import output_model
from trainkit.quantization.schemes import first_schemes, sensitivities, stored_bits, within_target
from trainkit.quantization.settings import QuantizeSettings
from trainkit.quantization.tuner import Tuner, step_batches
from trainkit.records import Batch
from trainkit.resources import return_free_pages
from trainkit.specs.backend import TransformersSpec
from trainkit.specs.block import Site
from trainkit.specs.modules import GENERATOR
from trainkit.specs.quantization import Quantization, Scheme
from trainkit.storage import write_json

_BITSANDBYTES = {"nf4": "bnb_NF4", "fp4": "bnb_FP4", "int8": "bnb_8bit"}
_BATCHES_FOR_SENSITIVITY = 2


class Quantizer:
    """Quantizes one model.

    `dtype` is that of the scales and of all that stays unquantized. Unset, it is the stored model's.
    """

    def __init__(
        self, model: StoredModel, settings: QuantizeSettings, dtype: torch.dtype | None, device: torch.device
    ) -> None:
        self._settings, self._device, weights = settings, device, model.weights()
        checked = WeightsView(
            weights.meta_tensors, lambda name: checked_finite(weights.read(name), f"{model.name}: {name}")
        )
        self._description, self._weights, self._config = output_model(
            model.description, checked, settings, device
        )
        stored = (model.base().native_weights() if model.description.adapter else weights).meta_tensors
        stored_dtype = Counter(each.dtype for each in stored.values()).most_common(1)[0][0]
        self._dtype = dtype or stored_dtype
        self._scale_type = torch.float16 if settings.layout.startswith("awq") else self._dtype
        self._sites = self._description.architecture.quant_sites()
        modules = [module for site in self._sites for module in site.modules]
        experts = [module for site in self._sites if site.expert for module in site.modules]
        self._backend = None
        if isinstance(self._description.architecture, TransformersSpec):
            from trainkit.quantization.backend_layers import BackendLayers  # It loads transformers.

            self._backend = BackendLayers(self._description, self._weights, dtype, settings)
            self._weights, modules, experts = (
                self._backend.weights,
                self._backend.modules,
                self._backend.experts,
            )
        self._shapes = {each: self._weights.meta_tensors[f"{each}.weight"].shape for each in modules}
        self._schemes = first_schemes(settings, self._shapes, set(experts) if self.is_hf else ())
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
        self._tuner: Tuner | None = None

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
    def tune(self, batches: Sequence[Batch], output: Path) -> None:
        """The work of `tuned`, which is saved beside `output` as it goes. `write` then only stores it."""
        architecture, effort, batches = (
            self._description.architecture,
            self._settings.effort,
            step_batches(batches),
        )
        self._tuner = Tuner(
            architecture, self._weights, batches, self._schemes, effort, self._scale_type, output
        )
        originals = calibrate_blocks(self._description, self._weights, batches, self._device)
        with (
            progress_bar("Tuning", self.quantized_parameters) as advance,
            deterministic_kernels(self._device),
        ):
            self._tuner.tune(self._calibrate(batches, advance), originals)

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
        entry = self._backend.config_entry if self._backend else partial(quantization_config, config=config)
        section = entry(quantization, type_name=config["dtype"], double=settings.double)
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
        view = AsHFWeights(self._config, weights) if self._config and not self._backend else None
        pending = {
            name: view.native_names(name) if view else (name,) for name in (view or weights).meta_tensors
        }

        def weight_map(name: str) -> WeightMap:
            return view.weight_map(name) if view else WeightMap(name, (name,))

        for name, parts in _by_stored_name(self._calibrated(batches, advance), pending):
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
        for name in self._carried.meta_tensors if self.is_hf else ():
            yield from self._stored(name, name, self._carried.read(name))

    def _calibrated(
        self, batches: Sequence[Batch], advance: Callable[[int], None]
    ) -> Iterable[tuple[str, Tensor | QuantizedWeight]]:
        if self._tuner:
            return self._tuner.tensors()
        if not self._settings.calibrates:
            return ()
        calibrator = Calibrator(self._settings.algorithm, self._schemes, self._scale_type, self._dtype)
        return calibrator.tensors(self._calibrate(batches, advance))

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
            # The back end knows which of its tensors are integers, or must stay in fp32.
            parts = {name: value if self._backend else value.to(self._dtype)}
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
