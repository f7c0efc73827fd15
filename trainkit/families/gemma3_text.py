"""Gemma 3: Gemma 2 with QK norms in place of the cap on scores, and another RoPE in its sliding layers."""

from typing import Any

from trainkit.families import gemma2, llama
from trainkit.families.base import (
    ConfigReader,
    Family,
    GGUFArchitecture,
    HFModelConfig,
)
from trainkit.families.rope import (
    read_layered_rope,
    write_layered_rope,
)
from trainkit.specs.model import ModelSpec

_LOCAL_THETA = "rope_local_base_freq"
_DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "sliding_window_pattern": 6,
    "default_theta": 1e6,
    _LOCAL_THETA: 1e4,
}


def _from_hf(config: ConfigReader) -> HFModelConfig:
    # transformers never applies this family's `attn_logit_softcapping`.
    period, rope = config.integer("sliding_window_pattern"), read_layered_rope(config, _LOCAL_THETA)
    return gemma2.read_decoder(config, period, query_norm=True, key_norm=True, rope_config=rope)


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    stack = architecture.decoder
    gemma2.write_decoder(architecture, config)
    write_layered_rope(stack.rope_config, config, _LOCAL_THETA, _DEFAULTS["default_theta"])
    # Before version 4.53, transformers read only this.
    config["sliding_window_pattern"] = [*stack.windows, 0].index(0) + 1


GEMMA3_TEXT = Family(
    model_type="gemma3_text",
    model_class="Gemma3ForCausalLM",
    defaults=_DEFAULTS,
    from_hf=_from_hf,
    to_hf=_to_hf,
    weights=llama.WEIGHTS,
    block_weights=gemma2.BLOCK_WEIGHTS | llama.QK_NORMS,
    tiny=gemma2.TINY
    | {
        "sliding_window_pattern": 2,
        "rope_theta": 500.0,
        _LOCAL_THETA: 50.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    gguf=GGUFArchitecture(
        "gemma3",
        options=("head_dim", "logit_softcap", "rotary_theta_local"),
        fixed=gemma2.GGUF_BLOCK | {"query_norm": True, "key_norm": True},
        slides=True,
        plain_local_rope=True,
        scales_embeddings=True,
        depth_of_27b=62,
    ),
)
