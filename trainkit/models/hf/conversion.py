"""Converts between the tensors in a model's files and those in its memory, by transformers' own rules."""

import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import conversion_mapping, core_model_loading

from trainkit.errors import UserError
from trainkit.models.hf import library

Read = Callable[[str], Tensor]


class Loaded:
    """The tensors of a model's files as `from_pretrained` makes them, but one at a time.

    `hf` is the model on the meta device. `stored` describes the files' tensors, which `read` returns.
    meta_tensors: by name in memory. sources: the stored names behind each. unused: the other stored names.
    renamed: the stored name of each tensor that no rule changes.
    """

    def __init__(self, hf: Any, stored: Mapping[str, Tensor], read: Read) -> None:
        self._hf, state = hf, hf.state_dict()
        rules = conversion_mapping.get_model_conversion_mapping(hf)
        renamings = [each for each in rules if isinstance(each, core_model_loading.WeightRenaming)]
        converters = [each for each in rules if isinstance(each, core_model_loading.WeightConverter)]
        self._converters = {pattern: each for each in converters for pattern in each.source_patterns}
        rename = partial(
            core_model_loading.rename_source_key,
            base_model_prefix=hf.base_model_prefix,
            meta_state_dict=state,
        )
        self._groups: dict[str, list[tuple[str, str | None]]] = {}
        self.unused: dict[str, str] = {}
        for key in sorted(stored, key=core_model_loading.dot_natural_key):
            name, pattern = rename(key, renamings, converters)
            if name not in state and key in state:
                name, pattern = key, None
            if name in state:
                self._groups.setdefault(name, []).append((key, pattern))
            else:
                self.unused[key] = name
        self.meta_tensors: dict[str, Tensor] = {}
        self._group_of: dict[str, str] = {}
        for group in self._groups:
            try:
                found = self._convert(stored.__getitem__, group)
            except Exception as error:
                raise UserError(f"its tensors for {group} do not fit ({library.reason(error)})") from error
            self.meta_tensors |= found
            self._group_of |= dict.fromkeys(found, group)
        self.renamed = {name: each[0][0] for name, each in self._groups.items() if each[0][1] is None}
        self._read_group = lru_cache(1)(partial(self._convert, read))

    def sources(self, name: str) -> list[str]:
        return [key for key, _ in self._groups[self._group_of[name]]]

    def read(self, name: str) -> Tensor:
        return self._read_group(self._group_of[name])[name]

    def _convert(self, read: Read, group: str) -> dict[str, Tensor]:
        members = self._groups[group]
        if (first := members[0][1]) is None:
            return {group: read(members[0][0])}
        converter = deepcopy(self._converters[first])
        for key, pattern in members:
            converter.add_tensor(group, key, pattern, read(key))
        found = converter.convert(group, model=self._hf, config=self._hf.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in found.items()}


class Saved:
    """Tensors as `save_pretrained` writes them, from those in memory, which it converts a block at a time."""

    def __init__(self, hf: Any, meta_tensors: Mapping[str, Tensor], read: Read) -> None:
        blocks: dict[str, list[str]] = {}
        for name in meta_tensors:
            prefix = re.match(r".*?\.\d+\.|.*\.", name)
            blocks.setdefault(prefix[0] if prefix else name, []).append(name)
        rules = conversion_mapping.get_model_conversion_mapping(hf, add_legacy=False)
        # Such a rule only lets a model load the files of another class.
        hf._weight_conversions = [
            each for each in rules if not isinstance(each, core_model_loading.PrefixChange)
        ]

        def convert(read: Read, block: str) -> dict[str, Tensor]:
            return core_model_loading.revert_weight_conversion(
                hf, {name: read(name) for name in blocks[block]}
            )

        self.meta_tensors: dict[str, Tensor] = {}
        self._block_of: dict[str, str] = {}
        for block in blocks:
            found = convert(meta_tensors.__getitem__, block)
            self.meta_tensors |= {
                name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in found.items()
            }
            self._block_of |= dict.fromkeys(found, block)
        self._read_block = lru_cache(1)(partial(convert, read))

    def read(self, name: str) -> Tensor:
        return self._read_block(self._block_of[name])[name].contiguous()


def widen_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """[experts, outputs, groups, 16] bytes and [experts, outputs, groups] -> [experts, inputs, outputs]"""
    from transformers.integrations import mxfp4

    return mxfp4.convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16)
