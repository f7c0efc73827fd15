"""Reads and writes all of a Hugging Face folder but its weights.

That is config.json, the generation settings, and the tokenizer, to which a native SentencePiece model is
converted.
"""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.root import DEFAULT_CONTEXT_LENGTH
from trainkit.data.codec.base import NativeCodec, TextCodec
from trainkit.data.codec.hf import Framing, HFCodec
from trainkit.errors import UserError
from trainkit.families.registry import (
    read_config,
    write_config,
)
from trainkit.formats.description import CONFIG_FILE, HFOrigin, ModelDescription
from trainkit.formats.hf.generation import GENERATION_FILE, Generation, generation_config, read_generation
from trainkit.formats.hf.own_settings import system_preamble, with_own_settings, without_own_settings
from trainkit.formats.hf.quantization_config import split_config
from trainkit.readers.words import NEWLINE
from trainkit.specs.backend import TransformersSpec
from trainkit.storage import write_json
from trainkit.tokenization.hf import HFTokenizer
from trainkit.tokenization.hf_settings import (
    GENERIC,
    PIPELINE_FILE,
    TEMPLATE_FILE,
    TEMPLATE_FOLDER,
    TOKENIZER_CONFIG_FILE,
    AddedToken,
)
from trainkit.tokenization.sentencepiece import WORD_START, SubwordModel

logger = logging.getLogger(__name__)

FRAMING_KEY = "trainkit_follows_tokenizer"
"""Marks a translation model that takes its tokenizer's special tokens and its config's start token, where
its family has conventions of its own."""


def describe_hf_folder(folder: Path, config: Mapping[str, Any]) -> ModelDescription:
    """Reads a folder's description. `config` is its parsed config.json."""
    return with_own_settings(_as_published(folder, without_own_settings(config)), config, folder)


def _as_published(folder: Path, config: Mapping[str, Any]) -> ModelDescription:
    config, quantization = split_config(config, str(folder / CONFIG_FILE))
    parsed = read_config(config, str(folder / CONFIG_FILE))
    architecture, generation = parsed.architecture, read_generation(folder, config)
    codec, inference = read_codec(
        folder, config, generation, parsed.vocabulary_size, translates=architecture.encoder is not None
    )
    return ModelDescription(
        architecture,
        codec,
        architecture.n_positions or DEFAULT_CONTEXT_LENGTH,
        inference,
        dropout={"dropout": parsed.dropout, "attention_dropout": parsed.attention_dropout},
        lineage=HFOrigin(
            dict(config), generation.raw, list(generation.ignored), list(parsed.notices), folder
        ),
        quantization=quantization,
    )


def read_codec(
    folder: Path, config: Mapping[str, Any], generation: Generation, rows: int, *, translates: bool
) -> tuple[HFCodec, InferenceConfig]:
    """A folder's codec, for an embedding of `rows` rows, and its decoding defaults."""
    tokenizer, ids = HFTokenizer.load(folder), (generation.end_ids, generation.decoder_start_id)
    framing = Framing.published(config["model_type"], tokenizer, *ids) if translates else Framing(*ids)
    if translates and config.get(FRAMING_KEY):
        framing = Framing(*ids, follows_tokenizer=True)
    codec = HFCodec.of(tokenizer, rows, framing, translates=translates)
    chosen = generation.decoder_start_id if codec.starts_with_language else generation.forced_first_id
    language = next((name for name, token in codec.languages.items() if token == chosen), None)
    forced = {"tgt_lang": language} if language else {}
    return codec, InferenceConfig.model_validate(generation.inference | forced)


def hf_config(stored: ModelDescription) -> dict[str, Any]:
    """The config.json of the model with its adapter merged. `with_dtype` completes it."""
    # The output has no remote code, and was not trained with any.
    return {key: each for key, each in _config_of(stored).items() if key != "auto_map"}


def _config_of(stored: ModelDescription) -> dict[str, Any]:
    description = stored.folded
    if isinstance(description.architecture, TransformersSpec):
        return description.architecture.config_for(description.codec.sizes[0])
    codec, lineage = hf_codec(description), description.lineage
    is_untied = description.architecture != stored.architecture
    positions = {"n_positions": description.architecture.n_positions or description.context_length}
    architecture = description.architecture.without_heads.model_copy(update=positions)
    try:
        config = write_config(architecture, codec.sizes[0], lineage.config if lineage else None)
    except UserError as error:
        if not is_untied:
            raise
        cause = "Merging the adapter unties the embeddings; export it with --format peft"
        raise UserError(f"{error}\n{cause}") from error
    if codec.translates and not lineage:
        _check_same_framing(codec, config["model_type"])
    if is_untied:
        logger.info("The adapter acts on one use of the tied embeddings, so the output unties them")
    if description.architecture.add_estimator:
        logger.warning("No family has an estimator, so the output leaves that head out")
    return config | ({} if lineage else _token_ids(codec))


def _check_same_framing(codec: HFCodec, model_type: str) -> None:
    """A model trained from scratch only ends its texts, where its tokenizer may add other tokens."""
    published = replace(codec, framing=Framing.published(model_type, codec.tokenizer, (), codec.start_id))
    ours, theirs = (
        (each.framed_source([], None, 9), each.framed_target([], None), each.languages)
        for each in (codec, published)
    )
    if ours != theirs:
        fault = f"as a {model_type} model, this one would get other special tokens than it was trained with"
        raise UserError(f"{fault}; export it with --format ctranslate2")


def with_dtype(config: dict[str, Any], types: Iterable[object]) -> dict[str, Any]:
    """The config as it is written beside weights of those dtypes."""
    name = str(Counter(types).most_common(1)[0][0]).removeprefix("torch.")
    kept = {key: value for key, value in config.items() if key != "_name_or_path"}
    # transformers 4 and 5 each load the model in the dtype that their key names.
    return kept | {"dtype": name, "torch_dtype": name}


