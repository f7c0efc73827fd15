"""Llama, and the parts of it that other families build on."""

from typing import Any

from trainkit.families.base import (
    GATED_ACTIVATIONS,
    ConfigReader,
    Family,
    GGUFArchitecture,
    HFModelConfig,
    write_activation,
)
from trainkit.families.rope import read_rope, write_rope
from trainkit.specs.model import ModelSpec, StackConfig

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
}
WEIGHTS = {
    "model.embed_tokens": "decoder.embeddings",
    "model.layers": "decoder.layers",
    "model.norm": "decoder.final_norm",
    "lm_head": "generator",
}
BLOCK_WEIGHTS = {
    "input_layernorm": "self_attn_norm",
    "self_attn.q_proj": "self_attn.linear_query",
    "self_attn.k_proj": "self_attn.linear_keys",
    "self_attn.v_proj": "self_attn.linear_values",
    "self_attn.o_proj": "self_attn.final_linear",
    "post_attention_layernorm": "mlp_norm",
    "mlp.gate_proj": "mlp.gate_up_proj",  # Despite its name, the native module is the gate alone.
    "mlp.up_proj": "mlp.up_proj",
    "mlp.down_proj": "mlp.down_proj",
}
TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
GGUF = GGUFArchitecture("llama", interleaved_rope=True, llama3_scaling=True)


def read_decoder(config: ConfigReader, **stack_keys: Any) -> HFModelConfig:
    """Reads the keys that Llama-like families share. `stack_keys` add or replace fields of `StackConfig`."""
    shared: dict[str, Any] = {
        "layers": config.integer("num_hidden_layers"),
        "hidden_size": config.integer("hidden_size"),
        "transformer_ff": config.integer("intermediate_size"),
        "layer_norm": "rms",
        "norm_eps": stack_keys.get("norm_eps") or config.positive("rms_norm_eps"),
        "mlp_activation_fn": stack_keys.get("mlp_activation_fn")
        or config.choice("hidden_act", GATED_ACTIVATIONS),
        "rope_config": read_rope(config),
        **_read_heads(config),
    }
    architecture = ModelSpec(
        decoder=StackConfig(**shared | stack_keys),
        position_encoding_type="Rotary",
        n_positions=config.integer("max_position_embeddings"),
        share_decoder_embeddings=config.flag("tie_word_embeddings"),
        generator_bias=False,
    )
    return HFModelConfig(architecture, config.integer("vocab_size"), 0.0, config.rate("attention_dropout"))


def write_decoder(architecture: ModelSpec, config: dict[str, Any]) -> None:
    """Writes the keys that `read_decoder` reads."""
    stack = architecture.decoder
    config.update(
        num_hidden_layers=stack.layers,
        hidden_size=stack.hidden_size,
        intermediate_size=stack.transformer_ff,
        num_attention_heads=stack.heads,
        num_key_value_heads=stack.key_heads,
        head_dim=stack.head_width,
        rms_norm_eps=stack.norm_eps,
        max_position_embeddings=architecture.n_positions,
    )
    # All layers are alike, so the older keys suffice, and every version of transformers reads those.
    config.pop("layer_types", None)
    write_activation(config, "hidden_act", GATED_ACTIVATIONS, stack.mlp_activation_fn)
    write_rope(stack.rope_config, config)


def _read_heads(config: ConfigReader) -> dict[str, Any]:
    """Sizes that follow from the others stay unset, as a recipe would leave them."""
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = heads
    if config.get("num_key_value_heads") is not None:
        kv_heads = config.divisor("num_key_value_heads", of="num_attention_heads")
    head_dim = config.integer("head_dim", unset=hidden // heads)
    if (head_dim % 2 or not head_dim) and not config.problems.keys() & {"hidden_size", "num_attention_heads"}:
        config.reject("head_dim", f"gives heads of {head_dim} channels, which cannot be rotated in pairs")
    return {
        "heads": heads,
        "heads_kv": None if kv_heads == heads else kv_heads,
        "head_dim": None if head_dim * heads in (0, hidden) else head_dim,
    }


def read_attention_biases(config: ConfigReader) -> dict[str, Any]:
    return dict.fromkeys(("add_qkvbias", "add_final_linear_bias"), config.flag("attention_bias"))


def read_window(config: ConfigReader, *, slides: bool) -> int:
    """The sliding window of all layers, or 0. `slides` says whether there is one, absent `layer_types`."""
    kinds = config.get("layer_types")
    if kinds is not None:
        layers = config.integer("num_hidden_layers")
        slides = kinds == ["sliding_attention"] * layers
        if not slides and kinds != ["full_attention"] * layers:
            message = f"must be full_attention in all {layers} layers, or sliding_attention in all"
            config.reject("layer_types", f"{message}; trainkit does not implement a mix")
    return config.integer("sliding_window", unset=0 if kinds is None else None) if slides else 0


def _from_hf(config: ConfigReader) -> HFModelConfig:
    config.divisor("num_attention_heads", of="hidden_size")
    if 0 < read_window(config, slides=True) < config.integer("max_position_embeddings"):
        # transformers applies it in its KV cache, but not in a plain forward pass.
        config.reject("sliding_window", "has no clear meaning in a Llama model; remove it")
    return read_decoder(config, add_ffnbias=config.flag("mlp_bias"), **read_attention_biases(config))


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    write_decoder(architecture, config)
    config.pop("sliding_window", None)
    config.update(attention_bias=architecture.decoder.add_qkvbias, mlp_bias=architecture.decoder.add_ffnbias)


LLAMA = Family(
    model_type="llama",
    model_class="LlamaForCausalLM",
    defaults=DEFAULTS | {"eos_token_id": 2},
    from_hf=_from_hf,
    to_hf=_to_hf,
    weights=WEIGHTS,
    block_weights=BLOCK_WEIGHTS,
    tiny=TINY,
    gguf=GGUF,
)
