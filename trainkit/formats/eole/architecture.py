"""Translates the `model` of eole's config.json into a `ModelSpec`.

That file holds only the keys that were set, so this module repeats eole's defaults, and its rules for which
keys the encoder and decoder inherit from the model.
"""

from collections.abc import Collection, Mapping
from typing import Any, get_args

from trainkit.families.base import ConfigReader
from trainkit.specs.model import Activation, ModelSpec, PositionEncoding, StackConfig
from trainkit.specs.rope import RopeConfig

_STACK_DEFAULTS = {
    "layers": 2,
    "hidden_size": 512,
    "heads": 8,
    "heads_kv": None,
    "head_dim": None,
    "transformer_ff": 2048,
    "layer_norm": "standard",
    "norm_eps": 1e-5,
    "mlp_activation_fn": "relu",
    "add_qkvbias": False,
    "add_key_bias": None,
    "add_final_linear_bias": False,
    "add_ffnbias": False,
    "query_norm": False,
    "key_norm": False,
    "sliding_window": 0,
    "attn_scaling": None,
    "rope_config": None,
    "max_position_embeddings": 8192,
}
_EMBEDDING_DEFAULTS = {
    "position_encoding_type": "SinusoidalInterleaved",
    "n_positions": None,
    "position_shift": 0,
}
_MODEL_DEFAULTS = {
    "architecture": "custom",
    "share_embeddings": False,
    "share_decoder_embeddings": False,
    "generator_bias": True,
    "add_estimator": False,
}
_ROPE_DEFAULTS = {
    "rotary_theta": 10000,
    "rotary_interleave": True,
    "rotary_dim": 0,
    "scaling_type": None,
    "scaling_factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}

# Each key's neutral value, and the unsupported feature that any other value asks for.
_UNSUPPORTED: dict[str, tuple[Any, str]] = {
    "relative_positions_buckets": (0, "relative position biases"),
    "ffn_layernorm": (False, "norms around the feed-forward layer"),
    "parallel_residual": (False, "attention and feed-forward layers side by side"),
    "value_norm": (False, "normalised values"),
    "qk_norm_post_rope": (False, "queries and keys that are normalised after their rotation"),
    "q_gating": (False, "gated attention"),
    "num_experts": (0, "a mixture of experts"),
    "encoder_layer_style": ("standard", "post-norm blocks"),
    "final_encoder_layer_norm": (True, "an encoder with no final norm"),
    "LM_type": ("causal", "a prefix language model"),
    "layer_types": (None, "layers that differ from each other"),
    "global_head_dim": (None, "layers that differ from each other"),
    "num_mtp_heads": (0, "heads for multi-token prediction"),
    "generator_function": ("softmax", "sparsemax outputs"),
    "embedding_type": ("standard", "RoBERTa's embeddings"),
    "normalize": (False, "scaled embeddings without sinusoids"),
    "xdrope_section": (None, "rotary positions on several axes"),
    "multidimensional_rope": (False, "rotary positions on several axes"),
    "interleave_local": (0, "local and global layers"),
    "tmax_index": (0, "rotary positions that do not start at 0"),
    "rotary_dim_global": (0, "local and global layers"),
    "partial_rotary_factor": (0, "channels that rotate by a factor"),
}
# These matter only with an unsupported feature, only in training, or in a way that the shapes show.
_IGNORED = """encoder decoder embeddings encoder_type decoder_type word_vec_size src_word_vec_size
    tgt_word_vec_size position_encoding freeze_word_vecs_enc freeze_word_vecs_dec embedding_layer_norm
    token_type_vocab_size shared_layer_norm moe_transformer_ff num_shared_experts shared_expert_gate
    first_k_dense_replace num_experts_per_tok moe_softmax_after moe_renormalize interpolate_mode coverage_attn
    with_cross_attn lambda_coverage global_attention global_attention_function aan_useffn alignment_layer
    alignment_heads full_context_alignment lambda_align global_heads_kv linear_conv_kernel_dim
    linear_key_head_dim linear_value_head_dim linear_num_key_heads linear_num_value_heads mtp_lambda
    mtp_emb_norm input_feed adapter_bias projector_activation_fn spatial_merge_size estimator_type left_pad
    huggingface_model eole_version alpha rotary_theta_local"""
_KNOWN = {*_STACK_DEFAULTS, *_EMBEDDING_DEFAULTS, *_MODEL_DEFAULTS, *_ROPE_DEFAULTS, *_IGNORED.split()}

_NORMS = {"standard": "standard", "standardFP32": "standard", "rms": "rms"}
_SINUSOID_POSITIONS = 5000
"""The number of positions that eole precomputes."""


def read_architecture(config: ConfigReader, tensors: Collection[str]) -> tuple[ModelSpec, int] | None:
    """The spec and the longest sequence that eole allows it, or None if `config` has problems.

    `tensors` are the names of the stored weights.
    """
    model = config.section("model", _MODEL_DEFAULTS)
    stack_names = _stack_names(model)
    if not stack_names:
        return None
    _check_features(model)
    embeddings = model.section("embeddings", _inherited(model, _EMBEDDING_DEFAULTS))
    _check_features(embeddings)
    encoding = embeddings.choice("position_encoding_type", _choices(PositionEncoding))
    parts = {name: _stack_settings(model, name, tensors) for name in stack_names}
    stacks = {name: _read_stack(part, name, rotates=encoding == "Rotary") for name, part in parts.items()}
    # eole shifts learned positions alone, by leaving the first rows of their embedding unused.
    learned = embeddings.integer("n_positions") - skipped_positions(config) if encoding == "Learned" else None
    if learned is not None and learned < 1:
        embeddings.reject("position_shift", "leaves none of n_positions")
    longest = (
        parts["decoder"].integer("max_position_embeddings") if encoding == "Rotary" else _SINUSOID_POSITIONS
    )
    flags = {key: model.flag(key) for key in _MODEL_DEFAULTS if key != "architecture"}
    if flags["add_estimator"]:
        model.check_equal("estimator_type", "average", "an estimator that reads a single token")
    if config.problems:
        return None
    architecture = ModelSpec.model_validate(
        {**stacks, **flags, "position_encoding_type": encoding, "n_positions": learned}
    )
    return architecture, learned or longest


def skipped_positions(config: ConfigReader) -> int:
    return config.section("model", {}).section("embeddings", {}).integer("position_shift", 0, minimum=0)


def _stack_names(model: ConfigReader) -> list[str]:
    """The model's stacks, or none if it is no transformer."""
    kind = model.get("architecture")
    if kind not in ("transformer", "transformer_lm", "custom"):
        model.reject("architecture", "is not implemented; trainkit has transformer and transformer_lm")
        return []
    translates = kind == "transformer" or (kind == "custom" and model.get("encoder"))
    names = ["encoder", "decoder"] if translates else ["decoder"]
    for name in names if kind == "custom" else ():
        if (part := model.section(name, {})).get(f"{name}_type") != "transformer":
            part.reject(f"{name}_type", "is not implemented; trainkit has transformer")
            return []
    return names


def _inherited(model: ConfigReader, defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {key: model.given.get(key, default) for key, default in defaults.items()}


def _stack_settings(model: ConfigReader, name: str, tensors: Collection[str]) -> ConfigReader:
    given, defaults = model.section(name, {}).given, _inherited(model, _STACK_DEFAULTS)
    # `add_qkvbias` implies this bias in some of eole's layers and not in others, and its config does not say.
    if given.get("add_qkvbias", defaults["add_qkvbias"]):
        defaults["add_final_linear_bias"] = (
            f"{name}.transformer_layers.0.self_attn.final_linear.bias" in tensors
        )
    # eole fills in a stack's defaults first, and those are then no longer inherited from the model.
    if given.get("position_encoding_type") == "Rotary":
        defaults["rope_config"] = None
    return model.section(name, defaults)


def _read_stack(stack: ConfigReader, name: str, *, rotates: bool) -> StackConfig:
    _check_features(stack)
    flags = ("add_qkvbias", "add_final_linear_bias", "add_ffnbias", "query_norm", "key_norm")
    config = StackConfig(
        layers=stack.integer("layers"),
        hidden_size=stack.integer("hidden_size"),
        heads=stack.integer("heads") if stack.get("head_dim") else stack.divisor("heads", of="hidden_size"),
        heads_kv=stack.divisor("heads_kv", of="heads") if stack.get("heads_kv") else None,
        head_dim=stack.integer("head_dim") if stack.get("head_dim") else None,
        transformer_ff=stack.integer("transformer_ff"),
        layer_norm=stack.choice("layer_norm", _NORMS),
        norm_eps=stack.positive("norm_eps"),
        mlp_activation_fn=stack.choice("mlp_activation_fn", _choices(Activation)),
        # eole's encoder sees the full source, whatever this key says.
        sliding_window=stack.integer("sliding_window", 0, minimum=0) if name == "decoder" else 0,
        rope_config=_read_rope(stack.section("rope_config", _ROPE_DEFAULTS)) if rotates else RopeConfig(),
        **{key: stack.flag(key) for key in flags},
    )
    if stack.get("add_key_bias") is not None:
        stack.check_equal(
            "add_key_bias", config.add_qkvbias, "a bias for keys that differs from that of queries"
        )
    if stack.get("attn_scaling") is not None:
        stack.check_equal("attn_scaling", config.head_width, "attention scores on another scale")
    return config


def _read_rope(rope: ConfigReader) -> RopeConfig:
    _check_features(rope)
    values = {
        "rotary_theta": rope.positive("rotary_theta"),
        "rotary_interleave": rope.flag("rotary_interleave"),
        "rotary_dim": rope.integer("rotary_dim", minimum=0),
    }
    # eole takes any other name too, such as `linear` or `yarn`, and then scales nothing.
    if rope.get("scaling_type") in ("dynamic", "xdrope", "gemma3"):
        rope.reject("scaling_type", "is not implemented; trainkit has llama3")
    if rope.get("scaling_type") == "llama3":
        values |= {
            key: rope.positive(key) for key in ("scaling_factor", "low_freq_factor", "high_freq_factor")
        }
        span = rope.integer("original_max_position_embeddings")
        return RopeConfig.model_validate(
            values | {"scaling_type": "llama3", "original_max_position_embeddings": span}
        )
    return RopeConfig.model_validate(values)


def _check_features(section: ConfigReader) -> None:
    for key, value in section.given.items():
        if key in _UNSUPPORTED:
            if value is not None:
                section.check_equal(key, *_UNSUPPORTED[key])
        elif key not in _KNOWN:
            section.reject(key, "is not a transformer key in eole 0.6, so its meaning is unknown")


def _choices(choices: Any) -> dict[str, str]:
    return {name: name for name in get_args(choices)}
