"""Phi-3 and Phi-4: Llama with fused projections, partial rotary and LongRoPE."""

from dataclasses import replace
from typing import Any

from trainkit.families import llama
from trainkit.families.base import (
    QKV,
    ConfigReader,
    Family,
    GGUFArchitecture,
    HFModelConfig,
)
from trainkit.families.rope import (
    RopeKeys,
    read_rope,
    rotated_share,
)
from trainkit.specs.model import ModelSpec
from trainkit.specs.rope import RopeConfig

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    _ORIGINAL_LENGTH: 4096,
    "partial_rotary_factor": 1.0,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 32000,
    "pad_token_id": 32000,
}
# Its first releases had other names for LongRoPE.
_ROPE_KEYS = RopeKeys(
    partial="partial_rotary_factor",
    kinds={"default": None, **dict.fromkeys(("longrope", "su", "yarn"), "longrope")},
)


def _from_hf(config: ConfigReader) -> HFModelConfig:
    rope, window = read_rope(config, _ROPE_KEYS), llama.read_window(config)
    parsed = llama.read_decoder(config, rope_config=rope, sliding_window=window)
    if rope.scaling_type and parsed.architecture.decoder.head_dim:
        config.reject("head_dim", "must be hidden_size / num_attention_heads with this family's LongRoPE")
    # transformers never applies `embd_pdrop`.
    rate = config.rate("resid_pdrop")
    return replace(parsed, dropout=rate, embedding_dropout=0.0 if rate else None)


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    stack, rope = architecture.decoder, architecture.decoder.rope_config
    length = config.get(_ORIGINAL_LENGTH, architecture.n_positions)
    llama.write_decoder(architecture, config)
    config.update(sliding_window=max(stack.windows) or None, partial_rotary_factor=rotated_share(stack))
    config.setdefault(_ORIGINAL_LENGTH, length)
    config["rope_scaling"] = (
        _scaling(rope, config["max_position_embeddings"]) if rope.scaling_type == "longrope" else None
    )


def _scaling(rope: RopeConfig, positions: int) -> dict[str, Any]:
    """transformers 4 refuses any fourth key, so the amplitude is left out if the lengths imply it."""
    scaling = {"type": "longrope", "short_factor": rope.short_factor, "long_factor": rope.long_factor}
    implied = {"scaling_factor": positions / rope.original_max_position_embeddings, "attention_factor": None}
    is_implied = rope.model_copy(update=implied).amplitude == rope.amplitude
    return scaling if is_implied else {**scaling, "attention_factor": rope.amplitude}


PHI3 = Family(
    model_type="phi3",
    model_class="Phi3ForCausalLM",
    defaults=_DEFAULTS,
    from_hf=_from_hf,
    to_hf=_to_hf,
    weights=llama.WEIGHTS,
    block_weights={
        "input_layernorm": "self_attn_norm",
        "self_attn.qkv_proj": QKV,
        "self_attn.o_proj": "self_attn.final_linear",
        "post_attention_layernorm": "mlp_norm",
        "mlp.gate_up_proj": ("mlp.gate_up_proj", "mlp.up_proj"),
        "mlp.down_proj": "mlp.down_proj",
    },
    tiny=llama.TINY
    | {
        "partial_rotary_factor": 0.5,
        _ORIGINAL_LENGTH: 12,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.1, 1.3, 1.6],
            "long_factor": [1.5, 3.0, 6.0, 12.0],
        },
        "sliding_window": 9,
        "pad_token_id": None,
    },
    gguf=GGUFArchitecture(
        "phi3",
        options=("rotary_dim", "attention_factor"),
        rope_scalings=("longrope",),
        block_tensors=dict.fromkeys(QKV, "attn_qkv") | {"mlp.gate_up_proj": "ffn_up"},
    ),
)
