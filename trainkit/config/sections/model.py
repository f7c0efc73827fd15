"""The `model:` section, which resolves to a `ModelSpec`."""

from collections.abc import Iterator
from typing import Any, Literal

from trainkit.options import Count, Diagnostic, Positive, Section, option, under
from trainkit.specs.model import ModelSpec, PositionEncoding, StackConfig

_LAYER_LISTS = ("full_attention_layers", "nope_layers", "dense_layers")
_EXPERT_KEYS = ("num_experts_per_tok", "moe_transformer_ff", "moe_renormalize", "dense_layers")


class EncoderConfig(StackConfig):
    """The encoder. A key that is not set here comes from `model:`."""

    encoder_type: Literal["transformer"] = option("transformer", "The kind of encoder.")


class DecoderConfig(StackConfig):
    """The decoder. A key that is not set here comes from `model:`."""

    decoder_type: Literal["transformer", "transformer_lm"] | None = option(
        None, "The kind of decoder. It must agree with `architecture`."
    )


class PositionsConfig(Section):
    """The embedding keys that may also be set directly under `model:`."""

    word_vec_size: Positive | None = option(None, "The embedding size. It must equal `hidden_size`.")
    position_encoding_type: PositionEncoding = option("SinusoidalInterleaved", "How positions are encoded.")
    n_positions: Positive | None = option(None, "The maximum sequence length. `Learned` needs it.")
    position_shift: Count | None = option(
        None, "The first token's position in a sinusoidal or learned encoding. Unset: 0."
    )


class EmbeddingsConfig(PositionsConfig):
    """The embeddings. A key that is not set here comes from `model:`."""

    src_word_vec_size: Positive | None = option(None, "`word_vec_size` for the encoder alone.")
    tgt_word_vec_size: Positive | None = option(None, "`word_vec_size` for the decoder alone.")
    position_encoding: bool | None = option(None, "Ignored: `position_encoding_type` decides.")
    freeze_word_vecs_enc: bool = option(False, "Freeze the source embeddings.")
    freeze_word_vecs_dec: bool = option(False, "Freeze the target embeddings.")

    def warnings(self) -> Iterator[Diagnostic]:
        yield from self.unused("(position_encoding_type decides)", "position_encoding")


