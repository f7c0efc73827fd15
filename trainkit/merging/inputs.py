"""Opens the models that a recipe names, all under one naming scheme: native or Hugging Face."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from trainkit.adapters.layers import merge_low_rank
from trainkit.config.merge import InputModel, MergeRequest, OutputSlice, split_adapter
from trainkit.errors import UserError
from trainkit.formats.description import CONFIG_FILE, Adapter
from trainkit.formats.hf.folder import describe_hf_folder
from trainkit.formats.hf.own_settings import has_own_settings
from trainkit.formats.opening import StoredModel, locate, open_model
from trainkit.formats.peft import PeftAdapter
from trainkit.formats.peft_names import MAGNITUDE, PREFIX
from trainkit.merging.sources import (
    UNQUANTIZED_HINT,
    Source,
    common_base,
    converted_source,
    folder_source,
    native_source,
    with_prefix_of,
)
from trainkit.runs.folder import ADAPTER_CONFIG_FILE, is_eole_config
from trainkit.storage import read_json

logger = logging.getLogger(__name__)

_DOWN, _UP = ".lora_A.weight", ".lora_B.weight"


@dataclass(frozen=True)
class Inputs:
    """A recipe's opened models.

    `named` has a source for each spelling in the recipe; two spellings of one model share theirs. `base` is
    the recipe's `base_model`, or else, if the method needs one, that of the adapters. `are_own` says that
    trainkit wrote all that are named.
    """

    named: Mapping[str, Source]
    base: Source | None
    are_own: bool

    @property
    def folders(self) -> list[Path]:
        return [folder for each in filter(None, [*self.named.values(), self.base]) for folder in each.folders]


@dataclass(frozen=True)
class _Found:
    """A located input: a `StoredModel` that trainkit runs, or a `Source` whose tensors are taken by name."""

    name: str
    is_hf: bool
    model: StoredModel | Source
    is_own: bool = False

    @property
    def adapter(self) -> Adapter | None:
        return self.model.description.adapter if isinstance(self.model, StoredModel) else None


def open_inputs(request: MergeRequest, *, needs_base: bool) -> Inputs:
    """Opens the models, under Hugging Face's tensor names if any of them has those."""
    recipe, found = request.recipe, dict[str, _Found]()
    for path, name in recipe.named_models():
        try:
            found[name] = found.get(name) or _find(name)
        except UserError as error:
            raise request.fault(path, str(error)) from error
    convert = converted_source if any(each.is_hf for each in found.values()) else native_source
    sources: dict[str, Source] = {}
    for spelling, each in found.items():
        if each.name not in sources:
            source = each.model if isinstance(each.model, Source) else convert(each.model, _label(spelling))
            sources[each.name] = replace(source, name=each.name)
    levels = [each for _, each in recipe.levels()]
    merged = [found[each.model] for each in levels if isinstance(each, InputModel)]
    is_sliced = any(isinstance(each, OutputSlice) for each in levels)
    base_name = found[recipe.base_model].name if recipe.base_model else None
    if needs_base and base_name:
        _warn_of_quantized_bases(merged, base_name)
    elif needs_base and not is_sliced and (base := _adapters_base(merged, convert)):
        logger.info("The base is that of the adapters, %s", base.label)
        sources[base_name := base.name] = base
    if convert is converted_source:
        longest = max(sources.values(), key=lambda each: max(map(len, each.meta_tensors)))
        sources = {name: with_prefix_of(each, longest) for name, each in sources.items()}
    named = {spelling: sources[each.name] for spelling, each in found.items()}
    return Inputs(
        named, sources[base_name] if base_name else None, all(each.is_own for each in found.values())
    )


def _with_adapter(base: Source, adapter: PeftAdapter, folder: Path, label: str, name: str) -> Source:
    """Merges a PEFT adapter into a base of a family that trainkit does not run, by the tensors' names.

    As with any other adapter, all weights come in fp32, so that small updates are not rounded away.
    """
    stored = {each.removeprefix(PREFIX): each for each in adapter.names}
    stored = {name.replace(".modules_to_save.", "."): each for name, each in stored.items()}
    for each in stored:
        _check_target(base, adapter, each, stored, label)
    matrices = (
        name for name, each in base.meta_tensors.items() if each.ndim == 2 and name.endswith(".weight")
    )
    adapter.check_against_config([each.removesuffix(".weight") for each in matrices])

    def read(name: str) -> Tensor:
        weight = adapter.stored.mapped(stored[name]) if name in stored else base.read(name)
        module = name.removesuffix(".weight")
        if module + _DOWN not in stored:
            return weight
        down, up = (adapter.stored.mapped(stored[module + each]) for each in (_DOWN, _UP))
        magnitude = adapter.stored.mapped(stored[key]) if (key := f"{module}.{MAGNITUDE}") in stored else None
        scale = adapter.scale(module, len(down))
        weight = weight.to(torch.float32, copy=True)
        merge_low_rank(
            weight.T if adapter.config.get("fan_in_fan_out") else weight, down, up, scale, magnitude
        )
        return weight

    meta_tensors = {
        key: each.float() if each.is_floating_point() else each for key, each in base.meta_tensors.items()
    }
    return replace(
        base, label=label, name=name, folders=[*base.folders, folder], meta_tensors=meta_tensors, read=read
    )


