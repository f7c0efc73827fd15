"""The config.json of a merged Hugging Face model."""

from copy import deepcopy
from typing import Any

from trainkit.errors import UserError
from trainkit.formats.publishing import with_type
from trainkit.merging.layer_settings import renumber
from trainkit.merging.names import is_head, layer_of
from trainkit.merging.plan import Ingredient, Plan
from trainkit.merging.published_source import TIE, text_part
from trainkit.merging.source import HFFiles, Source

_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
_EXTRA_LAYERS = "num_nextn_predict_layers"
# A part of a stack's name, and the keys that count its layers in an encoder-decoder.
_OWN_DEPTH_KEYS = {"encoder": ("encoder_layers",), "decoder": ("decoder_layers", "num_decoder_layers")}


def merged_config(plan: Plan) -> dict[str, Any]:
    config, vocabulary = deepcopy(_config(plan.first)), plan.vocabulary
    lent = _config(vocabulary.donor)
    tables = [each.name for each in plan.entries if each.side]
    types = [each.dtype for each in plan.meta_tensors.values() if each.is_floating_point()]
    for section, lender in ((config, lent), (text_part(config), text_part(lent))):
        section |= {key: lender.get(key) for key in section if key.endswith("_token_id")}
        if tables and "vocab_size" in section:
            section["vocab_size"] = len(vocabulary.tokens["src"])
        if any(is_head(name) and name.endswith(".weight") for name in tables):
            section[TIE] = False
    for stack, origins in layer_origins(plan).items():
        if stack in plan.sliced:
            _restack(config, stack, origins, plan.first.depths.get(stack))
    return with_type(config, types)


def layer_origins(plan: Plan) -> dict[str, list[Ingredient]]:
    """For each stack of the output, a tensor of the layer that each of its layers is made from."""
    origins: dict[str, dict[int, Ingredient]] = {}
    for entry in plan.entries:
        if layer := layer_of(entry.name):
            origins.setdefault(layer.stack, {})[layer.number] = entry.base or entry.models[0]
    return {stack: [own[number] for number in sorted(own)] for stack, own in origins.items()}


def _config(source: Source) -> dict[str, Any]:
    assert isinstance(source.form, HFFiles)
    return source.form.config


def _section(config: dict[str, Any], stack: str) -> dict[str, Any]:
    towers = (f"{each}_config" for each in ("vision", "audio") if each[:3] in stack)
    return next((config[key] for key in towers if isinstance(config.get(key), dict)), text_part(config))


def _restack(config: dict[str, Any], stack: str, origins: list[Ingredient], depth: int | None) -> None:
    """Sets the number of layers, and whatever goes by their numbers."""
    numbers = [layer.number for each in origins if (layer := layer_of(each.name))]
    section = _section(config, stack)
    if (key := _depth_key(section, stack, depth)) is None:
        raise UserError(
            f"config.json has no key that trainkit knows to count {stack}, so it cannot be sliced"
        )
    if key == "encoder_layers" and "num_hidden_layers" in section:
        section["num_hidden_layers"] = len(origins)
    before, section[key] = section[key], len(origins)
    if max(numbers) >= before:
        raise UserError(
            f"layer {max(numbers)} predicts further tokens, and is no part of the stack; leave it out"
        )
    sections = (_section(_config(each.source), stack) for each in origins)
    renumber(section, list(zip(sections, numbers, strict=True)), before)
    if section.get(_EXTRA_LAYERS):
        section[_EXTRA_LAYERS] = 0


def _depth_key(section: dict[str, Any], stack: str, depth: int | None) -> str | None:
    own = [key for part, keys in _OWN_DEPTH_KEYS.items() if part in stack.split(".") for key in keys]
    depths = (depth, depth - (section.get(_EXTRA_LAYERS) or 0)) if depth else ()
    return next((key for key in (*own, *_DEPTH_KEYS) if section.get(key) in depths), None)
