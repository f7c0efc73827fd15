"""The config.json of a merged Hugging Face model."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from trainkit.errors import UserError
from trainkit.formats.hf.folder import with_type
from trainkit.merging.plan import Ingredient, Plan
from trainkit.merging.sources.base import HFFiles, Source, is_head, layer_of
from trainkit.merging.sources.models import TIE, text_part

# Keeps each layer's kind when slices renumber it. A config tells kinds by lists, thresholds and periods.


Origin = tuple[Mapping[str, Any], int]
"""The section of the config of the model that a layer comes from, and its number there."""

# transformers makes every nth layer's attention full unless `layer_types` says otherwise.
_FULL_ATTENTION_PERIODS = {"gemma2": 2, "gemma3_text": 6, "gemma3": 6, "cohere2": 4, "gpt_oss": 2, "olmo3": 4}
_NUMBER_LISTS = ("mlp_only_layers", "moe_layers", "cross_attention_layers", "attn_layer_indices")
_THRESHOLDS = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
# Each with the list that overrules it.
_PERIODS = {
    "full_attention_interval": "layer_types",
    "global_attn_every_n_layers": "layer_types",
    "no_rope_layer_interval": "no_rope_layers",
    "interleave_moe_layer_step": "moe_layers",
    "decoder_sparse_step": "",
    "moe_layer_freq": "",
    "attn_layer_period": "",
    "expert_layer_period": "",
}
_BY_EXACT_NUMBER = ("scale_attn_by_inverse_layer_idx", "num_kv_shared_layers")


def renumber(section: dict[str, Any], origins: Sequence[Origin], depth: int) -> None:
    """In place. `depth` is the number of layers that `section` described."""
    numbers = [number for _, number in origins]
    for name, items in section.items():
        if name in _NUMBER_LISTS and isinstance(items, list):
            section[name] = [
                at for at, (own, number) in enumerate(origins) if number in (own.get(name) or ())
            ]
        elif "layer" in name and isinstance(items, list) and len(items) == depth:
            section[name] = [(own.get(name) or items)[number] for own, number in origins]
    period = section.get("sliding_window_pattern") or _FULL_ATTENTION_PERIODS.get(
        section.get("model_type", "")
    )
    if isinstance(period, int) and not section.get("layer_types"):
        kinds = ("sliding_attention" if (number + 1) % period else "full_attention" for number in numbers)
        section["layer_types"] = list(kinds)
    slides = section.get("use_sliding_window") and not section.get("layer_types")
    for name in (*_THRESHOLDS, *["max_window_layers"] * bool(slides)):
        if isinstance(section.get(name), int):
            are_below = [number < own.get(name, section[name]) for own, number in origins]
            section[name] = sum(are_below)
            _require(name, numbers, lambda at, _: are_below[at] == (at < sum(are_below)))  # noqa: B023
    for name, overruling in _PERIODS.items():
        if isinstance(step := section.get(name), int) and step > 1 and not section.get(overruling):
            _require(name, numbers, lambda at, number: (at - number) % step == 0)
    for name in filter(section.get, _BY_EXACT_NUMBER):
        _require(name, numbers, lambda at, number: at == number and len(numbers) == depth)


def _require(name: str, numbers: list[int], keeps_kind: Callable[[int, int], bool]) -> None:
    for at, number in enumerate(numbers):
        if not keeps_kind(at, number):
            fault = (
                f"layer {number} would compute otherwise as layer {at}, since {name} goes by a layer's number"
            )
            raise UserError(f"{fault}; choose slices that keep to it")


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
