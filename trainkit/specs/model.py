"""A model's shape, as a recipe's `model:` resolves to it and a model folder stores it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from trainkit.options import MAX_LAYERS, Count, Diagnostic, Positive, Section, option
from trainkit.specs.block import AttentionSpec, BlockSpec, MLPSpec, NormSpec, Site

Activation = Literal["relu", "gelu", "gelu-tanh", "silu", "gated-gelu", "gated-silu"]
PositionEncoding = Literal["SinusoidalInterleaved", "SinusoidalConcat", "Learned", "Rotary"]


class RopeConfig(Section):
    """Rotary position encoding."""

    rotary_theta: float = option(10000.0, "The base of the rotation's wavelengths.", gt=0)
    rotary_interleave: bool = option(True, "Pair neighbouring channels, not the two halves of a head.")
    rotary_dim: Count = option(0, "The channels of each head that rotate. 0 is all of them.")
    scaling_type: Literal["linear", "llama3", "yarn"] | None = option(
        None, "Stretch all wavelengths (`linear`), or only the long ones (`llama3`, `yarn`)."
    )
    scaling_factor: float = option(8.0, "How far wavelengths are stretched.", gt=0)
    low_freq_factor: float = option(1.0, "`llama3` fully stretches waves with fewer turns than this.", gt=0)
    high_freq_factor: float = option(4.0, "`llama3` leaves waves with more turns than this alone.", gt=0)
    original_max_position_embeddings: Positive = option(
        8192, "The span over which `llama3` and `yarn` count turns."
    )
    beta_fast: float | None = option(None, "`yarn` leaves waves with more turns alone. Unset: 32.", gt=0)
    beta_slow: float | None = option(None, "`yarn` fully stretches waves with fewer turns. Unset: 1.", gt=0)
    attention_factor: float | None = option(
        None, "`yarn` multiplies queries and keys by this. Unset: 1 + ln(`scaling_factor`) / 10.", gt=0
    )

    @property
    def yarn_turns(self) -> tuple[float, float]:
        """The turns at which stretching begins, and at which it is complete."""
        return self.beta_fast or 32.0, self.beta_slow or 1.0

    @property
    def amplitude(self) -> float:
        """What the rotated channels of queries and keys are multiplied by."""
        if self.scaling_type != "yarn":
            return 1.0
        return self.attention_factor or 1 + math.log(max(self.scaling_factor, 1)) / 10

    def conflicts(self) -> Iterator[Diagnostic]:
        if self.high_freq_factor <= self.low_freq_factor:
            yield Diagnostic("high_freq_factor", "must be more than low_freq_factor", ("low_freq_factor",))
        fast, slow = self.yarn_turns
        if fast < slow:
            yield Diagnostic("beta_fast", "must not be less than beta_slow", ("beta_slow",))
        if self.scaling_type == "yarn" and self.rotary_theta <= 1:
            yield Diagnostic("rotary_theta", "must be more than 1 for `yarn`", ("scaling_type",))

    def warnings(self) -> Iterator[Diagnostic]:
        if self.scaling_type is None:
            yield from self.unused("without scaling_type", "scaling_factor")
        if self.scaling_type != "llama3":
            yield from self.unused("without scaling_type: llama3", "low_freq_factor", "high_freq_factor")
        if self.scaling_type != "yarn":
            yield from self.unused("without scaling_type: yarn", "beta_fast", "beta_slow", "attention_factor")
        if self.scaling_type not in ("llama3", "yarn"):
            yield from self.unused("without scaling_type: llama3 or yarn", "original_max_position_embeddings")


class StackConfig(Section):
    """The shape of a stack of blocks."""

    layers: Positive = option(2, "The number of blocks.", le=MAX_LAYERS)
    hidden_size: Positive = option(512, "The width of the residual stream.")
    heads: Positive = option(8, "The number of attention heads.")
    heads_kv: Positive | None = option(None, "The heads of keys and values. Unset: `heads`.")
    head_dim: Positive | None = option(None, "The width of a head. Unset: `hidden_size` / `heads`.")
    transformer_ff: Positive = option(2048, "The width of the feed-forward layer.")
    layer_norm: Literal["standard", "rms"] = option("standard", "The kind of norm layer.")
    norm_eps: float = option(1e-5, "Added to the variance in norm layers.", gt=0)
    mlp_activation_fn: Activation = option("relu", "The feed-forward layer's activation.")
    add_qkvbias: bool = option(False, "Give the query, key and value projections a bias.")
    add_final_linear_bias: bool = option(False, "Give attention's output projection a bias.")
    add_ffnbias: bool = option(False, "Give the feed-forward projections a bias.")
    query_norm: bool = option(False, "Normalise each head's queries.")
    key_norm: bool = option(False, "Normalise each head's keys.")
    sliding_window: Count = option(0, "Self-attention sees only tokens nearer than this. 0 is off.")
    rope_config: RopeConfig = option(RopeConfig.model_construct(), "Settings of `Rotary` positions.")

    @property
    def key_heads(self) -> int:
        return self.heads_kv or self.heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.heads

    @property
    def rotary_width(self) -> int:
        return self.rope_config.rotary_dim or self.head_width

    def block(self, *, causal: bool, encoder_width: int | None = None) -> BlockSpec:
        """With an `encoder_width`, it has cross-attention."""
        head_norm = NormSpec(self.layer_norm, self.head_width, self.norm_eps)
        attention = AttentionSpec(
            width=self.hidden_size,
            heads=self.heads,
            kv_heads=self.key_heads,
            head_dim=self.head_width,
            qkv_bias=self.add_qkvbias,
            output_bias=self.add_final_linear_bias,
            query_norm=head_norm if self.query_norm else None,
            key_norm=head_norm if self.key_norm else None,
            causal=causal,
            window=self.sliding_window,
        )
        cross = replace(attention, causal=False, window=0, encoder_width=encoder_width)
        activation, gated = self.mlp_activation_fn.removeprefix("gated-"), "gated" in self.mlp_activation_fn
        mlp = MLPSpec(self.hidden_size, self.transformer_ff, activation, gated, self.add_ffnbias)
        norm = replace(head_norm, width=self.hidden_size)
        return BlockSpec(attention, cross if encoder_width else None, mlp, norm)


class ModelSpec(Section):
    """A model's fully resolved shape, as a model folder stores it."""

    encoder: StackConfig | None = option(None, "The encoder, if there is one.")
    decoder: StackConfig = option(..., "The decoder.")
    position_encoding_type: PositionEncoding = option(..., "How positions are encoded.")
    n_positions: Positive | None = option(None, "The longest sequence the model takes.")
    position_shift: Count = option(0, "The position of a sequence's first token, in sinusoidal encodings.")
    share_embeddings: bool = option(False, "Whether source and target share an embedding.")
    share_decoder_embeddings: bool = option(
        False, "Whether the output layer is tied to the target embedding."
    )
    generator_bias: bool = option(True, "Whether the output layer has a bias.")
    add_estimator: bool = option(False, "Whether it has a head that estimates quality.")

    @property
    def stacks(self) -> dict[str, StackConfig]:
        """By name, in the order in which they compute."""
        return ({"encoder": self.encoder} if self.encoder else {}) | {"decoder": self.decoder}

    def blocks(self, stack: str) -> list[BlockSpec]:
        """One for each layer of that stack."""
        config, is_decoder = self.stacks[stack], stack == "decoder"
        encoder_width = self.encoder.hidden_size if self.encoder and is_decoder else None
        return [config.block(causal=is_decoder, encoder_width=encoder_width)] * config.layers

    def quant_sites(self) -> list[Site]:
        return [
            site
            for stack in self.stacks
            for layer, block in enumerate(self.blocks(stack))
            for site in block.quant_sites(f"{stack}.layers.{layer}")
        ]

    @property
    def without_estimator(self) -> "ModelSpec":
        return self.model_copy(update={"add_estimator": False})
