"""Describes the model in a Hugging Face folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainkit.config.inference import InferenceConfig
from trainkit.config.recipe import DEFAULT_CONTEXT_LENGTH
from trainkit.data.published_codec import Framing, HFCodec
from trainkit.formats.description import CONFIG_FILE, HFOrigin, ModelDescription
from trainkit.formats.families import read_config
from trainkit.formats.generation import read_generation
from trainkit.formats.quantized.config import split_config
from trainkit.text.published import HFTokenizer


def describe_hf_folder(folder: Path, config: Mapping[str, Any]) -> ModelDescription:
    config, quantization = split_config(config, str(folder / CONFIG_FILE))
    published = read_config(config, str(folder / CONFIG_FILE))
    architecture, generation = published.architecture, read_generation(folder, config)
    framing = Framing(generation.end_ids, generation.decoder_start_id)
    codec = HFCodec.of(
        HFTokenizer.load(folder),
        published.vocabulary_size,
        framing,
        translates=bool(architecture.encoder),
    )
    language = {token: name for name, token in codec.languages.items()}.get(generation.forced_first_id or -1)
    forced = {"tgt_lang": language} if language else {}
    return ModelDescription(
        architecture,
        codec,
        architecture.n_positions or DEFAULT_CONTEXT_LENGTH,
        InferenceConfig.model_validate(generation.inference | forced),
        dropout={"dropout": published.dropout, "attention_dropout": published.attention_dropout},
        lineage=HFOrigin(dict(config), generation.raw, list(generation.ignored), list(published.notices)),
        quantization=quantization,
    )
