"""Llama, and the parts of it that other families build on."""

from collections.abc import Callable, Mapping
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
QK_NORMS = {"self_attn.q_norm": "self_attn.query_norm", "self_attn.k_norm": "self_attn.key_norm"}
TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
GGUF = GGUFArchitecture(
    "llama",
    options=("head_dim", "add_qkvbias", "add_final_linear_bias", "add_ffnbias"),
    rope_scalings=("linear", "llama3", "yarn"),
    interleaved_rope=True,
)

_LAYER_TYPES = ("full_attention", "sliding_attention")


def read_decoder(
    config: ConfigReader, head: Mapping[str, Any] | None = None, **stack_keys: Any
) -> HFModelConfig:
    """Reads the keys that Llama-like families share.

    `head` adds fields of `ModelSpec`, and `stack_keys` add or replace those of `StackConfig`.
    """
    shared: dict[str, Any] = {
        "layers": config.integer("num_hidden_layers"),
        "hidden_size": config.integer("hidden_size"),
        "transformer_ff": config.integer("intermediate_size"),
        "layer_norm": "rms",
        "norm_eps": stack_keys.get("norm_eps") or config.positive("rms_norm_eps"),
        "mlp_activation_fn": stack_keys.get("mlp_activation_fn")
        or config.choice("hidden_act", GATED_ACTIVATIONS),
        "rope_config": stack_keys.get("rope_config") or read_rope(config),
        **_read_heads(config),
    }
    architecture = ModelSpec(
        decoder=StackConfig(**shared | stack_keys),
        position_encoding_type="Rotary",
        n_positions=config.integer("max_position_embeddings"),
        share_decoder_embeddings=config.flag("tie_word_embeddings"),
        generator_bias=False,
        **(head or {}),
    )
    return HFModelConfig(architecture, config.integer("vocab_size"), 0.0, config.rate("attention_dropout"))


def write_decoder(
    architecture: ModelSpec, config: dict[str, Any], activation_key: str = "hidden_act"
) -> None:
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
    # Where all layers are alike the older keys suffice, and every version of transformers reads those.
    config.pop("layer_types", None)
    write_activation(config, activation_key, GATED_ACTIVATIONS, stack.mlp_activation_fn)
    write_rope(stack.rope_config, config)


def _read_heads(config: ConfigReader) -> dict[str, Any]:
    """Sizes that follow from the others stay unset, as a recipe would leave them."""
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads = heads
    if config.get("num_key_value_heads") is not None:
        kv_heads = config.divisor("num_key_value_heads", of="num_attention_heads")
    head_dim = config.integer("head_dim", unset=hidden // heads)
    if (head_dim % 2 or not head_dim) and not config.has_rejected("hidden_size", "num_attention_heads"):
        config.reject("head_dim", f"gives heads of {head_dim} channels, which cannot be rotated in pairs")
    return {
        "heads": heads,
        "heads_kv": None if kv_heads == heads else kv_heads,
        "head_dim": None if head_dim * heads in (0, hidden) else head_dim,
    }


def read_attention_biases(config: ConfigReader) -> dict[str, Any]:
    return dict.fromkeys(("add_qkvbias", "add_final_linear_bias"), config.flag("attention_bias"))


def read_windows(config: ConfigReader, slides: Callable[[int], bool]) -> dict[str, Any]:
    """`StackConfig`'s fields for sliding windows. `slides` says which layers do, absent `layer_types`."""
    layers, kinds = config.integer("num_hidden_layers"), config.get("layer_types")
    full = [layer for layer in range(layers) if not slides(layer)]
    if kinds is not None:
        if isinstance(kinds, list) and len(kinds) == layers and all(each in _LAYER_TYPES for each in kinds):
            full = [layer for layer, kind in enumerate(kinds) if kind == "full_attention"]
        else:
            config.reject(
                "layer_types", f"must say {' or '.join(_LAYER_TYPES)} for each of the {layers} layers"
            )
    if len(full) == layers:
        return {}
    return {"sliding_window": config.integer("sliding_window"), "full_attention_layers": full}


def write_windows(stack: StackConfig, config: dict[str, Any]) -> None:
    config["layer_types"] = [_LAYER_TYPES[bool(each)] for each in stack.windows]
    if any(stack.windows):
        config["sliding_window"] = stack.sliding_window


def read_window(config: ConfigReader, *, slides: bool = True) -> int:
    """The sliding window of a family whose layers are all alike, or 0."""
    slides = slides and config.get("sliding_window") is not None
    kinds = [_LAYER_TYPES[slides]] * config.integer("num_hidden_layers")
    if config.get("layer_types") not in (None, kinds):
        config.reject(
            "layer_types", f"must be {kinds[0]} in all layers, as sliding_window says; or remove it"
        )
    return config.integer("sliding_window") if slides else 0


def refuse_window(config: ConfigReader) -> None:
    """For a family that has no sliding window."""
    if config.get("layer_types") == ["full_attention"] * config.integer("num_hidden_layers"):
        return
    if 0 < read_window(config) < config.integer("max_position_embeddings"):
        # transformers applies it in its KV cache, but not in a plain forward pass.
        config.reject("sliding_window", "has no clear meaning in a model of this family; remove it")


def _from_hf(config: ConfigReader) -> HFModelConfig:
    config.divisor("num_attention_heads", of="hidden_size")
    refuse_window(config)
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
