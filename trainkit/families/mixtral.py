"""Mixtral: Mistral with a mixture of experts."""

from dataclasses import replace
from typing import Any

from trainkit.families import experts, llama
from trainkit.families.base import (
    ConfigReader,
    Family,
    HFModelConfig,
)
from trainkit.specs.model import ModelSpec

_DEFAULTS = llama.DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "default_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.001,
    "eos_token_id": 2,
}


def _from_hf(config: ConfigReader) -> HFModelConfig:
    parsed = experts.read_decoder(config, sliding_window=llama.read_window(config))
    if jitter := config.non_negative("router_jitter_noise"):
        notice = f"router_jitter_noise ({jitter}) is not carried over: training adds no noise to the router"
        return replace(parsed, notices=(notice,))
    return parsed


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    llama.write_decoder(architecture, config)
    experts.write_experts(architecture.decoder, config, "num_local_experts")
    config["sliding_window"] = max(architecture.decoder.windows) or None


MIXTRAL = Family(
    model_type="mixtral",
    model_class="MixtralForCausalLM",
    defaults=_DEFAULTS,
    from_hf=_from_hf,
    to_hf=_to_hf,
    weights=llama.WEIGHTS,
    block_weights={
        **experts.ATTENTION_WEIGHTS,
        "block_sparse_moe.gate": "mlp.router",
        **experts.numbered("block_sparse_moe.experts", "w1", "w3", "w2"),
    },
    memory_block_weights={
        **experts.ATTENTION_WEIGHTS,
        "mlp.gate": "mlp.router",
        **experts.stacked("mlp.experts"),
    },
    tiny=experts.TINY | {"num_local_experts": 4, "head_dim": 32, "sliding_window": 5},
    gguf=replace(llama.GGUF, options=("head_dim", *experts.GGUF_OPTIONS)),
)
