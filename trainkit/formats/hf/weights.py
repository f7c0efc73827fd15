"""Reads and writes a Hugging Face model's weights under the native names, one tensor at a time."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.errors import UserError
from trainkit.families.base import WeightMap
from trainkit.families.registry import family_of, read_config, weight_maps
from trainkit.formats.description import ModelDescription
from trainkit.formats.hf.fusing import fused, fused_shape, part_of
from trainkit.formats.tensor_files import TensorFiles, listed, write_streamed
from trainkit.formats.weights import Weights
from trainkit.hub.weight_files import INDEX_FILE, SINGLE_FILE
from trainkit.kernels.positions import sinusoids
from trainkit.models.transformer import NativeModel
from trainkit.specs.backend import TransformersSpec
from trainkit.specs.model import ModelSpec
from trainkit.specs.modules import fixed_weights

# Masks and position encodings that older versions of transformers saved. They follow from the config.
DERIVED_BUFFER = re.compile(
    r"(^|\.)((attn|attention)\.(masked_)?bias|causal_mask|(original_)?inv_freq|(cos|sin)_cached"
    r"|embed_positions\.(weights|_float_tensor)|(en|de)coder\.version)$"
)
# BART and its relatives keep the head's bias as a buffer of [1, vocabulary], which is zero if absent.
_LOGITS_BIAS = "final_logits_bias"
_SINUSOIDS = re.compile(r"(model\.)?(en|de)coder\.embed_positions\.weight")
_SHARD_BYTES = 5 * 2**30


@dataclass(frozen=True)
class _HFTensor:
    """One Hugging Face tensor, and the native parameters that are its parts.

    A tied one has several names.
    """

    names: list[str]
    native: tuple[str, ...]
    shape: tuple[int, ...]
    weight_map: WeightMap
    kind: str

    @property
    def spellings(self) -> list[str]:
        """Its possible names: a model that was saved without its head lacks the first part of each."""
        headless = (re.sub(r"^(model|transformer|gpt_neox)\.", "", name) for name in self.names)
        return list(dict.fromkeys(chain.from_iterable(zip(self.names, headless, strict=True))))


class HFWeights:
    """The `Weights` of a Hugging Face folder, in the order of the native model's `named_parameters`."""

    def __init__(self, folder: Path, config: Mapping[str, Any], stored: TensorFiles | None = None) -> None:
        model = _meta_model(config, str(folder / "config.json"))
        self._stored = stored = stored or TensorFiles(folder)
        tensors = _hf_tensors(model, config)
        if not all(stored.present(each.spellings) for each in tensors):
            # transformers 5 saves the names that it uses in memory, if it is asked to.
            tensors = max(
                tensors,
                _hf_tensors(model, config, in_memory=True),
                key=lambda named: sum(bool(stored.present(each.spellings)) for each in named) / len(named),
            )
        if _LOGITS_BIAS not in stored.layouts:
            tensors = [each for each in tensors if each.names != [_LOGITS_BIAS]]
        _check_stored(tensors, stored, config, _derived_tensors(model.architecture, stored))
        self._locations = {
            name: (stored.present(tensor.spellings)[0], tensor)
            for tensor in tensors
            for name in tensor.native
        }
        dtypes = {name: stored.layouts[stored_name][1] for name, (stored_name, _) in self._locations.items()}
        first = next(iter(dtypes.values()))
        self.meta_tensors = {
            name: each.detach().to(dtypes.get(name, first)) for name, each in model.named_parameters()
        }

    def read(self, name: str) -> Tensor:
        """A contiguous copy, in its stored dtype."""
        if name not in self._locations:
            return torch.zeros_like(self.meta_tensors[name], device="cpu")
        stored_name, tensor = self._locations[name]
        if stored_name == _LOGITS_BIAS:
            return self._stored.mapped(stored_name)[0].clone()
        module = tensor.weight_map.native[tensor.native.index(name)]
        part = part_of(tensor.weight_map, self._stored.mapped(stored_name), module, tensor.kind)
        return part.clone(memory_format=torch.contiguous_format)


class AsHFWeights:
    """Native weights under a family's names and shapes, and in `dtype` if one is given."""

    def __init__(self, config: Mapping[str, Any], weights: Weights, dtype: torch.dtype | None = None) -> None:
        self._weights = weights
        model = _meta_model(config, "config.json")
        # With its head untied, transformers 5 unties a translation model's embeddings too, and needs each.
        copies = 1 if model.architecture.share_decoder_embeddings else None
        self._hf_tensors = {name: each for each in _hf_tensors(model, config) for name in each.names[:copies]}
        self.meta_tensors: dict[str, Tensor] = {}
        for name, tensor in self._hf_tensors.items():
            widest = reduce(torch.promote_types, (weights.meta_tensors[each].dtype for each in tensor.native))
            self.meta_tensors[name] = torch.empty(tensor.shape, dtype=dtype or widest, device="meta")

    def native_names(self, name: str) -> tuple[str, ...]:
        """The native tensors that are fused into this one."""
        return self._hf_tensors[name].native

    def weight_map(self, name: str) -> WeightMap:
        return self._hf_tensors[name].weight_map

    def read(self, name: str) -> Tensor:
        tensor, dtype = self._hf_tensors[name], self.meta_tensors[name].dtype
        parts = [self._weights.read(each).detach().to("cpu", dtype) for each in tensor.native]
        return fused(tensor.weight_map, parts, tensor.kind).contiguous().view(tensor.shape)


