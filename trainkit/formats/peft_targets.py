"""Holds a PEFT adapter's tensors against its config. PEFT goes by the config, and trainkit by the tensors."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

_DOWN = re.compile(r"(.+)\.lora_(?:A\.weight|embedding_A)")


def disagreements(
    config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], modules: Collection[str]
) -> Iterator[str]:
    """`shapes` are the adapter's, and `modules` the paths in its base that PEFT could give an adapter."""
    ranks = {match[1]: shape[0] for name, shape in shapes.items() if (match := _DOWN.fullmatch(name))}
    saved = config.get("modules_to_save") or []
    for module, rank in ranks.items():
        if not _is_target(config, module):
            yield f"it has an adapter for {module}, which target_modules leaves out"
        elif rank != (stated := by_pattern(config, "rank_pattern", module, config.get("r", 8))):
            yield f"{module} has the rank {rank}, not {stated}"
    # An adapter that was made on a model without its head lacks the first part of each path.
    is_headless = not ranks.keys() & set(modules)
    for module in (each.partition(".")[2] if is_headless else each for each in modules):
        if _names(saved, module) and not any(name.startswith(f"{module}.") for name in shapes):
            yield f"it lacks {module}, which modules_to_save names"
        elif (
            module not in ranks and _is_target(config, module, surely=True) and not _is_within(module, saved)
        ):
            yield f"it lacks an adapter for {module}, which target_modules names"


def by_pattern(config: Mapping[str, Any], key: str, module: str, otherwise: Any) -> Any:
    patterns = (config.get(key) or {}).items()
    return next((value for each, value in patterns if re.fullmatch(rf"(.*\.)?({each})", module)), otherwise)


def _is_within(module: str, names: list[str]) -> bool:
    return any(f".{name}." in f".{module}." for name in names)


def _is_target(config: Mapping[str, Any], module: str, *, surely: bool = False) -> bool:
    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    if targets in (None, "all-linear"):  # PEFT works these out from the model's classes.
        return not surely
    if not _names(targets, module) or _names(config.get("exclude_modules") or [], module):
        return False
    if layers in (None, []) or isinstance(targets, str) or module in targets:
        return True
    number = re.search(r"\.(\d+)\.", module)
    if config.get("layers_pattern") and surely:  # It may name one stack of several.
        return False
    return bool(number) and int(number[1] if number else 0) in (
        layers if isinstance(layers, list) else [layers]
    )


def _names(names: str | list[str], module: str) -> bool:
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(module == each or module.endswith(f".{each}") for each in names)
