"""Chooses the family of transformers that computes a model's shape, or says why none does.

BART's relatives have the same modules, and differ in three things:

| Family  | Norms | Embedding norm | Positions                                               |
| ------- | ----- | -------------- | ------------------------------------------------------- |
| Marian  | post  | no             | sinusoids from 0; `save_pretrained` drops another table |
| BART    | post  | yes            | a table                                                 |
| mBART   | pre   | yes            | a table                                                 |
| M2M100  | pre   | no             | its own sinusoids, and no bias on the logits            |
| Pegasus | pre   | no             | a table                                                 |
"""

from collections.abc import Iterator
from dataclasses import dataclass

from trainkit.families.base import PLAIN_ACTIVATIONS
from trainkit.options import Section
from trainkit.specs.model import ModelSpec, StackConfig

NORM_EPS = 1e-5
"""No config.json of these families can set another."""

MARIAN_SINUSOIDS = ("SinusoidalMarian", "SinusoidalInterleaved")
"""The same waves, in another order of channels."""

# The settings that the export rewrites or checks. Any other is refused unless it has its default.
_MODEL_KEYS = """encoder decoder position_encoding_type n_positions position_shift share_embeddings
    share_decoder_embeddings generator_bias fixed_generator_bias padding_id logit_scale add_estimator"""
_STACK_KEYS = """layers hidden_size heads heads_kv head_dim transformer_ff norm_position residual_scale
    embedding_scale embedding_norm norm_eps mlp_activation_fn add_qkvbias add_final_linear_bias add_ffnbias
    attention_scale"""
# These act only beside a setting that is refused.
_IDLE_KEYS = """rope_config nope_layers full_attention_layers qk_norm_across_heads num_experts_per_tok
    moe_transformer_ff moe_renormalize dense_layers"""


@dataclass(frozen=True)
class Target:
    """A family. `first_position` is the row of its stored table that a first token takes, if it has one."""

    model_type: str
    model_class: str
    first_position: int | None


MARIAN = Target("marian", "MarianMTModel", None)
BART = Target("bart", "BartForConditionalGeneration", 2)
MBART = Target("mbart", "MBartForConditionalGeneration", 2)
M2M100 = Target("m2m_100", "M2M100ForConditionalGeneration", None)
PEGASUS = Target("pegasus", "PegasusForConditionalGeneration", 0)


def target_of(architecture: ModelSpec, pad_id: int | None, *, needs_bias: bool) -> Target:
    """For a shape without obstacles. `pad_id` is None if the padding token has another use too."""
    decoder = architecture.decoder
    if decoder.norm_position == "post":
        return BART if decoder.embedding_norm else MARIAN
    if decoder.embedding_norm:
        return MBART
    is_m2m100 = (
        architecture.position_encoding_type == "SinusoidalConcat"
        and pad_id == architecture.position_shift - 1
        and not (needs_bias or architecture.generator_bias)
        and all(each.norm_eps == NORM_EPS for each in architecture.stacks.values())
    )
    return M2M100 if is_m2m100 else PEGASUS


def shape_obstacles(architecture: ModelSpec) -> Iterator[str]:
    """Each setting that no rewriting of the weights removes."""
    encoder, decoder = architecture.encoder, architecture.decoder
    assert encoder
    if architecture.position_encoding_type == "Rotary":
        yield "model.position_encoding_type: Rotary, as they all add positions to the embeddings"
    yield from _unknown_settings(architecture, _MODEL_KEYS)
    for key in ("hidden_size", "norm_position", "embedding_norm", "mlp_activation_fn"):
        if getattr(encoder, key) != getattr(decoder, key):
            yield f"model.{key}, which differs between the encoder and the decoder"
    for stack in (encoder, decoder):
        yield from _unknown_settings(stack, f"{_STACK_KEYS} {_IDLE_KEYS}")
        yield from _stack_obstacles(architecture, stack)


def _unknown_settings(section: Section, known: str) -> Iterator[str]:
    for name, field in type(section).model_fields.items():
        if name not in known.split() and (value := getattr(section, name)) != field.default:
            yield f"model.{name}: {str(value).lower()}"


def _stack_obstacles(architecture: ModelSpec, stack: StackConfig) -> Iterator[str]:
    if stack.mlp_activation_fn not in PLAIN_ACTIVATIONS.values():
        yield f"model.mlp_activation_fn: {stack.mlp_activation_fn}"
    if stack.heads * stack.head_width != stack.hidden_size:
        yield f"model.head_dim: {stack.head_dim}, which is not hidden_size / heads"
    if stack.norm_position not in ("pre", "post"):
        yield f"model.norm_position: {stack.norm_position}"
    if stack.norm_position != "post":
        return
    if stack.norm_eps != NORM_EPS:
        yield f"model.norm_eps: {stack.norm_eps} with norm_position: post"
    if not stack.embedding_norm:
        beside = "with norm_position: post and no embedding_norm"
        if (encoding := architecture.position_encoding_type) not in (*MARIAN_SINUSOIDS, "Rotary"):
            yield f"model.position_encoding_type: {encoding} {beside}"
        if architecture.position_shift:
            yield f"model.position_shift: {architecture.position_shift} {beside}"
