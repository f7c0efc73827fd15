"""Translates rotary settings.

transformers 4 has `rope_theta` and `rope_scaling`. Version 5 joins them as `rope_parameters`, and reads both.
"""

import math
from collections.abc import Mapping
from typing import Any

from trainkit.families.base import ConfigReader
from trainkit.specs.model import RopeConfig

_DEFAULT_THETA = 10000.0
_SPAN = "original_max_position_embeddings"
_KINDS = {"default": None, "linear": "linear", "llama3": "llama3", "yarn": "yarn"}


def read_rope(settings: ConfigReader) -> RopeConfig:
    settings.require("partial_rotary_factor", 1, "a partial rotation")
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    values = _read_section(settings, key)
    both = key == "rope_scaling" and settings.get("rope_parameters")
    if both and values != _read_section(settings, "rope_parameters"):
        settings.refuse(key, "disagrees with rope_parameters; put all rotary settings in one of them")
    if conflict := next(RopeConfig.model_construct(**values).conflicts(), None):
        if not any(problem.startswith(f"{key}.") for problem in settings.problems):
            settings.refuse(key, f"is not valid: {conflict.key} {conflict.message}")
        return RopeConfig()
    return RopeConfig(**values)


def _read_section(settings: ConfigReader, key: str) -> dict[str, Any]:
    outer_theta = settings.positive_or_none("rope_theta")
    defaults = {"rope_theta": outer_theta or _DEFAULT_THETA, "type": "default"}
    section = settings.within(key, defaults | {_SPAN: settings.whole("max_position_embeddings")})
    if any(isinstance(value, Mapping) for value in section.given.values()):
        settings.refuse(key, "has settings for each type of layer, which trainkit does not implement")
    section.require("partial_rotary_factor", 1, "a partial rotation")
    theta = section.positive("rope_theta")
    if outer_theta not in (None, theta):
        settings.refuse("rope_theta", f"disagrees with {key}.rope_theta ({theta}); remove one of them")
    kind = section.choice("rope_type" if "rope_type" in section.given else "type", _KINDS)
    scaling = _read_scaling(settings, section, kind) if kind else {}
    return {"rotary_theta": theta, "rotary_interleave": False, **scaling}


def _read_scaling(settings: ConfigReader, section: ConfigReader, kind: str) -> dict[str, Any]:
    if kind == "linear":
        return {"scaling_type": kind, "scaling_factor": section.positive("factor")}
    span = (settings if _SPAN in settings.given else section).whole(_SPAN)
    if kind == "llama3":
        bounds = {name: section.positive(name) for name in ("low_freq_factor", "high_freq_factor")}
        return {"scaling_type": kind, "scaling_factor": section.positive("factor"), _SPAN: span, **bounds}
    section.require("truncate", True, "a ramp that ends between channels")
    factor = section.positive_or_none("factor") or settings.whole("max_position_embeddings") / span
    options = {name: section.positive(name) for name in ("beta_fast", "beta_slow") if section.get(name)}
    if amplitude := section.positive_or_none("attention_factor") or _mscale_ratio(section, factor):
        options["attention_factor"] = amplitude
    return {"scaling_type": kind, "scaling_factor": factor, _SPAN: span, **options}


def _mscale_ratio(section: ConfigReader, factor: float) -> float | None:
    """Another way to give YaRN's attention factor. transformers heeds it only when both keys are set."""
    if not (section.get("mscale") and section.get("mscale_all_dim")):
        return None
    growth = math.log(max(factor, 1)) / 10
    return (1 + section.positive("mscale") * growth) / (1 + section.positive("mscale_all_dim") * growth)


def write_rope(rope: RopeConfig, config: dict[str, Any]) -> None:
    """In the older spelling, since transformers 4 would pass over `rope_parameters` without a word."""
    for key in ("rope_parameters", _SPAN):
        config.pop(key, None)
    config.update(rope_theta=rope.rotary_theta, rope_scaling=scaling_of(rope))


def scaling_of(rope: RopeConfig) -> dict[str, Any] | None:
    """The keys that act under this kind of scaling, by transformers' names."""
    if rope.scaling_type is None:
        return None
    acting: dict[str, set[str]] = {
        "linear": set(),
        "llama3": {_SPAN, "low_freq_factor", "high_freq_factor"},
        "yarn": {_SPAN, "beta_fast", "beta_slow", "attention_factor"},
    }
    options = rope.model_dump(include=acting[rope.scaling_type], exclude_none=True)
    return {"rope_type": rope.scaling_type, "factor": rope.scaling_factor, **options}
