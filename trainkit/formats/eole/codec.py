"""The codec that eole's transforms, vocab.json and tokenizer make."""

import re
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from trainkit.config.sections.tokenizers import Side, SpecialTokens
from trainkit.config.sections.transform_options import AMENDED, TransformKeys
from trainkit.config.sections.transforms import (
    BUILT_IN,
    FILE_KEYS,
    TOKENIZERS,
    TransformsConfig,
    acts_outside_training,
    tokenizers_among,
)
from trainkit.data.codec.base import NativeCodec, TextCodec
from trainkit.data.codec.hf import Framing, HFCodec
from trainkit.data.codec.loading import load_subword_model
from trainkit.errors import UserError
from trainkit.families.base import ConfigReader
from trainkit.hub.models import fetch_model
from trainkit.storage import read_json, write_json
from trainkit.tokenization.bpe import Merges
from trainkit.tokenization.hf import HFTokenizer
from trainkit.tokenization.hf_pipeline import PIPELINE_FILE
from trainkit.tokenization.hf_settings import GENERIC, TOKENIZER_CONFIG_FILE
from trainkit.tokenization.sentencepiece import SubwordModel
from trainkit.tokenization.vocabulary import Vocabulary, filler

# eole's vocab.json: the tokens of both sides, and which of them are special.


_FILLER = re.compile(r"averyunlikelytoken\d+")
_USUAL = {"unk_token": "<unk>", "pad_token": "<blank>", "bos_token": "<s>", "eos_token": "</s>"}


@dataclass(frozen=True)
class _Content:
    src: list[str]
    tgt: list[str]
    specials: dict[str, str | None] | None = None
    decoder_start_token: str | None = "<s>"


@dataclass(frozen=True)
class EoleVocabulary:
    """`tokens` has the sides that the model has. `start` is empty if the decoder opens with no token."""

    path: Path
    tokens: dict[Side, list[str]]
    specials: dict[str, str]
    start: str

    @classmethod
    def read(cls, path: Path, *, translates: bool) -> "EoleVocabulary":
        try:
            content = TypeAdapter(_Content).validate_python(read_json(path))
        except ValidationError as error:
            fault = "must list the tokens of src and tgt, as eole writes it"
            raise UserError(f"{path}: {fault}; copy the file again") from error
        if not translates and content.src != content.tgt:
            fault = "has one vocabulary for the input and another for the output"
            raise UserError(f"{path}: {fault}, which trainkit does not implement for a language model")
        tokens: dict[Side, list[str]] = (
            {"src": content.src, "tgt": content.tgt} if translates else {"src": content.src}
        )
        specials = {role: token for role, token in (content.specials or _USUAL).items() if token}
        return cls(path, tokens, specials, content.decoder_start_token or "")

    def native(self) -> tuple[dict[Side, Vocabulary], SpecialTokens]:
        specials = self._special_tokens()
        for tokens in self.tokens.values():
            if twice := [token for token, count in Counter(tokens).items() if count > 1]:
                raise UserError(f"{self.path}: lists {twice[0]!r} twice, so its id is ambiguous")
        vocabularies = {
            side: Vocabulary(
                [filler(index) if _FILLER.fullmatch(token) else token for index, token in enumerate(tokens)],
                specials.unk_token,
            )
            for side, tokens in self.tokens.items()
        }
        return vocabularies, specials

    def _special_tokens(self) -> SpecialTokens:
        output = set(self.tokens.get("tgt", self.tokens["src"]))
        end = self.specials.get("eos_token", "")
        start = {"decoder_start_token": self.start} if self.start or "tgt" in self.tokens else {}
        for role, token in ({"eos_token": end} | start).items():
            if token not in output:
                raise UserError(f"{self.path}: its {role}, {token!r}, is not among its tokens")
        # Nothing reads these two, so one that the vocabulary lacks may as well be the end token.
        unread = {role: self.specials.get(role) for role in ("pad_token", "bos_token")}
        return SpecialTokens(
            unk_token=self._unknown_token(end),
            eos_token=end,
            decoder_start_token=self.start,
            **{role: token if token in output else end for role, token in unread.items()},
        )

    def _unknown_token(self, end: str) -> str:
        """Without one, eole gives unknown tokens the id 0."""
        for token in (self.specials.get("unk_token"), _USUAL["unk_token"], *self.tokens["src"][:1]):
            if token and token != end and all(token in tokens for tokens in self.tokens.values()):
                return token
        raise UserError(
            f"{self.path}: has no unk_token that differs from its eos_token, and trainkit needs one"
        )


