"""A model's shape as GGUF metadata, and the check that llama.cpp computes this very model from it."""

import logging
from typing import Any

import torch
from torch import Tensor

from trainkit.errors import UserError
from trainkit.families.base import GGUFArchitecture
from trainkit.families.registry import effective_settings
from trainkit.kernels.positions import rope_frequencies
from trainkit.specs.model import ModelSpec, StackConfig
from trainkit.specs.rope import RopeConfig

logger = logging.getLogger(__name__)

# What every architecture takes from the file. The scale of the scores can always go into the queries.
_SHAPE = {"layers", "hidden_size", "heads", "heads_kv", "transformer_ff", "norm_eps", "attention_scale"}
_SHAPE |= {"n_positions", "share_decoder_embeddings", "rotary_theta", "original_max_position_embeddings"}
_SCALING = {"scaling_factor", "low_freq_factor", "high_freq_factor", "short_factor", "long_factor"}
_LLAMA = {
    "layer_norm": "rms",
    "mlp_activation_fn": "gated-silu",
    "position_encoding_type": "Rotary",
    "generator_bias": False,
    "rotary_interleave": False,
}
# `effective_settings` picks from `RopeConfig`, so any field that is not named here is compared as it stands.
_KNOWN_ROPE = {*_SHAPE, *_SCALING, "scaling_type", "rotary_theta_local", "rotary_interleave", "rotary_dim"}
_KNOWN_ROPE |= {"beta_fast", "beta_slow", "attention_factor", "query_scaling_beta"}


def check_expressible(architecture: ModelSpec, target: GGUFArchitecture) -> None:
    """Refuses a model that llama.cpp would compute differently."""
    ours, theirs = (
        effective_settings(each) | each.decoder.rope_config.model_dump(exclude=_KNOWN_ROPE)
        for each in (architecture.without_heads, _as_run(architecture, target))
    )
    if listed := "".join(
        f"\n  model.{key} is {value}, and would have to be {theirs[key]}"
        for key, value in ours.items()
        if theirs.get(key, value) != value
    ):
        raise UserError(f"llama.cpp's {target.name} cannot express this model:{listed}\nChoose --format hf")


def _as_run(architecture: ModelSpec, target: GGUFArchitecture) -> ModelSpec:
    """The model that llama.cpp makes of the file.

    It is built up from the defaults, so a setting that nothing here knows differs, and is refused.
    """
    stack, rope = architecture.decoder, architecture.decoder.rope_config
    stated = {*_SHAPE, *target.options}
    if rope.scaling_type in target.rope_scalings:
        stated |= {"scaling_type", *_SCALING}
    if target.interleaved_rope:
        stated.add("rotary_interleave")
    given = dict(architecture) | dict(stack) | dict(rope)
    values: dict[str, Any] = _LLAMA | {key: given[key] for key in stated} | dict(target.fixed)
    values |= {key: values.get(key) or default for key, default in target.required.items()}
    if target.scales_embeddings:
        values["embedding_scale"] = stack.hidden_size**0.5
    if target.nope_period:
        values["nope_layers"] = _last_of_each(target.nope_period, stack)
    if target.plain_local_rope:
        values["rotary_theta_local"] = values.get("rotary_theta_local") or rope.rotary_theta
    # An architecture with no windows gets a context that fits in one.
    full = _last_of_each(_window_period(stack), stack) if target.slides else stack.full_attention_layers
    values |= {"sliding_window": stack.sliding_window, "full_attention_layers": full}
    if (stack.mlp_activation_fn, values["mlp_activation_fn"]) == ("gelu", "gelu-tanh"):
        logger.warning("llama.cpp has only the tanh approximation of GELU, so its logits differ slightly")
        values["mlp_activation_fn"] = "gelu"
    for name, section in (("rope_config", RopeConfig), ("decoder", StackConfig), ("model", ModelSpec)):
        values[name] = section.model_construct(
            **{key: values[key] for key in section.model_fields if key in values}
        )
    return values["model"]


def _window_period(stack: StackConfig) -> int:
    """llama.cpp aborts unless some layer has no window."""
    return min([*stack.windows, 0].index(0) + 1, stack.layers)


def _last_of_each(period: int, stack: StackConfig) -> list[int]:
    return list(range(period - 1, stack.layers, period))


