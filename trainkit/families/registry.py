"""The registry of families, and the translation between a config.json and a `ModelSpec`."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from trainkit import families
from trainkit.errors import UserError
from trainkit.families.base import ConfigReader, Family, HFModelConfig, WeightMap
from trainkit.families.rope import scaling_of
from trainkit.specs.model import ModelSpec, StackConfig
from trainkit.specs.modules import Kind, match_modules, modules_of

CONFIG_FILE = "config.json"

# A model trained from scratch is exported as the first of these that can express it. Any other family comes
# after them, so adding one changes no export.
PREFERRED = ("llama", "gpt2", "m2m_100", "mistral", "qwen2", "qwen3")

# Keys that transformers obeys in a model of any family, and the feature that each asks for when it is set.
_ABSENT_FEATURES = {
    "quantization_config": "quantized weights (start from the unquantized model)",
    "add_cross_attention": "added cross-attention",
    "tie_encoder_decoder": "an encoder that shares the decoder's weights",
    "pruned_heads": "pruned heads",
    "per_layer_config": "layers that differ from each other",
    "attention_chunk_size": "attention in chunks",
    "transformers_weights": "weights under another file name",
}


def find_families() -> dict[str, Family]:
    """Every `Family` that a module of this package defines, by `model_type`."""
    names = (f"{families.__name__}.{each.name}" for each in iter_modules(families.__path__))
    modules = [import_module(name) for name in names if name != __name__]
    found = [each for module in modules for each in vars(module).values() if isinstance(each, Family)]
    return {family.model_type: family for family in found}


FAMILIES = find_families()


def family_of(config: Mapping[str, Any], where: str) -> Family:
    if not isinstance(config, Mapping):
        raise UserError(f"{where}: must hold a JSON object")
    name = config.get("model_type")
    if isinstance(name, str) and name in FAMILIES:
        return FAMILIES[name]
    problem = "is missing" if name is None else f"`{name}` is not a family that trainkit implements"
    raise UserError(f"{where}: model_type {problem}; use a model of one of: {', '.join(FAMILIES)}")


def read_config(config: Mapping[str, Any], where: str) -> HFModelConfig:
    """Parses a config.json, or lists all of it that trainkit cannot run. `where` names it in the error."""
    family = family_of(config, where)
    reader = ConfigReader(config, family.defaults)
    _check_common_keys(family, reader)
    parsed = family.from_hf(reader)
    if reader.problems:
        listed = "".join(f"\n  {key}: {problem}" for key, problem in reader.problems.items())
        raise UserError(f"{where}: trainkit cannot run this {family.model_type} model:{listed}")
    return replace(parsed, notices=(*parsed.notices, *reader.unread_dropout()))


def _check_common_keys(family: Family, reader: ConfigReader) -> None:
    classes = reader.get("architectures") or []
    # The first conversions of Llama spell it LLaMA.
    if not isinstance(classes, list) or any(
        str(name).lower() != family.model_class.lower() for name in classes
    ):
        reader.reject("architectures", f"is another kind of model; trainkit runs {family.model_class}")
    remote = reader.section("auto_map", {}).given
    if any(name.startswith(("AutoModel", "AutoConfig")) for name in remote):
        reader.reject("auto_map", "points to remote code, which trainkit never runs")
    if reader.flag("is_encoder_decoder") != family.is_encoder_decoder:
        reader.reject("is_encoder_decoder", "does not fit this family; remove it")
    for key, feature in _ABSENT_FEATURES.items():
        if reader.get(key):
            reader.check_equal(key, None, feature)
    reader.check_equal("is_causal", True, "a decoder that sees later tokens")
    for alias, key in family.key_aliases.items():
        if alias in reader.given and reader.get(alias) != reader.get(key):
            reader.reject(alias, f"is another name for {key} ({reader.get(key)}); keep {key} alone")


def write_config(
    architecture: ModelSpec, vocabulary_size: int, source: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The config.json of a native model, which is verified by reading it back.

    `source` is the config that the model came from, if any. Its family and its other keys are kept.
    """
    in_order = [FAMILIES[name] for name in dict.fromkeys([*PREFERRED, *FAMILIES])]
    candidates = in_order if source is None else [family_of(source, CONFIG_FILE)]
    mismatches: dict[str, list[str]] = {}
    for family in candidates:
        config = _to_hf(family, architecture, vocabulary_size, source or {})
        mismatches[family.model_type] = _mismatches(architecture, config)
        if not mismatches[family.model_type]:
            return config
    translates = architecture.encoder is not None
    alike = [each.model_type for each in candidates if each.is_encoder_decoder == translates]
    nearest = min(alike or mismatches, key=lambda name: len(mismatches[name]))
    listed = "".join(f"\n  {line}" for line in mismatches[nearest])
    if len(candidates) == 1:
        raise UserError(f"a Hugging Face {nearest} model cannot express this one:{listed}")
    raise UserError(f"no Hugging Face family can express this model. For the nearest, {nearest}:{listed}")


