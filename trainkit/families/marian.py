"""Marian, which OPUS-MT is: BART with sinusoidal positions, and no norm on the embeddings."""

from dataclasses import replace
from typing import Any

from trainkit.families.bart import BART, read_bart, write_bart
from trainkit.families.base import ConfigReader, HFModelConfig
from trainkit.families.m2m100 import check_even_width
from trainkit.specs.model import ModelSpec


def _from_hf(config: ConfigReader) -> HFModelConfig:
    check_even_width(config)
    config.check_equal("share_encoder_decoder_embeddings", True, "an embedding for each side")
    if config.get("decoder_vocab_size") and not config.has_rejected("vocab_size"):
        config.check_equal("decoder_vocab_size", config.get("vocab_size"), "a vocabulary for each side")
    return read_bart(config, {"position_encoding_type": "SinusoidalMarian"}, norm_position="post")


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    write_bart(architecture, config)
    config["decoder_vocab_size"] = config["vocab_size"]


MARIAN = replace(
    BART,
    model_type="marian",
    model_class="MarianMTModel",
    headless_class="MarianModel",
    defaults={
        **BART.defaults,
        "vocab_size": 58101,
        "pad_token_id": 58100,
        "decoder_start_token_id": 58100,
        "bos_token_id": None,
        "eos_token_id": 0,
        "forced_eos_token_id": 0,
    },
    from_hf=_from_hf,
    to_hf=_to_hf,
    tiny={
        **BART.tiny,
        "scale_embedding": True,
        "activation_function": "swish",
        "decoder_start_token_id": BART.tiny["pad_token_id"],
        "forced_eos_token_id": 2,
    },
)