# The codec of an eole language model that splits text with `huggingface_tokenize`.


def eole_hf_codec(source: Path, vocabulary: EoleVocabulary, inference: dict[str, Any]) -> HFCodec:
    """eole takes the tokenizer.json at `source` as it stands, and the special tokens from its vocab.json."""
    if "tgt" in vocabulary.tokens:
        fault = "trainkit does not implement eole's translation models with huggingface_tokenize"
        raise UserError(f"{vocabulary.path.parent}: {fault}; name the model that it was converted from")
    tokens = vocabulary.tokens["src"]
    named = {role: token for role, token in vocabulary.specials.items() if token in tokens}
    tokenizer = _load(source, named | {"chat_template": inference.get("chat_template")}, vocabulary.start)
    stops = [named.get("eos_token"), *(inference.get("optional_eos") or ())]
    for token in filter(None, (*stops, vocabulary.start)):
        if token not in tokens or tokenizer.tokens[tokens.index(token) :][:1] != [token]:
            raise UserError(
                f"{vocabulary.path} and {source} do not give {token} the same id, so they do not fit"
            )
    framing = Framing(tuple(tokens.index(token) for token in stops if token))
    return HFCodec.of(tokenizer, len(tokens), framing, translates=False)


def _load(source: Path, settings: dict[str, Any], start: str) -> HFTokenizer:
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(source))
    except Exception as error:  # The library raises nothing more specific.
        raise UserError(f"{source}: is not a tokenizer ({error}); copy the file again") from error
    added = tokenizer.encode("").tokens
    if added and added != [start or added[0]]:
        fault = f"puts {' '.join(added)} around each text, besides eole's start token"
        raise UserError(f"{source}: {fault}, which trainkit does not implement")
    known = {
        role: each
        for role, each in settings.items()
        if each and (role == "chat_template" or tokenizer.token_to_id(each) is not None)
    }
    with tempfile.TemporaryDirectory(prefix="trainkit-tokenizer-") as name:
        folder = Path(name)
        if start and not added and (start_id := tokenizer.token_to_id(start)) is not None:
            tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
                single=["start", "$A"], special_tokens=[{"id": "start", "ids": [start_id], "tokens": [start]}]
            )
        tokenizer.save(str(folder / PIPELINE_FILE))
        write_json(folder / TOKENIZER_CONFIG_FILE, {"tokenizer_class": GENERIC, **known})
        return HFTokenizer.load(folder)


# Each option's value that asks for nothing, and what any other asks for.
_FEATURES = {
    "replace_newline_sentinel": (True, "｟newline｠ to be split like other text"),
    "src_vocab_threshold": (0, "pieces that are limited to a list"),
    "tgt_vocab_threshold": (0, "pieces that are limited to a list"),
}
# These act only beside a feature that is refused, or in eole's training.
_HARMLESS = ("src_subword_vocab", "tgt_subword_vocab", "langid")
# What a target has in eole, where trainkit would take the source's.
_OWN_TARGET = {"onmt_tokenize": {"tgt_subword_type": "none", "tgt_onmttok_kwargs": {"mode": "none"}}}
_SPLITTING = ("tgt_subword_model", *_OWN_TARGET["onmt_tokenize"])
_FOLDER = "${MODEL_PATH}"


