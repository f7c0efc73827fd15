"""The registry of families, and the translation between a config.json and a `ModelSpec`."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import lru_cache
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from trainkit import families
from trainkit.errors import UserError
from trainkit.families.base import ConfigReader, Family, HFModelConfig, WeightMap
from trainkit.families.rope import scaling_of
from trainkit.specs.backend import TransformersSpec
from trainkit.specs.model import ModelSpec, StackConfig
from trainkit.specs.modules import Kind, match_modules, modules_of

CONFIG_FILE = "config.json"

# A model trained from scratch is exported as the first of these that can express it. Any other family comes
# after them, so adding one changes no export.
PREFERRED = ("llama", "gpt2", "m2m_100", "mistral", "qwen2", "qwen3", "mixtral")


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
    parsed = family.read(reader)
    if reader.problems:
        listed = "".join(f"\n  {key}: {problem}" for key, problem in reader.problems.items())
        raise UserError(f"{where}: trainkit cannot run this {family.model_type} model:{listed}")
    return parsed


def is_native(config: Any) -> bool:
    """False for another family, or for features that this one lacks. A damaged config counts as native."""
    if not (isinstance(config, Mapping) and isinstance(name := config.get("model_type"), str)):
        return True
    if name not in FAMILIES:
        return False
    family, plain = (
        FAMILIES[name],
        {key: each for key, each in config.items() if key != "quantization_config"},
    )
    family.read(reader := ConfigReader(plain, family.defaults))
    if family.is_encoder_decoder and "ForCausalLM" in str(config.get("architectures")):
        return False  # Its decoder alone.
    return not (reader.problems and all("implement" in each for each in reader.problems.values()))


def write_config(
    architecture: ModelSpec, vocabulary_size: int, source: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The config.json of a native model, which is verified by reading it back.

    `source` is the config that the model came from, if any. Its family and its other keys are kept.
    """
    candidates = _text_families() if source is None else [family_of(source, CONFIG_FILE)]
    mismatches: dict[str, list[str]] = {}
    for family in candidates:
        config = _to_hf(family, architecture, vocabulary_size, source or {})
        mismatches[family.model_type] = _mismatches(architecture, config)
        if not mismatches[family.model_type]:
            return config
    translates = architecture.encoder is not None
    alike = [each.model_type for each in candidates if each.is_encoder_decoder == translates]
    nearest = min(alike or mismatches, key=lambda name: _distance(mismatches[name]))
    listed = "".join(f"\n  {line}" for line in mismatches[nearest])
    if len(candidates) == 1:
        raise UserError(f"a Hugging Face {nearest} model cannot express this one:{listed}")
    raise UserError(f"no Hugging Face family can express this model. For the nearest, {nearest}:{listed}")


def _text_families() -> list[Family]:
    """In order of preference. A wrapper needs weights that only its source has."""
    in_order = (FAMILIES[name] for name in dict.fromkeys([*PREFERRED, *sorted(FAMILIES)]))
    return [each for each in in_order if not each.carried]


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
    if (family.defaults.get("pad_token_id") or 0) >= vocabulary_size:
        config.setdefault("pad_token_id", None)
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


def _distance(mismatches: list[str]) -> tuple[bool, int]:
    """A family is far off if its experts differ, or if it refused the config before any key was compared."""
    is_far = any(
        each.startswith("model.num_experts ") or not each.startswith("model.") for each in mismatches
    )
    return is_far, len(mismatches)


