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
from trainkit.config.sections.adapters import AdapterSpec, LoraRank
from trainkit.config.sections.inference import InferenceConfig
from trainkit.data.codec.hf import HFCodec
from trainkit.errors import UserError
from trainkit.families.registry import WeightMap, weight_maps
from trainkit.formats.description import Adapter, ModelDescription
from trainkit.formats.hf.folder import is_within
from trainkit.formats.hf.generation import GENERATION_FILE, read_generation
from trainkit.formats.tensor_files import TensorFiles
from trainkit.formats.weights import Weights, in_memory, meta_model
from trainkit.hub.weight_files import ADAPTER_FILES
from trainkit.runs.folder import ADAPTER_CONFIG_FILE
from trainkit.specs.model import ModelSpec
from trainkit.specs.modules import modules_of, tied_with, untied
from trainkit.storage import read_json
from trainkit.tokenization.hf import HFTokenizer

_DOWN = re.compile(r"(.+)\.lora_(?:A\.weight|embedding_A)")

PREFIX = "base_model.model."
METADATA_KEY = "trainkit"
ROWS = "token_adapter.trainable_tokens_delta"
MAGNITUDE = "lora_magnitude_vector"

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
    layers_pattern layers_to_transform fan_in_fan_out modules_to_save trainable_token_indices inference_mode
    ensure_weight_tying init_lora_weights eva_config megatron_core qalora_group_size"""
_CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"),
    # The other initializations change the base too.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}

_Parts = dict[str, dict[str, Tensor]]
"""Tensors by native module, and then by kind."""


def adaptable_modules(config: Mapping[str, Any]) -> list[WeightMap]:
    """The modules that run. A translation model's `shared` only holds the embedding's weight."""
    return [each for each in weight_maps(config) if not each.hf.endswith(".shared")]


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
        shapes = {each.removeprefix(PREFIX): self.stored.layouts[each][0] for each in self.names}
        try:
            problem = next(_disagreements(self.config, shapes, modules), None)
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
            hf_modules = weight_maps(base.lineage.config)
            parts = self._by_module(hf_modules, base_name)
            parts = self._without_frozen_copies(parts, hf_modules, base, base_weights)
            description, tensors = self._to_native(base, hf_modules, parts, base_name)
            wanted = trainable_meta_tensors(meta_model(description))
        except (ValueError, LookupError, TypeError, AttributeError, re.error) as error:
            raise UserError(f"{self._where} does not fit {self.stored.path.name}: {error!r}") from error
        for name in {*tensors, *(name for name in wanted if not name.endswith((".weight", ".bias")))}:
            if name not in tensors or name not in wanted or tensors[name].shape != wanted[name].shape:
                raise UserError(
                    f"{base_name} is not the base of the adapter {self._folder}: {name} does not fit"
                )
        self.check_against_config([each.hf for each in adaptable_modules(base.lineage.config)])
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

    def _by_module(self, hf_modules: list[WeightMap], base_name: str) -> _Parts:
        """The stored tensors. Those of a fused layer are split."""
        # An adapter made on a model without its head lacks the first part of each path.
        by_path = {each.hf.partition(".")[2]: each for each in hf_modules}
        by_path |= {each.hf: each for each in hf_modules}
        parts: _Parts = defaultdict(dict)
        for name in self.names:
            suffix = next((each for each in _KINDS if name.endswith(f".{each}")), "")
            weight_map = by_path.get(name.removeprefix(PREFIX).removesuffix(f".{suffix}"))
            if weight_map is None or not suffix or (weight_map.hf.endswith(".shared") and "lora" in suffix):
                raise UserError(
                    f"{base_name} is not the base of the adapter {self._folder}: it has no module for {name}"
                )
            kind, tensor = _KINDS[suffix], self.stored.mapped(name)
            tensor = tensor.T if weight_map.transposed and kind == "weight" else tensor
            count = len(weight_map.native)
            chunks = [tensor] * count if kind == "lora_A" else tensor.chunk(count)
            for module, chunk in zip(weight_map.native, chunks, strict=True):
                parts[module][kind] = chunk.clone(memory_format=torch.contiguous_format)
        return dict(parts)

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
        return weight_map.hf.endswith(tuple(self.config.get("modules_to_save") or ()))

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
        return float(_by_pattern(self.config, "alpha_pattern", module, self.config.get("lora_alpha", 8)))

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


def _architecture(base: ModelSpec, parts: _Parts, copies: set[str]) -> ModelSpec:
    """The base's, untied if PEFT has trained copies of its embedding that now differ."""
    tied = tied_with(base, "decoder.embeddings")
    weights = [parts.get(module, {}).get("weight") for module in tied]
    first = weights[0]
    are_alike = first is not None and all(each is not None and each.equal(first) for each in weights)
    return untied(base, tied[0]) if copies.intersection(tied) and not are_alike else base


def _disagreements(
    config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], modules: Collection[str]
) -> Iterator[str]:
    """How the tensors' `shapes` contradict the config. `modules` are the base's that PEFT could adapt."""
    ranks = {match[1]: shape[0] for name, shape in shapes.items() if (match := _DOWN.fullmatch(name))}
    saved = config.get("modules_to_save") or []
    for module, rank in ranks.items():
        if not _is_target(config, module):
            yield f"it has an adapter for {module}, which target_modules leaves out"
        elif rank != (stated := _by_pattern(config, "rank_pattern", module, config.get("r", 8))):
            yield f"{module} has the rank {rank}, not {stated}"
        elif (f"{module}.{MAGNITUDE}" in shapes) != bool(config.get("use_dora")):
            yield f"{module} {'lacks the' if config.get('use_dora') else 'has a'} magnitude of use_dora"
    # An adapter that was made on a model without its head lacks the first part of each path.
    is_headless = not ranks.keys() & set(modules)
    for module in (each.partition(".")[2] if is_headless else each for each in modules):
        if _matches(saved, module) and not any(name.startswith(f"{module}.") for name in shapes):
            yield f"it lacks {module}, which modules_to_save names"
        elif module not in ranks and _is_target(config, module, surely=True) and not is_within(module, saved):
            yield f"it lacks an adapter for {module}, which target_modules names"


def _by_pattern(config: Mapping[str, Any], key: str, module: str, default: Any) -> Any:
    """A module's value in `rank_pattern` or `alpha_pattern`."""
    patterns = (config.get(key) or {}).items()
    return next((value for each, value in patterns if re.fullmatch(rf"(.*\.)?({each})", module)), default)


def _is_target(config: Mapping[str, Any], module: str, *, surely: bool = False) -> bool:
    """Whether the config may target a module or, with `surely`, is certain to."""
    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    if targets in (None, "all-linear"):  # PEFT works these out from the model's classes.
        return not surely
    if not _matches(targets, module) or _matches(config.get("exclude_modules") or [], module):
        return False
    if layers in (None, []) or isinstance(targets, str) or module in targets:
        return True
    number = re.search(r"\.(\d+)\.", module)
    if config.get("layers_pattern") and surely:  # It may name one stack of several.
        return False
    return number is not None and int(number[1]) in (layers if isinstance(layers, list) else [layers])


def _matches(names: str | list[str], module: str) -> bool:
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(module == each or module.endswith(f".{each}") for each in names)
