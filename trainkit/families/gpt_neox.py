"""GPT-NeoX and Pythia: parallel residuals, partial rotary, and projections that are fused by head."""

from dataclasses import replace
from typing import Any

from trainkit.families import gpt2, llama
from trainkit.families.base import (
    PLAIN_ACTIVATIONS,
    QKV,
    ConfigReader,
    Family,
    HFModelConfig,
    write_activation,
)
from trainkit.families.rope import (
    RopeKeys,
    read_rope,
    rotated_share,
    write_rope,
)
from trainkit.specs.model import ModelSpec

_ROPE_KEYS = RopeKeys(theta="rotary_emb_base", partial="rotary_pct")
_WEIGHTS = {
    "gpt_neox.embed_in": "decoder.embeddings",
    "gpt_neox.layers": "decoder.layers",
    "gpt_neox.final_layer_norm": "decoder.final_norm",
}


def _from_hf(config: ConfigReader) -> HFModelConfig:
    llama.refuse_window(config)
    heads = config.divisor("num_attention_heads", of="hidden_size")
    config.check_equal("num_key_value_heads", heads, "grouped heads in this family")
    config.check_equal(
        "head_dim", config.integer("hidden_size") // heads, "another head width in this family"
    )
    config.get("classifier_dropout")  # Of a head that a language model lacks.
    parsed = llama.read_decoder(
        config,
        layer_norm="standard",
        norm_eps=config.positive("layer_norm_eps"),
        mlp_activation_fn=config.choice("hidden_act", PLAIN_ACTIVATIONS),
        parallel_residual=config.flag("use_parallel_residual"),
        rope_config=read_rope(config, _ROPE_KEYS),
        add_ffnbias=True,
        **llama.read_attention_biases(config),
    )
    return replace(parsed, dropout=config.rate("hidden_dropout"))


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    stack = architecture.decoder
    config.update(
        num_hidden_layers=stack.layers,
        hidden_size=stack.hidden_size,
        intermediate_size=stack.transformer_ff,
        num_attention_heads=stack.heads,
        layer_norm_eps=stack.norm_eps,
        max_position_embeddings=architecture.n_positions,
        use_parallel_residual=stack.parallel_residual,
        attention_bias=stack.add_qkvbias,
        rotary_pct=rotated_share(stack),
    )
    write_activation(config, "hidden_act", PLAIN_ACTIVATIONS, stack.mlp_activation_fn)
    write_rope(stack.rope_config, config)
    config["rotary_emb_base"] = config.pop("rope_theta")
    config.pop("partial_rotary_factor", None)


GPT_NEOX = Family(
    model_type="gpt_neox",
    model_class="GPTNeoXForCausalLM",
    defaults={
        "vocab_size": 50432,
        "hidden_size": 6144,
        "intermediate_size": 24576,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "max_position_embeddings": 2048,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "use_parallel_residual": True,
        "attention_bias": True,
        "rotary_pct": 0.25,
        "eos_token_id": 2,
    },
    from_hf=_from_hf,
    to_hf=_to_hf,
    weights=_WEIGHTS | {"embed_out": "generator"},
    memory_weights=_WEIGHTS | {"lm_head": "generator"},
    block_weights={
        "input_layernorm": "self_attn_norm",
        "attention.query_key_value": QKV,
        "attention.dense": "self_attn.final_linear",
        "post_attention_layernorm": "mlp_norm",
        "mlp.dense_h_to_4h": "mlp.gate_up_proj",
        "mlp.dense_4h_to_h": "mlp.down_proj",
    },
    fuses_by_head=True,
    tiny={key: value for key, value in llama.TINY.items() if key != "num_key_value_heads"}
    | {"rotary_pct": 0.5, "rotary_emb_base": 500},
    gguf=replace(gpt2.GGUF, name="gptneox", options=("parallel_residual", "rotary_dim"), needs_head=True),
)
