"""GPT-2. Its matrices are stored transposed, and its query, key and value projections are fused."""

from typing import Any

from trainkit.families.base import (
    PLAIN_ACTIVATIONS,
    QKV,
    ConfigReader,
    Family,
    GGUFArchitecture,
    HFModelConfig,
    write_activation,
)
from trainkit.specs.model import ModelSpec, StackConfig

GGUF = GGUFArchitecture(
    "gpt2",
    options=("position_encoding_type",),
    fixed={"layer_norm": "standard", "mlp_activation_fn": "gelu-tanh"}
    | dict.fromkeys(("add_qkvbias", "add_final_linear_bias", "add_ffnbias"), True),
    block_tensors=dict.fromkeys(QKV, "attn_qkv") | {"mlp.gate_up_proj": "ffn_up"},
)


def _from_hf(config: ConfigReader) -> HFModelConfig:
    config.check_equal("scale_attn_weights", True, "unscaled attention")
    config.check_equal("scale_attn_by_inverse_layer_idx", False, "attention scaled by its layer's number")
    architecture = ModelSpec(
        decoder=_read_stack(config),
        position_encoding_type="Learned",
        n_positions=config.integer("n_positions"),
        share_decoder_embeddings=config.flag("tie_word_embeddings"),
        generator_bias=False,
    )
    config.get("summary_first_dropout")  # Of a classification head, which a language model lacks.
    dropout, on_embeddings = config.rate("resid_pdrop"), config.rate("embd_pdrop")
    return HFModelConfig(
        architecture,
        config.integer("vocab_size"),
        dropout,
        config.rate("attn_pdrop"),
        embedding_dropout=None if on_embeddings == dropout else on_embeddings,
    )


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    stack = architecture.decoder
    config.update(
        n_layer=stack.layers,
        n_embd=stack.hidden_size,
        n_head=stack.heads,
        n_inner=stack.transformer_ff,
        layer_norm_epsilon=stack.norm_eps,
        n_positions=architecture.n_positions,
    )
    write_activation(config, "activation_function", PLAIN_ACTIVATIONS, stack.mlp_activation_fn)


def _read_stack(config: ConfigReader) -> StackConfig:
    width = config.integer("n_embd")
    return StackConfig(
        layers=config.integer("n_layer"),
        hidden_size=width,
        heads=config.divisor("n_head", of="n_embd"),
        transformer_ff=config.integer("n_inner", unset=4 * width),
        norm_eps=config.positive("layer_norm_epsilon"),
        mlp_activation_fn=config.choice("activation_function", PLAIN_ACTIVATIONS),
        add_qkvbias=True,
        add_final_linear_bias=True,
        add_ffnbias=True,
    )


GPT2 = Family(
    model_type="gpt2",
    model_class="GPT2LMHeadModel",
    defaults={
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "resid_pdrop": 0.1,
        "embd_pdrop": 0.1,
        "attn_pdrop": 0.1,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
        "eos_token_id": 50256,
    },
    key_aliases={
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    from_hf=_from_hf,
    to_hf=_to_hf,
    weights={
        "transformer.wte": "decoder.embeddings",
        "transformer.wpe": "decoder.position_embeddings",
        "transformer.h": "decoder.layers",
        "transformer.ln_f": "decoder.final_norm",
        "lm_head": "generator",
    },
    block_weights={
        "ln_1": "self_attn_norm",
        "attn.c_attn": QKV,
        "attn.c_proj": "self_attn.final_linear",
        "ln_2": "mlp_norm",
        "mlp.c_fc": "mlp.gate_up_proj",
        "mlp.c_proj": "mlp.down_proj",
    },
    transposed=True,
    tiny={"n_layer": 2, "n_embd": 64, "n_inner": 128, "n_head": 4, "n_positions": 256},
    gguf=GGUF,
)
