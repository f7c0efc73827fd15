"""Gemma 2: norms on both sides of each sublayer, capped scores and logits, and alternating windows."""

from typing import Any

from trainkit.families import llama
from trainkit.families.base import (
    GATED_ACTIVATIONS,
    ConfigReader,
    Family,
    GGUFArchitecture,
    HFModelConfig,
)
from trainkit.specs.model import ModelSpec

DEFAULTS: dict[str, Any] = llama.DEFAULTS | {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 8192,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
BLOCK_WEIGHTS = llama.BLOCK_WEIGHTS | {
    "post_attention_layernorm": "self_attn_output_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "mlp_output_norm",
}
TINY = llama.TINY | {
    "head_dim": 32,
    "query_pre_attn_scalar": 24,
    "sliding_window": 5,
    "attn_logit_softcapping": 4.0,
    "final_logit_softcapping": 5.0,
    "pad_token_id": None,
}
GGUF_BLOCK = {"layer_norm": "gemma-rms", "norm_position": "sandwich", "mlp_activation_fn": "gated-gelu-tanh"}


def read_decoder(config: ConfigReader, period: int, **stack_keys: Any) -> HFModelConfig:
    """Absent `layer_types`, the last of each `period` of layers has no sliding window."""
    config.divisor("num_attention_heads", of="hidden_size")
    if config.flag("use_bidirectional_attention"):
        config.check_equal("use_bidirectional_attention", False, "a decoder that sees later tokens")
    return llama.read_decoder(
        config,
        {"logit_softcap": config.positive_or_none("final_logit_softcapping")},
        layer_norm="gemma-rms",
        norm_position="sandwich",
        mlp_activation_fn=config.choice("hidden_activation", GATED_ACTIVATIONS),
        embedding_scale=config.integer("hidden_size") ** 0.5,
        attention_scale=config.positive("query_pre_attn_scalar") ** -0.5,
        **llama.read_windows(config, lambda layer: (layer + 1) % period > 0),
        **llama.read_attention_biases(config),
        **stack_keys,
    )


def write_decoder(architecture: ModelSpec, config: dict[str, Any]) -> None:
    stack = architecture.decoder
    llama.write_decoder(architecture, config, "hidden_activation")
    llama.write_windows(stack, config)
    config.update(
        attention_bias=stack.add_qkvbias,
        query_pre_attn_scalar=max(round(stack.attention_scale**-2), 1)
        if stack.attention_scale
        else stack.head_width,
        final_logit_softcapping=architecture.logit_softcap,
    )


def _from_hf(config: ConfigReader) -> HFModelConfig:
    return read_decoder(config, 2, attention_softcap=config.positive_or_none("attn_logit_softcapping"))


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    write_decoder(architecture, config)
    config["attn_logit_softcapping"] = architecture.decoder.attention_softcap


GEMMA2 = Family(
    model_type="gemma2",
    model_class="Gemma2ForCausalLM",
    defaults=DEFAULTS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    from_hf=_from_hf,
    to_hf=_to_hf,
    weights=llama.WEIGHTS,
    block_weights=BLOCK_WEIGHTS,
    tiny=TINY,
    gguf=GGUFArchitecture(
        "gemma2",
        options=("head_dim", "attention_softcap", "logit_softcap"),
        fixed=GGUF_BLOCK | {"share_decoder_embeddings": True},
        required={"attention_softcap": 50.0, "logit_softcap": 30.0},
        rope_scalings=(),
        slides=True,
        scales_embeddings=True,
        depth_of_27b=46,
    ),
)
