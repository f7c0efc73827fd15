"""Mistral: Llama with a sliding window, and no biases."""

from typing import Any

from trainkit.families import llama
from trainkit.families.base import ConfigReader, Family, HFModelConfig
from trainkit.specs.model import ModelSpec

_DEFAULTS = llama.DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "eos_token_id": 2,
}


def _from_hf(config: ConfigReader) -> HFModelConfig:
    # transformers takes a config with `layer_types` for a Ministral's, and goes by them.
    is_full = config.get("layer_types") == ["full_attention"] * config.integer("num_hidden_layers")
    return llama.read_decoder(config, sliding_window=llama.read_window(config, slides=not is_full))


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    llama.write_decoder(architecture, config)
    config["sliding_window"] = max(architecture.decoder.windows) or None


MISTRAL = Family(
    model_type="mistral",
    model_class="MistralForCausalLM",
    defaults=_DEFAULTS,
    from_hf=_from_hf,
    to_hf=_to_hf,
    weights=llama.WEIGHTS,
    block_weights=llama.BLOCK_WEIGHTS,
    tiny=llama.TINY,
    gguf=llama.GGUF,
)
