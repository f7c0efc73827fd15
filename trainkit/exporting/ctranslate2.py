"""Exports a model for CTranslate2, through that library's model specs."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainkit.data.codec.base import NativeCodec, TextCodec
from trainkit.data.codec.hf import HFCodec
from trainkit.errors import UserError
from trainkit.exporting.ctranslate2_settings import write_example
from trainkit.exporting.hf import checked_cast
from trainkit.formats.description import VOCABULARY_FILE, ModelDescription, write_codec
from trainkit.formats.hf.folder import write_system_prompt
from trainkit.formats.opening import StoredModel
from trainkit.formats.weights import Weights, canonical_name
from trainkit.kernels.positions import sinusoids
from trainkit.options import Section
from trainkit.specs.block import AttentionSpec, BlockSpec
from trainkit.specs.model import ModelSpec, StackConfig
from trainkit.specs.rope import RopeConfig

logger = logging.getLogger(__name__)

_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu-tanh": "GELUTanh", "silu": "SWISH"}
_POSITIONS = ("Learned", "Rotary", "SinusoidalInterleaved", "SinusoidalConcat", "SinusoidalMarian")
_SCALINGS = {"linear": "Linear", "llama3": "Llama3", "longrope": "Su"}
_MIN_POSITIONS = 1024
# If its first layer had no RoPE, CTranslate2 would add sinusoids. So a layer without it rotates by zero.
_NO_ROTATION = RopeConfig(scaling_type="linear", scaling_factor=1e30)
_BANNED_LOGIT = -1e4  # Within fp16's range.

# The settings that this file translates or checks. Any other is refused unless it has its default.
_KNOWN: dict[type[Section], str] = {
    ModelSpec: """encoder decoder position_encoding_type n_positions position_shift share_embeddings
        share_decoder_embeddings generator_bias fixed_generator_bias padding_id logit_scale logit_softcap
        add_estimator""",
    StackConfig: """layers hidden_size heads heads_kv head_dim transformer_ff layer_norm norm_position
        parallel_residual residual_scale embedding_scale embedding_norm norm_eps mlp_activation_fn add_qkvbias
        add_final_linear_bias add_ffnbias query_norm key_norm attention_scale attention_softcap sliding_window
        full_attention_layers rope_config nope_layers""",
    RopeConfig: """rotary_theta rotary_theta_local rotary_interleave rotary_dim scaling_type scaling_factor
        low_freq_factor high_freq_factor original_max_position_embeddings beta_fast beta_slow attention_factor
        short_factor long_factor""",
}
# Our norms -> CTranslate2's, in the blocks whose norms it keeps outside their sublayers.
_PARALLEL_NORMS = {"self_attn_norm": "input_layer_norm", "mlp_norm": "post_attention_layer_norm"}
_SANDWICH_NORMS = {
    "self_attn_norm": "input_layer_norm",
    "self_attn_output_norm": "post_attention_layer_norm",
    "mlp_norm": "pre_feedforward_layer_norm",
    "mlp_output_norm": "post_feedforward_layer_norm",
}


def write_ctranslate2(model: StoredModel, folder: Path, type_name: str, *, original_base: bool) -> None:
    """Writes the folder, with the full model in memory. `type_name` is CTranslate2's, such as int8."""
    try:
        from ctranslate2 import specs
    except ImportError as error:
        raise UserError(
            "this format needs trainkit's `ctranslate2` extra (`pip install ctranslate2`)"
        ) from error
    description = model.description.folded
    architecture = description.architecture
    if unsupported := list(dict.fromkeys(_unsupported(description))):
        raise UserError(f"CTranslate2 cannot run this model, as it lacks {'; '.join(unsupported)}")
    if architecture.add_estimator:
        logger.warning("CTranslate2 has no estimator, so the export leaves that head out")
    if (rope := architecture.decoder.rope_config).scaling_type == "longrope":
        logger.warning(
            "CTranslate2 cannot pick LongRoPE's table for each text, so the export has the short one; keep a"
            " prompt and its output within %d tokens",
            rope.original_max_position_embeddings,
        )
    weights, dtype = model.weights(original_base=original_base), getattr(torch, type_name)
    builder = _SpecBuilder(specs, architecture, weights, description.context_length, dtype)
    decoder = builder.stack("decoder")
    builder.head(decoder, description.codec)
    if architecture.encoder:
        spec = specs.TransformerSpec(builder.stack("encoder"), decoder)
    else:
        spec = specs.TransformerDecoderModelSpec(decoder)
    spec.config.layer_norm_epsilon = architecture.decoder.norm_eps
    _add_tokens(spec, description)
    spec.validate()
    spec.optimize(type_name)
    spec.save(str(folder))
    subword_files = write_codec(folder, description.codec).get("subword_models", {})
    write_example(model, folder, subword_files, builder.positions)
    write_system_prompt(folder, description.inference.system_prompt)
    if isinstance(description.codec, NativeCodec):
        (folder / VOCABULARY_FILE).unlink()