def _check_target(base: Source, adapter: PeftAdapter, name: str, stored: dict[str, str], label: str) -> None:
    def shape_of(key: str) -> tuple[int, ...]:
        return adapter.stored.layouts[stored[key]][0] if key in stored else (-1, -1)

    module = re.sub(rf"\.(lora_[AB]\.weight|{MAGNITUDE})$", "", name)
    target, shape = name, shape_of(name)
    if module != name:
        target, shape = f"{module}.weight", (shape_of(module + _UP)[0], shape_of(module + _DOWN)[-1])
        shape = shape[::-1] if adapter.config.get("fan_in_fan_out") else shape
    is_tied = target in base.vocab_tensors and base.stored_name("lm_head.weight") == target
    if is_tied or target not in base.meta_tensors or base.meta_tensors[target].shape != shape:
        raise UserError(
            f"{label}: {name} matches no module of {base.label}. In this family, an adapter may change linear"
            " layers and replace untied modules of the same shape; merge any other with PEFT"
        )


def _label(name: str) -> str:
    return name.replace(f"{Path.cwd()}/", "")


def _find(spelling: str) -> _Found:
    *given_base, model_name = split_adapter(spelling)
    base = next(iter(given_base), None)
    name, folder, with_weights = locate(model_name)
    pinned = f"{locate(base)[0]}+{name}" if base else name
    if (folder / ADAPTER_CONFIG_FILE).is_file():
        adapter = PeftAdapter(with_weights())
        base_name, base_folder, base_with_weights = _locate_base(base or adapter.base_name(), spelling)
        if _is_hf(base_folder) and not _is_supported(base_folder):
            source = folder_source(base_name, base_name, base_with_weights())
            return _Found(pinned, True, _with_adapter(source, adapter, folder, _label(spelling), pinned))
        return _Found(pinned, True, open_model(name, base).generative("be merged"))
    # An earlier merge of runs merges as those would, and so keeps its settings.
    if _is_hf(folder) and not base and not has_own_settings(read_json(folder / CONFIG_FILE)):
        return _Found(name, True, folder_source(_label(spelling), name, with_weights()))
    model = open_model(name, base).generative("be merged")
    if model.is_quantized:
        raise UserError(
            f"{spelling} is quantized, and quantized weights cannot be merged; {UNQUANTIZED_HINT}"
        )
    return _Found(pinned, model.backend == "transformers", model, is_own=True)


def _locate_base(name: str, adapter: str) -> tuple[str, Path, Callable[[], Path]]:
    try:
        return locate(name)
    except UserError as error:
        raise UserError(
            f"{error}\nIt is the base of {adapter}; if it has moved, write BASE+{adapter}"
        ) from error


def _is_hf(folder: Path) -> bool:
    if (folder / ADAPTER_CONFIG_FILE).is_file():
        return False
    config = read_json(folder / CONFIG_FILE)
    return not (is_eole_config(config) or (isinstance(config, dict) and config.get("format") == "trainkit"))


def _is_supported(folder: Path) -> bool:
    try:
        describe_hf_folder(folder, read_json(folder / CONFIG_FILE))
    except UserError:
        return False
    return True


def _adapters_base(merged: list[_Found], convert: Callable[[StoredModel, str], Source]) -> Source | None:
    adapters = [each.model for each in merged if isinstance(each.model, StoredModel) and each.adapter]
    if len(adapters) < len(merged):
        return None
    base = common_base(adapters)
    return convert(base, _label(base.name))


def _warn_of_quantized_bases(merged: list[_Found], base: str) -> None:
    for each in merged:
        if each.adapter and each.adapter.adaptation.quantized and each.name != base:
            problem = (
                "was trained on a quantized base, so its difference from the named one includes that error"
            )
            logger.warning("%s %s; among adapters alone, leave the base out", _label(each.name), problem)
