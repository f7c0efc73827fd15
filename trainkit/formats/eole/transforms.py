"""The transforms in eole's config.json, and the codec that they make with its vocabulary."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainkit.config.tokenizer_options import Side
from trainkit.config.transform_options import AMENDED, TransformKeys
from trainkit.config.transforms import (
    BUILT_IN,
    FILE_KEYS,
    TOKENIZERS,
    TransformsConfig,
    acts_outside_training,
    tokenizers_among,
)
from trainkit.data.codec import NativeCodec, TextCodec
from trainkit.data.codec_loading import load_subword_model
from trainkit.errors import UserError
from trainkit.formats.eole.published_tokenizer import eole_hf_codec
from trainkit.formats.eole.vocabulary import EoleVocabulary
from trainkit.formats.families.settings import ConfigReader
from trainkit.runs import hub
from trainkit.text.merges import Merges
from trainkit.text.pipeline import PIPELINE_FILE
from trainkit.text.subwords import SubwordModel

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
            listing.refuse("transforms", f"lists {absent[0]}, which trainkit does not offer")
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
            return hub.fetch(name, weights=False).folder / PIPELINE_FILE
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
    data = config.within("data", {})
    corpora = [data.within(name, {}) for name in sorted(data.given, key=lambda name: name != "valid")]
    return next((each for each in corpora if tokenizers_among(_names(each))), config)


def _names(section: ConfigReader) -> list[str]:
    names = section.get("transforms") or []
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return names
    section.refuse("transforms", "must be a list of names")
    return []


def _options(config: ConfigReader, name: str) -> dict[str, Any]:
    own = config.within("transforms_configs", {}).within(name, _OWN_TARGET.get(name, {}))
    for key, feature in _FEATURES.items():
        if own.get(key) is not None:
            own.require(key, *feature)
    values = {key: own.get(key) for key in (*_OWN_TARGET.get(name, ()), *own.given)}
    # With one vocabulary, eole splits the target as it does the source, whatever the target's keys say.
    unread = [*_FEATURES, *_HARMLESS, *(_SPLITTING if config.get("share_vocab") else ())]
    unread += ["huggingface_model"] if values.get("path") else []
    return {key: value for key, value in values.items() if value is not None and key not in unread}
