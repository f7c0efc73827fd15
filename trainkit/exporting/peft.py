"""Writes an adapter as PEFT loads it."""

import json
import logging
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.config.sections.adapters import QUANTIZING_KEYS, AdapterSpec, LoraRank
from trainkit.errors import UserError
from trainkit.exporting.hf import checked_cast, with_rotary_halves
from trainkit.families.registry import WeightMap, weight_maps
from trainkit.formats.hf.folder import hf_config, write_settings
from trainkit.formats.opening import StoredModel, base_weights
from trainkit.formats.peft import OUR_METADATA, PREFIX, ROWS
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
        raise UserError(f"{model.name} is a whole model, not an adapter; {hint}")
    base, adaptation = model.base(), description.adapter.adaptation
    _check_loadable_base(model, base)
    assert base.description.lineage
    frozen, fingerprint = base_weights(base, description, model.name)
    own, links = model.native_weights(), _computing_weight_maps(base.description.lineage.config)
    folded = MergedLoraWeights(frozen, own, description, quantizes=True)
    plan = _Plan(links, base.description.architecture, adaptation, own, folded)
    tensors = plan.tensors()
    read = checked_cast(tensors.__getitem__, dtype)
    ours = {"base_fingerprint": fingerprint, "quantization": plan.quantization()}
    saved = {PREFIX + name: read(name).to(dtype or torch.float32).contiguous() for name in sorted(tensors)}
    # Not safetensors' `save_file`, whose file has the mode 0600 whatever the umask.
    metadata = {"format": "pt", OUR_METADATA: json.dumps(ours)}
    write_streamed(folder / ADAPTER_FILES[0], saved, saved.values(), metadata)
    name, _, commit = (base.name, "", None) if Path(base.name).is_absolute() else base.name.partition("@")
    write_json(
        folder / ADAPTER_CONFIG_FILE, {"base_model_name_or_path": name, "revision": commit, **plan.config()}
    )
    write_settings(folder, description)
    if adaptation.rows:
        logger.warning("vLLM loads no adapter with rows of its own, as this has; for it, export --format hf")
    if adaptation.quantized:
        logger.warning(
            "This adapter was trained on a base in %s. PEFT gives its results only on a base quantized alike",
            adaptation.quant_type,
        )


def _computing_weight_maps(config: Mapping[str, Any]) -> list[WeightMap]:
    """In a translation model, `shared` holds the table but never computes."""
    return [each for each in weight_maps(config) if not each.hf.endswith(".shared")]


