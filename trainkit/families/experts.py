"""The parts that the families with a mixture of experts share."""

from dataclasses import replace
from typing import Any

from trainkit.families import llama
from trainkit.families.base import (
    ConfigReader,
    HFModelConfig,
)
from trainkit.specs.model import StackConfig

_COUNT_KEYS = ("num_local_experts", "num_experts")
_GATE, _UP, _DOWN = (f"mlp.experts.*.{name}" for name in ("gate_up_proj", "up_proj", "down_proj"))

ATTENTION_WEIGHTS = {hf: native for hf, native in llama.BLOCK_WEIGHTS.items() if not hf.startswith("mlp.")}
GGUF_OPTIONS = ("num_experts", "num_experts_per_tok", "moe_transformer_ff")
TINY = llama.TINY | {"intermediate_size": 32, "num_experts_per_tok": 2}


def numbered(path: str, gate: str, up: str, down: str) -> dict[str, str | tuple[str, ...]]:
    """The `block_weights` of experts that are each a module under `path`."""
    return {f"{path}.*.{gate}": _GATE, f"{path}.*.{up}": _UP, f"{path}.*.{down}": _DOWN}


def stacked(
    path: str, gate_up: str = "gate_up_proj", down: str = "down_proj"
) -> dict[str, str | tuple[str, ...]]:
    """The same of two tensors: [experts, 2 x inner, hidden] and [experts, hidden, inner]."""
    return {f"{path}.{gate_up}": (_GATE, _UP), f"{path}.{down}": _DOWN}


def read_decoder(
    config: ConfigReader, head: dict[str, Any] | None = None, **stack_keys: Any
) -> HFModelConfig:
    """`llama.read_decoder`, with the experts' keys."""
    given = [key for key in _COUNT_KEYS if key in config.given]
    key, *others = given or [key for key in _COUNT_KEYS if config.get(key)]
    count, top_k = config.integer(key), config.integer("num_experts_per_tok")
    if others and config.get(others[0]) != config.get(key):
        config.reject(others[0], f"is another name for {key} ({config.get(key)}); keep one of them")
    if top_k > count and not config.has_rejected(key):
        config.reject("num_experts_per_tok", f"is more than the {count} of {key}")
    parsed = llama.read_decoder(config, head, num_experts=count, num_experts_per_tok=top_k, **stack_keys)
    return replace(parsed, router_aux_loss_coef=config.non_negative("router_aux_loss_coef"))


def write_experts(
    stack: StackConfig, config: dict[str, Any], count_key: str, width_key: str = "intermediate_size"
) -> None:
    """`count_key` is the name that transformers 4 reads. Version 5 reads both."""
    for key in _COUNT_KEYS:
        config.pop(key, None)
    # A dense model must come back as one with experts, so that its mismatch is named by the recipe's key.
    config[count_key] = stack.num_experts or stack.num_experts_per_tok
    config[width_key] = stack.moe_transformer_ff or stack.transformer_ff
    config["num_experts_per_tok"] = stack.num_experts_per_tok
