"""OLMoE: pre-norm blocks with a mixture of experts, and QK norms that span all heads."""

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
    "vocab_size": 50304,
    "hidden_size": 2048,
    "intermediate_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "router_aux_loss_coef": 0.01,
    "eos_token_id": 50279,
}
_BLOCK_WEIGHTS = experts.ATTENTION_WEIGHTS | llama.QK_NORMS | {"mlp.gate": "mlp.router"}


def _from_hf(config: ConfigReader) -> HFModelConfig:
    llama.refuse_window(config)
    parsed = experts.read_decoder(
        config,
        query_norm=True,
        key_norm=True,
        qk_norm_across_heads=True,
        clip_qkv=config.positive_or_none("clip_qkv"),
        moe_renormalize=config.flag("norm_topk_prob"),
        **llama.read_attention_biases(config),
    )
    if parsed.architecture.decoder.head_dim:
        config.reject("head_dim", "must be hidden_size / num_attention_heads in this family")
    return parsed


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    stack = architecture.decoder
    llama.write_decoder(architecture, config)
    experts.write_experts(stack, config, "num_experts")
    config.update(
        attention_bias=stack.add_qkvbias, clip_qkv=stack.clip_qkv, norm_topk_prob=stack.moe_renormalize
    )


OLMOE = Family(
    model_type="olmoe",
    model_class="OlmoeForCausalLM",
    defaults=_DEFAULTS,
    from_hf=_from_hf,
    to_hf=_to_hf,
    weights=llama.WEIGHTS,
    block_weights={**_BLOCK_WEIGHTS, **experts.numbered("mlp.experts", "gate_proj", "up_proj", "down_proj")},
    memory_block_weights={**_BLOCK_WEIGHTS, **experts.stacked("mlp.experts")},
    tiny=experts.TINY | {"num_experts": 4, "clip_qkv": 1.5, "pad_token_id": None},
    gguf=GGUFArchitecture(
        "olmoe",
        options=experts.GGUF_OPTIONS,
        fixed={"heads_kv": None, "moe_renormalize": False}
        | dict.fromkeys(("query_norm", "key_norm", "qk_norm_across_heads"), True),
        needs_head=True,
    ),
)
