"""Exports a model for CTranslate2, through that library's model specs."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.data.codec.base import NativeCodec
from trainkit.errors import UserError
from trainkit.exporting.hf import checked_cast
from trainkit.formats.description import VOCABULARY_FILE, ModelDescription, write_codec
from trainkit.formats.hf.folder import write_system_prompt
from trainkit.formats.opening import StoredModel
from trainkit.formats.weights import Weights, canonical_name
from trainkit.kernels.positions import sinusoids
from trainkit.specs.model import ModelSpec, StackConfig

logger = logging.getLogger(__name__)

_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu-tanh": "GELUTanh", "silu": "SWISH"}
_MIN_POSITIONS = 1024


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
    weights, dtype = model.weights(original_base=original_base), getattr(torch, type_name)
    builder = _SpecBuilder(specs, architecture, weights, description.context_length, dtype)
    decoder = builder.stack("decoder")
    builder.linear(decoder.projection, "generator")
    if architecture.encoder:
        spec = specs.TransformerSpec(builder.stack("encoder"), decoder)
    else:
        spec = specs.TransformerDecoderModelSpec(decoder)
    spec.config.layer_norm_epsilon = architecture.decoder.norm_eps
    _add_tokens(spec, description)
    spec.validate()
    spec.optimize(type_name)
    spec.save(str(folder))
    write_codec(folder, description.codec)
    write_system_prompt(folder, description.inference.system_prompt)
    if isinstance(description.codec, NativeCodec):
        (folder / VOCABULARY_FILE).unlink()


def _unsupported(description: ModelDescription) -> Iterator[str]:
    """The model's features that CTranslate2 does not support."""
    architecture = description.architecture
    stacks, rotates = list(architecture.stacks.values()), architecture.position_encoding_type == "Rotary"
    if len({each.norm_eps for each in stacks}) > 1:
        yield "a norm_eps for each stack"
    if architecture.encoder and description.codec.start_id is None:
        yield "a decoder with no start token"
    for stack in stacks:
        scaling = stack.rope_config.scaling_type if rotates else None
        if scaling == "yarn" or (scaling == "llama3" and architecture.encoder):
            yield f"{scaling} scaling here"
        if 0 < stack.sliding_window < (architecture.n_positions or 2**31):
            yield "a sliding window that acts within a prompt"
        if (stack.query_norm or stack.key_norm) and not (
            stack.query_norm and stack.key_norm and stack.layer_norm == "rms" and not architecture.encoder
        ):
            yield "these norms of queries and keys"
        is_plain = stack.key_heads == stack.heads and stack.heads * stack.head_width == stack.hidden_size
        if architecture.encoder and not is_plain:
            yield "heads_kv and head_dim in a translation model"


