"""GraniteMoE: Granite's scales and Mixtral's routing. Its experts are stacked on disk too."""

from dataclasses import replace
from typing import Any

from trainkit.families import experts, granite, llama
from trainkit.families.base import (
    ConfigReader,
    Family,
    HFModelConfig,
)
from trainkit.specs.model import ModelSpec

_DEFAULTS = granite.DEFAULTS | {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "router_aux_loss_coef": 0.001,
}


def _from_hf(config: ConfigReader) -> HFModelConfig:
    llama.refuse_window(config)
    return experts.read_decoder(config, **llama.read_attention_biases(config), **granite.read_scales(config))


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    llama.write_decoder(architecture, config)
    experts.write_experts(architecture.decoder, config, "num_local_experts")
    granite.write_scales(architecture, config)
    config["attention_bias"] = architecture.decoder.add_qkvbias


GRANITEMOE = Family(
    model_type="granitemoe",
    model_class="GraniteMoeForCausalLM",
    defaults=_DEFAULTS,
    from_hf=_from_hf,
    to_hf=_to_hf,
    weights=llama.WEIGHTS,
    block_weights={
        **experts.ATTENTION_WEIGHTS,
        "block_sparse_moe.router.layer": "mlp.router",
        **experts.stacked("block_sparse_moe", "input_linear", "output_linear"),
    },
    memory_block_weights={
        **experts.ATTENTION_WEIGHTS,
        "block_sparse_moe.router": "mlp.router",
        **experts.stacked("block_sparse_moe.experts"),
    },
    tiny=experts.TINY | granite.TINY_SCALES | {"num_local_experts": 4, "tie_word_embeddings": True},
    gguf=replace(granite.GGUF, name="granitemoe", options=(*granite.GGUF.options, *experts.GGUF_OPTIONS)),
)
