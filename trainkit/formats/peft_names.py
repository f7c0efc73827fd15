"""How PEFT names a model's modules and an adapter's tensors, and which modules a config targets."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from trainkit.families.registry import CONFIG_FILE, WeightMap, family_of, weight_maps
from trainkit.formats.description import ModelDescription
from trainkit.formats.hf.quantization_config import is_within
from trainkit.specs.backend import TransformersSpec

PREFIX = "base_model.model."
ROWS = "token_adapter.trainable_tokens_delta"
MAGNITUDE = "lora_magnitude_vector"

_DOWN = re.compile(r"(.+)\.lora_(?:A\.weight|embedding_A)")


def base_modules(base: ModelDescription, *, in_memory: bool = True) -> list[WeightMap]:
    """Those of a Hugging Face model, on either back end."""
    if isinstance(spec := base.architecture, TransformersSpec):
        return [WeightMap(spec.hf_path(each), (each,), each in spec.transposed) for each in spec.modules]
    assert base.lineage
    return weight_maps(base.lineage.config, in_memory=in_memory)


def adaptable_modules(base: ModelDescription) -> list[WeightMap]:
    """The modules that run. A translation model's `shared` only holds the embedding's weight."""
    return [each for each in base_modules(base) if not each.hf.endswith(".shared")]


def towers_of(base: ModelDescription) -> tuple[str, ...]:
    """The modules of a native family's wrapper that are no part of its text model."""
    is_native = base.lineage and not isinstance(base.architecture, TransformersSpec)
    return family_of(base.lineage.config, CONFIG_FILE).carried if base.lineage and is_native else ()


def module_of(weight_map: WeightMap) -> str:
    """The path of its module, which for stacked experts holds two such tensors."""
    return weight_map.hf.rpartition(".")[0] if weight_map.is_parameter else weight_map.hf


def wrapper_paths(targeted: Collection[WeightMap]) -> dict[str, str]:
    """The path under which PEFT saves the adapter of each of the experts' `targeted` tensors, by its name.

    PEFT wraps their module once for each, so the first one's adapter lies deepest.
    """
    paths: dict[str, str] = {}
    for each in reversed([each for each in targeted if each.is_parameter]):
        paths[each.hf] = module_of(each)
        while paths[each.hf] in (path for name, path in paths.items() if name != each.hf):
            paths[each.hf] += ".base_layer"
    return paths


def targeted_parameter(config: Mapping[str, Any], module: str) -> str | None:
    """The name of the module's matrix, if `target_parameters` has it. `module` may be that name already."""
    targets = list(config.get("target_parameters") or [])
    return next((each for each in (module, f"{module}.weight") if _matches(targets, each)), None)


def disagreements(
    config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], modules: Mapping[str, int]
) -> Iterator[str]:
    """How the tensors' `shapes` contradict the config.

    `modules` are the base's that PEFT could adapt, each with the number of experts that it stacks, or 0.
    """
    ranks = {match[1]: shape[0] for name, shape in shapes.items() if (match := _DOWN.fullmatch(name))}
    saved = config.get("modules_to_save") or []
    # An adapter that was made on a model without its head lacks the first part of each path.
    if not ranks.keys() & modules.keys():
        modules = {name.partition(".")[2]: experts for name, experts in modules.items()}
    for module, rows in ranks.items():
        rank = rows / (modules.get(module) or 1)
        if not (_is_target(config, module) or targeted_parameter(config, module)):
            yield f"it has an adapter for {module}, which target_modules leaves out"
        elif rank != (stated := by_pattern(config, "rank_pattern", module, config.get("r", 8))):
            yield f"{module} has the rank {rank:g}, not {stated}"
        elif (f"{module}.{MAGNITUDE}" in shapes) != bool(config.get("use_dora")):
            yield f"{module} {'lacks the' if config.get('use_dora') else 'has a'} magnitude of use_dora"
    for module, experts in modules.items():
        if _matches(saved, module) and not any(name.startswith(f"{module}.") for name in shapes):
            yield f"it lacks {module}, which modules_to_save names"
        elif module in ranks or is_within(module, saved):
            continue
        elif targeted_parameter(config, module):
            yield f"it lacks an adapter for {module}, which target_parameters names"
        elif not experts and _is_target(config, module, surely=True):
            yield f"it lacks an adapter for {module}, which target_modules names"


def by_pattern(config: Mapping[str, Any], key: str, module: str, default: Any) -> Any:
    """A module's value in `rank_pattern` or `alpha_pattern`."""
    name, patterns = targeted_parameter(config, module) or module, (config.get(key) or {}).items()
    return next((value for each, value in patterns if re.fullmatch(rf"(.*\.)?({each})", name)), default)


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
