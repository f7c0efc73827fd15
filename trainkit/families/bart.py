"""BART: M2M100's modules, with norms after the residual sums, learned positions and a fixed logit bias."""

from dataclasses import replace
from typing import Any

from trainkit.families.base import ConfigReader, HFModelConfig
from trainkit.families.m2m100 import M2M100, read_encoder_decoder, write_stacks
from trainkit.specs.model import ModelSpec

LEARNED: dict[str, Any] = {"position_encoding_type": "Learned", "position_shift": 2}
"""The first two rows of a table of positions are never used."""


def read_bart(config: ConfigReader, positions: dict[str, Any], **stack: Any) -> HFModelConfig:
    """What BART, mBART and Marian share. `positions` are fields of `ModelSpec`, `stack` of each stack."""
    for key in ("classifier_dropout", "classif_dropout"):
        config.get(key)  # They belong to another head, and so need no notice.
    config.check_equal("is_decoder", False, "a decoder alone")
    scale = config.integer("d_model") ** 0.5 if config.flag("scale_embedding") else 1.0
    padding = None if config.get("pad_token_id") is None else config.integer("pad_token_id", minimum=0)
    model = {"generator_bias": True, "fixed_generator_bias": True, "padding_id": padding, **positions}
    return read_encoder_decoder(config, model, embedding_scale=scale, **stack)


def write_bart(architecture: ModelSpec, config: dict[str, Any]) -> None:
    write_stacks(architecture, config)
    config.update(
        scale_embedding=architecture.embedding_scale("decoder") != 1, pad_token_id=architecture.padding_id
    )


BART = replace(
    M2M100,
    model_type="bart",
    model_class="BartForConditionalGeneration",
    headless_class="BartModel",
    defaults={
        **M2M100.defaults,
        "vocab_size": 50265,
        "encoder_layerdrop": 0.0,
        "decoder_layerdrop": 0.0,
        "activation_function": "gelu",
        "attention_dropout": 0.0,
        "scale_embedding": False,
        "bos_token_id": 0,
        "forced_eos_token_id": 2,
    },
    from_hf=lambda config: read_bart(config, LEARNED, norm_position="post", embedding_norm=True),
    to_hf=write_bart,
    weights={
        **M2M100.weights,
        "model.encoder.embed_positions": "encoder.position_embeddings",
        "model.encoder.layernorm_embedding": "encoder.embedding_norm",
        "model.decoder.embed_positions": "decoder.position_embeddings",
        "model.decoder.layernorm_embedding": "decoder.embedding_norm",
    },
    tiny={**M2M100.tiny, "decoder_ffn_dim": 96, "encoder_attention_heads": 8, "pad_token_id": 5},
)
