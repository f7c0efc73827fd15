"""A model's shape, as a recipe's `model:` resolves to it and a model folder stores it."""

from dataclasses import replace
from typing import Literal

from trainkit.options import MAX_EXPERTS, MAX_LAYERS, Count, OneOrMore, Positive, Section, option
from trainkit.specs.block import (
    AttentionSpec,
    BlockSpec,
    MLPSpec,
    MoESpec,
    NormKind,
    NormPosition,
    NormSpec,
    Site,
)
from trainkit.specs.rope import RopeConfig

Activation = Literal["relu", "gelu", "gelu-tanh", "silu", "gated-gelu", "gated-gelu-tanh", "gated-silu"]
PositionEncoding = Literal[
    "SinusoidalInterleaved", "SinusoidalConcat", "SinusoidalMarian", "Learned", "Rotary"
]


class StackConfig(Section):
    """The shape of a stack of blocks."""

    layers: Positive = option(2, "The number of blocks.", le=MAX_LAYERS)
    hidden_size: Positive = option(512, "The width of the residual stream.")
    heads: Positive = option(8, "The number of attention heads.")
    heads_kv: Positive | None = option(None, "The heads of keys and values. Unset: `heads`.")
    head_dim: Positive | None = option(None, "The width of a head. Unset: `hidden_size` / `heads`.")
    transformer_ff: Positive = option(2048, "The width of the feed-forward layer.")
    layer_norm: NormKind = option("standard", "The kind of norm layer. `gemma-rms` has a gain of 1 + weight.")
    norm_position: NormPosition = option(
        "pre", "Normalise a sublayer's input, the residual sum (`post`), its `output`, or input and output."
    )
    parallel_residual: bool = option(False, "Attention and the feed-forward layer read the same input.")
    residual_scale: float = option(1.0, "Multiplies what each sublayer adds to the residual stream.", gt=0)
    embedding_scale: float | None = option(
        None, "Multiplies token embeddings. Unset: sqrt(`hidden_size`) with sinusoids, and else 1.", gt=0
    )
    embedding_norm: bool = option(False, "Normalise the sum of token and position embeddings.")
    norm_eps: float = option(1e-5, "Added to the variance in norm layers.", gt=0)
    mlp_activation_fn: Activation = option("relu", "The feed-forward layer's activation.")
    add_qkvbias: bool = option(False, "Give the query, key and value projections a bias.")
    add_final_linear_bias: bool = option(False, "Give attention's output projection a bias.")
    add_ffnbias: bool = option(False, "Give the feed-forward projections a bias.")
    query_norm: bool = option(False, "Normalise each head's queries.")
    key_norm: bool = option(False, "Normalise each head's keys.")
    qk_norm_across_heads: bool = option(False, "`query_norm` and `key_norm` span all heads at once.")
    clip_qkv: float | None = option(None, "Clamp queries, keys and values to plus or minus this.", gt=0)
    attention_scale: float | None = option(
        None, "Multiplies attention's scores. Unset: 1 / sqrt(`head_dim`).", gt=0
    )
    attention_softcap: float | None = option(None, "Bound attention's scores by a tanh, to this.", gt=0)
    sliding_window: Count = option(0, "Self-attention sees only tokens nearer than this. 0 is off.")
    full_attention_layers: OneOrMore[Count] = option([], "The layers, from 0, that have no sliding window.")
    rope_config: RopeConfig = option(RopeConfig.model_construct(), "Settings of `Rotary` positions.")
    nope_layers: OneOrMore[Count] = option([], "The layers, from 0, that apply no `Rotary` positions.")
    num_experts: Count = option(0, "The experts of each feed-forward layer. 0 is dense.", le=MAX_EXPERTS)
    num_experts_per_tok: Positive = option(2, "How many experts each token goes to.")
    moe_transformer_ff: Positive | None = option(None, "The width of an expert. Unset: `transformer_ff`.")
    moe_renormalize: bool = option(True, "Make the weights of a token's experts sum to 1.")
    dense_layers: OneOrMore[Count] = option([], "The layers, from 0, that have no experts.")

    @property
    def key_heads(self) -> int:
        return self.heads_kv or self.heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.heads

    @property
    def rotary_width(self) -> int:
        return self.rope_config.rotary_dim or self.head_width

    @property
    def norm(self) -> NormSpec:
        return NormSpec(self.layer_norm, self.hidden_size, self.norm_eps)

    @property
    def has_final_norm(self) -> bool:
        """Post-norm blocks end in a norm themselves."""
        return self.norm_position != "post"

    @property
    def windows(self) -> list[int]:
        """Each layer's sliding window, or 0."""
        return [self.window(layer) for layer in range(self.layers)]

    def window(self, layer: int) -> int:
        return 0 if layer in self.full_attention_layers else self.sliding_window

    def block(self, layer: int, *, causal: bool, rotates: bool, encoder_width: int | None) -> BlockSpec:
        """With an `encoder_width`, it has cross-attention."""
        attention = self._attention(layer, causal=causal, rotates=rotates)
        cross = replace(attention, causal=False, window=0, rope=None, encoder_width=encoder_width)
        return BlockSpec(
            attention,
            cross if encoder_width else None,
            self._feed_forward(layer),
            self.norm,
            self.norm_position,
            self.parallel_residual,
            self.residual_scale,
        )

    def _attention(self, layer: int, *, causal: bool, rotates: bool) -> AttentionSpec:
        def norm_over(heads: int) -> NormSpec:
            return replace(self.norm, width=self.head_width * (heads if self.qk_norm_across_heads else 1))

        window = self.window(layer)
        rope = self.rope_config.local if window else self.rope_config
        return AttentionSpec(
            width=self.hidden_size,
            heads=self.heads,
            kv_heads=self.key_heads,
            head_dim=self.head_width,
            qkv_bias=self.add_qkvbias,
            output_bias=self.add_final_linear_bias,
            query_norm=norm_over(self.heads) if self.query_norm else None,
            key_norm=norm_over(self.key_heads) if self.key_norm else None,
            causal=causal,
            window=window,
            rope=rope if rotates and layer not in self.nope_layers else None,
            norms_span_heads=self.qk_norm_across_heads,
            clip=self.clip_qkv,
            scale=self.attention_scale,
            softcap=self.attention_softcap,
        )

    def _feed_forward(self, layer: int) -> MLPSpec | MoESpec:
        activation, gated = self.mlp_activation_fn.removeprefix("gated-"), "gated" in self.mlp_activation_fn
        dense = MLPSpec(self.hidden_size, self.transformer_ff, activation, gated, self.add_ffnbias)
        if not self.num_experts or layer in self.dense_layers:
            return dense
        expert = replace(dense, inner_width=self.moe_transformer_ff or self.transformer_ff)
        return MoESpec(expert, self.num_experts, self.num_experts_per_tok, self.moe_renormalize)


