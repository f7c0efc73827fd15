"""Reads and writes a published model's weights under the native names, one tensor at a time."""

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

# Masks and position tables that older versions of transformers saved. They follow from the config.
DERIVED_BUFFER = re.compile(
    r"(^|\.)((attn|attention)\.(masked_)?bias|causal_mask|(original_)?inv_freq|(cos|sin)_cached"
    r"|embed_positions\.(weights|_float_tensor))$"
)
_MOST_LISTED = 8
_SHARD_BYTES = 5 * 2**30


@dataclass(frozen=True)
class _Slot:
    """One published tensor, and the native parameters that are its equal parts. A tied one has many names."""

    names: list[str]
    native: tuple[str, ...]
    shape: tuple[int, ...]
    transposed: bool


class HFWeights:
    """`meta_tensors` are meta tensors: the names and order of `named_parameters`, with the stored types."""

    def __init__(self, folder: Path, config: Mapping[str, Any], stored: TensorFiles | None = None) -> None:
        model = _meta_model(config, str(folder / "config.json"))
        self._stored = stored or TensorFiles(folder)
        self._places: dict[str, tuple[str, _Slot]] = {}
        for slot, names in _matched(_slots(model, config), self._stored):
            _check_copies_equal(names, self._stored)
            self._places |= dict.fromkeys(slot.native, (names[0], slot))
        self.meta_tensors = {
            name: torch.empty(each.shape, dtype=self._stored.layouts[self._places[name][0]][1], device="meta")
            for name, each in model.named_parameters()
        }

    def read(self, name: str) -> Tensor:
        """In its stored type. It is contiguous, and owns its memory."""
        stored_name, slot = self._places[name]
        whole = self._stored.mapped(stored_name)
        parts = (whole.T if slot.transposed else whole).chunk(len(slot.native))
        return parts[slot.native.index(name)].clone(memory_format=torch.contiguous_format)


class AsHFWeights:
    """Native weights under the names and shapes of a family. `read` and `dtype_of` take native names."""

    def __init__(
        self, config: Mapping[str, Any], read: Callable[[str], Tensor], dtype_of: Callable[[str], torch.dtype]
    ) -> None:
        self._read = read
        self._slots = dict(_saved_slots(_meta_model(config, "config.json"), config))
        self.meta_tensors = {
            name: torch.empty(
                slot.shape, dtype=reduce(torch.promote_types, map(dtype_of, slot.native)), device="meta"
            )
            for name, slot in self._slots.items()
        }

    def native_names(self, name: str) -> tuple[str, ...]:
        """Of the tensors that are joined in this one."""
        return self._slots[name].native

    def read(self, name: str) -> Tensor:
        return _joined(self._slots[name], self._read, self.meta_tensors[name].dtype)


def write_hf_weights(
    folder: Path,
    config: Mapping[str, Any],
    read: Callable[[str], Tensor],
    dtype_of: Callable[[str], torch.dtype],
    shard_bytes: int = _SHARD_BYTES,
) -> None:
    """`read` and `dtype_of` take native names. What `read` gives is converted to the type of `dtype_of`."""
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
    """`meta_tensors` give the names, shapes and types of `tensors`, in their order."""
    files = _shards(meta_tensors, shard_bytes)
    for file, own in files.items():
        write_streamed(folder / file, own, islice(tensors, len(own)), {"format": "pt"})
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(each.nbytes for each in meta_tensors.values())},
            "weight_map": {name: file for file, own in files.items() for name in own},
        }
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _meta_model(config: Mapping[str, Any], where: str) -> NativeModel:
    published = read_config(config, where)
    return NativeModel(published.architecture, published.vocabulary_size, published.vocabulary_size)


def _slots(model: NativeModel, config: Mapping[str, Any]) -> list[_Slot]:
    first_names = {id(each): name for name, each in model.named_parameters()}
    slots: dict[tuple[str, ...], _Slot] = {}
    for link in weight_maps(config):
        for kind, parameter in model.get_submodule(link.native[0]).named_parameters():
            native = tuple(first_names[id(model.get_parameter(f"{path}.{kind}"))] for path in link.native)
            shape = (len(native) * parameter.shape[0], *parameter.shape[1:])
            transposed = link.transposed and kind == "weight"
            slot = _Slot([], native, shape[::-1] if transposed else shape, transposed)
            slots.setdefault(native, slot).names.append(f"{link.hf}.{kind}")
    return list(slots.values())


def _spellings(name: str) -> list[str]:
    """A model that was saved without its head lacks the first part of each name."""
    prefix, _, rest = name.partition(".")
    return [name, rest] if prefix in ("model", "transformer") else [name]


def _matched(slots: list[_Slot], stored: TensorFiles) -> list[tuple[_Slot, list[str]]]:
    """Each slot with the names under which it is stored."""
    matches = [
        (slot, [each for name in slot.names for each in _spellings(name) if each in stored.layouts])
        for slot in slots
    ]
    used = {name for _, names in matches for name in names}
    problems = [problem for slot, names in matches for problem in _misfits(slot, names, stored)]
    problems += [
        f"{name} is surplus"
        for name in stored.layouts
        if name not in used and not DERIVED_BUFFER.search(name)
    ]
    if problems:
        more = [f"and {len(problems) - _MOST_LISTED} more"] if len(problems) > _MOST_LISTED else []
        listed = "".join(f"\n  {line}" for line in problems[:_MOST_LISTED] + more)
        raise UserError(f"{stored.path} does not fit config.json:{listed}\nTake both from the same model")
    return matches


def _misfits(slot: _Slot, names: list[str], stored: TensorFiles) -> Iterator[str]:
    if not names:
        yield f"{slot.names[0]} is missing"
    for name in names:
        shape, dtype = stored.layouts[name]
        if shape != slot.shape:
            yield f"{name} is {list(shape)}, not {list(slot.shape)}"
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


def _saved_slots(model: NativeModel, config: Mapping[str, Any]) -> Iterator[tuple[str, _Slot]]:
    # With its head untied, transformers 5 no longer ties a translation model's tables, and needs each.
    is_tied = model.architecture.share_decoder_embeddings
    for slot in _slots(model, config):
        yield from ((name, slot) for name in (slot.names[:1] if is_tied else slot.names))


def _joined(slot: _Slot, read: Callable[[str], Tensor], dtype: torch.dtype) -> Tensor:
    parts = [read(name).detach().to("cpu", dtype) for name in slot.native]
    whole = torch.cat(parts) if len(parts) > 1 else parts[0]
    return (whole.T if slot.transposed else whole).contiguous()


def _shards(meta_tensors: Mapping[str, Tensor], shard_bytes: int) -> dict[str, dict[str, Tensor]]:
    """The outlines of each file. A tensor above the limit has a file to itself."""
    shards: list[dict[str, Tensor]] = [{}]
    size = 0
    for name, outline in meta_tensors.items():
        if size and size + outline.nbytes > shard_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = outline
        size += outline.nbytes
    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    return {f"model-{n:05}-of-{len(shards):05}.safetensors": own for n, own in enumerate(shards, 1)}
