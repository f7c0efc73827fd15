"""The config.json of a merged Hugging Face model."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from trainkit.errors import UserError
from trainkit.families.registry import CONFIG_FILE, read_config, write_config
from trainkit.formats.hf.folder import with_dtype
from trainkit.merging.plan import InputTensor, Plan
from trainkit.merging.sources import LAYER_LISTS, TIE_KEY, HFFiles, Source, is_head, layer_of, text_part
from trainkit.specs.model import StackConfig

Origin = tuple[Mapping[str, Any], int]
"""The section of the config of the model that a layer comes from, and its number there."""

# transformers makes every nth layer's attention full unless `layer_types` says otherwise.
_FULL_ATTENTION_PERIODS = {"gemma2": 2, "gemma3_text": 6, "gemma3": 6, "cohere2": 4, "gpt_oss": 2, "olmo3": 4}
_NUMBER_LISTS = ("mlp_only_layers", "moe_layers", "cross_attention_layers", "attn_layer_indices")
_THRESHOLDS = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
# Keys that give a period, each with the list that overrides it.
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

_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
_EXTRA_LAYERS = "num_nextn_predict_layers"
# A part of a stack's name, and the keys that count its layers in an encoder-decoder.
_STACK_DEPTH_KEYS = {"encoder": ("encoder_layers",), "decoder": ("decoder_layers", "num_decoder_layers")}


def merged_config(plan: Plan) -> dict[str, Any]:
    config, vocabulary = deepcopy(_config(plan.first)), plan.vocabulary
    donor_config = _config(vocabulary.donor)
    embeddings = [each.name for each in plan.entries if each.side]
    types = [each.dtype for each in plan.meta_tensors.values() if each.is_floating_point()]
    for section, donor_section in ((config, donor_config), (text_part(config), text_part(donor_config))):
        section |= {
            key: donor_section.get(key) for key in section if key.endswith(("_token_id", "_token_index"))
        }
        # A wrapper's text model may leave out a size that is its default.
        if embeddings and ("vocab_size" in section or (plan.first.carried and section is not config)):
            section["vocab_size"] = len(vocabulary.tokens["src"])
        if any(is_head(name) and name.endswith(".weight") for name in embeddings):
            section[TIE_KEY] = False
    for stack, origins in layer_origins(plan).items():
        if stack not in plan.sliced:
            continue
        if plan.first.settings.get("architecture") == "transformer_lm" and not plan.first.is_carried(stack):
            parsed = read_config(config, CONFIG_FILE)
            decoder = restacked(parsed.architecture.decoder, origins)
            config = write_config(
                parsed.architecture.model_copy(update={"decoder": decoder}), parsed.vocabulary_size, config
            )
        else:
            _restack(config, stack, origins, plan.first.depths.get(stack))
    return with_dtype(config, types)


def layer_origins(plan: Plan) -> dict[str, list[InputTensor]]:
    """For each layer of each stack of the output, a tensor of the input layer that it is made from."""
    origins: dict[str, dict[int, InputTensor]] = {}
    for entry in plan.entries:
        if layer := layer_of(entry.name):
            origins.setdefault(layer.stack, {})[layer.number] = entry.base or entry.models[0]
    return {stack: [layers[number] for number in sorted(layers)] for stack, layers in origins.items()}


def restacked(stack: StackConfig, origins: Sequence[InputTensor]) -> StackConfig:
    """The stack of these layers, in which each keeps its window, its RoPE and its experts."""
    kinds = [each.source.layer_lists(each.name) for each in origins]
    lists = {key: [at for at, each in enumerate(kinds) if key in each] for key in LAYER_LISTS}
    if not stack.sliding_window:
        del lists["full_attention_layers"]
    return stack.model_copy(update={"layers": len(origins), **lists})


def renumber(section: dict[str, Any], origins: Sequence[Origin], depth: int) -> None:
    """Updates a config in place, so that each layer keeps its type when slices renumber it.

    A config gives layer types by lists, thresholds and periods. `depth` is the number of layers that
    `section` described.
    """
    numbers = [number for _, number in origins]
    for name, items in section.items():
        if name in _NUMBER_LISTS and isinstance(items, list):
            section[name] = [
                at for at, (origin, number) in enumerate(origins) if number in (origin.get(name) or ())
            ]
        elif "layer" in name and isinstance(items, list) and len(items) == depth:
            section[name] = [(origin.get(name) or items)[number] for origin, number in origins]
    period = section.get("sliding_window_pattern") or _FULL_ATTENTION_PERIODS.get(
        section.get("model_type", "")
    )
    if isinstance(period, int) and not section.get("layer_types"):
        kinds = ("sliding_attention" if (number + 1) % period else "full_attention" for number in numbers)
        section["layer_types"] = list(kinds)
    slides = section.get("use_sliding_window") and not section.get("layer_types")
    for name in (*_THRESHOLDS, *["max_window_layers"] * bool(slides)):
        if isinstance(section.get(name), int):
            are_below = [number < origin.get(name, section[name]) for origin, number in origins]
            section[name] = sum(are_below)
            _check_types_kept(name, numbers, lambda at, _: are_below[at] == (at < sum(are_below)))  # noqa: B023
    for name, override in _PERIODS.items():
        if isinstance(step := section.get(name), int) and step > 1 and not section.get(override):
            _check_types_kept(name, numbers, lambda at, number: (at - number) % step == 0)
    for name in filter(section.get, _BY_EXACT_NUMBER):
        _check_types_kept(name, numbers, lambda at, number: at == number and len(numbers) == depth)


def _check_types_kept(name: str, numbers: list[int], keeps_type: Callable[[int, int], bool]) -> None:
    for at, number in enumerate(numbers):
        if not keeps_type(at, number):
            problem = f"layer {number} would compute differently as layer {at}"
            reason = f"since {name} depends on the layer index"
            raise UserError(f"{problem}, {reason}; choose slices that preserve it")


def _config(source: Source) -> dict[str, Any]:
    assert isinstance(source.metadata, HFFiles)
    return source.metadata.config


def _section(config: dict[str, Any], stack: str) -> dict[str, Any]:
    towers = (f"{each}_config" for each in ("vision", "audio") if each[:3] in stack)
    return next((config[key] for key in towers if isinstance(config.get(key), dict)), text_part(config))


def _restack(config: dict[str, Any], stack: str, origins: list[InputTensor], depth: int | None) -> None:
    """Sets a stack's number of layers, and every key that depends on layer numbers."""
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
            f"layer {max(numbers)} is for multi-token prediction, and is not in the stack; leave it out"
        )
    sections = (_section(_config(each.source), stack) for each in origins)
    renumber(section, list(zip(sections, numbers, strict=True)), before)
    if section.get(_EXTRA_LAYERS):
        section[_EXTRA_LAYERS] = 0


def _depth_key(section: dict[str, Any], stack: str, depth: int | None) -> str | None:
    stack_keys = [key for part, keys in _STACK_DEPTH_KEYS.items() if part in stack.split(".") for key in keys]
    depths = (depth, depth - (section.get(_EXTRA_LAYERS) or 0)) if depth else ()
    return next((key for key in (*stack_keys, *_DEPTH_KEYS) if section.get(key) in depths), None)
