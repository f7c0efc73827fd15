"""Translates RoPE settings to and from a config.json.

transformers 4 has `rope_theta` and `rope_scaling`. Version 5 joins them as `rope_parameters`, and reads both.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainkit.families.base import ConfigReader
from trainkit.specs.model import StackConfig
from trainkit.specs.rope import RopeConfig

_DEFAULT_THETA = 10000.0
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_FULL, _SLIDING = "full_attention", "sliding_attention"
KINDS: Mapping[str, str | None] = {
    "default": None,
    **{name: name for name in ("linear", "llama3", "yarn", "longrope")},
}


@dataclass(frozen=True)
class RopeKeys:
    """How a family spells RoPE. Only one with a `partial` key can leave some channels unrotated."""

    theta: str = "rope_theta"
    partial: str | None = None
    kinds: Mapping[str, str | None] = field(default_factory=lambda: KINDS)


_USUAL = RopeKeys()


def read_rope(reader: ConfigReader, keys: RopeKeys = _USUAL, *, interleaved: bool = False) -> RopeConfig:
    """A config that gives no base has `default_theta` of the family's defaults, or else 10,000."""
    values = _read_either(reader, reader, "rope_parameters", keys)
    return RopeConfig(**values, rotary_interleave=interleaved)


def read_layered_rope(reader: ConfigReader, local_key: str | None) -> RopeConfig:
    """RoPE of a family whose sliding layers have their own. `local_key` is the older key of their base."""
    layered = reader.section("rope_parameters", {})
    if layered.given.keys() - {_FULL, _SLIDING}:
        reader.reject("rope_parameters", f"must have only the entries {_FULL} and {_SLIDING}")
    full = _read_either(reader, layered, _FULL, _USUAL)
    local_theta = reader.positive(local_key or "default_theta")
    sliding = _read_section(reader, layered, _SLIDING, _USUAL, local_theta)
    if not local_key and not layered.get(_SLIDING) and reader.get("rope_theta") not in (None, local_theta):
        problem = "reaches the sliding layers in transformers 4, but not in version 5"
        reader.reject("rope_theta", f"{problem}; give their base in rope_parameters.{_SLIDING}")
    if sliding != full and "scaling_type" in sliding:
        layered.reject(
            _SLIDING, f"asks for a scaling unlike that of {_FULL}, which trainkit does not implement"
        )
    local = None if sliding == full else sliding["rotary_theta"]
    return RopeConfig(**full, rotary_theta_local=local, rotary_interleave=False)


def _read_either(reader: ConfigReader, parent: ConfigReader, key: str, keys: RopeKeys) -> dict[str, Any]:
    """Reads `rope_scaling`, or else the newer section, which is `key` of `parent`."""
    outer_theta = reader.positive_or_none(keys.theta)
    theta = outer_theta or reader.get("default_theta") or _DEFAULT_THETA
    owner, name = (reader, "rope_scaling") if reader.get("rope_scaling") else (parent, key)
    values = _read_section(reader, owner, name, keys, theta)
    if outer_theta not in (None, values["rotary_theta"]):
        reader.reject(
            keys.theta, f"disagrees with {name}.rope_theta ({values['rotary_theta']}); remove one of them"
        )
    if name != key and parent.given.get(key) and values != _read_section(reader, parent, key, keys, theta):
        reader.reject(name, "disagrees with rope_parameters; put all rotary settings in one of them")
    if conflict := next(RopeConfig.model_construct(**values).conflicts(), None):
        if not owner.has_rejected(name):
            owner.reject(name, f"is not valid: {conflict.key} {conflict.message}")
        return {}
    return values


