"""Finds a config.json's family, and translates between that config and a `ModelSpec`."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from trainkit.errors import UserError
from trainkit.families.base import ConfigReader, Family, HFModelConfig, WeightMap
from trainkit.families.gpt2 import GPT2
from trainkit.families.llama import LLAMA, MISTRAL, QWEN2, QWEN3
from trainkit.families.m2m100 import M2M100
from trainkit.families.rope import scaling_of
from trainkit.specs.model import ModelSpec, StackConfig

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


# Turns a native architecture into a published config.json, and proves it by reading that back.


def write_config(
    architecture: ModelSpec, vocabulary_size: int, source: Mapping[str, Any] | None
) -> dict[str, Any]:
    """`source` is the config that the model came from. Its family and its other keys are kept."""
    families = list(FAMILIES.values()) if source is None else [family_of(source, CONFIG_FILE)]
    misfits: dict[str, list[str]] = {}
    for family in families:
        config = _written(family, architecture, vocabulary_size, source or {})
        misfits[family.model_type] = _misfits(architecture, config)
        if not misfits[family.model_type]:
            return config
    raise UserError(_explained(misfits, architecture))


def _written(
    family: Family, architecture: ModelSpec, vocabulary_size: int, source: Mapping[str, Any]
) -> dict[str, Any]:
    config = deepcopy(dict(source))
    config.update(
        model_type=family.model_type,
        architectures=[family.model_class],
        vocab_size=vocabulary_size,
        tie_word_embeddings=architecture.share_decoder_embeddings,
    )
    family.write(architecture, config)
    config.update({alias: config[key] for alias, key in family.aliases.items() if alias in config})
    return config


def _misfits(architecture: ModelSpec, config: dict[str, Any]) -> list[str]:
    """Each model key that would not come back from `config` as it is."""
    try:
        theirs = arithmetic_of(read_config(config, CONFIG_FILE).architecture)
    except UserError as error:
        return [line.strip() for line in str(error).splitlines()[1:]]
    ours = arithmetic_of(architecture)
    # Where a key exists on one side alone, `architecture` or `position_encoding_type` differs too.
    differing = [key for key in ours if key in theirs and ours[key] != theirs[key]]
    lines = (f"is {_shown(ours[key])}, and would have to be {_shown(theirs[key])}" for key in differing)
    return [f"model.{key} {line}" for key, line in zip(differing, lines, strict=True)]


def _explained(misfits: dict[str, list[str]], architecture: ModelSpec) -> str:
    translates = architecture.encoder is not None
    alike = [name for name in misfits if ("is_encoder_decoder" in FAMILIES[name].defaults) == translates]
    nearest = min(alike or misfits, key=lambda name: len(misfits[name]))
    listed = "".join(f"\n  {line}" for line in misfits[nearest])
    if len(misfits) == 1:
        return f"a Hugging Face {nearest} model cannot express this one:{listed}"
    return f"no Hugging Face family can express this model. For the nearest, {nearest}:{listed}"


def _shown(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def arithmetic_of(architecture: ModelSpec) -> dict[str, Any]:
    """All that decides the model's results, by recipe key, with implied values spelt out."""
    values = architecture.model_dump(exclude={"encoder", "decoder"}, exclude_none=True)
    values["architecture"] = "transformer" if architecture.encoder else "transformer_lm"
    for name, stack in architecture.stacks.items():
        own = _stack_arithmetic(stack, rotates=architecture.position_encoding_type == "Rotary")
        values |= {f"{name}.{key}" if architecture.encoder else key: value for key, value in own.items()}
    return values


def _stack_arithmetic(stack: StackConfig, *, rotates: bool) -> dict[str, Any]:
    values = stack.model_dump(exclude={"rope_config"})
    values.update(heads_kv=stack.key_heads, head_dim=stack.head_width)
    if rotates:
        rope = stack.rope_config
        values["rope_config.rotary_theta"] = rope.rotary_theta
        values["rope_config.rotary_interleave"] = rope.rotary_interleave
        values["rope_config.rotary_dim"] = stack.rotary_width
        values["rope_config.scaling_type"] = scaling_of(rope)
    return values