def _to_hf(
    family: Family, architecture: ModelSpec, vocabulary_size: int, source: Mapping[str, Any]
) -> dict[str, Any]:
    config = deepcopy(dict(source))
    config.update(
        model_type=family.model_type,
        architectures=[family.model_class],
        vocab_size=vocabulary_size,
        tie_word_embeddings=architecture.share_decoder_embeddings,
    )
    if architecture.n_positions is None:
        key = family.key_aliases.get("max_position_embeddings", "max_position_embeddings")
        architecture = architecture.model_copy(update={"n_positions": family.defaults.get(key)})
    family.to_hf(architecture, config)
    config.update({alias: config[key] for alias, key in family.key_aliases.items() if alias in config})
    return config


def _mismatches(architecture: ModelSpec, config: dict[str, Any]) -> list[str]:
    """A line for each `model:` key that would not come back from `config` unchanged."""
    try:
        found = effective_settings(read_config(config, CONFIG_FILE).architecture)
    except UserError as error:
        return [line.strip() for line in str(error).splitlines()[1:]]
    # Where a key exists on one side alone, `architecture` or `position_encoding_type` differs too.
    return [
        f"model.{key} is {_as_yaml(value)}, and would have to be {_as_yaml(found[key])}"
        for key, value in effective_settings(architecture).items()
        if found.get(key, value) != value
    ]


def _as_yaml(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def linear_weight_maps(config: Mapping[str, Any], where: str = CONFIG_FILE) -> list[WeightMap]:
    """The model's linear layers, with the LM head even if it is tied."""
    return family_of(config, where).weight_maps(read_config(config, where).architecture, linear=True)


def weight_maps(config: Mapping[str, Any]) -> list[WeightMap]:
    """All modules that have weights. Of tied ones, the one that transformers saves comes first."""
    family, architecture = family_of(config, CONFIG_FILE), read_config(config, CONFIG_FILE).architecture
    return family.weight_maps(architecture, linear=False) + family.weight_maps(architecture, linear=True)


def find_modules(names: Sequence[str], architecture: ModelSpec, kind: Kind | None = None) -> list[str]:
    """The modules that a recipe picks by native or Hugging Face names, in the model's order."""
    return match_modules(names, architecture, kind, module_aliases(architecture)) if names else []


def module_aliases(architecture: ModelSpec) -> dict[str, set[str]]:
    """The Hugging Face names by which a recipe may pick this model's modules, with their native meanings.

    Families disagree on names such as `post_attention_layernorm`, so each name means what it does in the
    family nearest to this model. A native name always means itself.
    """
    aliases: dict[str, set[str]] = {}
    for family in sorted(
        FAMILIES.values(), key=lambda each: len(_mismatches(architecture, _to_hf(each, architecture, 1, {})))
    ):
        aliases = family.module_aliases() | aliases
    native = {part for path in modules_of(architecture) for part in path.split(".")}
    return {name: meanings for name, meanings in aliases.items() if name not in native}


def effective_settings(architecture: ModelSpec) -> dict[str, Any]:
    """Everything that affects the model's outputs, by recipe key, with implied values filled in."""
    values = architecture.model_dump(exclude={"encoder", "decoder"}, exclude_none=True)
    values["architecture"] = "transformer" if architecture.encoder else "transformer_lm"
    for name, stack in architecture.stacks.items():
        settings = _stack_settings(stack, rotates=architecture.position_encoding_type == "Rotary")
        values |= {f"{name}.{key}" if architecture.encoder else key: value for key, value in settings.items()}
    return values


def _stack_settings(stack: StackConfig, *, rotates: bool) -> dict[str, Any]:
    values = stack.model_dump(exclude={"rope_config"})
    values.update(heads_kv=stack.key_heads, head_dim=stack.head_width)
    if rotates:
        rope = stack.rope_config
        values["rope_config.rotary_theta"] = rope.rotary_theta
        values["rope_config.rotary_interleave"] = rope.rotary_interleave
        values["rope_config.rotary_dim"] = stack.rotary_width
        values["rope_config.scaling_type"] = scaling_of(rope)
        values["rope_config.query_scaling_beta"] = rope.query_scaling_beta
        values["rope_config.rotary_theta_local"] = rope.rotary_theta_local if any(stack.windows) else None
    return values