def as_hf_weights(
    description: ModelDescription,
    config: Mapping[str, Any],
    weights: Weights,
    dtype: torch.dtype | None = None,
) -> Weights:
    """The weights of a model without an adapter as its Hugging Face folder has them, on either back end."""
    if isinstance(description.architecture, TransformersSpec):
        from trainkit.formats.hf.backend import as_saved

        return as_saved(description, weights, dtype)
    return AsHFWeights(config, weights, dtype)


def write_shards(folder: Path, meta_tensors: Mapping[str, Tensor], tensors: Iterator[Tensor]) -> None:
    """Writes the shards and their index. `meta_tensors` describe `tensors`, in order."""
    files = _shards(meta_tensors)
    for file, shard in files.items():
        write_streamed(folder / file, shard, islice(tensors, len(shard)), {"format": "pt"})
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(each.nbytes for each in meta_tensors.values())},
            "weight_map": {name: file for file, shard in files.items() for name in shard},
        }
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _meta_model(config: Mapping[str, Any], where: str) -> NativeModel:
    parsed = read_config(config, where)
    return NativeModel(parsed.architecture, parsed.vocabulary_size, parsed.vocabulary_size)


def _hf_tensors(model: NativeModel, config: Mapping[str, Any], *, in_memory: bool = False) -> list[_HFTensor]:
    first_names = {id(each): name for name, each in model.named_parameters()}
    tensors: dict[tuple[str, ...], _HFTensor] = {}
    for weight_map in weight_maps(config, in_memory=in_memory):
        for kind, _ in model.get_submodule(weight_map.native[0]).named_parameters():
            parts = [model.get_parameter(f"{path}.{kind}") for path in weight_map.native]
            native = tuple(first_names[id(each)] for each in parts)
            tensor = _HFTensor([], native, fused_shape(weight_map, parts, kind), weight_map, kind)
            if native[0] in fixed_weights(model.architecture):
                tensors[native] = replace(tensor, names=[_LOGITS_BIAS], shape=(1, *tensor.shape))
            else:
                tensors.setdefault(native, tensor).names.append(weight_map.tensor_name(kind))
    return list(tensors.values())


def _derived_tensors(architecture: ModelSpec, stored: TensorFiles) -> str:
    """A pattern of names to skip. Marian may store its sinusoids, which transformers then uses as stored."""
    if (encoding := architecture.position_encoding_type) != "SinusoidalMarian":
        return DERIVED_BUFFER.pattern
    wanted = sinusoids(
        torch.arange(architecture.n_positions or 0), architecture.decoder.hidden_size, encoding
    )
    for name in filter(_SINUSOIDS.fullmatch, stored.layouts):
        table = stored.mapped(name).float()
        if table.shape != wanted.shape or not torch.allclose(table, wanted, atol=0.005):  # bf16's rounding.
            problem = f"{name} does not hold Marian's sinusoids, the only positions that trainkit gives it"
            raise UserError(f"{stored.path}: {problem}; use a model whose positions were not trained")
    return f"{DERIVED_BUFFER.pattern}|^{_SINUSOIDS.pattern}$"


def _check_stored(
    tensors: list[_HFTensor], stored: TensorFiles, config: Mapping[str, Any], derived: str
) -> None:
    carried = (rf"^(model\.)?{each}\." for each in family_of(config, "config.json").carried)
    ignored = re.compile("|".join([derived, *carried]))
    if problems := list(stored.mismatches([(each.spellings, each.shape) for each in tensors], ignored)):
        hint = "Take both from the same model"
        raise UserError(f"{stored.path} does not fit config.json:{listed(problems)}\n{hint}")
    # transformers 4 would drop one of two unequal copies, and version 5 would untie them.
    if problem := next(stored.unequal_copies(each.spellings for each in tensors), None):
        hint = "trainkit implements this family with one shared embedding only"
        if "lm_head" in problem.partition(" ")[0] or problem.startswith("embed_out"):
            hint = "if both are meant, set tie_word_embeddings to false in config.json"
        raise UserError(f"{stored.path}: {problem}; {hint}")


def _shards(meta_tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Groups the tensors by file name. A tensor above the limit has a file to itself."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, meta in meta_tensors.items():
        if size and size + meta.nbytes > _SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = meta
        size += meta.nbytes
    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}
