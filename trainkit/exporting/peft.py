"""Exports a LoRA adapter for PEFT."""

import json
import logging
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainkit.config.sections.adapters import QUANTIZING_KEYS, AdapterSpec, LoraRank
from trainkit.errors import UserError
from trainkit.exporting.hf import checked_cast, with_rotary_halves
from trainkit.exporting.translation.plan import is_scratch_translator, plan_export
from trainkit.families.registry import WeightMap
from trainkit.formats.hf.folder import hf_config, write_settings
from trainkit.formats.hf.fusing import fused
from trainkit.formats.opening import StoredModel, base_weights
from trainkit.formats.peft import METADATA_KEY
from trainkit.formats.peft_names import (
    MAGNITUDE,
    PREFIX,
    ROWS,
    adaptable_modules,
    module_of,
    towers_of,
    wrapper_paths,
)
from trainkit.formats.tensor_files import write_streamed
from trainkit.formats.weights import MergedLoraWeights, Weights
from trainkit.hub.weight_files import ADAPTER_FILES
from trainkit.runs.folder import ADAPTER_CONFIG_FILE
from trainkit.specs.model import ModelSpec
from trainkit.specs.modules import fixed_weights, tied_with
from trainkit.storage import write_json

logger = logging.getLogger(__name__)


def write_peft_adapter(model: StoredModel, folder: Path, dtype: torch.dtype | None) -> None:
    description = model.description
    if description.adapter is None:
        hint = f"export it with --format {_full_model_format(model)}"
        raise UserError(f"{model.name} is a full model, not an adapter; {hint}")
    base, adaptation = model.base(), description.adapter.adaptation
    _check_loadable_base(model, base)
    assert base.description.lineage
    frozen, fingerprint = base_weights(base, description, model.name)
    adapter, hf_modules = model.native_weights(), adaptable_modules(base.description)
    merged = MergedLoraWeights(frozen, adapter, description, quantizes=True)
    is_wrapped = base.backend == "transformers" or bool(towers_of(base.description))
    layout = _PeftLayout(hf_modules, base.description.architecture, adaptation, adapter, merged, is_wrapped)
    tensors = layout.tensors()
    read = checked_cast(tensors.__getitem__, dtype)
    recorded = {"base_fingerprint": fingerprint, "quantization": layout.quantization()}
    saved = {PREFIX + name: read(name).to(dtype or torch.float32).contiguous() for name in sorted(tensors)}
    # Not safetensors' `save_file`, whose file has the mode 0600 whatever the umask.
    metadata = {"format": "pt", METADATA_KEY: json.dumps(recorded)}
    write_streamed(folder / ADAPTER_FILES[0], saved, saved.values(), metadata)
    name, _, commit = (base.name, "", None) if Path(base.name).is_absolute() else base.name.partition("@")
    write_json(
        folder / ADAPTER_CONFIG_FILE, {"base_model_name_or_path": name, "revision": commit, **layout.config()}
    )
    write_settings(folder, description)
    if base.backend == "transformers" and any(".language_model." in each.hf for each in hf_modules):
        logger.warning(
            "Load this adapter on a base from AutoModelForImageTextToText, whose module names it has"
        )
    if adaptation.rows:
        logger.warning("vLLM cannot load an adapter with trained token rows; for vLLM, export --format hf")
    if adaptation.quantized:
        logger.warning(
            "This adapter was trained on a base in %s. PEFT matches it only on a base quantized the same way",
            adaptation.quant_type,
        )


def _check_loadable_base(model: StoredModel, base: StoredModel) -> None:
    """PEFT builds the model from the base's folder, so that must describe it completely."""
    if not base.is_hf:
        problem = f"PEFT cannot load the base {base.name}, which is not a Hugging Face folder"
    elif model.description.architecture.stacks != base.description.architecture.stacks:
        problem = "the recipe changed the model's settings, which a PEFT adapter cannot record"
    else:
        return
    raise UserError(f"{problem}; export the model with --format {_full_model_format(model)}")


def _full_model_format(model: StoredModel) -> str:
    """The format to suggest in place of `peft`."""
    try:
        if is_scratch_translator(model.description):
            plan_export(model)
        else:
            hf_config(with_rotary_halves(model, original_base=False).description)
    except UserError:
        return "ctranslate2"
    return "hf"


