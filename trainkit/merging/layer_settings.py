"""Keeps each layer's kind when slices renumber it. A config tells kinds by lists, thresholds and periods."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainkit.errors import UserError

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