def _check_loadable_base(model: StoredModel, base: StoredModel) -> None:
    """PEFT builds the model from the base's own folder, so that must be all there is to it."""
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
class _Plan:
    """What PEFT cannot express for a module is folded into it, and the module is saved whole."""

    links: list[WeightMap]
    architecture: ModelSpec
    adaptation: AdapterSpec
    own: Weights
    folded: Weights

    @cached_property
    def whole(self) -> list[WeightMap]:
        return [link for link in self.links if any(map(self._is_saved_whole, link.native))]

    def _is_saved_whole(self, module: str) -> bool:
        tied, adaptation = tied_with(self.architecture, module), self.adaptation
        has_rows, has_low_rank = (
            any(each in kind for each in tied) for kind in (adaptation.rows, adaptation.low_ranks)
        )
        # PEFT's trainable tokens exclude LoRA on their table, and follow no tie in a translation model.
        clashes = has_rows and (has_low_rank or self.architecture.encoder is not None)
        return clashes or any(f"{each}.weight" in self.own.meta_tensors for each in tied)

    @cached_property
    def with_bias(self) -> list[WeightMap]:
        """Those of which the bias alone is trained."""
        others = (link for link in self.links if link not in self.whole)
        return [
            link for link in others if any(f"{each}.bias" in self.own.meta_tensors for each in link.native)
        ]

    @cached_property
    def sizes(self) -> dict[WeightMap, LoraRank]:
        """A fused layer's adapters stand side by side, as one of their summed rank at the same scale."""
        sizes = {}
        for link in self.links:
            adapted = [each for each in link.native if each in self.adaptation.low_ranks]
            if adapted and link not in self.whole:
                rank = sum(self.adaptation.low_ranks[each].rank for each in adapted)
                first = self.adaptation.low_ranks[adapted[0]]
                growth = (rank / first.rank) ** (0.5 if self.adaptation.rank_stabilized else 1)
                sizes[link] = LoraRank(rank=rank, alpha=first.alpha * growth)
        return sizes

    @cached_property
    def with_rows(self) -> list[WeightMap]:
        """PEFT carries a table's rows over to a tied head by itself."""
        firsts = (
            each for each in self.links if tied_with(self.architecture, each.native[0])[0] == each.native[0]
        )
        return [link for link in firsts if link.native[0] in self.adaptation.rows and link not in self.whole]

    def tensors(self) -> dict[str, Tensor]:
        tensors = {f"{link.hf}.{ROWS}": self.own.read(f"{link.native[0]}.rows") for link in self.with_rows}
        for link in self.sizes:
            down, up = self._matrices(link)
            ending = "embedding_{}" if link.native[0].endswith("embeddings") else "{}.weight"
            tensors |= {
                f"{link.hf}.lora_{ending.format(name)}": each for name, each in (("A", down), ("B", up))
            }
        for link in self.whole:
            weight = torch.cat([self.folded.read(f"{each}.weight") for each in link.native])
            tensors[f"{link.hf}.weight"] = weight.T if link.transposed else weight
            if f"{link.native[0]}.bias" in self.folded.meta_tensors:
                tensors[f"{link.hf}.bias"] = torch.cat(
                    [self.folded.read(f"{each}.bias") for each in link.native]
                )
        for link in self.with_bias:
            name = f"{link.hf}{'.base_layer' * (link in self.sizes)}.bias"
            tensors[name] = torch.cat([self.folded.read(f"{each}.bias") for each in link.native])
        return tensors

    def _matrices(self, link: WeightMap) -> tuple[Tensor, Tensor]:
        adapted = [each for each in link.native if each in self.adaptation.low_ranks]
        ups = {each: self.own.read(f"{each}.lora_B").float() for each in adapted}
        nothing = torch.zeros(len(ups[adapted[0]]), 0)
        down = torch.cat([self.own.read(f"{each}.lora_A").float() for each in adapted])
        return down, torch.block_diag(*(ups.get(each, nothing) for each in link.native))

    def quantization(self) -> dict[str, Any]:
        whole = {module for link in self.whole for module in link.native}
        quantized = [each for each in self.adaptation.quantized if each not in whole]
        return self.adaptation.model_dump(include=set(QUANTIZING_KEYS)) | {"quantized": quantized}

    def config(self) -> dict[str, Any]:
        if not self.sizes:
            raise UserError("PEFT needs a layer with an adapter, and none is left here; use --format hf")
        usual = Counter(self.sizes.values()).most_common(1)[0][0]
        odd = {re.escape(link.hf): size for link, size in self.sizes.items() if size != usual}
        return {
            "peft_type": "LORA",
            "task_type": "SEQ_2_SEQ_LM" if self.architecture.encoder else "CAUSAL_LM",
            "inference_mode": True,
            "r": usual.rank,
            "lora_alpha": _plain_number(usual.alpha),
            "lora_dropout": self.adaptation.dropout,
            "use_rslora": self.adaptation.rank_stabilized,
            "rank_pattern": {path: size.rank for path, size in odd.items()},
            "alpha_pattern": {path: _plain_number(size.alpha) for path, size in odd.items()},
            "target_modules": self._shortest(list(self.sizes)),
            "fan_in_fan_out": any(link.transposed for link in self.sizes),
            "bias": "all" if self.with_bias else "none",
            "modules_to_save": [link.hf for link in self.whole] or None,
            "trainable_token_indices": {
                link.hf: self.adaptation.rows[link.native[0]] for link in self.with_rows
            }
            or None,
        }

    def _shortest(self, chosen: list[WeightMap]) -> list[str]:
        """A last name, such as `q_proj`, stands for its modules if it has no others."""
        others = {link.hf.rpartition(".")[2] for link in self.links if link not in chosen}
        names = ((link.hf, link.hf.rpartition(".")[2]) for link in chosen)
        return list(dict.fromkeys(whole if last in others else last for whole, last in names))


def _plain_number(value: float) -> float:
    return int(value) if value == int(value) else value
