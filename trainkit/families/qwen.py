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


def _read_windows(config: ConfigReader) -> dict[str, Any]:
    enabled = config.flag("use_sliding_window") and config.get("sliding_window") is not None
    first = config.integer("max_window_layers", minimum=0)
    windows = llama.read_windows(config, lambda layer: enabled and layer >= first)
    if windows and not enabled:
        config.reject("use_sliding_window", "disagrees with layer_types; change one of them")
    return windows


def _qwen2_from_hf(config: ConfigReader) -> HFModelConfig:
    return llama.read_decoder(config, add_qkvbias=True, **_read_windows(config))


def _qwen2_to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    llama.write_decoder(architecture, config)
    stack = architecture.decoder
    config["use_sliding_window"] = any(stack.windows)
    if any(stack.windows):
        config.update(sliding_window=stack.sliding_window, max_window_layers=stack.windows.count(0))
    if any(stack.windows) and not all(stack.windows):
        llama.write_windows(stack, config)


def _qwen3_from_hf(config: ConfigReader) -> HFModelConfig:
    windows, biases = _read_windows(config), llama.read_attention_biases(config)
    return llama.read_decoder(config, query_norm=True, key_norm=True, **windows, **biases)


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
    gguf=GGUFArchitecture("qwen2", options=("add_qkvbias",)),
)
QWEN3 = Family(
    model_type="qwen3",
    model_class="Qwen3ForCausalLM",
    defaults=_DEFAULTS | {"head_dim": 128},
    from_hf=_qwen3_from_hf,
    to_hf=_qwen3_to_hf,
    weights=llama.WEIGHTS,
    block_weights=llama.BLOCK_WEIGHTS | llama.QK_NORMS,
    tiny=llama.TINY | {"head_dim": 32},
    gguf=GGUFArchitecture("qwen3", options=("head_dim",), fixed={"query_norm": True, "key_norm": True}),
)
