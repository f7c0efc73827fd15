"""The tokenizer of a Hugging Face folder, with the ids that transformers' AutoTokenizer gives.

Most tokenizer classes rebuild the pipeline in tokenizer.json, so AutoTokenizer converts a folder the first
time that it is opened, and the result is cached. trainkit's folders hold the converted pipeline, so they
and the data workers need only `tokenizers`.
"""

import codecs
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.storage import write_text
from trainkit.tokenization.byt5 import ByT5Backend
from trainkit.tokenization.chat.templates import check_variables_are_read, with_variables
from trainkit.tokenization.hf_settings import (
    BYT5,
    GENERIC,
    M2M100,
    MARIAN,
    MBART,
    MBART50,
    NLLB,
    PIPELINE_FILE,
    ROLES,
    TEMPLATE_FILE,
    TEMPLATE_FOLDER,
    TOKENIZER_CONFIG_FILE,
    AddedToken,
    TokenizerPipeline,
    TokenizerSettings,
    invalid_tokenizer,
    json_bytes,
    read_bytes,
    read_json,
    read_optional_json,
    read_settings,
)
from trainkit.tokenization.m2m100 import PIECES_FILE, M2M100Backend
from trainkit.tokenization.marian import MarianBackend
from trainkit.tokenization.python_backend import PythonBackend
from trainkit.tokenization.sentencepiece import SubwordModel

_LANGUAGE_TOKENS = {NLLB: "[a-z]{3}_[A-Z][a-z]{3}", MBART: "[a-z]{2}_[A-Z]{2}", MBART50: "[a-z]{2}_[A-Z]{2}"}
_USUAL_END_TOKENS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>")
# These name a path or code, or are written anew, or are part of the written pipeline.
_UNWRITTEN_OPTION = re.compile(
    r".*_(file|path|token|class)|_.*|auto_map|backend|is_local|local_files_only|from_slow|use_fast|legacy"
    r"|chat_template|added_tokens_decoder|additional_special_tokens|(extra|model_specific)_special_tokens"
    r"|(source|target)_spm|vocab"
)
_CLEANED_UP = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_USUAL_INPUTS = ["input_ids", "attention_mask"]
# What AutoTokenizer can make a pipeline from, in a folder that has no tokenizer.json.
_VOCABULARY_FILES = (("vocab.json", "merges.txt"), (PIECES_FILE,), ("spiece.model",))
_LEGACY_FILES = ("special_tokens_map.json", "added_tokens.json")
# The keys of config.json by which AutoTokenizer chooses and patches a tokenizer.
_MODEL_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")