class ModelSpec(Section):
    """A model's fully resolved shape, as a model folder stores it."""

    encoder: StackConfig | None = option(None, "The encoder, if there is one.")
    decoder: StackConfig = option(..., "The decoder.")
    position_encoding_type: PositionEncoding = option(..., "How positions are encoded.")
    n_positions: Positive | None = option(None, "The longest sequence the model takes.")
    position_shift: Count = option(0, "The position of a sequence's first token. `Rotary` has none.")
    share_embeddings: bool = option(False, "Whether source and target share an embedding.")
    share_decoder_embeddings: bool = option(
        False, "Whether the output layer is tied to the target embedding."
    )
    generator_bias: bool = option(True, "Whether the output layer has a bias.")
    fixed_generator_bias: bool = option(False, "Whether that bias is never trained.")
    padding_id: Count | None = option(None, "The token whose embedding gets no gradient as an input.")
    logit_scale: float = option(1.0, "Multiplies the output layer's input.", gt=0)
    logit_softcap: float | None = option(None, "Bounds the logits by a tanh, to this.", gt=0)
    add_estimator: bool = option(False, "Whether it has a head that estimates quality.")
    add_score: bool = option(False, "Whether it is a reward model, with a `score` layer.")

    @property
    def stacks(self) -> dict[str, StackConfig]:
        """By name, in the order in which they compute."""
        return ({"encoder": self.encoder} if self.encoder else {}) | {"decoder": self.decoder}

    def blocks(self, stack: str) -> list[BlockSpec]:
        """One for each layer of that stack."""
        config, is_decoder = self.stacks[stack], stack == "decoder"
        encoder_width = self.encoder.hidden_size if self.encoder and is_decoder else None
        rotates = self.position_encoding_type == "Rotary"
        return [
            config.block(layer, causal=is_decoder, rotates=rotates, encoder_width=encoder_width)
            for layer in range(config.layers)
        ]

    def embedding_scale(self, stack: str) -> float:
        config, has_sinusoids = self.stacks[stack], self.position_encoding_type.startswith("Sinusoidal")
        return config.embedding_scale or (config.hidden_size**0.5 if has_sinusoids else 1.0)

    def quant_sites(self) -> list[Site]:
        return [
            site
            for stack in self.stacks
            for layer, block in enumerate(self.blocks(stack))
            for site in block.quant_sites(f"{stack}.layers.{layer}")
        ]

    @property
    def without_heads(self) -> "ModelSpec":
        return self.model_copy(update={"add_estimator": False, "add_score": False})
