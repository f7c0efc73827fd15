"""Turns a published config.json into a native architecture, or says all that stands in the way."""

from collections.abc import Mapping
from typing import Any

from trainkit.errors import UserError
from trainkit.formats.families.family import Family, HFModelConfig, WeightMap
from trainkit.formats.families.gpt2 import GPT2
from trainkit.formats.families.llama import LLAMA, MISTRAL, QWEN2, QWEN3
from trainkit.formats.families.m2m100 import M2M100
from trainkit.formats.families.settings import ConfigReader

CONFIG_FILE = "config.json"
FAMILIES = {family.model_type: family for family in (LLAMA, MISTRAL, QWEN2, QWEN3, GPT2, M2M100)}

# Keys that transformers heeds in a model of any family, and what they ask for when they are set.
_ABSENT_FEATURES = {
    "quantization_config": "quantized weights (start from the unquantized model)",
    "add_cross_attention": "added cross-attention",
    "tie_encoder_decoder": "an encoder that shares the decoder's weights",
    "pruned_heads": "pruned heads",
    "per_layer_config": "layers that differ from each other",
    "attention_chunk_size": "attention in chunks",
    "transformers_weights": "weights under another file name",
}


def read_config(config: Mapping[str, Any], where: str) -> HFModelConfig:
    """`where` names the file in messages."""
    family = family_of(config, where)
    settings = ConfigReader(config, family.defaults)
    _check_kind(family, settings)
    _check_common_keys(family, settings)
    published = family.read(settings)
    if settings.problems:
        listed = "".join(f"\n  {key}: {problem}" for key, problem in settings.problems.items())
        raise UserError(f"{where}: trainkit cannot run this {family.model_type} model:{listed}")
    return published


def family_of(config: Mapping[str, Any], where: str) -> Family:
    if not isinstance(config, Mapping):
        raise UserError(f"{where}: must hold a JSON object")
    name = config.get("model_type")
    if isinstance(name, str) and name in FAMILIES:
        return FAMILIES[name]
    problem = "is missing" if name is None else f"`{name}` is not a family that trainkit implements"
    raise UserError(f"{where}: model_type {problem}; use a model of one of: {', '.join(FAMILIES)}")


def linear_weight_maps(config: Mapping[str, Any], where: str = CONFIG_FILE) -> list[WeightMap]:
    """The model's linear layers, with the output layer even if it is tied."""
    return list(family_of(config, where).linear_weight_maps(read_config(config, where).architecture))


def weight_maps(config: Mapping[str, Any]) -> list[WeightMap]:
    """All modules that have weights. Of tied ones, the one that transformers saves comes first."""
    architecture = read_config(config, CONFIG_FILE).architecture
    return [*family_of(config, CONFIG_FILE).other_weight_maps(architecture), *linear_weight_maps(config)]


def _check_kind(family: Family, settings: ConfigReader) -> None:
    classes = settings.get("architectures") or []
    # The first conversions of Llama spell it LLaMA.
    if not isinstance(classes, list) or any(
        str(name).lower() != family.model_class.lower() for name in classes
    ):
        settings.refuse("architectures", f"is another kind of model; trainkit runs {family.model_class}")
    remote = settings.within("auto_map", {}).given
    if any(name.startswith(("AutoModel", "AutoConfig")) for name in remote):
        settings.refuse("auto_map", "points to the model's own code, which trainkit never runs")
    if settings.flag("is_encoder_decoder") != family.defaults.get("is_encoder_decoder", False):
        settings.refuse("is_encoder_decoder", "does not fit this family; remove it")


def _check_common_keys(family: Family, settings: ConfigReader) -> None:
    for key, feature in _ABSENT_FEATURES.items():
        if settings.get(key):
            settings.require(key, None, feature)
    settings.require("is_causal", True, "a decoder that sees later tokens")
    for alias, key in family.aliases.items():
        if alias in settings.given and settings.get(alias) != settings.get(key):
            settings.refuse(alias, f"is another name for {key} ({settings.get(key)}); keep {key} alone")
