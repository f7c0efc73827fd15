"""SmolLM3: Llama with no RoPE in some layers."""

from typing import Any

from trainkit.families import llama
from trainkit.families.base import (
    ConfigReader,
    Family,
    GGUFArchitecture,
    HFModelConfig,
)
from trainkit.specs.model import ModelSpec

_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "default_theta": 2e6,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
    "eos_token_id": 128001,
    "pad_token_id": 128004,
}


def _from_hf(config: ConfigReader) -> HFModelConfig:
    nope = _read_nope_layers(config)
    enabled = config.flag("use_sliding_window") and config.get("sliding_window") is not None
    windows = llama.read_windows(config, lambda layer: enabled and layer in nope)
    if windows and not enabled:
        config.reject("use_sliding_window", "disagrees with layer_types; change one of them")
    biases = llama.read_attention_biases(config)
    return llama.read_decoder(
        config, nope_layers=nope, add_ffnbias=config.flag("mlp_bias"), **windows, **biases
    )


def _read_nope_layers(config: ConfigReader) -> list[int]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that does rotate."""
    layers, rotates = config.integer("num_hidden_layers"), config.get("no_rope_layers")
    if rotates is None:
        interval = config.integer("no_rope_layer_interval")
        return list(range(interval - 1, layers, interval))
    if isinstance(rotates, list) and len(rotates) >= layers and all(each in (0, 1) for each in rotates):
        return [layer for layer in range(layers) if not rotates[layer]]
    config.reject("no_rope_layers", f"must have a 0 or a 1 for each of the {layers} layers")
    return []


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    stack = architecture.decoder
    llama.LLAMA.to_hf(architecture, config)
    llama.write_windows(stack, config)
    config["use_sliding_window"] = any(stack.windows)
    config["no_rope_layers"] = [int(layer not in stack.nope_layers) for layer in range(stack.layers)]


SMOLLM3 = Family(
    model_type="smollm3",
    model_class="SmolLM3ForCausalLM",
    defaults=_DEFAULTS,
    from_hf=_from_hf,
    to_hf=_to_hf,
    weights=llama.WEIGHTS,
    block_weights=llama.BLOCK_WEIGHTS,
    tiny=llama.TINY
    | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5, "pad_token_id": None},
    gguf=GGUFArchitecture("smollm3", options=("head_dim",), interleaved_rope=True, nope_period=4),
)
