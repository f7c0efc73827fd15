"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers."""

from typing import Any

from trainkit.families import experts, llama
from trainkit.families.base import (
    ConfigReader,
    Family,
    GGUFArchitecture,
    HFModelConfig,
)
from trainkit.specs.model import ModelSpec

_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "router_aux_loss_coef": 0.001,
}
_BLOCK_WEIGHTS = llama.BLOCK_WEIGHTS | llama.QK_NORMS | {"mlp.gate": "mlp.router"}


def _from_hf(config: ConfigReader) -> HFModelConfig:
    return experts.read_decoder(
        config,
        query_norm=True,
        key_norm=True,
        sliding_window=llama.read_window(config, slides=config.flag("use_sliding_window")),
        moe_transformer_ff=config.integer("moe_intermediate_size"),
        moe_renormalize=config.flag("norm_topk_prob"),
        dense_layers=_read_dense_layers(config),
        **llama.read_attention_biases(config),
    )


def _read_dense_layers(config: ConfigReader) -> list[int]:
    step, listed = config.integer("decoder_sparse_step"), config.get("mlp_only_layers") or []
    if not isinstance(listed, list) or any(type(each) is not int for each in listed):
        config.reject("mlp_only_layers", "must be a list of layers' numbers")
        return []
    return [
        layer for layer in range(config.integer("num_hidden_layers")) if layer in listed or (layer + 1) % step
    ]


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    stack = architecture.decoder
    llama.write_decoder(architecture, config)
    experts.write_experts(stack, config, "num_experts", "moe_intermediate_size")
    config.update(
        attention_bias=stack.add_qkvbias,
        use_sliding_window=any(stack.windows),
        sliding_window=max(stack.windows) or None,
        norm_topk_prob=stack.moe_renormalize,
        decoder_sparse_step=1,
        mlp_only_layers=sorted(set(stack.dense_layers)),
    )


QWEN3_MOE = Family(
    model_type="qwen3_moe",
    model_class="Qwen3MoeForCausalLM",
    defaults=_DEFAULTS,
    from_hf=_from_hf,
    to_hf=_to_hf,
    weights=llama.WEIGHTS,
    block_weights={**_BLOCK_WEIGHTS, **experts.numbered("mlp.experts", "gate_proj", "up_proj", "down_proj")},
    memory_block_weights={**_BLOCK_WEIGHTS, **experts.stacked("mlp.experts")},
    tiny=llama.TINY
    | {
        "head_dim": 32,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "decoder_sparse_step": 2,
    },
    gguf=GGUFArchitecture(
        "qwen3moe", options=("head_dim", *experts.GGUF_OPTIONS), fixed={"query_norm": True, "key_norm": True}
    ),
)
