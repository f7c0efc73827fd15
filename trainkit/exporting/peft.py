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

from trainkit.config.sections.adapters import QUANTIZING_KEYS, AdapterSpec, LoraRank
from trainkit.errors import UserError
from trainkit.exporting.hf import checked_cast, with_rotary_halves
from trainkit.families.registry import WeightMap
from trainkit.formats.hf.folder import hf_config, write_settings
from trainkit.formats.opening import StoredModel, base_weights
from trainkit.formats.peft import MAGNITUDE, METADATA_KEY, PREFIX, ROWS, adaptable_modules
from trainkit.formats.tensor_files import write_streamed
from trainkit.formats.weights import MergedLoraWeights, Weights
from trainkit.hub.weight_files import ADAPTER_FILES
from trainkit.runs.folder import ADAPTER_CONFIG_FILE
from trainkit.specs.model import ModelSpec
from trainkit.specs.modules import tied_with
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
    adapter, hf_modules = model.native_weights(), adaptable_modules(base.description.lineage.config)
    merged = MergedLoraWeights(frozen, adapter, description, quantizes=True)
    layout = _PeftLayout(hf_modules, base.description.architecture, adaptation, adapter, merged)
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
        hf_config(with_rotary_halves(model, original_base=False).description)
    except UserError:
        return "ctranslate2"
    return "hf"


@dataclass(frozen=True)
class _PeftLayout:
    """Maps a native adapter to PEFT's tensors and config.

    Where PEFT cannot express a module's update, that is merged into it, and it goes in `modules_to_save`.
    """

    hf_modules: list[WeightMap]
    architecture: ModelSpec
    adaptation: AdapterSpec
    adapter: Weights
    merged: Weights

    @cached_property
    def saved_in_full(self) -> list[WeightMap]:
        return [each for each in self.hf_modules if any(map(self._is_saved_in_full, each.native))]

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
        """Each module's LoRA. A fused layer's adapters become one, of their summed rank."""
        sizes = {}
        for weight_map in self._others:
            if adapted := [each for each in weight_map.native if each in self.adaptation.low_ranks]:
                rank = sum(self.adaptation.low_ranks[each].rank for each in adapted)
                first = self.adaptation.low_ranks[adapted[0]]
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
            return torch.cat([self.merged.read(f"{each}.{kind}") for each in weight_map.native])

        tensors = {
            f"{each.hf}.{ROWS}": self.adapter.read(f"{each.native[0]}.rows") for each in self.with_rows
        }
        for weight_map in self.sizes:
            suffix = "embedding_{}" if weight_map.native[0].endswith("embeddings") else "{}.weight"
            for letter, matrix in zip("AB", self._matrices(weight_map), strict=True):
                tensors[f"{weight_map.hf}.lora_{suffix.format(letter)}"] = matrix
            if self.adaptation.use_dora:
                tensors[f"{weight_map.hf}.{MAGNITUDE}"] = torch.cat(
                    list(map(self._magnitude, weight_map.native))
                )
        for weight_map in self.saved_in_full:
            weight = merged(weight_map, "weight")
            tensors[f"{weight_map.hf}.weight"] = weight.T if weight_map.transposed else weight
            if f"{weight_map.native[0]}.bias" in self.merged.meta_tensors:
                tensors[f"{weight_map.hf}.bias"] = merged(weight_map, "bias")
        for weight_map in self.with_bias:
            name = f"{weight_map.hf}{'.base_layer' * (weight_map in self.sizes)}.bias"
            tensors[name] = merged(weight_map, "bias")
        return tensors

    def _matrices(self, weight_map: WeightMap) -> tuple[Tensor, Tensor]:
        adapted = [each for each in weight_map.native if each in self.adaptation.low_ranks]
        ups = {each: self.adapter.read(f"{each}.lora_B").float() for each in adapted}
        empty = torch.zeros(len(ups[adapted[0]]), 0)
        down = torch.cat([self.adapter.read(f"{each}.lora_A").float() for each in adapted])
        return down, torch.block_diag(*(ups.get(each, empty) for each in weight_map.native))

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
        return {
            "peft_type": "LORA",
            "task_type": "SEQ_2_SEQ_LM" if self.architecture.encoder else "CAUSAL_LM",
            "inference_mode": True,
            "r": default.rank,
            "lora_alpha": _plain_number(default.alpha),
            "lora_dropout": self.adaptation.dropout,
            "use_rslora": self.adaptation.rank_stabilized,
            "use_dora": self.adaptation.use_dora,
            "rank_pattern": {path: size.rank for path, size in exceptions.items()},
            "alpha_pattern": {path: _plain_number(size.alpha) for path, size in exceptions.items()},
            "target_modules": self._target_names(),
            "fan_in_fan_out": any(weight_map.transposed for weight_map in self.sizes),
            "bias": "all" if self.with_bias else "none",
            "modules_to_save": [weight_map.hf for weight_map in self.saved_in_full] or None,
            "trainable_token_indices": rows or None,
        }

    def _target_names(self) -> list[str]:
        """Names for `target_modules`: a last part such as `q_proj`, if all that it matches has LoRA."""
        others = {each.hf.rpartition(".")[2] for each in self.hf_modules if each not in self.sizes}
        names = ((each.hf, each.hf.rpartition(".")[2]) for each in self.sizes)
        return list(dict.fromkeys(path if last in others else last for path, last in names))


def _plain_number(value: float) -> float:
    return int(value) if value == int(value) else value
