"""Reads and writes a Hugging Face model's weights under the native names, one tensor at a time."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.errors import UserError
from trainkit.families.registry import read_config, weight_maps
from trainkit.formats.tensor_files import TensorFiles, write_streamed
from trainkit.hub.weight_files import INDEX_FILE, SINGLE_FILE, WEIGHT_FILES
from trainkit.models.transformer import NativeModel

# Masks and position encodings that older versions of transformers saved. They follow from the config.
DERIVED_BUFFER = re.compile(
    r"(^|\.)((attn|attention)\.(masked_)?bias|causal_mask|(original_)?inv_freq|(cos|sin)_cached"
    r"|embed_positions\.(weights|_float_tensor))$"
)
_MAX_LISTED = 8
_SHARD_BYTES = 5 * 2**30


@dataclass(frozen=True)
class _HFTensor:
    """One Hugging Face tensor, and the native parameters that are its equal parts.

    A tied one has several names.
    """

    names: list[str]
    native: tuple[str, ...]
    shape: tuple[int, ...]
    transposed: bool


class HFWeights:
    """The `Weights` of a Hugging Face folder, in the order of the native model's `named_parameters`."""

    def __init__(self, folder: Path, config: Mapping[str, Any], stored: TensorFiles | None = None) -> None:
        model = _meta_model(config, str(folder / "config.json"))
        self._stored = stored or TensorFiles(folder)
        self._locations: dict[str, tuple[str, _HFTensor]] = {}
        for tensor, names in _match_stored(_hf_tensors(model, config), self._stored):
            _check_copies_equal(names, self._stored)
            self._locations |= dict.fromkeys(tensor.native, (names[0], tensor))
        self.meta_tensors = {
            name: torch.empty(
                each.shape, dtype=self._stored.layouts[self._locations[name][0]][1], device="meta"
            )
            for name, each in model.named_parameters()
        }

    def read(self, name: str) -> Tensor:
        """A contiguous copy, in its stored dtype."""
        stored_name, tensor = self._locations[name]
        fused = self._stored.mapped(stored_name)
        parts = (fused.T if tensor.transposed else fused).chunk(len(tensor.native))
        return parts[tensor.native.index(name)].clone(memory_format=torch.contiguous_format)


class AsHFWeights:
    """Native weights under a family's names and shapes. `read` and `dtype_of` take native names."""

    def __init__(
        self, config: Mapping[str, Any], read: Callable[[str], Tensor], dtype_of: Callable[[str], torch.dtype]
    ) -> None:
        self._read = read
        self._hf_tensors = dict(_saved_tensors(_meta_model(config, "config.json"), config))
        self.meta_tensors = {
            name: torch.empty(
                tensor.shape, dtype=reduce(torch.promote_types, map(dtype_of, tensor.native)), device="meta"
            )
            for name, tensor in self._hf_tensors.items()
        }

    def native_names(self, name: str) -> tuple[str, ...]:
        """The native tensors that are fused into this one."""
        return self._hf_tensors[name].native

    def read(self, name: str) -> Tensor:
        return _fuse(self._hf_tensors[name], self._read, self.meta_tensors[name].dtype)


def write_hf_weights(
    folder: Path,
    config: Mapping[str, Any],
    read: Callable[[str], Tensor],
    dtype_of: Callable[[str], torch.dtype],
    shard_bytes: int = _SHARD_BYTES,
) -> None:
    """Writes native weights as a family's. `read` and `dtype_of` take native names."""
    if old := [name for name in WEIGHT_FILES if (folder / name).exists()]:
        raise UserError(f"{folder}: already holds {old[0]}, which would mix with the new weights; remove it")
    weights = AsHFWeights(config, read, dtype_of)
    folder.mkdir(parents=True, exist_ok=True)
    write_shards(folder, weights.meta_tensors, map(weights.read, weights.meta_tensors), shard_bytes)


def write_shards(
    folder: Path,
    meta_tensors: Mapping[str, Tensor],
    tensors: Iterator[Tensor],
    shard_bytes: int = _SHARD_BYTES,
) -> None:
    """Writes the shards and their index. `meta_tensors` describe `tensors`, in order."""
    files = _shards(meta_tensors, shard_bytes)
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


