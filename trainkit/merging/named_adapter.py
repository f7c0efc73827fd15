"""Folds a PEFT adapter into a base of a family that trainkit does not run, by the tensors' names."""

import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from trainkit.errors import UserError
from trainkit.formats.peft_reading import PREFIX, PeftAdapter
from trainkit.merging.source import Source

_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


def with_adapter(base: Source, adapter: PeftAdapter, folder: Path, label: str, name: str) -> Source:
    """As for a family that trainkit runs, all weights come in fp32, lest small changes be rounded away."""
    stored = {each.removeprefix(PREFIX): each for each in adapter.names}
    stored = {name.replace(".modules_to_save.", "."): each for name, each in stored.items()}
    for each in stored:
        _check_place(base, adapter, each, stored, label)
    matrices = (
        name for name, each in base.meta_tensors.items() if each.ndim == 2 and name.endswith(".weight")
    )
    adapter.check_against_config([each.removesuffix(".weight") for each in matrices])

    def read(name: str) -> Tensor:
        weight = adapter.stored.mapped(stored[name]) if name in stored else base.read(name)
        module = name.removesuffix(".weight")
        if module + _DOWN not in stored:
            return weight
        down, up = (adapter.stored.mapped(stored[module + each]).float() for each in (_DOWN, _UP))
        scale = adapter.alpha(module) / len(down) ** (0.5 if adapter.config.get("use_rslora") else 1)
        weight = weight.to(torch.float32, copy=True)
        (weight.T if adapter.config.get("fan_in_fan_out") else weight).addmm_(up, down, alpha=scale)
        return weight

    meta_tensors = {
        key: each.float() if each.is_floating_point() else each for key, each in base.meta_tensors.items()
    }
    return replace(
        base, label=label, name=name, folders=[*base.folders, folder], meta_tensors=meta_tensors, read=read
    )


def _check_place(base: Source, adapter: PeftAdapter, name: str, stored: dict[str, str], label: str) -> None:
    def shape_of(own: str) -> tuple[int, ...]:
        return adapter.stored.layouts[stored[own]][0] if own in stored else (-1, -1)

    module = re.sub(r"\.lora_[AB]\.weight$", "", name)
    target, shape = name, shape_of(name)
    if module != name:
        target, shape = f"{module}.weight", (shape_of(module + _UP)[0], shape_of(module + _DOWN)[-1])
        shape = shape[::-1] if adapter.config.get("fan_in_fan_out") else shape
    is_tied = target in base.tables and base.stored_name("lm_head.weight") == target
    if is_tied or target not in base.meta_tensors or base.meta_tensors[target].shape != shape:
        raise UserError(
            f"{label}: {name} has no place in {base.label}. In this family, an adapter may change linear"
            " layers and replace untied modules of the same shape; fold any other in with PEFT"
        )