@dataclass(frozen=True, eq=False, repr=False)
class HFTokenizer:
    """A tokenizer with its special tokens and chat templates. It is immutable, and cheap to pickle."""

    _backend: TokenizerPipeline | PythonBackend
    _settings: TokenizerSettings

    @classmethod
    def load(cls, path: Path) -> "HFTokenizer":
        """`path` is a folder, or a tokenizer.json, in which case the files beside it are read too."""
        if not path.exists():
            raise UserError(f"{path}: does not exist; name a model's folder or a {PIPELINE_FILE}")
        folder, source = (path, path / PIPELINE_FILE) if path.is_dir() else (path.parent, path)
        try:
            backend, settings = _load_backend(source)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{path}: a file of this tokenizer lacks an entry, or has one of the wrong kind "
                f"({type(error).__name__}: {error}); fetch {source.name} and {TOKENIZER_CONFIG_FILE} again"
            ) from error
        return cls(backend, _with_end_token(folder, settings, backend.added))

    def __reduce__(self) -> tuple[Any, ...]:
        # The cached lookups are large, and quick to build again.
        return HFTokenizer, (self._backend, self._settings)

    def write(self, folder: Path, **options: Any) -> None:
        """Writes into an existing folder, and removes the chat templates that another tokenizer left.

        `options` replace those of its config.
        """
        for stale in [folder / TEMPLATE_FILE, *(folder / TEMPLATE_FOLDER).glob("*.jinja")]:
            stale.unlink(missing_ok=True)
        files = (
            self._settings.side_files
            | self.files()
            | {TOKENIZER_CONFIG_FILE: json_bytes(self._config() | options)}
        )
        for name, text in self._settings.templates.items():
            files[TEMPLATE_FILE if name == "default" else f"{TEMPLATE_FOLDER}/{name}.jinja"] = text.encode()
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    def files(self) -> dict[str, bytes]:
        """The files that define the tokenization, by name."""
        return self._backend.files()

    def with_tokens(self, tokens: Sequence[str]) -> "HFTokenizer":
        """A copy with each text that is not yet one token added at the next id."""
        new: dict[int, AddedToken] = {}
        next_id = len(self.tokens)
        for token in dict.fromkeys(tokens):
            if self._is_one_token(token):
                continue
            i = self._ids.get(token, next_id)
            if not token or (i != next_id and self.decode([i]) != token):
                raise UserError(
                    f"cannot add the token {token!r}: it is empty, or is how the vocabulary spells other "
                    "text; leave it out"
                )
            new[i] = AddedToken(token)
            next_id = max(next_id, i + 1)
        return replace(self, _backend=self._backend.with_added(new)) if new else self

    def with_template(self, text: str | None) -> "HFTokenizer":
        """`text` takes the place of all templates, the named ones too. None leaves it without any."""
        templates = {} if text is None else {"default": text}
        return replace(self, _settings=replace(self._settings, templates=templates))

    def without_preamble(self, text: str) -> "HFTokenizer":
        """Takes `text` off the start of each template."""
        templates = {name: each.removeprefix(text) for name, each in self._settings.templates.items()}
        return replace(self, _settings=replace(self._settings, templates=templates))

    def with_variables(self, variables: Mapping[str, Any]) -> "HFTokenizer":
        check_variables_are_read(self._settings.templates, variables)
        templates = {name: with_variables(each, variables) for name, each in self._settings.templates.items()}
        return replace(self, _settings=replace(self._settings, templates=templates)) if variables else self

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no special tokens added."""
        return self._backend.encode(text)

    def encode_target(self, text: str) -> list[int]:
        """The same for a translation, which Marian splits by another model."""
        backend = self._backend
        return backend.encode_target(text) if isinstance(backend, MarianBackend) else backend.encode(text)

    def frame(self, language: str | None) -> tuple[list[int], list[int]]:
        """The ids that transformers puts before a text and after it."""
        named = [self.languages[language]] if language and self.languages else []
        if self.ends_with_language:
            return [], [self.eos_id, *named]
        if isinstance(self._backend, TokenizerPipeline) and not self.languages:
            return self._backend.frame
        return named, [self.eos_id]

    @property
    def ends_with_language(self) -> bool:
        """mBART cc25 has `text </s> language`, where the others have `language text </s>`."""
        return self._settings.kind == MBART

    @property
    def hides_languages(self) -> bool:
        """Whether its class frames a text by its language, in a way that trainkit does not know."""
        return self._settings.kind == GENERIC and bool(
            {"src_lang", "tgt_lang"} & self._settings.options.keys()
        )

    @property
    def is_mbart(self) -> bool:
        return self._settings.kind in (MBART, MBART50)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and the characters of `text` that each comes from."""
        return self._backend.encode_with_offsets(text)

    def encode_continuation(self, text: str) -> list[int]:
        """Encodes text that follows other tokens, so without the space that may be put before a text."""
        # No text merges with both a digit and a line break before it.
        for anchor in ("0", "\n"):
            head, ids = self.encode(anchor), self.encode(anchor + text)
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return self.encode(text)

    def within(self, ids: list[int], rows: int) -> list[int]:
        """Returns `ids`, after checking that an embedding of `rows` rows has them all."""
        if (last := max(ids, default=0)) >= rows:
            fault = f"the tokenizer has the token {self.tokens[last]}, but the model has no embedding for it"
            raise UserError(f"{fault}; list it in added_tokens")
        return ids

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text of `ids`, special tokens included, as the continuation of the prompt `after`."""
        known, prompt = self._known(ids), self._known(after)
        if self.special_ids.issuperset(prompt):
            return self._backend.decode(known)
        # Decoders drop the space that starts a text, so something must stand before the continuation.
        anchor = self._backend.decode([self.eos_id])
        return self._backend.decode([self.eos_id, *known])[len(anchor) :]

    def cleaned_up(self, text: str) -> str:
        """Output without the spaces before punctuation, if `clean_up_tokenization_spaces` asks for that."""
        # Many BPE tokenizers have the setting by accident. They keep all spaces, and transformers ignores it.
        is_bpe = isinstance(self._backend, TokenizerPipeline) and self._backend.is_bpe
        if self._settings.options.get("clean_up_tokenization_spaces") and not is_bpe:
            for spaced in _CLEANED_UP:
                text = text.replace(spaced, spaced.strip())
        return text

    @cached_property
    def tokens(self) -> list[str | None]:
        """By id; None for an id that no token has."""
        by_id = {i: token for token, i in self._ids.items()}
        return [by_id.get(i) for i in range(max(by_id) + 1)]

    @property
    def chat_template(self) -> str | None:
        return self._settings.templates.get("default")

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name, such as `default` and `tool_use`."""
        return dict(self._settings.templates)

    @property
    def named_tokens(self) -> dict[str, str]:
        """By the name that templates know them under, such as `eos_token`."""
        return {name: token.content for name, token in self._settings.named.items()}

    @property
    def start_id(self) -> int | None:
        """The token that goes before a plain text, if this tokenizer puts one there."""
        return None if self._settings.kind == NLLB else self._backend.start_id

    @property
    def eos_id(self) -> int:
        return self._ids[self._settings.named["eos_token"].content]

    @property
    def bos_id(self) -> int | None:
        return self._named_id("bos_token")

    @property
    def unk_id(self) -> int | None:
        return self._named_id("unk_token")

    @property
    def pad_id(self) -> int | None:
        return self._named_id("pad_token")

    @cached_property
    def added_ids(self) -> frozenset[int]:
        """The tokens that are matched as a unit in text, special or not."""
        return frozenset(self._backend.added)

    @cached_property
    def special_ids(self) -> frozenset[int]:
        listed = [
            self._ids[token.content] for token in [*self._settings.named.values(), *self._settings.extra]
        ]
        flagged = [i for i, token in self._backend.added.items() if token.special]
        return frozenset([*listed, *flagged, *self.languages.values()])

    @cached_property
    def languages(self) -> dict[str, int]:
        if isinstance(self._backend, M2M100Backend):
            return dict(self._backend.languages)
        pattern, added = _LANGUAGE_TOKENS.get(self._settings.kind), self._backend.added.items()
        return {token.content: i for i, token in added if pattern and re.fullmatch(pattern, token.content)}

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that decides the ids of plain text."""
        matching = [
            [i, token.normalized, token.lstrip, token.rstrip, token.single_word]
            for i, token in self._backend.added.items()
        ]
        facts = [self.tokens, matching, self._backend.rules(), self.start_id, self.eos_id]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    @cached_property
    def _ids(self) -> dict[str, int]:
        return self._backend.vocabulary()

    def _named_id(self, name: str) -> int | None:
        token = self._settings.named.get(name)
        return self._ids[token.content] if token else None

    def _known(self, ids: Sequence[int]) -> list[int]:
        return [i for i in ids if 0 <= i < len(self.tokens) and self.tokens[i] is not None]

    def _is_one_token(self, text: str) -> bool:
        if self._ids.get(text) in self.added_ids:
            return True
        ids = self.encode(text)
        return len(ids) == 1 and self.decode(ids) == text

    def _config(self) -> dict[str, Any]:
        settings, named = self._settings, self.named_tokens
        options, roles = settings.options, {name: each for name, each in named.items() if name not in ROLES}
        # This list replaces the one in which mBART's classes have their languages.
        extra = [*(token.content for token in settings.extra), *(self.languages if self.is_mbart else ())]
        return {
            # The generic class takes the written pipeline as it is. Only translation needs a class's code.
            "tokenizer_class": settings.kind,
            # The generic class of transformers 4 would add token_type_ids, which `generate` refuses.
            "model_input_names": _USUAL_INPUTS,
            **{name: value for name, value in options.items() if not _UNWRITTEN_OPTION.fullmatch(name)},
            **{name: options[name] for name in ("processor_class",) if name in options},
            **({"extra_special_tokens": roles} if roles else {}),
            # A null keeps a class from putting its own default in place of a token that is absent.
            **dict.fromkeys(ROLES),
            **named,
            "additional_special_tokens": list(dict.fromkeys(extra)),
            "added_tokens_decoder": {str(i): asdict(token) for i, token in self._backend.added.items()},
        }


def _load_backend(source: Path) -> tuple[TokenizerPipeline | PythonBackend, TokenizerSettings]:
    """`source` is the folder's tokenizer.json, which may be absent."""
    folder, description = source.parent, read_json(source) if source.exists() else None
    settings = read_settings(folder, description)
    is_remote = "auto_map" in settings.options
    if not is_remote and (backend := _python_backend(folder, settings)):
        return backend, settings
    present = (names for names in _VOCABULARY_FILES if all((folder / name).exists() for name in names))
    vocabulary_files: tuple[str, ...] = () if is_remote or settings.kind == M2M100 else next(present, ())
    if description is None and not vocabulary_files:
        # Given no vocabulary, AutoTokenizer would return an empty tokenizer.
        reason = "its tokenizer is remote code, which is never run" if is_remote else ""
        raise UserError(
            f"{folder}: has no {PIPELINE_FILE}, and {reason or 'no other tokenizer that trainkit can read'}; "
            "write one with transformers: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
        )
    model = read_optional_json(folder / "config.json")
    is_generic = settings.options.get("tokenizer_class") in (None, GENERIC) and not model.get("model_type")
    if description is not None and (
        is_generic or model.get("format") == "trainkit" or settings.kind == M2M100
    ):
        return TokenizerPipeline.build(source, description, settings, add_tokens=True), settings
    # transformers gets only these files, so that it runs no remote code and they alone decide the result.
    options = read_optional_json(folder / TOKENIZER_CONFIG_FILE)
    files = {
        "config.json": json_bytes({key: model[key] for key in _MODEL_KEYS if key in model}),
        TOKENIZER_CONFIG_FILE: json_bytes({key: each for key, each in options.items() if key != "auto_map"}),
        **{name: json_bytes(read_json(folder / name)) for name in _LEGACY_FILES if (folder / name).exists()},
    }
    if description is None:
        source = folder / vocabulary_files[0]
        files |= {name: read_bytes(folder / name) for name in vocabulary_files}
    else:
        files[PIPELINE_FILE] = read_bytes(source).removeprefix(codecs.BOM_UTF8)
    converted = _cached_conversion(source, files)
    settings = settings.with_options(converted["options"])
    return TokenizerPipeline.build(source, converted["pipeline"], settings, add_tokens=False), settings


