"""Ministral 3: Mistral with YaRN, and queries that grow with their position."""

from dataclasses import replace
from typing import Any

from trainkit.families import llama
from trainkit.families.base import (
    ConfigReader,
    Family,
    HFModelConfig,
)
from trainkit.families.rope import (
    parameters_of,
    read_rope,
)
from trainkit.specs.model import ModelSpec
from trainkit.specs.rope import RopeConfig

_BETA, _ORIGINAL_LENGTH = "llama_4_scaling_beta", "original_max_position_embeddings"
_YARN = {
    "type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    _ORIGINAL_LENGTH: 16384,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    _BETA: 0.1,
}
_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 131072,
    "intermediate_size": 14336,
    "num_hidden_layers": 34,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_parameters": _YARN,
    "eos_token_id": 2,
    "pad_token_id": 11,
}


def _read_rope(config: ConfigReader) -> RopeConfig:
    rope = read_rope(config)
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters", {})
    if section.get(_BETA) is None:
        section.reject(_BETA, "must be a number, 0 or more")
    scaling: dict[str, Any] = {"query_scaling_beta": section.non_negative(_BETA)}
    if rope.scaling_type in (None, "linear"):
        scaling[_ORIGINAL_LENGTH] = section.integer(_ORIGINAL_LENGTH)
    return rope.model_copy(update=scaling)


def _from_hf(config: ConfigReader) -> HFModelConfig:
    return llama.read_decoder(
        config, rope_config=_read_rope(config), sliding_window=llama.read_window(config)
    )


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    """Only transformers 5 has this family, so it keeps `rope_parameters`."""
    stack, rope = architecture.decoder, architecture.decoder.rope_config
    given = config.get("rope_parameters")
    llama.write_decoder(architecture, config)
    del config["rope_theta"], config["rope_scaling"]
    config.update(sliding_window=max(stack.windows) or None, rope_parameters=given)
    # Other engines read `mscale` and not `attention_factor`, so a section that still holds stays as it is.
    if not given or _read_rope(ConfigReader(config, _DEFAULTS)) != rope:
        of_queries = {_BETA: rope.query_scaling_beta, _ORIGINAL_LENGTH: rope.original_max_position_embeddings}
        config["rope_parameters"] = parameters_of(rope) | of_queries


MINISTRAL3 = Family(
    model_type="ministral3",
    model_class="Ministral3ForCausalLM",
    defaults=_DEFAULTS,
    from_hf=_from_hf,
    to_hf=_to_hf,
    weights=llama.WEIGHTS,
    block_weights=llama.BLOCK_WEIGHTS,
    tiny=llama.TINY
    | {
        "head_dim": 32,
        "rope_parameters": _YARN | {"rope_theta": 500.0, "factor": 32.0, _ORIGINAL_LENGTH: 8, _BETA: 0.3},
        "pad_token_id": None,
    },
    gguf=replace(llama.GGUF, name="mistral3", options=("head_dim", "attention_factor", "query_scaling_beta")),
)