def _read_section(
    reader: ConfigReader, parent: ConfigReader, key: str, keys: RopeKeys, theta: float
) -> dict[str, Any]:
    defaults = {"rope_theta": theta, "type": "default"}
    section = parent.section(key, defaults | {_ORIGINAL_LENGTH: reader.integer("max_position_embeddings")})
    if any(isinstance(value, Mapping) for value in section.given.values()):
        parent.reject(key, "has settings for each type of layer, which this family lacks")
    kind = section.choice("rope_type" if "rope_type" in section.given else "type", keys.kinds)
    values: dict[str, Any] = {"rotary_theta": section.positive("rope_theta")}
    values |= _read_scaling(reader, section, kind) if kind else {}
    rotated = _read_rotated_width(reader, section, keys.partial)
    for name in ("short_factor", "long_factor") if kind == "longrope" else ():
        values[name] = _read_divisors(section, name, (rotated or _head_width(reader)) // 2)
    return values | ({"rotary_dim": rotated} if rotated else {})


def _head_width(reader: ConfigReader) -> int:
    return reader.integer(
        "head_dim", unset=reader.integer("hidden_size") // reader.integer("num_attention_heads")
    )


def _read_rotated_width(reader: ConfigReader, section: ConfigReader, outer_key: str | None) -> int:
    """0 is the whole head."""
    inner_key = "partial_rotary_factor"
    if outer_key is None:
        for each in (reader, section):
            each.check_equal(inner_key, 1, "a partial rotation in this family")
        return 0
    owner, key = (section, inner_key) if inner_key in section.given else (reader, outer_key)
    share, width = owner.positive(key), _head_width(reader)
    if reader.given.get(outer_key, share) != share:
        reader.reject(
            outer_key, f"disagrees with the rotary section's {inner_key} ({share}); remove one of them"
        )
    rotated = int(width * share)
    if share != 1 and (rotated % 2 or not 0 < rotated <= width):
        owner.reject(
            key, f"rotates {rotated} of {width} channels; that must be an even number, and fit a head"
        )
    return 0 if rotated == width else rotated


def _read_divisors(section: ConfigReader, key: str, count: int) -> list[float]:
    table = section.get(key)
    numbers = [each for each in table if type(each) in (int, float)] if isinstance(table, list) else []
    if numbers == table and len(numbers) == count and all(0 < each < math.inf for each in numbers):
        return [float(each) for each in numbers]
    section.reject(key, f"must be {count} numbers above 0, one for each pair of rotated channels")
    return []


def _read_scaling(reader: ConfigReader, section: ConfigReader, kind: str) -> dict[str, Any]:
    if kind == "linear":
        return {"scaling_type": kind, "scaling_factor": section.positive("factor")}
    length = (reader if reader.get(_ORIGINAL_LENGTH) else section).integer(_ORIGINAL_LENGTH)
    if kind == "llama3":
        bounds = {name: section.positive(name) for name in ("low_freq_factor", "high_freq_factor")}
        return {
            "scaling_type": kind,
            "scaling_factor": section.positive("factor"),
            _ORIGINAL_LENGTH: length,
            **bounds,
        }
    factor = section.positive_or_none("factor") or reader.integer("max_position_embeddings") / length
    if kind == "longrope":
        given = {"attention_factor": section.positive_or_none("attention_factor"), _ORIGINAL_LENGTH: length}
        return {"scaling_type": kind, "scaling_factor": factor, **given}
    section.check_equal("truncate", True, "a ramp that ends between channels")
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
    if rope.scaling_type == "longrope":
        # Version 4 reads the length only from here, and then takes the amplitude from it, not from `factor`.
        config[_ORIGINAL_LENGTH] = rope.original_max_position_embeddings
        config["rope_scaling"]["attention_factor"] = rope.amplitude


def write_layered_rope(
    rope: RopeConfig, config: dict[str, Any], local_key: str | None, default_theta: float
) -> None:
    """Writes the older keys, and `rope_parameters` too if those leave the sliding layers in doubt."""
    write_rope(rope, config)
    local = rope.local
    if local_key:
        config[local_key] = local.rotary_theta
    if local.scaling_type or not (local_key or rope.rotary_theta == local.rotary_theta == default_theta):
        config["rope_parameters"] = {_FULL: parameters_of(rope), _SLIDING: parameters_of(local)}


def rotated_share(stack: StackConfig) -> float:
    """The `partial_rotary_factor`. transformers rounds its product with a head's width down."""
    share = stack.rotary_width / stack.head_width
    return share if int(stack.head_width * share) == stack.rotary_width else math.nextafter(share, 1)


def parameters_of(rope: RopeConfig) -> dict[str, Any]:
    """transformers 5's `rope_parameters`."""
    return {"rope_type": "default", "rope_theta": rope.rotary_theta, **(scaling_of(rope) or {})}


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
