"""Qwen2, which is Llama with QKV biases, and Qwen3, which normalizes queries and keys instead."""

from typing import Any

from trainkit.families import llama
from trainkit.families.base import ConfigReader, Family, GGUFArchitecture, HFModelConfig
from trainkit.specs.model import ModelSpec

_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_QK_NORMS = {"self_attn.q_norm": "self_attn.query_norm", "self_attn.k_norm": "self_attn.key_norm"}


def _read_window(config: ConfigReader) -> int:
    enabled = config.flag("use_sliding_window") and config.get("sliding_window") is not None
    first, layers = config.integer("max_window_layers", minimum=0), config.integer("num_hidden_layers")
    if enabled and config.get("layer_types") is None and 0 < first < layers:
        config.reject("max_window_layers", "gives some layers a window; trainkit does not implement a mix")
    window = llama.read_window(config, slides=enabled and first == 0)
    if window and not enabled:
        config.reject("use_sliding_window", "disagrees with layer_types; change one of them")
    return window


def _qwen2_from_hf(config: ConfigReader) -> HFModelConfig:
    return llama.read_decoder(config, add_qkvbias=True, sliding_window=_read_window(config))


def _qwen2_to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    llama.write_decoder(architecture, config)
    window = architecture.decoder.sliding_window
    config["use_sliding_window"] = bool(window)
    if window:
        config.update(sliding_window=window, max_window_layers=0)


def _qwen3_from_hf(config: ConfigReader) -> HFModelConfig:
    window, biases = _read_window(config), llama.read_attention_biases(config)
    return llama.read_decoder(config, sliding_window=window, query_norm=True, key_norm=True, **biases)


def _qwen3_to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    _qwen2_to_hf(architecture, config)
    config["attention_bias"] = architecture.decoder.add_qkvbias


QWEN2 = Family(
    model_type="qwen2",
    model_class="Qwen2ForCausalLM",
    defaults=_DEFAULTS,
    from_hf=_qwen2_from_hf,
    to_hf=_qwen2_to_hf,
    weights=llama.WEIGHTS,
    block_weights=llama.BLOCK_WEIGHTS,
    tiny=llama.TINY,
    gguf=GGUFArchitecture("qwen2"),
)
QWEN3 = Family(
    model_type="qwen3",
    model_class="Qwen3ForCausalLM",
    defaults=_DEFAULTS | {"head_dim": 128},
    from_hf=_qwen3_from_hf,
    to_hf=_qwen3_to_hf,
    weights=llama.WEIGHTS,
    block_weights=llama.BLOCK_WEIGHTS | _QK_NORMS,
    tiny=llama.TINY | {"head_dim": 32},
    gguf=GGUFArchitecture("qwen3"),
)
