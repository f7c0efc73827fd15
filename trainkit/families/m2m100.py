"""M2M100, and NLLB, which has the same `model_type`."""

from collections.abc import Iterator
from typing import Any

from trainkit.families.base import PLAIN_ACTIVATIONS, ConfigReader, Family, HFModelConfig, write_activation
from trainkit.specs.model import ModelSpec, StackConfig

_ATTENTION = {
    "q_proj": "linear_query",
    "k_proj": "linear_keys",
    "v_proj": "linear_values",
    "out_proj": "final_linear",
}


def _from_hf(config: ConfigReader) -> HFModelConfig:
    config.check_equal("scale_embedding", True, "unscaled embeddings")
    check_even_width(config)
    # This family counts positions from just after the id of its padding.
    shift = config.integer("pad_token_id", minimum=0) + 1
    model = {"position_encoding_type": "SinusoidalConcat", "position_shift": shift, "generator_bias": False}
    return read_encoder_decoder(config, model)


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    write_stacks(architecture, config)
    config["pad_token_id"] = max(architecture.position_shift - 1, 0)


def check_even_width(config: ConfigReader) -> None:
    if config.integer("d_model") % 2 and "d_model" not in config.problems:
        config.reject("d_model", "must be even for sinusoidal positions")


def read_encoder_decoder(config: ConfigReader, model: dict[str, Any], **stack: Any) -> HFModelConfig:
    """Reads the keys that BART's relatives share. `model` and `stack` are a family's own fields."""
    architecture = ModelSpec(
        encoder=_read_stack(config, "encoder", stack),
        decoder=_read_stack(config, "decoder", stack),
        n_positions=config.integer("max_position_embeddings"),
        share_embeddings=True,
        share_decoder_embeddings=config.flag("tie_word_embeddings"),
        **model,
    )
    rates = config.rate("dropout"), config.rate("attention_dropout")
    vocabulary_size, notices = config.integer("vocab_size"), tuple(_notices(config))
    return HFModelConfig(architecture, vocabulary_size, *rates, notices, config.rate("activation_dropout"))


def write_stacks(architecture: ModelSpec, config: dict[str, Any]) -> None:
    for name, stack in architecture.stacks.items():
        config[f"{name}_layers"] = stack.layers
        config[f"{name}_attention_heads"] = stack.heads
        config[f"{name}_ffn_dim"] = stack.transformer_ff
    decoder = architecture.decoder
    config.update(
        is_encoder_decoder=True, d_model=decoder.hidden_size, max_position_embeddings=architecture.n_positions
    )
    write_activation(config, "activation_function", PLAIN_ACTIVATIONS, decoder.mlp_activation_fn)


def _read_stack(config: ConfigReader, name: str, fields: dict[str, Any]) -> StackConfig:
    return StackConfig(
        layers=config.integer(f"{name}_layers"),
        hidden_size=config.integer("d_model"),
        heads=config.divisor(f"{name}_attention_heads", of="d_model"),
        transformer_ff=config.integer(f"{name}_ffn_dim"),
        mlp_activation_fn=config.choice("activation_function", PLAIN_ACTIVATIONS),
        add_qkvbias=True,
        add_final_linear_bias=True,
        add_ffnbias=True,
        **fields,
    )


def _notices(config: ConfigReader) -> Iterator[str]:
    for key in ("encoder_layerdrop", "decoder_layerdrop"):
        if rate := config.rate(key):
            yield f"{key} ({rate}) is not carried over: training skips no layers"


M2M100 = Family(
    model_type="m2m_100",
    model_class="M2M100ForConditionalGeneration",
    defaults={
        "vocab_size": 128112,
        "max_position_embeddings": 1024,
        "d_model": 1024,
        "encoder_layers": 12,
        "encoder_ffn_dim": 4096,
        "encoder_attention_heads": 16,
        "encoder_layerdrop": 0.05,
        "decoder_layers": 12,
        "decoder_ffn_dim": 4096,
        "decoder_attention_heads": 16,
        "decoder_layerdrop": 0.05,
        "activation_function": "relu",
        "dropout": 0.1,
        "attention_dropout": 0.1,
        "is_encoder_decoder": True,
        "tie_word_embeddings": True,
        "pad_token_id": 1,
        "eos_token_id": 2,
        "decoder_start_token_id": 2,
    },
    key_aliases={
        "hidden_size": "d_model",
        "num_attention_heads": "encoder_attention_heads",
        "num_hidden_layers": "encoder_layers",
    },
    from_hf=_from_hf,
    to_hf=_to_hf,
    weights={
        "model.shared": "encoder.embeddings",
        "model.encoder.embed_tokens": "encoder.embeddings",
        "model.encoder.layers": "encoder.layers",
        "model.encoder.layer_norm": "encoder.final_norm",
        "model.decoder.embed_tokens": "decoder.embeddings",
        "model.decoder.layers": "decoder.layers",
        "model.decoder.layer_norm": "decoder.final_norm",
        "lm_head": "generator",
    },
    block_weights={
        "self_attn_layer_norm": "self_attn_norm",
        **{f"self_attn.{hf}": f"self_attn.{native}" for hf, native in _ATTENTION.items()},
        "encoder_attn_layer_norm": "context_attn_norm",
        **{f"encoder_attn.{hf}": f"context_attn.{native}" for hf, native in _ATTENTION.items()},
        "final_layer_norm": "mlp_norm",
        "fc1": "mlp.gate_up_proj",
        "fc2": "mlp.down_proj",
    },
    tiny={
        "d_model": 64,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "encoder_ffn_dim": 128,
        "decoder_ffn_dim": 128,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 4,
        "max_position_embeddings": 256,
        "bos_token_id": 0,
    },
)