def hf_codec(description: ModelDescription) -> HFCodec:
    """The model's tokenizer as a Hugging Face one."""
    codec = description.codec
    if not (converted := codec if isinstance(codec, HFCodec) else _to_hf_codec(codec)):
        problem = "this model's tokenizer is of a kind that this format cannot hold"
        hint = "train a language model with sentencepiece at its defaults, or any with huggingface_tokenize"
        raise UserError(f"{problem}; export it with --format ctranslate2, or {hint}")
    return converted


def write_settings(folder: Path, description: ModelDescription) -> None:
    """Writes the tokenizer, the chat templates and generation_config.json."""
    codec, lineage, inference = hf_codec(description), description.lineage, description.inference
    languages = inference.model_dump(include={"src_lang", "tgt_lang"})
    codec.tokenizer.write(folder, **{key: each for key, each in languages.items() if each in codec.languages})
    write_system_prompt(folder, inference.system_prompt)
    # The model's order comes first, so that an unchanged list stays as it is.
    end_ids = list(dict.fromkeys([*codec.framing.stop_ids, *codec.end_ids]))
    generation = generation_config(lineage.generation if lineage else _token_ids(codec), inference, end_ids)
    if codec.framing.follows_tokenizer and not codec.starts_with_language:
        generation["decoder_start_token_id"] = codec.start_id
    if inference.tgt_lang and inference.tgt_lang in codec.languages:
        key = "decoder_start_token_id" if codec.starts_with_language else "forced_bos_token_id"
        generation[key] = codec.languages[inference.tgt_lang]
    write_json(folder / GENERATION_FILE, generation)


def _token_ids(codec: HFCodec) -> dict[str, Any]:
    """The special tokens' ids, for a model that has no Hugging Face config to take them from."""
    tokenizer = codec.tokenizer
    start = (
        {"decoder_start_token_id": codec.start_id} if codec.translates else {"pad_token_id": tokenizer.pad_id}
    )
    return {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eos_id, **start}


def write_system_prompt(folder: Path, prompt: str | None) -> None:
    """Puts `inference.system_prompt` into the chat templates that a tokenizer has written to `folder`."""
    paths = [*folder.glob(TEMPLATE_FILE), *folder.glob(f"{TEMPLATE_FOLDER}/*.jinja")]
    templates = {str(path): path.read_bytes().decode() for path in paths}
    for path, text in with_system_prompt(templates, prompt).items():
        Path(path).write_bytes(text.encode())


def with_system_prompt(templates: Mapping[str, str], prompt: str | None) -> Mapping[str, str]:
    """Chat templates that add `inference.system_prompt` to a conversation with no system turn.

    No format has another place for it, so without a template it is dropped, with a warning.
    """
    if not prompt:
        return templates
    if not templates:
        logger.warning("The output drops inference.system_prompt, as it has no chat template")
    return {name: system_preamble(prompt) + text for name, text in templates.items()}


def _to_hf_codec(codec: TextCodec) -> HFCodec | None:
    """Converts a language model's SentencePiece BPE, if it normalizes nothing and adds no leading space.

    The ids are the same, but for a literal U+2581, which trainkit encodes as bytes. A tokenizer.json rewrites
    spaces to that character before it looks anything up, and so cannot tell the two apart.
    """
    if not isinstance(codec, NativeCodec) or codec.translates or codec.tokenizer_name != "sentencepiece":
        return None
    model, specials = codec.subwords["src"], codec.specials
    assert isinstance(model, SubwordModel)
    if not model.is_lossless or model.kind != "bpe" or model.marks_starts:
        return None
    if not all(map(codec.output_vocabulary.__contains__, model.pieces())):
        return None
    config = {
        "tokenizer_class": GENERIC,
        "bos_token": specials.start_token,
        "eos_token": specials.eos_token,
        "unk_token": specials.unk_token,
        "pad_token": specials.pad_token,
        "split_special_tokens": True,
    }
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, PIPELINE_FILE), _pipeline(codec, model))
        write_json(Path(folder, TOKENIZER_CONFIG_FILE), {key: each for key, each in config.items() if each})
        tokenizer = HFTokenizer.load(Path(folder))
    return HFCodec.of(tokenizer, codec.sizes[0], Framing((codec.end_id,)), translates=False)


def _pipeline(codec: NativeCodec, model: SubwordModel) -> dict[str, Any]:
    """The content of tokenizer.json."""
    vocabulary, specials = codec.output_vocabulary, codec.specials
    added = [AddedToken(each, special=True) for each in specials.special_tokens()]
    added += [AddedToken(each) for each in model.training_options()["user_defined_symbols"]]
    bos = specials.start_token
    start = [] if codec.start_id is None else [{"SpecialToken": {"id": bos, "type_id": 0}}]
    first, second = ([*start, {"Sequence": {"id": each, "type_id": 0}}] for each in "AB")
    restore_spaces = {"type": "Replace", "pattern": {"String": WORD_START}, "content": " "}
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[each.content], **asdict(each)} for each in added],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": WORD_START},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": first,
            "pair": first + second,
            "special_tokens": {bos: {"id": bos, "ids": [codec.start_id], "tokens": [bos]}} if start else {},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [restore_spaces, {"type": "ByteFallback"}, {"type": "Fuse"}],
        },
        "model": {
            "type": "BPE",
            "vocab": {"\n" if each == NEWLINE else each: at for at, each in enumerate(vocabulary.tokens)},
            "merges": model.merges(),
            "unk_token": specials.unk_token,
            "fuse_unk": True,
            "byte_fallback": model.has_bytes,
        },
    }
