"""Builds a codec from an eole folder's transforms, vocab.json and tokenizer."""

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
    DOCIFY,
    FILE_KEYS_BY_NAME,
    PAIR_FILES,
    TransformsConfig,
    acts_outside_training,
    tokenizers_among,
    with_docify,
)
from trainkit.data.codec.base import NativeCodec, TextCodec
from trainkit.data.codec.hf import Framing, HFCodec
from trainkit.data.codec.loading import load_subword_model
from trainkit.data.transforms.pair_lists import PairList
from trainkit.errors import UserError
from trainkit.families.base import ConfigReader
from trainkit.hub.models import fetch_model
from trainkit.storage import read_json, write_json
from trainkit.tokenization.bpe import Merges
from trainkit.tokenization.hf import HFTokenizer
from trainkit.tokenization.hf_settings import GENERIC, PIPELINE_FILE, TOKENIZER_CONFIG_FILE
from trainkit.tokenization.sentencepiece import SubwordModel
from trainkit.tokenization.vocabulary import Vocabulary, filler

_FILLER = re.compile(r"averyunlikelytoken\d+")
_DEFAULT_SPECIALS = {"unk_token": "<unk>", "pad_token": "<blank>", "bos_token": "<s>", "eos_token": "</s>"}

# Each option's neutral value, and the unsupported feature that any other value asks for.
_UNSUPPORTED = {
    "replace_newline_sentinel": (True, "｟newline｠ to be split like other text"),
    "src_vocab_threshold": (0, "pieces that are limited to a list"),
    "tgt_vocab_threshold": (0, "pieces that are limited to a list"),
}
# These matter only with an unsupported feature, or in eole's training.
_IGNORED = ("src_subword_vocab", "tgt_subword_vocab", "langid")
# eole's defaults for the target side, where trainkit would take the source's.
_TARGET_DEFAULTS = {"onmt_tokenize": {"tgt_subword_type": "none", "tgt_onmttok_kwargs": {"mode": "none"}}}
_SPLITTING = ("tgt_subword_model", *_TARGET_DEFAULTS["onmt_tokenize"])
_FOLDER = "${MODEL_PATH}"


@dataclass(frozen=True)
class _VocabFile:
    src: list[str]
    tgt: list[str]
    specials: dict[str, str | None] | None = None
    decoder_start_token: str | None = "<s>"


@dataclass(frozen=True)
class EoleVocabulary:
    """eole's vocab.json: the tokens of each side that the model has, and which of them are special.

    `start` is empty if the decoder starts with no token.
    """

    path: Path
    tokens: dict[Side, list[str]]
    specials: dict[str, str]
    start: str

    @classmethod
    def read(cls, path: Path, *, translates: bool) -> "EoleVocabulary":
        try:
            content = TypeAdapter(_VocabFile).validate_python(read_json(path))
        except ValidationError as error:
            problem = "must list the tokens of src and tgt, as eole writes it"
            raise UserError(f"{path}: {problem}; copy the file again") from error
        if not translates and content.src != content.tgt:
            problem = "has one vocabulary for the input and another for the output"
            raise UserError(f"{path}: {problem}, which trainkit does not implement for a language model")
        tokens: dict[Side, list[str]] = (
            {"src": content.src, "tgt": content.tgt} if translates else {"src": content.src}
        )
        specials = {role: token for role, token in (content.specials or _DEFAULT_SPECIALS).items() if token}
        return cls(path, tokens, specials, content.decoder_start_token or "")

    def native(self) -> tuple[dict[Side, Vocabulary], SpecialTokens]:
        specials = self._special_tokens()
        for tokens in self.tokens.values():
            if duplicates := [token for token, count in Counter(tokens).items() if count > 1]:
                raise UserError(f"{self.path}: lists {duplicates[0]!r} twice, so its id is ambiguous")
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
        unused = {role: self.specials.get(role) for role in ("pad_token", "bos_token")}
        return SpecialTokens(
            unk_token=self._unknown_token(end),
            eos_token=end,
            decoder_start_token=self.start,
            **{role: token if token in output else end for role, token in unused.items()},
        )

    def _unknown_token(self, end: str) -> str:
        """The unknown token. Without one, eole gives unknown words the id 0."""
        for token in (
            self.specials.get("unk_token"),
            _DEFAULT_SPECIALS["unk_token"],
            *self.tokens["src"][:1],
        ):
            if token and token != end and all(token in tokens for tokens in self.tokens.values()):
                return token
        raise UserError(
            f"{self.path}: has no unk_token that differs from its eos_token, and trainkit needs one"
        )


def _hf_codec(source: Path, vocabulary: EoleVocabulary, inference: dict[str, Any]) -> HFCodec:
    """The codec of a language model that uses `huggingface_tokenize`.

    eole takes the tokenizer.json at `source` as it is, and the special tokens from its vocab.json.
    """
    if "tgt" in vocabulary.tokens:
        problem = "trainkit does not implement eole's translation models with huggingface_tokenize"
        raise UserError(f"{vocabulary.path.parent}: {problem}; name the model that it was converted from")
    tokens = vocabulary.tokens["src"]
    named = {role: token for role, token in vocabulary.specials.items() if token in tokens}
    tokenizer = _load_tokenizer(
        source, named | {"chat_template": inference.get("chat_template")}, vocabulary.start
    )
    stops = [named.get("eos_token"), *(inference.get("optional_eos") or ())]
    for token in filter(None, (*stops, vocabulary.start)):
        if token not in tokens or tokenizer.tokens[tokens.index(token) :][:1] != [token]:
            raise UserError(
                f"{vocabulary.path} and {source} do not give {token} the same id, so they do not fit"
            )
    framing = Framing(tuple(tokens.index(token) for token in stops if token))
    return HFCodec.of(tokenizer, len(tokens), framing, translates=False)