@dataclass(frozen=True)
class EoleTransforms:
    """`keys` are those of the corpus that `names` come from, if they do."""

    folder: Path
    names: list[str]
    options: TransformsConfig
    keys: TransformKeys

    @classmethod
    def read(cls, config: ConfigReader, folder: Path) -> "EoleTransforms":
        listing = _listing(config)
        names = _names(listing)
        if absent := [name for name in names if name not in BUILT_IN]:
            listing.reject("transforms", f"lists {absent[0]}, which trainkit does not offer")
        names = [name for name in names if name in BUILT_IN]
        options = {name: _options(config, name) for name in names}
        own_keys = [key for name in names if name in AMENDED for key in AMENDED[name].model_fields]
        keys = {key: listing.get(key) for key in own_keys if listing.get(key) not in (None, "")}
        return cls(
            folder, names, TransformsConfig.model_validate(options), TransformKeys.model_validate(keys)
        )

    @property
    def recipe(self) -> dict[str, Any]:
        options = self.options.model_dump(exclude_none=True, exclude=dict.fromkeys(TOKENIZERS, FILE_KEYS))
        return {"transforms": self.names, "transforms_configs": options}

    def codec(self, vocabulary: EoleVocabulary, inference: dict[str, Any], hub_name: str | None) -> TextCodec:
        """`hub_name` is that of the published model which this one was converted from."""
        tokenizer = next(iter(tokenizers_among(self.names)), None)
        codec: TextCodec
        if tokenizer == "huggingface_tokenize":
            codec = eole_hf_codec(self._pipeline_file(hub_name), vocabulary, inference)
        else:
            vocabularies, specials = vocabulary.native()
            models = {side: self._subwords(tokenizer, side) for side in vocabularies} if tokenizer else {}
            subwords = {side: model for side, model in models.items() if model}
            codec = NativeCodec(vocabularies, [], self.options, subwords=subwords, specials=specials)
        lasting = list(filter(acts_outside_training, self.names))
        return replace(codec, transforms=lasting, options=self.options, keys=self.keys)

    def _subwords(self, tokenizer: str, side: Side) -> SubwordModel | Merges | None:
        options = self.options.of(tokenizer)
        if options.kind(side) == "none":
            return None
        path = self._file(options.model(side), f"{tokenizer}.{side}_subword_model")
        return load_subword_model(path, options.kind(side))

    def _pipeline_file(self, hub_name: str | None) -> Path:
        options = self.options.of("huggingface_tokenize")
        if not options.path and (name := options.huggingface_model or hub_name):
            return fetch_model(name, weights=False).folder / PIPELINE_FILE
        return self._file(options.path, "huggingface_tokenize.path")

    def _file(self, written: str | None, key: str) -> Path:
        """In a folder that has moved, it is the file of that name."""
        named = Path((written or "").replace(_FOLDER, str(self.folder)))
        for path in (self.folder / named, self.folder / named.name, named):
            if path.is_file():
                return path
        fault = f"is {written}, which does not exist; copy it into this folder" if written else "is missing"
        raise UserError(f"{self.folder}: transforms_configs.{key} of its config.json {fault}")


def _listing(config: ConfigReader) -> ConfigReader:
    """What lists the transforms. eole predicts with the run's list, but many runs have theirs by corpus."""
    if any(name not in BUILT_IN or acts_outside_training(name) for name in _names(config)):
        return config
    data = config.section("data", {})
    corpora = [data.section(name, {}) for name in sorted(data.given, key=lambda name: name != "valid")]
    return next((each for each in corpora if tokenizers_among(_names(each))), config)


def _names(section: ConfigReader) -> list[str]:
    names = section.get("transforms") or []
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return names
    section.reject("transforms", "must be a list of names")
    return []


def _options(config: ConfigReader, name: str) -> dict[str, Any]:
    own = config.section("transforms_configs", {}).section(name, _OWN_TARGET.get(name, {}))
    for key, feature in _FEATURES.items():
        if own.get(key) is not None:
            own.check_equal(key, *feature)
    values = {key: own.get(key) for key in (*_OWN_TARGET.get(name, ()), *own.given)}
    # With one vocabulary, eole splits the target as it does the source, whatever the target's keys say.
    unread = [*_FEATURES, *_HARMLESS, *(_SPLITTING if config.get("share_vocab") else ())]
    unread += ["huggingface_model"] if values.get("path") else []
    return {key: value for key, value in values.items() if value is not None and key not in unread}