def _add_tokens(spec: Any, description: ModelDescription) -> None:
    codec, config = description.codec, spec.config
    output = codec.output_vocabulary
    config.eos_token = output.tokens[codec.end_id]
    config.bos_token = config.eos_token if codec.start_id is None else output.tokens[codec.start_id]
    config.unk_token = config.eos_token if output.unknown_id is None else output.tokens[output.unknown_id]
    if not codec.translates:
        spec.register_vocabulary(output.tokens)
        return
    config.decoder_start_token = config.bos_token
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

    def _read(self, name: str) -> Tensor:
        return checked_cast(self.weights.read, self.dtype)(canonical_name(self.architecture, name)).float()

    def linear(self, spec: Any, *modules: str) -> None:
        spec.weight = torch.cat([self._read(f"{each}.weight") for each in modules])
        if f"{modules[0]}.bias" in self.weights.meta_tensors:
            spec.bias = torch.cat([self._read(f"{each}.bias") for each in modules])

    def _norm(self, spec: Any, module: str) -> None:
        spec.gamma = self._read(f"{module}.weight")
        if f"{module}.bias" in self.weights.meta_tensors:
            spec.beta = self._read(f"{module}.bias")

    def stack(self, name: str) -> Any:
        config, encoding = self.architecture.stacks[name], self.architecture.position_encoding_type
        spec = self._empty_stack(name, config)
        spec.scale_embeddings = encoding.startswith("Sinusoidal")
        embedding = spec.embeddings[0] if name == "encoder" else spec.embeddings
        embedding.weight = self._read(f"{name}.embeddings.weight")
        if encoding == "Learned":
            spec.position_encodings.encodings = self._read(f"{name}.position_embeddings.weight")
        elif encoding != "Rotary":
            count = self.architecture.n_positions or max(self.context_length, _MIN_POSITIONS)
            positions = torch.arange(count) + self.architecture.position_shift
            encodings = sinusoids(positions, config.hidden_size, encoding)
            spec.position_encodings.encodings = encodings
        self._norm(spec.layer_norm, f"{name}.final_norm")
        for number, layer in enumerate(spec.layer):
            self._block(layer, f"{name}.layers.{number}", config)
        return spec

    def _empty_stack(self, name: str, config: StackConfig) -> Any:
        activation, rope = config.mlp_activation_fn, config.rope_config
        keys: dict[str, Any] = {
            "activation": self.specs.Activation[_ACTIVATIONS[activation.removeprefix("gated-")]],
            "ffn_glu": "gated" in activation,
            "rms_norm": config.layer_norm == "rms",
        }
        if self.architecture.position_encoding_type == "Rotary":
            keys |= {"rotary_dim": config.rotary_width, "rotary_base": rope.rotary_theta}
            keys |= {"rotary_interleave": rope.rotary_interleave}
            if rope.scaling_type:
                keys["rotary_scaling_type"] = self.specs.RotaryScalingType[rope.scaling_type.capitalize()]
                keys["rotary_scaling_factor"] = rope.scaling_factor
        if name == "encoder":
            return self.specs.TransformerEncoderSpec(config.layers, config.heads, **keys)
        if not self.architecture.encoder:
            keys |= {"with_encoder_attention": False, "num_heads_kv": config.key_heads}
            keys |= {"head_dim": config.head_width, "qk_norm": config.query_norm}
        if rope.scaling_type == "llama3":
            keys["original_max_position_embeddings"] = rope.original_max_position_embeddings
        return self.specs.TransformerDecoderSpec(config.layers, config.heads, **keys)

    def _block(self, spec: Any, path: str, config: StackConfig) -> None:
        attention, rope = f"{path}.self_attn", config.rope_config
        self._norm(spec.self_attention.layer_norm, f"{attention}_norm")
        self.linear(
            spec.self_attention.linear[0],
            *(f"{attention}.linear_{each}" for each in ("query", "keys", "values")),
        )
        self.linear(spec.self_attention.linear[1], f"{attention}.final_linear")
        if config.query_norm:
            self._norm(spec.self_attention.q_norm, f"{attention}.query_norm")
            self._norm(spec.self_attention.k_norm, f"{attention}.key_norm")
        if rope.scaling_type == "llama3" and self.architecture.position_encoding_type == "Rotary":
            spec.self_attention.rotary_low_freq_factor = float(rope.low_freq_factor)
            spec.self_attention.rotary_high_freq_factor = float(rope.high_freq_factor)
        if f"{path}.context_attn_norm.weight" in self.weights.meta_tensors:
            attention = f"{path}.context_attn"
            self._norm(spec.attention.layer_norm, f"{attention}_norm")
            self.linear(spec.attention.linear[0], f"{attention}.linear_query")
            self.linear(spec.attention.linear[1], f"{attention}.linear_keys", f"{attention}.linear_values")
            self.linear(spec.attention.linear[2], f"{attention}.final_linear")
        self._norm(spec.ffn.layer_norm, f"{path}.mlp_norm")
        self.linear(spec.ffn.linear_0, f"{path}.mlp.gate_up_proj")
        self.linear(spec.ffn.linear_1, f"{path}.mlp.down_proj")
        if "gated" in config.mlp_activation_fn:
            self.linear(spec.ffn.linear_0_noact, f"{path}.mlp.up_proj")