def _python_backend(folder: Path, settings: TokenizerSettings) -> PythonBackend | None:
    if settings.kind == M2M100 and all((folder / name).exists() for name in ("vocab.json", PIECES_FILE)):
        return M2M100Backend(folder, settings)
    if settings.kind == MARIAN:
        return MarianBackend(folder, settings)
    return ByT5Backend(settings) if settings.kind == BYT5 else None


def _cached_conversion(source: Path, files: dict[str, bytes]) -> dict[str, Any]:
    """`_convert`, through the user's cache: importing transformers takes seconds, and loads torch."""
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    key = hashlib.sha256(json.dumps([version("transformers"), version("tokenizers"), digests]).encode())
    root = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trainkit")  # noqa: PTH111
    entry = root / "tokenizers-1" / f"{key.hexdigest()}.json"
    with suppress(OSError, ValueError):
        return json.loads(entry.read_bytes())
    converted = _convert(source, files)
    with suppress(OSError):  # The home folder may be read-only.
        if root.is_absolute():
            root.mkdir(0o700, parents=True, exist_ok=True)
            write_text(entry, json.dumps(converted))
    return converted


def _convert(source: Path, files: dict[str, bytes]) -> dict[str, Any]:
    """The pipeline that AutoTokenizer builds from `files`, and the options that its class fills in."""
    from transformers import AutoTokenizer, logging

    verbosity = logging.get_verbosity()
    with tempfile.TemporaryDirectory(prefix="trainkit-tokenizer-") as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        try:
            logging.set_verbosity_error()  # Its advice names a temporary folder, and arguments of its API.
            tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            pipeline = json.loads(tokenizer.backend_tokenizer.to_str())
            if "vocab.json" in files and not json.loads(files["vocab.json"]).keys() <= tokenizer.vocab.keys():
                raise ValueError(f"its class, {type(tokenizer).__name__}, does not read this file")
            if source.suffix == ".model" and len(tokenizer) < len(SubwordModel.load(source).pieces()):
                raise ValueError(f"its class, {type(tokenizer).__name__}, does not read this file")
        except Exception as error:  # `tokenizers` raises no narrower class.
            raise invalid_tokenizer(source, error) from error
        finally:
            logging.set_verbosity(verbosity)
    options = {role: tokenizer.special_tokens_map.get(role) for role in ROLES}
    options |= {"padding_side": "left"} if tokenizer.padding_side == "left" else {}
    return {"pipeline": pipeline, "options": options}


def _with_end_token(
    folder: Path, settings: TokenizerSettings, added: dict[int, AddedToken]
) -> TokenizerSettings:
    """A tokenizer.json alone does not say which token ends a text."""
    if "eos_token" in settings.named:
        return settings
    usual = [token for token in added.values() if token.content in _USUAL_END_TOKENS]
    if len(usual) != 1:
        raise UserError(
            f"{folder / TOKENIZER_CONFIG_FILE}: must name the token that ends a text,"
            f' such as {{"eos_token": "</s>"}}'
        )
    return replace(settings, named=settings.named | {"eos_token": usual[0]})