def _load_tokenizer(source: Path, settings: dict[str, Any], start: str) -> HFTokenizer:
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(source))
    except Exception as error:  # The library raises nothing more specific.
        raise UserError(f"{source}: is not a tokenizer ({error}); copy the file again") from error
    added = tokenizer.encode("").tokens
    if added and added != [start or added[0]]:
        problem = f"puts {' '.join(added)} around each text, besides eole's start token"
        raise UserError(f"{source}: {problem}, which trainkit does not implement")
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


@dataclass(frozen=True)
class EoleTransforms:
    """An eole model's transforms. If `names` come from a corpus, `keys` are that corpus's options.

    `trained` has the lists of all its corpora.
    """

    folder: Path
    names: list[str]
    options: TransformsConfig
    keys: TransformKeys
    trained: list[list[str]]

    @classmethod
    def read(cls, config: ConfigReader, folder: Path) -> "EoleTransforms":
        section = _transforms_section(config)
        names = _names(section)
        if absent := [name for name in names if name not in BUILT_IN]:
            section.reject("transforms", f"lists {absent[0]}, which trainkit does not offer")
        names = [name for name in names if name in BUILT_IN]
        data = config.section("data", {})
        trained = [_names(each) for each in (config, *(data.section(name, {}) for name in data.given))]
        # These shape the vocabulary or the input, even where only a training corpus lists them.
        lasting = [name for name in (DOCIFY, *PAIR_FILES) if any(name in each for each in trained)]
        options = {name: _options(config, name) for name in (*names, *lasting)}
        corpus_keys = [key for name in names if name in AMENDED for key in AMENDED[name].model_fields]
        keys = {key: section.get(key) for key in corpus_keys if section.get(key) not in (None, "")}
        return cls(
            folder,
            names,
            TransformsConfig.model_validate(options),
            TransformKeys.model_validate(keys),
            trained,
        )

    @property
    def recipe(self) -> dict[str, Any]:
        # The codec has the content of all files but the one that only training reads.
        files = {name: keys for name, keys in FILE_KEYS_BY_NAME.items() if name != "inlinetags"}
        options = self.options.model_dump(exclude_none=True, exclude=files)
        return {"transforms": self.names, "transforms_configs": options}

    def codec(self, vocabulary: EoleVocabulary, inference: dict[str, Any], hub_name: str | None) -> TextCodec:
        """Builds the codec. `hub_name` is the Hugging Face model that this one was converted from."""
        tokenizer = next(iter(tokenizers_among(self.names)), None)
        codec: TextCodec
        if tokenizer == "huggingface_tokenize":
            codec = _hf_codec(self._pipeline_file(hub_name), vocabulary, inference)
        else:
            vocabularies, specials = vocabulary.native()
            models = {side: self._subwords(tokenizer, side) for side in vocabularies} if tokenizer else {}
            subwords = {side: model for side, model in models.items() if model}
            codec = NativeCodec(vocabularies, [], self.options, subwords=subwords, specials=specials)
        at_inference = with_docify(list(filter(acts_outside_training, self.names)), self.trained)
        codec = replace(codec, transforms=at_inference, options=self.options, keys=self.keys)
        lists = {name: self._pair_list(name) for name in PAIR_FILES if name in at_inference}
        return replace(codec, pair_lists=lists, markers=self._markers(codec))

    def _pair_list(self, name: str) -> PairList:
        options, key = self.options.of(name), PAIR_FILES[name]
        return PairList.read(self._file(getattr(options, key), f"{name}.{key}"), options)

    def _markers(self, codec: TextCodec) -> dict[Side, list[str]]:
        """eole lets its tokenizer split a marker, and the model then knows only the pieces."""
        markers = self.options.markers({name for names in self.trained for name in names})
        if not markers:
            return {}
        split, known = codec.pipeline(tokenizers_among(self.names)).split, codec.vocabularies["src"]
        whole = {each for each in markers["src"] if each in known and each in split(each, "src")}
        return {side: [each for each in tokens if each in whole] for side, tokens in markers.items()}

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
        """Finds a file that the config names, even if the folder has moved."""
        named = Path((written or "").replace(_FOLDER, str(self.folder)))
        for path in (self.folder / named, self.folder / named.name, named):
            if path.is_file():
                return path
        problem = f"is {written}, which does not exist; copy it into this folder" if written else "is missing"
        raise UserError(f"{self.folder}: transforms_configs.{key} of its config.json {problem}")


def _transforms_section(config: ConfigReader) -> ConfigReader:
    """The section that lists the transforms. eole predicts with the run's, but many list them by corpus."""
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
    section = config.section("transforms_configs", {}).section(name, _TARGET_DEFAULTS.get(name, {}))
    for key, feature in _UNSUPPORTED.items():
        if section.get(key) is not None:
            section.check_equal(key, *feature)
    values = {key: section.get(key) for key in (*_TARGET_DEFAULTS.get(name, ()), *section.given)}
    # With one vocabulary, eole splits the target as it does the source, whatever the target's keys say.
    unused = [*_UNSUPPORTED, *_IGNORED, *(_SPLITTING if config.get("share_vocab") else ())]
    unused += ["huggingface_model"] if values.get("path") else []
    return {key: value for key, value in values.items() if value is not None and key not in unused}
