"""Turns a native architecture into a published config.json, and proves it by reading that back."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from trainkit.config.model import ModelSpec, StackConfig
from trainkit.errors import UserError
from trainkit.formats.families.family import Family
from trainkit.formats.families.reading import CONFIG_FILE, FAMILIES, family_of, read_config
from trainkit.formats.families.rope import scaling_of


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