class ModelConfig(StackConfig, PositionsConfig):
    """The transformer. `encoder:`, `decoder:` and `embeddings:` inherit the keys at this level."""

    architecture: Literal["transformer", "transformer_lm"] = option(
        "transformer", "An encoder-decoder, or a decoder-only language model."
    )
    share_embeddings: bool = option(False, "Tie the source and target embeddings. It needs `share_vocab`.")
    share_decoder_embeddings: bool = option(False, "Tie the LM head to the target embeddings.")
    generator_bias: bool = option(True, "Give the LM head a bias.")
    fixed_generator_bias: bool = option(False, "Never train that bias, as in BART and Marian.")
    padding_id: Count | None = option(None, "A token whose embedding gets no gradient as an input.")
    logit_scale: float = option(1.0, "Multiplies the LM head's input.", gt=0)
    logit_softcap: float | None = option(None, "Bound the logits by a tanh, to this.", gt=0)
    add_estimator: bool = option(False, "Add a head that learns each example's `path_sco` score.")
    encoder: EncoderConfig = option(EncoderConfig.model_construct(), "Keys for the encoder alone.")
    decoder: DecoderConfig = option(DecoderConfig.model_construct(), "Keys for the decoder alone.")
    embeddings: EmbeddingsConfig = option(EmbeddingsConfig.model_construct(), "Keys for the embeddings.")

    @property
    def has_encoder(self) -> bool:
        return self.architecture == "transformer"

    def resolved(self) -> ModelSpec:
        return ModelSpec(
            encoder=self._stack("encoder") if self.has_encoder else None,
            decoder=self._stack("decoder"),
            position_encoding_type=self._inherited("embeddings", "position_encoding_type"),
            n_positions=self._inherited("embeddings", "n_positions"),
            position_shift=self._inherited("embeddings", "position_shift") or 0,
            share_embeddings=self.share_embeddings and self.has_encoder,
            share_decoder_embeddings=self.share_decoder_embeddings,
            generator_bias=self.generator_bias,
            fixed_generator_bias=self.fixed_generator_bias,
            padding_id=self.padding_id,
            logit_scale=self.logit_scale,
            logit_softcap=self.logit_softcap,
            add_estimator=self.add_estimator,
        )

    def key_for(self, part: str, name: str) -> str:
        """The dotted key that sets `name` for `part`: the part's if it is given, else the inherited one."""
        return f"{part}.{name}" if getattr(self, part).given(name) else name

    def _inherited(self, part: str, name: str) -> Any:
        section = getattr(self, part)
        return getattr(section if section.given(name) else self, name)

    def _stack(self, part: str) -> StackConfig:
        values = {name: self._inherited(part, name) for name in StackConfig.model_fields}
        part_rope = getattr(self, part).rope_config
        values["rope_config"] = self.rope_config.model_copy(update=part_rope.model_dump(exclude_unset=True))
        return StackConfig.model_construct(**values)

    def conflicts(self) -> Iterator[Diagnostic]:
        parts = ("encoder", "decoder") if self.has_encoder else ("decoder",)
        yield from dict.fromkeys(diagnostic for part in parts for diagnostic in self._stack_conflicts(part))
        yield from self._position_conflicts()
        if self.decoder.decoder_type not in (None, self.architecture):
            message = f"does not fit architecture: {self.architecture}"
            yield Diagnostic("decoder.decoder_type", message, ("architecture",))
        if self.fixed_generator_bias and not self.generator_bias:
            yield Diagnostic("fixed_generator_bias", "needs generator_bias: true", ("generator_bias",))
        if self.share_embeddings and len({self._stack(part).hidden_size for part in parts}) > 1:
            message = "needs the same hidden_size in the encoder and the decoder"
            yield Diagnostic("share_embeddings", message, tuple(f"{part}.hidden_size" for part in parts))

    def _position_conflicts(self) -> Iterator[Diagnostic]:
        encoding = self._inherited("embeddings", "position_encoding_type")
        key = self.key_for("embeddings", "position_encoding_type")
        if encoding == "Learned" and not self._inherited("embeddings", "n_positions"):
            yield Diagnostic(key, "`Learned` needs n_positions", ("n_positions", "embeddings.n_positions"))
        if self._inherited("embeddings", "position_shift") and encoding == "Rotary":
            message = "works with sinusoidal and learned positions only, not with `Rotary`; leave it out"
            yield Diagnostic(self.key_for("embeddings", "position_shift"), message, (key,))

    def _stack_conflicts(self, part: str) -> Iterator[Diagnostic]:
        stack = self._stack(part)
        positions = self._inherited("embeddings", "position_encoding_type")
        shape = ("hidden_size", "heads", "head_dim")
        related = tuple(prefix + name for name in shape for prefix in ("", "encoder.", "decoder."))

        def diagnostic(name: str, message: str) -> Diagnostic:
            return Diagnostic(self.key_for(part, name), message, related)

        if stack.head_dim is None and stack.hidden_size % stack.heads:
            message = f"{stack.heads} heads do not divide hidden_size {stack.hidden_size}"
            yield diagnostic("heads", f"{message}; change one of them, or set head_dim")
        if stack.heads % stack.key_heads:
            yield diagnostic("heads_kv", f"{stack.heads_kv} does not divide the {stack.heads} heads")
        if positions == "Rotary" and (stack.rotary_width % 2 or stack.rotary_width > stack.head_width):
            message = f"cannot rotate {stack.rotary_width} channels of a head of {stack.head_width}"
            yield diagnostic("rope_config", f"{message}; rotary_dim must be even, and fit in a head")
        rope, pairs = stack.rope_config, stack.rotary_width // 2
        if rope.scaling_type == "longrope" and {len(rope.short_factor), len(rope.long_factor)} != {pairs}:
            message = f"`longrope` needs a short_factor and a long_factor of {pairs} numbers each"
            yield diagnostic("rope_config", f"{message}, one for each pair of rotated channels")
        for name in _LAYER_LISTS:
            if beyond := [layer for layer in getattr(stack, name) if layer >= stack.layers]:
                message = f"there is no layer {beyond[0]}; layers are numbered from 0 to {stack.layers - 1}"
                yield diagnostic(name, message)
        if stack.parallel_residual and stack.norm_position == "post":
            yield diagnostic("parallel_residual", "cannot be combined with norm_position: post")
        if 0 < stack.num_experts < stack.num_experts_per_tok:
            yield diagnostic("num_experts_per_tok", f"is more than the {stack.num_experts} of num_experts")
        if positions.startswith("Sinusoidal") and stack.hidden_size % 2:
            yield diagnostic("hidden_size", "must be even for sinusoidal positions")
        side_key = "src_word_vec_size" if part == "encoder" else "tgt_word_vec_size"
        width, key = getattr(self.embeddings, side_key), f"embeddings.{side_key}"
        if width is None:
            width = self._inherited("embeddings", "word_vec_size")
            key = self.key_for("embeddings", "word_vec_size")
        if width not in (None, stack.hidden_size):
            yield Diagnostic(key, f"must equal hidden_size ({stack.hidden_size}); or leave it out", related)

    def warnings(self) -> Iterator[Diagnostic]:
        if not self.has_encoder:
            yield from self.unused("in a language model", "encoder", "share_embeddings")
            if self.embeddings.src_word_vec_size:
                yield Diagnostic("embeddings.src_word_vec_size", "has no effect in a language model")
        stacks = self.resolved().stacks
        yield from self._idle_keys(self, list(stacks.values()))
        for name, stack in stacks.items():
            yield from under(name, self._idle_keys(getattr(self, name), [stack]))

    def _idle_keys(self, section: StackConfig, stacks: list[StackConfig]) -> Iterator[Diagnostic]:
        """The keys of `section` that act in none of the `stacks` that inherit from it."""
        if self._inherited("embeddings", "position_encoding_type") != "Rotary":
            yield from section.unused("without position_encoding_type: Rotary", "rope_config", "nope_layers")
        if not any(each.num_experts for each in stacks):
            yield from section.unused("without num_experts", *_EXPERT_KEYS)
        if not any(each.query_norm or each.key_norm for each in stacks):
            yield from section.unused("without query_norm or key_norm", "qk_norm_across_heads")
        if not any(each.sliding_window for each in stacks):
            yield from section.unused("without sliding_window", "full_attention_layers")
            yield from under(
                "rope_config", section.rope_config.unused("without sliding_window", "rotary_theta_local")
            )
