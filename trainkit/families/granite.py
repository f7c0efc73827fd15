"""Granite: Llama with constant scales on its embeddings, scores, branches and logits."""

from dataclasses import replace
from typing import Any

from trainkit.families import llama
from trainkit.families.base import (
    ConfigReader,
    Family,
    HFModelConfig,
)
from trainkit.specs.model import ModelSpec

SCALE_KEYS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")

DEFAULTS: dict[str, Any] = llama.DEFAULTS | dict.fromkeys(SCALE_KEYS, 1.0) | {"eos_token_id": 2}
TINY_SCALES = dict(zip(SCALE_KEYS, (3.0, 0.4, 0.6, 1.7), strict=True))
GGUF = replace(
    llama.GGUF,
    name="granite",
    options=(*llama.GGUF.options, "embedding_scale", "attention_scale", "residual_scale", "logit_scale"),
)


def read_scales(config: ConfigReader) -> dict[str, Any]:
    """Arguments of `llama.read_decoder`."""
    return {
        "head": {"logit_scale": 1 / config.positive("logits_scaling")},
        "embedding_scale": config.positive("embedding_multiplier"),
        "attention_scale": config.positive("attention_multiplier"),
        "residual_scale": config.positive("residual_multiplier"),
    }


def write_scales(architecture: ModelSpec, config: dict[str, Any]) -> None:
    stack = architecture.decoder
    config.update(
        embedding_multiplier=architecture.embedding_scale("decoder"),
        attention_multiplier=stack.attention_scale or stack.head_width**-0.5,
        residual_multiplier=stack.residual_scale,
        logits_scaling=float(f"{1 / architecture.logit_scale:.15g}"),
    )


def _from_hf(config: ConfigReader) -> HFModelConfig:
    llama.refuse_window(config)
    biases = llama.read_attention_biases(config)
    return llama.read_decoder(config, add_ffnbias=config.flag("mlp_bias"), **biases, **read_scales(config))


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    llama.LLAMA.to_hf(architecture, config)
    write_scales(architecture, config)


GRANITE = Family(
    model_type="granite",
    model_class="GraniteForCausalLM",
    defaults=DEFAULTS,
    from_hf=_from_hf,
    to_hf=_to_hf,
    weights=llama.WEIGHTS,
    block_weights=llama.BLOCK_WEIGHTS,
    tiny=llama.TINY | TINY_SCALES | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    gguf=GGUF,
)