def query_factor(stack: StackConfig, target: GGUFArchitecture) -> float:
    """What the queries must be multiplied by, for llama.cpp's own scale of the scores to give ours."""
    if "attention_scale" in target.options:
        return 1.0
    is_wide = stack.layers == target.depth_of_27b
    width = stack.hidden_size // stack.heads if is_wide else stack.head_width
    return round((stack.attention_scale or stack.head_width**-0.5) * width**0.5, 12)


def add_shape(writer: Any, architecture: ModelSpec, target: GGUFArchitecture, positions: int) -> None:
    stack, options = architecture.decoder, target.options
    window = max(stack.windows)
    if target.slides and window:
        writer.add_sliding_window(window)
        writer.add_sliding_window_pattern(_window_period(stack))
    elif target.slides and not target.plain_local_rope:
        writer.add_sliding_window(positions)  # Gemma 2 has one even if the file gives none.
    elif 0 < window < positions:
        positions = window
        logger.warning("llama.cpp has no sliding window for this family, so the context is %d tokens", window)
    writer.add_context_length(positions)
    writer.add_block_count(stack.layers)
    writer.add_embedding_length(stack.hidden_size)
    inner_width = (stack.num_experts and stack.moe_transformer_ff) or stack.transformer_ff
    writer.add_feed_forward_length(inner_width)
    writer.add_head_count(stack.heads)
    writer.add_head_count_kv(stack.key_heads)
    writer.add_key_length(stack.head_width)
    writer.add_value_length(stack.head_width)
    add_eps = writer.add_layer_norm_eps if stack.layer_norm == "standard" else writer.add_layer_norm_rms_eps
    add_eps(stack.norm_eps)
    if stack.num_experts:
        writer.add_expert_count(stack.num_experts)
        writer.add_expert_used_count(stack.num_experts_per_tok)
        writer.add_expert_feed_forward_length(inner_width)
    rope = stack.rope_config
    for option, add, value in (
        ("parallel_residual", writer.add_parallel_residual, stack.parallel_residual),
        ("embedding_scale", writer.add_embedding_scale, architecture.embedding_scale("decoder")),
        ("attention_scale", writer.add_attention_scale, stack.attention_scale or stack.head_width**-0.5),
        ("residual_scale", writer.add_residual_scale, stack.residual_scale),
        ("logit_scale", writer.add_logit_scale, 1 / architecture.logit_scale),
        ("attention_softcap", writer.add_attn_logit_softcapping, stack.attention_softcap),
        ("logit_softcap", writer.add_final_logit_softcapping, architecture.logit_softcap),
        ("rotary_theta_local", writer.add_rope_freq_base_swa, rope.local.rotary_theta),
        ("query_scaling_beta", writer.add_attn_temperature_scale, rope.query_scaling_beta),
    ):
        if option in options and value is not None:
            add(value)


def add_rope(writer: Any, gguf: Any, stack: StackConfig) -> dict[str, Tensor]:
    """Writes the RoPE settings. Returns the tensors of frequency divisors that the scaling needs."""
    rope = stack.rope_config
    kind, length = rope.scaling_type, rope.original_max_position_embeddings
    writer.add_rope_freq_base(rope.rotary_theta)
    writer.add_rope_dimension_count(stack.rotary_width)
    if kind in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope.scaling_factor)
    if kind in ("yarn", "longrope") or rope.query_scaling_beta:
        writer.add_rope_scaling_orig_ctx_len(length)
    # llama.cpp applies YaRN's usual amplitude by itself, and multiplies that by this key.
    usual = rope.model_copy(update={"attention_factor": None}).amplitude if kind == "yarn" else 1.0
    if rope.amplitude != usual:
        writer.add_rope_scaling_attn_factors(rope.amplitude / usual)
    if kind == "longrope":
        message = (
            "llama.cpp picks LongRoPE's table by its context size; for texts within %d tokens, pass -c %d"
        )
        logger.warning(message, length, length)
        tables = {"long": rope.long_factor, "short": rope.short_factor}
        return {f"rope_factors_{name}.weight": torch.tensor(each) for name, each in tables.items()}
    if kind == "llama3":
        plain = rope.model_copy(update={"scaling_type": None})
        before, after = (
            rope_frequencies(each, stack.rotary_width, torch.device("cpu")) for each in (plain, rope)
        )
        return {"rope_freqs.weight": before / after}
    return {}