@dataclass(frozen=True)
class _PeftLayout:
    """Maps a native adapter to PEFT's tensors and config.

    Where PEFT cannot express a module's update, that is merged into it, and it goes in `modules_to_save`.
    `is_wrapped` says that the model has more modules than `hf_modules`, such as a vision tower's.
    """

    hf_modules: list[WeightMap]
    architecture: ModelSpec
    adaptation: AdapterSpec
    adapter: Weights
    merged: Weights
    is_wrapped: bool

    @cached_property
    def saved_in_full(self) -> list[WeightMap]:
        paths = {module_of(each) for each in self.hf_modules if any(map(self._is_saved_in_full, each.native))}
        return [each for each in self.hf_modules if module_of(each) in paths]

    @cached_property
    def _others(self) -> list[WeightMap]:
        return [each for each in self.hf_modules if each not in self.saved_in_full]

    def _is_saved_in_full(self, module: str) -> bool:
        tied, adaptation = tied_with(self.architecture, module), self.adaptation
        has_rows, has_low_rank = (
            any(each in kind for each in tied) for kind in (adaptation.rows, adaptation.low_ranks)
        )
        # PEFT's trainable tokens exclude LoRA on their embedding, and follow no tie in a translation model.
        clashes = has_rows and (has_low_rank or self.architecture.encoder is not None)
        return clashes or any(f"{each}.weight" in self.adapter.meta_tensors for each in tied)

    @cached_property
    def with_bias(self) -> list[WeightMap]:
        """The modules of which only the bias is trained."""
        trained = self.adapter.meta_tensors
        return [each for each in self._others if any(f"{module}.bias" in trained for module in each.native)]

    @cached_property
    def sizes(self) -> dict[WeightMap, LoraRank]:
        """Each module's LoRA. A fused layer's adapters become one, of their summed rank for each expert."""
        sizes, low_ranks = {}, self.adaptation.low_ranks
        for weight_map in self._others:
            if adapted := [each for each in weight_map.native if each in low_ranks]:
                groups = _by_expert(weight_map)
                rank = max(
                    sum(low_ranks[each].rank for each in group if each in low_ranks) for group in groups
                )
                first = low_ranks[adapted[0]]
                growth = (rank / first.rank) ** (0.5 if self.adaptation.rank_stabilized else 1)
                sizes[weight_map] = LoraRank(rank=rank, alpha=first.alpha * growth)
        return sizes

    @cached_property
    def with_rows(self) -> list[WeightMap]:
        """The embeddings with trained token rows. PEFT carries those over to a tied head by itself."""
        firsts = {tied_with(self.architecture, each)[0] for each in self.adaptation.rows}
        return [each for each in self._others if each.native[0] in firsts.intersection(self.adaptation.rows)]

    def tensors(self) -> dict[str, Tensor]:
        def merged(weight_map: WeightMap, kind: str) -> Tensor:
            return fused(weight_map, [self.merged.read(f"{each}.{kind}") for each in weight_map.native], kind)

        tensors = {
            f"{each.hf}.{ROWS}": self.adapter.read(f"{each.native[0]}.rows") for each in self.with_rows
        }
        paths = wrapper_paths(self.sizes)
        if paths and self.adaptation.use_dora:
            raise UserError("PEFT has no DoRA for experts; export the model with --format hf")
        for weight_map in self.sizes:
            path = paths.get(weight_map.hf, weight_map.hf)
            suffix = "embedding_{}" if weight_map.native[0].endswith("embeddings") else "{}.weight"
            for letter, matrix in zip("AB", self._matrices(weight_map), strict=True):
                tensors[f"{path}.lora_{suffix.format(letter)}"] = matrix
            if self.adaptation.use_dora:
                magnitudes = [self._magnitude(each) for each in weight_map.native]
                tensors[f"{path}.{MAGNITUDE}"] = fused(weight_map, magnitudes, "magnitude")
        for weight_map in self.saved_in_full:
            tensors[weight_map.tensor_name()] = merged(weight_map, "weight")
            bias = f"{weight_map.native[0]}.bias"
            if bias in self.merged.meta_tensors and bias not in fixed_weights(self.architecture):
                tensors[f"{weight_map.hf}.bias"] = merged(weight_map, "bias")
        for weight_map in self.with_bias:
            name = f"{weight_map.hf}{'.base_layer' * (weight_map in self.sizes)}.bias"
            tensors[name] = merged(weight_map, "bias")
        return tensors

    def _matrices(self, weight_map: WeightMap) -> tuple[Tensor, Tensor]:
        """A, [experts x rank, inputs], and B, [outputs, rank x experts], of which each part has columns."""
        rank, read, low_ranks = self.sizes[weight_map].rank, self.adapter.read, self.adaptation.low_ranks
        first = next(each for each in weight_map.native if each in low_ranks)
        downs = torch.zeros(
            weight_map.stacked or 1, rank, self.adapter.meta_tensors[f"{first}.lora_A"].shape[1]
        )
        ups = []
        for down, group in zip(downs, _by_expert(weight_map), strict=True):
            stop = 0
            for module in group:
                if module not in low_ranks:
                    ups.append(torch.zeros(len(self.merged.meta_tensors[f"{module}.weight"]), rank))
                    continue
                start, stop = stop, stop + low_ranks[module].rank
                down[start:stop] = read(f"{module}.lora_A")
                factor = self.adaptation.scale(module) / self.adaptation.scale(first)
                ups.append(functional.pad(read(f"{module}.lora_B").float() * factor, (start, rank - stop)))
        up = fused(weight_map, ups, "lora_B").unflatten(0, (len(downs), -1))
        return downs.flatten(0, 1), up.permute(1, 2, 0).flatten(1)

    def _magnitude(self, module: str) -> Tensor:
        """A fused layer's part without an adapter gets its own norms, which leave it as it is."""
        if module in self.adaptation.low_ranks:
            return self.adapter.read(f"{module}.magnitude").float()
        return self.merged.read(f"{module}.weight").norm(dim=1)

    def quantization(self) -> dict[str, Any]:
        saved_in_full = {module for weight_map in self.saved_in_full for module in weight_map.native}
        quantized = [each for each in self.adaptation.quantized if each not in saved_in_full]
        return self.adaptation.model_dump(include=set(QUANTIZING_KEYS)) | {"quantized": quantized}

    def config(self) -> dict[str, Any]:
        if not self.sizes:
            raise UserError("PEFT needs a layer with an adapter, and none is left here; use --format hf")
        default = Counter(self.sizes.values()).most_common(1)[0][0]
        exceptions = {re.escape(each.hf): size for each, size in self.sizes.items() if size != default}
        rows = {each.hf: self.adaptation.rows[each.native[0]] for each in self.with_rows}
        parameters = self._target_names(of_parameters=True)
        return {
            "peft_type": "LORA",
            "task_type": "SEQ_2_SEQ_LM" if self.architecture.encoder else "CAUSAL_LM",
            "inference_mode": True,
            "r": default.rank,
            "lora_alpha": _plain_number(default.alpha),
            "lora_dropout": 0.0 if parameters else self.adaptation.dropout,  # PEFT has none for parameters.
            "use_rslora": self.adaptation.rank_stabilized,
            "use_dora": self.adaptation.use_dora,
            "rank_pattern": {path: size.rank for path, size in exceptions.items()},
            "alpha_pattern": {path: _plain_number(size.alpha) for path, size in exceptions.items()},
            "target_modules": self._target_names(of_parameters=False),
            **({"target_parameters": parameters} if parameters else {}),
            "fan_in_fan_out": any(weight_map.transposed for weight_map in self.sizes),
            "bias": "all" if self.with_bias else "none",
            "modules_to_save": list(dict.fromkeys(map(module_of, self.saved_in_full))) or None,
            "trainable_token_indices": rows or None,
        }

    def _target_names(self, *, of_parameters: bool) -> list[str]:
        """A path's end, such as `q_proj` or `experts.down_proj`, if all that it matches has LoRA."""

        def end(weight_map: WeightMap) -> str:
            return ".".join(weight_map.hf.split(".")[-1 - weight_map.is_parameter :])

        others = {end(each) for each in self.hf_modules if each not in self.sizes}
        if any(each.is_parameter for each in self.hf_modules):
            others |= {"gate_proj", "up_proj", "down_proj"}  # PEFT takes these for the experts' old names.
        targets = (each for each in self.sizes if each.is_parameter == of_parameters)
        return list(
            dict.fromkeys(
                each.hf if self.is_wrapped or end(each) in others else end(each) for each in targets
            )
        )


def _by_expert(weight_map: WeightMap) -> list[tuple[str, ...]]:
    """Its native modules, in one group for each expert that it stacks, or else in one."""
    size = len(weight_map.native) // (weight_map.stacked or 1)
    return [weight_map.native[first : first + size] for first in range(0, len(weight_map.native), size)]


def _plain_number(value: float) -> float:
    return int(value) if value == int(value) else value
