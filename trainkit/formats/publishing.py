"""What stands beside the weights in a Hugging Face folder: config, tokenizer and generation settings."""

import logging
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trainkit.data.published_codec import HFCodec
from trainkit.errors import UserError
from trainkit.formats.converted_tokenizer import to_hf_codec
from trainkit.formats.description import ModelDescription
from trainkit.formats.families import write_config
from trainkit.formats.generation import GENERATION_FILE, generation_config
from trainkit.storage import write_json

logger = logging.getLogger(__name__)


def hf_codec(description: ModelDescription) -> HFCodec:
    codec = description.codec
    if not (published := codec if isinstance(codec, HFCodec) else to_hf_codec(codec)):
        fault = "this model's tokenizer is of a kind that this format cannot hold"
        hint = "train a language model with sentencepiece at its defaults, or any with huggingface_tokenize"
        raise UserError(f"{fault}; export it with --format ctranslate2, or {hint}")
    return published


def hf_config(stored: ModelDescription) -> dict[str, Any]:
    """Of the model with its adapter folded in, but for the type of its weights."""
    description = stored.folded
    codec, lineage = hf_codec(description), description.lineage
    is_untied = description.architecture != stored.architecture
    positions = {"n_positions": description.architecture.n_positions or description.context_length}
    architecture = description.architecture.without_estimator.model_copy(update=positions)
    try:
        config = write_config(architecture, codec.sizes[0], lineage.config if lineage else None)
    except UserError as error:
        if not is_untied:
            raise
        cause = "Folding the adapter in unties the embeddings; export it with --format peft"
        raise UserError(f"{error}\n{cause}") from error
    if is_untied:
        logger.info("The adapter acts on one use of the tied embeddings, so the output unties them")
    if description.architecture.add_estimator:
        logger.warning("No family has an estimator, so the output leaves that head out")
    return config | ({} if lineage else _token_ids(codec))


def with_type(config: dict[str, Any], types: Iterable[object]) -> dict[str, Any]:
    """The config as it is written beside weights of those torch types."""
    name = str(Counter(types).most_common(1)[0][0]).removeprefix("torch.")
    kept = {key: value for key, value in config.items() if key != "_name_or_path"}
    # transformers 4 and 5 each load the model in the type that their own key names.
    return kept | {"dtype": name, "torch_dtype": name}


def _token_ids(codec: HFCodec) -> dict[str, Any]:
    """For a model that has no published config to take them from."""
    tokenizer = codec.tokenizer
    start = (
        {"decoder_start_token_id": codec.start_id} if codec.translates else {"pad_token_id": tokenizer.pad_id}
    )
    return {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id, **start}


def write_settings(folder: Path, description: ModelDescription) -> None:
    codec, lineage, inference = hf_codec(description), description.lineage, description.inference
    codec.tokenizer.write(folder)
    # The model's own order comes first, so that an unchanged list stays as it is.
    end_ids = list(dict.fromkeys([*codec.framing.stop_ids, *codec.end_ids]))
    generation = generation_config(lineage.generation if lineage else _token_ids(codec), inference, end_ids)
    if inference.tgt_lang and inference.tgt_lang in codec.languages:
        generation["forced_bos_token_id"] = codec.languages[inference.tgt_lang]
    write_json(folder / GENERATION_FILE, generation)
