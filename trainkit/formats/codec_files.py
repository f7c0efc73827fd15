"""A codec in a model folder: its files, and its keys of `config.json`."""

from dataclasses import asdict, replace
from datetime import date
from pathlib import Path
from typing import Any

from trainkit.config.data import Side, TransformsConfig
from trainkit.config.recipe import SpecialTokens
from trainkit.config.sizes import MAX_VOCABULARY
from trainkit.config.transform_options import TransformKeys
from trainkit.config.transforms import BUILT_IN, FILE_KEYS, TOKENIZERS, is_plugin
from trainkit.data.codec import NativeCodec, TextCodec
from trainkit.data.published_codec import Framing, HFCodec
from trainkit.errors import UserError
from trainkit.storage import read_json, write_json
from trainkit.text.merges import Merges
from trainkit.text.published import HFTokenizer
from trainkit.text.subwords import SubwordModel
from trainkit.text.vocabulary import Vocabulary

VOCABULARY_FILE = "vocab.json"

_CODES_SUFFIX = ".codes"


def write_codec(folder: Path, codec: TextCodec) -> dict[str, Any]:
    """Returns its keys of config.json."""
    # The folder has its own copies of files, and must not point at the machine that it was trained on.
    unsaved = dict.fromkeys(TOKENIZERS, FILE_KEYS) | dict.fromkeys(codec.options.plugins, True)
    options = codec.options.model_dump(exclude=unsaved, exclude_defaults=True)
    # With their defaults, which a later release of their package may change.
    plugins = {
        name: codec.options.of(name).model_dump(mode="json") for name in filter(is_plugin, codec.transforms)
    }
    return {
        **_write_tokenizer(folder, codec),
        "transforms": list(codec.transforms),
        "transforms_configs": options | plugins,
        "corpus_keys": codec.keys.model_dump(exclude_defaults=True),
        "answers": codec.answers,
        "affix_choices": codec.affix_choices,
    }


def _write_tokenizer(folder: Path, codec: TextCodec) -> dict[str, Any]:
    if isinstance(codec, HFCodec):
        codec.tokenizer.write(folder)
        today = codec.framing.today and codec.framing.today.isoformat()
        return {"published_tokenizer": asdict(codec.framing) | {"rows": codec.sizes[0], "today": today}}
    assert isinstance(codec, NativeCodec)
    files: dict[bytes, str] = {}
    for side, model in codec.subwords.items():
        own_name = (
            f"bpe.{side}{_CODES_SUFFIX}" if isinstance(model, Merges) else f"sentencepiece.{side}.model"
        )
        (folder / files.setdefault(model.serialized, own_name)).write_bytes(model.serialized)
    write_json(folder / VOCABULARY_FILE, {side: each.tokens for side, each in codec.vocabularies.items()})
    return {
        "special_tokens": codec.specials.model_dump(),
        "subword_models": {side: files[model.serialized] for side, model in codec.subwords.items()},
    }


def read_codec(folder: Path, config: dict[str, Any], *, translates: bool) -> TextCodec:
    for name in config["transforms"]:
        if name not in BUILT_IN and not is_plugin(name):
            raise UserError(
                f"{folder}: this model needs the transform {name}; install the package that offers it"
            )
    return replace(
        _read_tokenizer(folder, config, translates=translates),
        transforms=config["transforms"],
        options=TransformsConfig.model_validate(config["transforms_configs"]),
        keys=TransformKeys.model_validate(config.get("corpus_keys", {})),
        answers=config.get("answers", False),
        affix_choices=config.get("affix_choices", {}),
    )


def _read_tokenizer(folder: Path, config: dict[str, Any], *, translates: bool) -> TextCodec:
    if own := config.get("published_tokenizer"):
        if own["rows"] > MAX_VOCABULARY:
            raise ValueError(f"it has over {MAX_VOCABULARY:,} tokens")
        today = own["today"] and date.fromisoformat(own["today"])
        framing = Framing(tuple(own["stop_ids"]), own["decoder_start_id"], today)
        return HFCodec.of(HFTokenizer.load(folder), own["rows"], framing, translates=translates)
    specials = SpecialTokens.model_validate(config["special_tokens"])
    tokens: dict[Side, list[str]] = read_json(folder / VOCABULARY_FILE)
    return NativeCodec(
        vocabularies={side: Vocabulary(own, specials.unk_token) for side, own in tokens.items()},
        subwords={
            side: (Merges if name.endswith(_CODES_SUFFIX) else SubwordModel).load(folder / Path(name).name)
            for side, name in config["subword_models"].items()
        },
        specials=specials,
        transforms=[],
        options=TransformsConfig(),
    )