def _unsupported(description: ModelDescription) -> Iterator[str]:
    """The model's features that CTranslate2 does not support."""
    architecture = description.architecture
    yield from _unknown_settings(architecture)
    if len({each.norm_eps for each in architecture.stacks.values()}) > 1:
        yield "a norm_eps for each stack"
    if architecture.encoder and description.codec.start_id is None:
        yield "a decoder with no start token"
    if architecture.position_encoding_type not in _POSITIONS:
        yield f"{architecture.position_encoding_type} positions"
    for stack in architecture.stacks.values():
        yield from _unsupported_in_stack(architecture, stack)


def _unknown_settings(section: Section) -> Iterator[str]:
    known = next(names.split() for kind, names in _KNOWN.items() if isinstance(section, kind))
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if name not in known and value != field.default:
            yield f"{name}: {value}"
        elif name in known and isinstance(value, Section):
            yield from _unknown_settings(value)


def _unsupported_in_stack(architecture: ModelSpec, stack: StackConfig) -> Iterator[str]:
    rotates, position = architecture.position_encoding_type == "Rotary", stack.norm_position
    scaling, has_qk_norm = (
        stack.rope_config.scaling_type if rotates else None,
        stack.query_norm or stack.key_norm,
    )
    if scaling not in (None, *_SCALINGS) or (scaling == "longrope" and has_qk_norm):
        yield f"{scaling} scaling here"
    if stack.mlp_activation_fn.removeprefix("gated-") not in _ACTIVATIONS:
        yield f"mlp_activation_fn: {stack.mlp_activation_fn}"
    if stack.layer_norm not in ("standard", "rms", "gemma-rms"):
        yield f"layer_norm: {stack.layer_norm}"
    if position not in ("pre", "post", "sandwich") or (position == "sandwich" and stack.residual_scale != 1):
        yield f"norm_position: {position} here"
    if stack.parallel_residual and (position, stack.layer_norm) != ("pre", "standard"):
        yield "parallel_residual with these norms"
    if has_qk_norm and not (stack.query_norm and stack.key_norm and stack.layer_norm != "standard"):
        yield "these norms of queries and keys"
    decoder_only = {
        "heads_kv and head_dim": stack.key_heads != stack.heads
        or stack.heads * stack.head_width != stack.hidden_size,
        f"{scaling} scaling": scaling in ("llama3", "longrope"),
        "norms of queries and keys": has_qk_norm,
        "a sliding window": any(_acting_window(architecture, each) for each in stack.windows),
        "attention_softcap": stack.attention_softcap,
        "parallel_residual": stack.parallel_residual,
        "norm_position: sandwich": position == "sandwich",
    }
    if architecture.encoder:
        yield from (
            f"{feature} in a translation model" for feature, is_used in decoder_only.items() if is_used
        )


def _acting_window(architecture: ModelSpec, window: int) -> int:
    return window if window < (architecture.n_positions or 2**31) else 0


def _add_tokens(spec: Any, description: ModelDescription) -> None:
    codec, config = description.codec, spec.config
    output = codec.output_vocabulary
    config.eos_token = output.tokens[codec.end_id]
    config.bos_token = config.eos_token if codec.start_id is None else output.tokens[codec.start_id]
    config.unk_token = config.eos_token if output.unknown_id is None else output.tokens[output.unknown_id]
    if not codec.translates:
        spec.register_vocabulary(output.tokens)
        return
    # With None, the caller gives the language as its target prefix.
    by_language = isinstance(codec, HFCodec) and codec.starts_with_language
    config.decoder_start_token = None if by_language else config.bos_token
    spec.register_source_vocabulary(codec.vocabularies["src"].tokens)
    spec.register_target_vocabulary(output.tokens)