def _hf_tensors(model: NativeModel, config: Mapping[str, Any]) -> list[_HFTensor]:
    first_names = {id(each): name for name, each in model.named_parameters()}
    tensors: dict[tuple[str, ...], _HFTensor] = {}
    for weight_map in weight_maps(config):
        for kind, parameter in model.get_submodule(weight_map.native[0]).named_parameters():
            native = tuple(
                first_names[id(model.get_parameter(f"{path}.{kind}"))] for path in weight_map.native
            )
            shape = (len(native) * parameter.shape[0], *parameter.shape[1:])
            transposed = weight_map.transposed and kind == "weight"
            tensor = _HFTensor([], native, shape[::-1] if transposed else shape, transposed)
            tensors.setdefault(native, tensor).names.append(f"{weight_map.hf}.{kind}")
    return list(tensors.values())


def _spellings(name: str) -> list[str]:
    """A tensor's possible names: a model that was saved without its head lacks the first part of each."""
    prefix, _, rest = name.partition(".")
    return [name, rest] if prefix in ("model", "transformer") else [name]


def _match_stored(tensors: list[_HFTensor], stored: TensorFiles) -> list[tuple[_HFTensor, list[str]]]:
    """Each tensor with the names under which it is stored. Any missing or surplus tensor is an error."""
    matches = [
        (tensor, [each for name in tensor.names for each in _spellings(name) if each in stored.layouts])
        for tensor in tensors
    ]
    used = {name for _, names in matches for name in names}
    problems = [problem for tensor, names in matches for problem in _mismatches(tensor, names, stored)]
    problems += [
        f"{name} is surplus"
        for name in stored.layouts
        if name not in used and not DERIVED_BUFFER.search(name)
    ]
    if problems:
        more = [f"and {len(problems) - _MAX_LISTED} more"] if len(problems) > _MAX_LISTED else []
        listed = "".join(f"\n  {line}" for line in problems[:_MAX_LISTED] + more)
        raise UserError(f"{stored.path} does not fit config.json:{listed}\nTake both from the same model")
    return matches


def _mismatches(tensor: _HFTensor, names: list[str], stored: TensorFiles) -> Iterator[str]:
    if not names:
        yield f"{tensor.names[0]} is missing"
    for name in names:
        shape, dtype = stored.layouts[name]
        if shape != tensor.shape:
            yield f"{name} is {list(shape)}, not {list(tensor.shape)}"
        elif dtype is None:
            yield f"{name} is not stored as float32, float16 or bfloat16"


def _check_copies_equal(names: list[str], stored: TensorFiles) -> None:
    """transformers 4 would drop one of the two, and version 5 would untie them: the model is ambiguous."""
    for name in names[1:]:
        if not torch.equal(stored.mapped(names[0]), stored.mapped(name)):
            hint = "trainkit implements this family with one table only"
            if name.startswith("lm_head"):
                hint = "if both are meant, set tie_word_embeddings to false in config.json"
            raise UserError(f"{stored.path}: {name} differs from {names[0]}, to which it is tied; {hint}")


def _saved_tensors(model: NativeModel, config: Mapping[str, Any]) -> Iterator[tuple[str, _HFTensor]]:
    # With its head untied, transformers 5 no longer ties a translation model's embeddings, and needs each.
    is_tied = model.architecture.share_decoder_embeddings
    for tensor in _hf_tensors(model, config):
        yield from ((name, tensor) for name in (tensor.names[:1] if is_tied else tensor.names))


def _fuse(tensor: _HFTensor, read: Callable[[str], Tensor], dtype: torch.dtype) -> Tensor:
    parts = [read(name).detach().to("cpu", dtype) for name in tensor.native]
    fused = torch.cat(parts) if len(parts) > 1 else parts[0]
    return (fused.T if tensor.transposed else fused).contiguous()


def _shards(meta_tensors: Mapping[str, Tensor], shard_bytes: int) -> dict[str, dict[str, Tensor]]:
    """Groups the tensors by file name. A tensor above the limit has a file to itself."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, meta in meta_tensors.items():
        if size and size + meta.nbytes > shard_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = meta
        size += meta.nbytes
    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}
