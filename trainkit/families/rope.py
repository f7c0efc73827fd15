"""Translates RoPE settings to and from a config.json.

transformers 4 has `rope_theta` and `rope_scaling`. Version 5 joins them as `rope_parameters`, and reads both.
"""

import math
from collections.abc import Mapping
from typing import Any

from trainkit.families.base import ConfigReader
from trainkit.specs.rope import RopeConfig

_DEFAULT_THETA = 10000.0
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_KINDS = {"default": None, "linear": "linear", "llama3": "llama3", "yarn": "yarn"}


def read_rope(reader: ConfigReader, *, interleaved: bool = False) -> RopeConfig:
    """A config that gives no base has `default_theta` of the family's defaults, or else 10,000."""
    reader.check_equal("partial_rotary_factor", 1, "a partial rotation")
    key = "rope_scaling" if reader.get("rope_scaling") else "rope_parameters"
    values = _read_section(reader, key)
    both = key == "rope_scaling" and reader.get("rope_parameters")
    if both and values != _read_section(reader, "rope_parameters"):
        reader.reject(key, "disagrees with rope_parameters; put all rotary settings in one of them")
    if conflict := next(RopeConfig.model_construct(**values).conflicts(), None):
        if not any(problem.startswith(f"{key}.") for problem in reader.problems):
            reader.reject(key, f"is not valid: {conflict.key} {conflict.message}")
        return RopeConfig()
    return RopeConfig(**values, rotary_interleave=interleaved)


def _read_section(reader: ConfigReader, key: str) -> dict[str, Any]:
    outer_theta = reader.positive_or_none("rope_theta")
    defaults = {"rope_theta": outer_theta or reader.get("default_theta") or _DEFAULT_THETA, "type": "default"}
    section = reader.section(key, defaults | {_ORIGINAL_LENGTH: reader.integer("max_position_embeddings")})
    if any(isinstance(value, Mapping) for value in section.given.values()):
        reader.reject(key, "has settings for each type of layer, which trainkit does not implement")
    section.check_equal("partial_rotary_factor", 1, "a partial rotation")
    theta = section.positive("rope_theta")
    if outer_theta not in (None, theta):
        reader.reject("rope_theta", f"disagrees with {key}.rope_theta ({theta}); remove one of them")
    kind = section.choice("rope_type" if "rope_type" in section.given else "type", _KINDS)
    scaling = _read_scaling(reader, section, kind) if kind else {}
    return {"rotary_theta": theta, **scaling}


def _read_scaling(reader: ConfigReader, section: ConfigReader, kind: str) -> dict[str, Any]:
    if kind == "linear":
        return {"scaling_type": kind, "scaling_factor": section.positive("factor")}
    length = (reader if _ORIGINAL_LENGTH in reader.given else section).integer(_ORIGINAL_LENGTH)
    if kind == "llama3":
        bounds = {name: section.positive(name) for name in ("low_freq_factor", "high_freq_factor")}
        return {
            "scaling_type": kind,
            "scaling_factor": section.positive("factor"),
            _ORIGINAL_LENGTH: length,
            **bounds,
        }
    section.check_equal("truncate", True, "a ramp that ends between channels")
    factor = section.positive_or_none("factor") or reader.integer("max_position_embeddings") / length
    options = {name: section.positive(name) for name in ("beta_fast", "beta_slow") if section.get(name)}
    if amplitude := section.positive_or_none("attention_factor") or _mscale_ratio(section, factor):
        options["attention_factor"] = amplitude
    return {"scaling_type": kind, "scaling_factor": factor, _ORIGINAL_LENGTH: length, **options}


def _mscale_ratio(section: ConfigReader, factor: float) -> float | None:
    """Another way to give YaRN's attention factor. transformers uses it only when both keys are set."""
    if not (section.get("mscale") and section.get("mscale_all_dim")):
        return None
    growth = math.log(max(factor, 1)) / 10
    return (1 + section.positive("mscale") * growth) / (1 + section.positive("mscale_all_dim") * growth)


def write_rope(rope: RopeConfig, config: dict[str, Any]) -> None:
    """Writes the older keys, since transformers 4 would silently ignore `rope_parameters`."""
    for key in ("rope_parameters", _ORIGINAL_LENGTH):
        config.pop(key, None)
    config.update(rope_theta=rope.rotary_theta, rope_scaling=scaling_of(rope))


def scaling_of(rope: RopeConfig) -> dict[str, Any] | None:
    """transformers' `rope_scaling`, with only the keys that this type of scaling uses."""
    if rope.scaling_type is None:
        return None
    used_keys: dict[str, set[str]] = {
        "linear": set(),
        "llama3": {_ORIGINAL_LENGTH, "low_freq_factor", "high_freq_factor"},
        "yarn": {_ORIGINAL_LENGTH, "beta_fast", "beta_slow", "attention_factor"},
        "longrope": {_ORIGINAL_LENGTH, "short_factor", "long_factor", "attention_factor"},
    }
    options = rope.model_dump(include=used_keys[rope.scaling_type], exclude_none=True)
    return {"rope_type": rope.scaling_type, "factor": rope.scaling_factor, **options}
