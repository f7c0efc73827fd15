"""Reads a LoRA adapter that PEFT has saved, as a native adapter."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from trainkit.adapters.frozen import trainable_meta_tensors
from trainkit.adapters.layers import merge_low_rank
from trainkit.config.sections.adapters import AdapterSpec, LoraRank
from trainkit.config.sections.inference import InferenceConfig
from trainkit.data.codec.hf import HFCodec
from trainkit.errors import UserError
from trainkit.families.registry import WeightMap
from trainkit.formats.description import Adapter, ModelDescription
from trainkit.formats.hf.fusing import part_of
from trainkit.formats.hf.generation import GENERATION_FILE, read_generation
from trainkit.formats.hf.quantization_config import is_within
from trainkit.formats.peft_names import (
    MAGNITUDE,
    PREFIX,
    ROWS,
    base_modules,
    by_pattern,
    disagreements,
    module_of,
    targeted_parameter,
    towers_of,
    wrapper_paths,
)
from trainkit.formats.tensor_files import TensorFiles
from trainkit.formats.weights import Weights, in_memory, meta_model
from trainkit.hub.weight_files import ADAPTER_FILES
from trainkit.runs.folder import ADAPTER_CONFIG_FILE
from trainkit.specs.model import ModelSpec
from trainkit.specs.modules import modules_of, tied_with, untied
from trainkit.storage import read_json
from trainkit.tokenization.hf import HFTokenizer

METADATA_KEY = "trainkit"

# What may follow a module's path in a tensor's name, and the native name of that tensor.
_KINDS = {
    "lora_A.weight": "lora_A",
    "lora_B.weight": "lora_B",
    "lora_embedding_A": "lora_A",
    "lora_embedding_B": "lora_B",
    MAGNITUDE: "magnitude",
    ROWS: "rows",
    **{
        f"{wrapper}{kind}": kind
        for wrapper in ("token_adapter.base_layer.", "base_layer.", "modules_to_save.", "")
        for kind in ("weight", "bias")
    },
}
# Each of these is read here, follows from the tensors, or affects only training. Any other must be off.
_KNOWN_KEYS = """peft_type peft_version task_type auto_mapping base_model_name_or_path revision r bias
    lora_alpha lora_dropout use_rslora use_dora rank_pattern alpha_pattern target_modules exclude_modules
    target_parameters layers_pattern layers_to_transform fan_in_fan_out modules_to_save
    trainable_token_indices inference_mode ensure_weight_tying init_lora_weights eva_config
    megatron_core qalora_group_size"""
_CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"),
    # The other initializations change the base too.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}

_Parts = dict[str, dict[str, Tensor]]
"""Tensors by native module, and then by kind."""


class PeftAdapter:
    """A PEFT folder. Opening it rejects the features that go beyond LoRA and DoRA."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._where = folder / ADAPTER_CONFIG_FILE
        self.config = read_json(self._where)
        if not isinstance(self.config, dict):
            raise UserError(f"{self._where}: must hold a JSON object")
        if unsupported := list(self._unsupported()):
            raise UserError(
                f"{self._where}: trainkit reads LoRA and DoRA adapters, and lacks {', '.join(unsupported)}"
            )
        self.stored = TensorFiles(folder, ADAPTER_FILES)

    def _unsupported(self) -> Iterator[str]:
        for key, value in ({"peft_type": None} | self.config).items():
            if value not in _CHOICES[key] if key in _CHOICES else value and key not in _KNOWN_KEYS.split():
                yield f"{key}: {json.dumps(value)[:60]}"

    @property
    def names(self) -> list[str]:
        """The stored tensors, less the untrained embedding that PEFT also saves after a resize."""
        return [each for each in self.stored.layouts if ".original_module." not in each]

    def check_against_config(self, modules: Collection[str]) -> None:
        """PEFT goes by the config and trainkit by the tensors, so the two must agree."""
        self._check({each.removeprefix(PREFIX): each for each in self.names}, dict.fromkeys(modules, 0))

    def _check(self, names: Mapping[str, str], modules: Mapping[str, int]) -> None:
        shapes = {name: self.stored.layouts[stored][0] for name, stored in names.items()}
        try:
            problem = next(disagreements(self.config, shapes, modules), None)
        except (TypeError, AttributeError, re.error) as error:
            problem = repr(error)
        if problem:
            raise UserError(
                f"{self.stored.path} does not fit {ADAPTER_CONFIG_FILE}: {problem}; fetch both again"
            )

    def base_name(self) -> str:
        name, revision = self.config.get("base_model_name_or_path"), self.config.get("revision")
        if not name:
            raise UserError(f"{self._where}: base_model_name_or_path is empty; name the base with --base")
        return f"{name}@{revision}" if revision and not Path(name).exists() else name

    def on_base(
        self, base: ModelDescription, base_name: str, base_weights: Callable[[], Weights]
    ) -> tuple[ModelDescription, Weights]:
        """The description and the native weights of this adapter on a given base."""
        if base.lineage is None:
            raise UserError(
                f"{base_name} is not a Hugging Face model, so it is not the base of {self._folder}"
            )
        try:
            hf_modules, names = self._naming(base, base_name)
            parts = self._by_module(hf_modules, names)
            parts = self._without_frozen_copies(parts, hf_modules, base, base_weights)
            self._merge_routers(parts, hf_modules, base.architecture, base_weights)
            description, tensors = self._to_native(base, hf_modules, parts, base_name)
            wanted = trainable_meta_tensors(meta_model(description))
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError, re.error) as error:
            raise UserError(f"{self._where} does not fit {self.stored.path.name}: {error!r}") from error
        for name in {*tensors, *(name for name in wanted if not name.endswith((".weight", ".bias")))}:
            if name not in tensors or name not in wanted or tensors[name].shape != wanted[name].shape:
                raise UserError(
                    f"{base_name} is not the base of the adapter {self._folder}: {name} does not fit"
                )
        self._check(names, {each.hf: each.stacked for each in hf_modules if not each.hf.endswith(".shared")})
        return description, in_memory(tensors)

    def _to_native(
        self,
        base: ModelDescription,
        hf_modules: list[WeightMap],
        parts: _Parts,
        base_name: str,
    ) -> tuple[ModelDescription, dict[str, Tensor]]:
        # PEFT trains a copy of each of `modules_to_save`, which is no longer tied to anything.
        copied = () if self.config.get("ensure_weight_tying") else filter(self._is_saved, hf_modules)
        copies = {module for each in copied for module in each.native if module in parts}
        architecture = _architecture(base.architecture, parts, copies)
        hf_names = {module: weight_map.hf for weight_map in hf_modules for module in weight_map.native}
        ids = self._row_ids(base.architecture, parts, hf_names, copies)
        tensors = {
            f"{tied_with(architecture, module)[0] if kind in ('weight', 'rows') else module}.{kind}": tensor
            for module, entry in parts.items()
            for kind, tensor in entry.items()
        }
        metadata = self._metadata()
        adaptation = AdapterSpec(
            low_ranks={
                module: LoraRank(rank=len(entry["lora_A"]), alpha=self.alpha(hf_names[module]))
                for module, entry in parts.items()
                if "lora_A" in entry
            },
            rank_stabilized=bool(self.config.get("use_rslora")),
            use_dora=bool(self.config.get("use_dora")),
            trained=[
                module
                for module in modules_of(architecture)
                if f"{tied_with(architecture, module)[0]}.weight" in tensors or f"{module}.bias" in tensors
            ],
            rows=ids,
            **metadata.get("quantization", {}),
        )
        embedding_sizes = [
            len(entry["weight"])
            for module, entry in parts.items()
            if module.endswith(".embeddings") and "weight" in entry
        ]
        rows = max([base.codec.sizes[0], *embedding_sizes, *(entry[-1] + 1 for entry in ids.values())])
        adapter = Adapter(adaptation, base_name, metadata.get("base_fingerprint"))
        return replace(self._with_side_files(base, rows), architecture=architecture, adapter=adapter), tensors

    def _naming(self, base: ModelDescription, base_name: str) -> tuple[list[WeightMap], dict[str, str]]:
        """The base's modules, as transformers 5 or else 4 names them, and `_with_experts_named`."""
        carried = towers_of(base)
        for name in (each for each in self.names if is_within(each, carried)):
            # Training on text alone leaves B at zero, and such an adapter does nothing.
            if ".lora_A." not in name and (".lora_B." not in name or self.stored.mapped(name).any()):
                raise UserError(
                    f"{self._folder} changes {name.removeprefix(PREFIX)}, and trainkit runs only the text"
                    " model; merge this adapter with PEFT"
                )
        stored, strays = [each for each in self.names if not is_within(each, carried)], []
        namings = [base_modules(base, in_memory=each) for each in (True, False)]
        # `AutoModelForCausalLM` gives some multimodal models' text model alone.
        namings.append([replace(each, hf=each.hf.replace(".language_model.", ".")) for each in namings[0]])
        for hf_modules in namings:
            names, by_path = self._with_experts_named(stored, hf_modules), _by_path(hf_modules)
            strays.append([names[each] for each in names if not self._fits(*_parsed(each, by_path))])
            if not strays[-1]:
                return hf_modules, names
        name = min(strays, key=len)[0]
        raise UserError(
            f"{base_name} is not the base of the adapter {self._folder}: it has no module for {name}"
        )

    def _with_experts_named(self, stored: list[str], hf_modules: list[WeightMap]) -> dict[str, str]:
        """Each stored name, by the one that it would have if stacked experts were a linear layer."""
        stacked = [each for each in hf_modules if each.is_parameter]
        renamed = {each.hf: f"{each.hf}.weight" for each in stacked}
        targeted = [each for each in stacked if targeted_parameter(self.config, each.hf)]
        for name, path in wrapper_paths(targeted).items():
            renamed |= {f"{path}.lora_{each}.weight": f"{name}.lora_{each}.weight" for each in "AB"}
        return {renamed.get(name := each.removeprefix(PREFIX), name): each for each in stored}

    def _fits(self, weight_map: WeightMap | None, kind: str) -> bool:
        if weight_map is None or not kind.startswith("lora"):
            return weight_map is not None
        # As parameters, PEFT would lay out the adapters of these otherwise.
        is_unusual = weight_map.transposed or weight_map.native[0].endswith("embeddings")
        if targeted_parameter(self.config, weight_map.hf) and is_unusual:
            raise UserError(
                f"{self._where}: trainkit lacks target_parameters for {weight_map.hf}; merge it with PEFT"
            )
        return not weight_map.hf.endswith(".shared") and weight_map.is_parameter == bool(weight_map.stacked)

    def _by_module(self, hf_modules: list[WeightMap], names: Mapping[str, str]) -> _Parts:
        """The stored tensors. Those of a fused layer are split, and its parts each get a copy of its A."""
        parts: _Parts = defaultdict(dict)
        by_path = _by_path(hf_modules)
        for name, stored in names.items():
            (weight_map, kind), tensor = _parsed(name, by_path), self.stored.mapped(stored)
            assert weight_map
            experts = weight_map.stacked or 1
            if kind == "lora_B":  # [outputs, rank x experts] -> [experts x outputs, rank]
                tensor = tensor.unflatten(1, (-1, experts)).permute(2, 0, 1).flatten(0, 1)
            for number, module in enumerate(weight_map.native):
                if kind == "lora_A":
                    part = tensor.unflatten(0, (experts, -1))[number * experts // len(weight_map.native)]
                else:
                    part = part_of(weight_map, tensor, module, kind)
                parts[module][kind] = part.clone(memory_format=torch.contiguous_format)
        return dict(parts)

    def _merge_routers(
        self, parts: _Parts, hf_modules: list[WeightMap], base: ModelSpec, base_weights: Callable[[], Weights]
    ) -> None:
        """A router takes no adapter here. It is small, so it becomes a module that was trained in full."""
        kinds = modules_of(base)
        for weight_map in (each for each in hf_modules if kinds[each.native[0]] == "router"):
            if "lora_A" in (entry := parts.get(module := weight_map.native[0], {})):
                weight = entry.get("weight", base_weights().read(f"{module}.weight")).to(
                    torch.float32, copy=True
                )
                scale = self.scale(weight_map.hf, len(entry["lora_A"]))
                merge_low_rank(weight, entry["lora_A"], entry["lora_B"], scale, entry.get("magnitude"))
                parts[module] = {"weight": weight}

    def _without_frozen_copies(
        self,
        parts: _Parts,
        hf_modules: list[WeightMap],
        base: ModelDescription,
        base_weights: Callable[[], Weights],
    ) -> _Parts:
        """Drops the unchanged embeddings, which PEFT saves in case they were resized."""
        for module in (module for each in hf_modules if not self._is_saved(each) for module in each.native):
            if (weight := parts.get(module, {}).get("weight")) is not None:
                original = base_weights().read(f"{tied_with(base.architecture, module)[0]}.weight")
                if weight.float().equal(original.float()):
                    del parts[module]["weight"]
        return {module: tensors for module, tensors in parts.items() if tensors}

    def _is_saved(self, weight_map: WeightMap) -> bool:
        return module_of(weight_map).endswith(tuple(self.config.get("modules_to_save") or ()))

    def _row_ids(
        self, base: ModelSpec, parts: _Parts, hf_names: dict[str, str], copies: set[str]
    ) -> dict[str, list[int]]:
        """The ids of the trained token rows. Sorts the rows in `parts`, and shares them with tied modules."""
        listed, ids = self.config.get("trainable_token_indices"), {}
        for module in [module for module, entry in parts.items() if "rows" in entry]:
            named = listed.items() if isinstance(listed, dict) else [("", listed)]
            token_ids = next((each for name, each in named if hf_names[module].endswith(name)), None)
            if token_ids is None or module in ids:
                continue
            rows = parts[module]["rows"][torch.tensor(token_ids).argsort()]
            for each in set(tied_with(base, module)) - copies:
                ids[each], parts.setdefault(each, {})["rows"] = sorted(token_ids), rows
        return ids

    def alpha(self, module: str) -> float:
        return float(by_pattern(self.config, "alpha_pattern", module, self.config.get("lora_alpha", 8)))

    def scale(self, module: str, rank: int) -> float:
        return self.alpha(module) / rank ** (0.5 if self.config.get("use_rslora") else 1)

    def _metadata(self) -> dict[str, Any]:
        if self.stored.path.suffix != ".safetensors":
            return {}
        with safe_open(self.stored.path, framework="pt") as file:
            return json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))

    def _with_side_files(self, base: ModelDescription, rows: int) -> ModelDescription:
        """The base's description, with any tokenizer or generation settings from the adapter's folder."""
        codec, lineage, inference = base.codec, base.lineage, base.inference
        assert isinstance(codec, HFCodec) and lineage
        tokenizer, framing = codec.tokenizer, codec.framing
        if any((self._folder / name).exists() for name in ("tokenizer.json", "vocab.json")):
            tokenizer = HFTokenizer.load(self._folder)
        if (self._folder / GENERATION_FILE).exists():
            generation = read_generation(self._folder, lineage.config)
            framing = replace(framing, stop_ids=generation.end_ids)
            lineage = replace(lineage, generation=generation.raw, lacking=list(generation.ignored))
            inference = InferenceConfig.model_validate(generation.inference)
        codec = HFCodec.of(tokenizer, rows, framing, translates=codec.translates)
        return replace(base, codec=codec, lineage=lineage, inference=inference)


def _by_path(hf_modules: list[WeightMap]) -> dict[str, WeightMap]:
    """An adapter made on a model without its head lacks the first part of each path."""
    return {each.hf.partition(".")[2]: each for each in hf_modules} | {each.hf: each for each in hf_modules}


def _parsed(name: str, by_path: Mapping[str, WeightMap]) -> tuple[WeightMap | None, str]:
    """A tensor's module, if the base has it, and its native kind."""
    suffix = next((each for each in _KINDS if name.endswith(f".{each}")), None)
    return (by_path.get(name.removesuffix(f".{suffix}")), _KINDS[suffix]) if suffix else (None, "")


def _architecture(base: ModelSpec, parts: _Parts, copies: set[str]) -> ModelSpec:
    """The base's, untied if PEFT has trained copies of its embedding that now differ."""
    tied = tied_with(base, "decoder.embeddings")
    weights = [parts.get(module, {}).get("weight") for module in tied]
    first = weights[0]
    are_alike = first is not None and all(each is not None and each.equal(first) for each in weights)
    return untied(base, tied[0]) if copies.intersection(tied) and not are_alike else base
