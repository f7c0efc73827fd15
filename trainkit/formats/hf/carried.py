"""What a multimodal model has beside its text model: the vision weights, and the processor's files.

They never train. Each native model folder holds them, so an export needs no other folder.
"""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from trainkit.families.registry import FAMILIES
from trainkit.families.wrapper import TEXT_KEY, TIE_KEY
from trainkit.formats.description import CARRIED_FILE, HFOrigin
from trainkit.formats.tensor_files import TensorFiles, write_streamed
from trainkit.formats.weights import Weights, WeightsView, in_memory
from trainkit.hub.weight_files import INDEX_FILE, SINGLE_FILE, shards_in
from trainkit.runs.folder import link_or_copy
from trainkit.storage import read_json
from trainkit.tokenization.hf_settings import TEMPLATE_FILE


def _modules(config: Mapping[str, Any]) -> tuple[str, ...]:
    family = FAMILIES.get(str(config.get("model_type")))
    return family.carried if family else ()


def _source(lineage: HFOrigin | None) -> Path | None:
    if lineage is None:
        return None
    names = lineage.carried_names
    return lineage.carried if (_modules(lineage.config) if names is None else names) else None


def carried_weights(lineage: HFOrigin | None) -> Weights:
    """Under the names that every version of transformers reads. A text model has none."""
    if not (lineage and (source := _source(lineage))):
        return in_memory({})
    stored = TensorFiles(source) if source.is_dir() else TensorFiles(source.parent, [source.name])
    names = {each.removeprefix("model."): each for each in stored.layouts}
    names = {name: each for name, each in names.items() if name.partition(".")[0] in _modules(lineage.config)}
    names = names if lineage.carried_names is None else {each: each for each in lineage.carried_names}
    meta_tensors = {}
    for name, stored_name in names.items():
        shape, dtype = stored.layouts[stored_name]
        meta_tensors[name] = torch.empty(
            shape, dtype=dtype or stored.mapped(stored_name).dtype, device="meta"
        )
    return WeightsView(meta_tensors, lambda name: stored.mapped(names[name]).contiguous())


def copy_processor_files(lineage: HFOrigin | None, folder: Path) -> None:
    """Call it after the tokenizer's files are written."""
    if source := _source(lineage):
        source = source if source.is_dir() else source.parent
        # A processor would take this older file over the model's own chat template.
        older = [] if (folder / TEMPLATE_FILE).exists() else source.glob("chat_template.json")
        for path in (*source.glob("*processor_config.json"), *older):
            shutil.copyfile(path, folder / path.name)


def write_carried(lineage: HFOrigin | None, folder: Path) -> None:
    """Adds all that is carried to a native model folder. Checkpoints share the weights by hard links."""
    if not (source := _source(lineage)):
        return
    if source.is_file():
        link_or_copy(str(source), str(folder / CARRIED_FILE))
    else:
        weights = carried_weights(lineage)
        write_streamed(folder / CARRIED_FILE, weights.meta_tensors, map(weights.read, weights.meta_tensors))
    copy_processor_files(lineage, folder)


def with_stored_head(
    config: dict[str, Any], folder: Path, with_weights: Callable[[], Path]
) -> dict[str, Any]:
    """A wrapper's config, with the text model's end token, and a tie that fits the stored weights.

    Published configs say one thing at the top and another in `text_config`.
    """
    if not (_modules(config) and isinstance(text := config[TEXT_KEY], dict)):
        return config
    if config.get("eos_token_id") is None and text.get("eos_token_id") is not None:
        config = config | {"eos_token_id": text["eos_token_id"]}
    if bool(config.get(TIE_KEY, True)) == bool(text.get(TIE_KEY)):
        return config
    # An index spares a download of the weights.
    is_indexed = (folder / INDEX_FILE).is_file() and not (folder / SINGLE_FILE).exists()
    names = is_indexed and shards_in(folder / INDEX_FILE) and read_json(folder / INDEX_FILE)["weight_map"]
    has_head = any(name.endswith("lm_head.weight") for name in names or TensorFiles(with_weights()).layouts)
    return config | {TIE_KEY: not has_head}