@dataclass(frozen=True)
class _SpecBuilder:
    """Builds CTranslate2's layer specs, and fills them with the weights."""

    specs: Any
    architecture: ModelSpec
    weights: Weights
    context_length: int
    dtype: torch.dtype

    @property
    def positions(self) -> int:
        return self.architecture.n_positions or max(self.context_length, _MIN_POSITIONS)

    def _read(self, name: str) -> Tensor:
        return checked_cast(self.weights.read, self.dtype)(canonical_name(self.architecture, name)).float()

    def _linear(self, spec: Any, *modules: str, scale: Tensor | float = 1.0) -> None:
        """Fuses `modules`. `scale` multiplies their outputs: one number, or [outputs]."""
        scale = torch.as_tensor(scale)
        spec.weight = torch.cat([self._read(f"{each}.weight") for each in modules]).mul_(scale[..., None])
        if f"{modules[0]}.bias" in self.weights.meta_tensors:
            spec.bias = torch.cat([self._read(f"{each}.bias") for each in modules]).mul_(scale)

    def _norm(self, spec: Any, module: str) -> None:
        spec.gamma = self._read(f"{module}.weight")
        if f"{module}.bias" in self.weights.meta_tensors:
            spec.beta = self._read(f"{module}.bias")
        if self.architecture.stacks[module.partition(".")[0]].layer_norm == "gemma-rms":
            spec.layer_norm_use_residual = True

    def head(self, decoder: Any, codec: TextCodec) -> None:
        architecture, start_id = self.architecture, codec.start_id
        self._linear(decoder.projection, "generator")
        if architecture.logit_scale != 1:
            decoder.scale_outputs = np.float32(architecture.logit_scale)
        if architecture.logit_softcap:
            decoder.final_logit_softcapping = np.float32(architecture.logit_softcap)
        starts_from_padding = codec.translates and architecture.padding_id == start_id != codec.end_id
        if starts_from_padding and decoder.projection.has_bias():
            # Marian starts from `<pad>`, and must not write it. CTranslate2's own converter drops that token
            # and starts from zero, which is wrong once fine-tuning has moved the tied row.
            decoder.projection.bias[start_id] = _BANNED_LOGIT

    def stack(self, name: str) -> Any:
        architecture = self.architecture
        config, encoding = architecture.stacks[name], architecture.position_encoding_type
        spec, shift = self._empty_stack(name, config), architecture.position_shift
        scale = config.embedding_scale  # As a flag, this means sqrt(hidden_size).
        spec.scale_embeddings = np.float32(scale) if scale else encoding.startswith("Sinusoidal")
        embedding = spec.embeddings[0] if name == "encoder" else spec.embeddings
        embedding.weight = self._read(f"{name}.embeddings.weight")
        if encoding == "Learned":
            spec.position_encodings.encodings = self._read(f"{name}.position_embeddings.weight")[
                shift:
            ].clone()
        elif encoding != "Rotary":
            spec.position_encodings.encodings = sinusoids(
                torch.arange(self.positions) + shift, config.hidden_size, encoding
            )
        if config.embedding_norm:
            self._norm(spec.layernorm_embedding, f"{name}.embedding_norm")
        if config.has_final_norm:
            self._norm(spec.layer_norm, f"{name}.final_norm")
        for number, block in enumerate(architecture.blocks(name)):
            self._block(spec.layer[number], f"{name}.layers.{number}", block, config)
        return spec

    def _empty_stack(self, name: str, config: StackConfig) -> Any:
        activation = config.mlp_activation_fn
        keys: dict[str, Any] = {
            "activation": self.specs.Activation[_ACTIVATIONS[activation.removeprefix("gated-")]],
            "ffn_glu": "gated" in activation,
            "rms_norm": config.layer_norm != "standard",
            "pre_norm": config.norm_position != "post",
            "pre_post_layer_norm": config.norm_position == "sandwich",
            "layernorm_embedding": config.embedding_norm,
        }
        if self.architecture.position_encoding_type == "Rotary":
            keys |= {
                "rotary_dim": config.rotary_width,
                "rotary_interleave": config.rope_config.rotary_interleave,
            }
        if name == "encoder":
            return self.specs.TransformerEncoderSpec(config.layers, config.heads, **keys)
        if not self.architecture.encoder:
            keys |= {"with_encoder_attention": False, "num_heads_kv": config.key_heads}
            keys |= {"head_dim": config.head_width, "qk_norm": config.query_norm}
            keys["parallel_residual"] = config.parallel_residual
        return self.specs.TransformerDecoderSpec(config.layers, config.heads, **keys)

    def _block(self, spec: Any, path: str, block: BlockSpec, config: StackConfig) -> None:
        scale = block.residual_scale
        self._self_attention(spec.self_attention, f"{path}.self_attn", block.attention, config)
        self._linear(spec.self_attention.linear[1], f"{path}.self_attn.final_linear", scale=scale)
        if block.cross_attention:
            attention = f"{path}.context_attn"
            self._norm(spec.attention.layer_norm, f"{attention}_norm")
            self._linear(spec.attention.linear[0], f"{attention}.linear_query")
            self._linear(spec.attention.linear[1], f"{attention}.linear_keys", f"{attention}.linear_values")
            self._linear(spec.attention.linear[2], f"{attention}.final_linear", scale=scale)
            if block.cross_attention.scale:
                spec.attention.queries_scale = np.float32(block.cross_attention.scale)
        self._linear(spec.ffn.linear_0, f"{path}.mlp.gate_up_proj")
        self._linear(spec.ffn.linear_1, f"{path}.mlp.down_proj", scale=scale)
        if "gated" in config.mlp_activation_fn:
            self._linear(spec.ffn.linear_0_noact, f"{path}.mlp.up_proj")
        if block.is_parallel or block.norm_position == "sandwich":
            for ours, theirs in (_PARALLEL_NORMS if block.is_parallel else _SANDWICH_NORMS).items():
                self._norm(getattr(spec, theirs), f"{path}.{ours}")
        else:
            self._norm(spec.self_attention.layer_norm, f"{path}.self_attn_norm")
            self._norm(spec.ffn.layer_norm, f"{path}.mlp_norm")

    def _self_attention(self, spec: Any, path: str, attention: AttentionSpec, config: StackConfig) -> None:
        # The projections take LongRoPE's amplitude, of which CTranslate2 knows only the default.
        amplitudes = torch.ones(attention.heads + 2 * attention.kv_heads, attention.head_dim)
        amplitudes[: -attention.kv_heads, : config.rotary_width] = (
            attention.rope.amplitude if attention.rope else 1
        )
        parts = (f"{path}.linear_{each}" for each in ("query", "keys", "values"))
        self._linear(spec.linear[0], *parts, scale=amplitudes.flatten())
        if attention.query_norm:
            self._norm(spec.q_norm, f"{path}.query_norm")
            self._norm(spec.k_norm, f"{path}.key_norm")
        if attention.scale:
            spec.queries_scale = np.float32(attention.scale)
        if attention.softcap:
            spec.attn_logit_softcapping = np.float32(attention.softcap)
        if window := _acting_window(self.architecture, attention.window):
            # Without `absolute_window`, it would only trim the cache, and a prompt would see all of itself.
            spec.sliding_window, spec.absolute_window = np.int32(window), True
        if self.architecture.position_encoding_type == "Rotary":
            # A spec has only the attributes that its stack's constructor saw a use for, but layers differ.
            vars(spec).update(self._rope(attention.rope or _NO_ROTATION))

    def _rope(self, rope: RopeConfig) -> dict[str, Any]:
        keys: dict[str, Any] = {"rotary_base": np.float32(rope.rotary_theta)}
        if rope.scaling_type:
            keys["rotary_scaling_type"] = np.int8(self.specs.RotaryScalingType[_SCALINGS[rope.scaling_type]])
        if rope.scaling_type in ("linear", "llama3"):
            keys["rotary_scaling_factor"] = np.float32(rope.scaling_factor)
        if rope.scaling_type in ("llama3", "longrope"):
            keys["original_max_position_embeddings"] = np.int32(rope.original_max_position_embeddings)
        if rope.scaling_type == "llama3":
            keys["rotary_low_freq_factor"] = np.float32(rope.low_freq_factor)
            keys["rotary_high_freq_factor"] = np.float32(rope.high_freq_factor)
        if rope.scaling_type == "longrope":
            # CTranslate2 picks a table by the longest text that it has seen or made room for, and keeps it.
            for table in ("short", "long"):
                keys[f"rotary_scaling_{table}_factor"] = torch.tensor(rope.short_factor)
        return keys