def _as_yaml(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def linear_weight_maps(config: Mapping[str, Any], where: str = CONFIG_FILE) -> list[WeightMap]:
    """The model's linear layers, with the LM head even if it is tied."""
    return family_of(config, where).weight_maps(read_config(config, where).architecture, linear=True)


def weight_maps(config: Mapping[str, Any], *, in_memory: bool = False) -> list[WeightMap]:
    """All modules that have weights, as they are named on disk or, in transformers 5, `in_memory`.

    Of tied ones, the one that transformers saves comes first.
    """
    family, architecture = family_of(config, CONFIG_FILE), read_config(config, CONFIG_FILE).architecture
    return [
        each
        for linear in (False, True)
        for each in family.weight_maps(architecture, linear=linear, in_memory=in_memory)
    ]


def find_modules(names: Sequence[str], architecture: ModelSpec, kind: Kind | None = None) -> list[str]:
    """The modules that a recipe picks by native or Hugging Face names, in the model's order."""
    return match_modules(names, architecture, kind, module_aliases(architecture)) if names else []


def module_aliases(architecture: ModelSpec) -> dict[str, set[str]]:
    """The Hugging Face names by which a recipe may pick this model's modules, with their native meanings.

    Families disagree on names such as `post_attention_layernorm`, so each name means what it does in the
    family nearest to this model. A native name always means itself.
    """
    if isinstance(architecture, TransformersSpec):
        paths = architecture.hf_paths.items()
        return {hf.rpartition(".")[2]: {ours.rpartition(".")[2]} for ours, hf in paths}
    return _module_aliases(architecture.model_dump_json())


@lru_cache(maxsize=8)
def _module_aliases(dumped: str) -> dict[str, set[str]]:
    architecture, aliases = ModelSpec.model_validate_json(dumped), dict[str, set[str]]()
    for family in sorted(
        _text_families(),
        key=lambda each: _distance(_mismatches(architecture, _to_hf(each, architecture, 1, {}))),
    ):
        aliases = family.module_aliases() | aliases
    native = {part for path in modules_of(architecture) for part in path.split(".")}
    return {name: meanings for name, meanings in aliases.items() if name not in native}


def with_fused_parts(names: Sequence[str], model_type: str | None) -> list[str]:
    """Completes each name that is both a native one and that of a fused layer of the model's own family.

    Phi-3's `gate_up_proj` is the native `gate_up_proj` and `up_proj`. Its shape alone could be a Llama's.
    """
    aliases = FAMILIES[model_type].module_aliases() if model_type in FAMILIES else {}
    completed = list(names)
    for name in names:
        path, dot, last = name.rpartition(".")
        if last in (meanings := aliases.get(last, set())):
            completed += [
                path + dot + each for each in sorted(meanings) if path + dot + each not in completed
            ]
    return completed


def effective_settings(architecture: ModelSpec) -> dict[str, Any]:
    """Everything that affects the model's outputs, by recipe key, with implied values filled in."""
    unset = {"n_positions"} if architecture.n_positions is None else set()
    values = architecture.model_dump(exclude={"encoder", "decoder", *unset})
    values["architecture"] = "transformer" if architecture.encoder else "transformer_lm"
    for name, stack in architecture.stacks.items():
        settings = _stack_settings(stack) | {"embedding_scale": architecture.embedding_scale(name)}
        if architecture.position_encoding_type == "Rotary":
            settings |= _rope_settings(stack)
        values |= {f"{name}.{key}" if architecture.encoder else key: value for key, value in settings.items()}
    return {key: _rounded(value) for key, value in values.items()}


def _rounded(value: Any) -> Any:
    """A config may hold the inverse or the square of a scale, which comes back with its last bit changed."""
    return float(f"{value:.12g}") if isinstance(value, float) else value


def _stack_settings(stack: StackConfig) -> dict[str, Any]:
    of_experts = {"num_experts_per_tok", "moe_transformer_ff", "moe_renormalize", "dense_layers"}
    values = stack.model_dump(exclude={"rope_config", "nope_layers", *of_experts})
    values.update(
        heads_kv=stack.key_heads,
        head_dim=stack.head_width,
        attention_scale=stack.attention_scale or stack.head_width**-0.5,
        qk_norm_across_heads=stack.qk_norm_across_heads and (stack.query_norm or stack.key_norm),
        sliding_window=max(stack.windows),
        full_attention_layers=sorted(set(stack.full_attention_layers)) if any(stack.windows) else [],
    )
    dense = sorted(set(stack.dense_layers))
    if not stack.num_experts or len(dense) == stack.layers:
        return values | {"num_experts": 0}
    if not dense:
        del values["transformer_ff"]
    width = stack.moe_transformer_ff or stack.transformer_ff
    return (
        values | stack.model_dump(include=of_experts) | {"dense_layers": dense, "moe_transformer_ff": width}
    )


def _rope_settings(stack: StackConfig) -> dict[str, Any]:
    rope = stack.rope_config.local if all(stack.windows) else stack.rope_config
    local = rope.local if any(stack.windows) else rope
    is_alike = (local.rotary_theta, local.scaling_type) == (rope.rotary_theta, rope.scaling_type)
    scaling = scaling_of(rope)
    if scaling and rope.scaling_type == "yarn":
        scaling["beta_fast"], scaling["beta_slow"] = rope.yarn_turns
    if scaling and rope.scaling_type == "longrope":
        del scaling["factor"]  # It only implies the amplitude.
    if scaling and rope.scaling_type in ("yarn", "longrope"):
        scaling["attention_factor"] = _rounded(rope.amplitude)
    values = rope.model_dump(include={"rotary_theta", "rotary_interleave", "query_scaling_beta"}) | {
        "rotary_dim": stack.rotary_width,
        "scaling_type": scaling,
        "rotary_theta_local": None if is_alike else local.rotary_theta,
    }
    if rope.query_scaling_beta:
        values["original_max_position_embeddings"] = rope.original_max_position_embeddings
    settings = {f"rope_config.{key}": value for key, value in values.items()}
    return settings | {"nope_layers": sorted(set(stack.nope_layers))}
