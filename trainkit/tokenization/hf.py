"""The tokenizer of a Hugging Face folder, with the ids that transformers' AutoTokenizer gives."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.tokenization.chat.templates import check_variables_are_read, with_variables
from trainkit.tokenization.hf_pipeline import (
    PIPELINE_FILE,
    TokenizerPipeline,
    build_pipeline,
    describe_tables,
)
from trainkit.tokenization.hf_settings import (
    GENERIC,
    GPT2,
    M2M100,
    NLLB,
    QWEN2,
    ROLES,
    TEMPLATE_FILE,
    TEMPLATE_FOLDER,
    TOKENIZER_CONFIG_FILE,
    AddedToken,
    TokenizerSettings,
    added_tokens_table,
    json_bytes,
    read_json,
    read_settings,
)
from trainkit.tokenization.m2m100 import PIECES_FILE, NumberedPieces

_NLLB_LANGUAGE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")
_USUAL_END_TOKENS = ("</s>", "<|endoftext|>", "<|end_of_text|>", "<eos>")
# These name a path or code, or are written anew, or are part of the written pipeline.
_UNWRITTEN_OPTION = re.compile(
    r".*_(file|path|token|class)|_.*|auto_map|backend|is_local|local_files_only|from_slow|use_fast|legacy"
    r"|chat_template|added_tokens_decoder|additional_special_tokens|(extra|model_specific)_special_tokens"
)
_USUAL_INPUTS = ["input_ids", "attention_mask"]


@dataclass(frozen=True, eq=False, repr=False)
class HFTokenizer:
    _splitter: TokenizerPipeline | NumberedPieces
    _settings: TokenizerSettings

    @classmethod
    def load(cls, path: Path) -> "HFTokenizer":
        """`path` is a folder, or a tokenizer.json, in which case the files beside it are read too."""
        if not path.exists():
            raise UserError(f"{path}: does not exist; name a model's folder or a {PIPELINE_FILE}")
        folder, source = (path, path / PIPELINE_FILE) if path.is_dir() else (path.parent, path)
        try:
            description = read_json(source) if source.exists() else None
            settings = read_settings(folder, description)
            splitter = _build_splitter(source, description, settings)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"{path}: a file of this tokenizer lacks an entry, or has one of the wrong kind "
                f"({type(error).__name__}: {error}); fetch {source.name} and {TOKENIZER_CONFIG_FILE} again"
            ) from error
        return cls(splitter, _with_end_token(folder, settings, splitter.added))

    def __reduce__(self) -> tuple[Any, ...]:
        # The cached tables are large, and quick to build again.
        return HFTokenizer, (self._splitter, self._settings)

    def write(self, folder: Path) -> None:
        """Writes into an existing folder, and removes the chat templates that another tokenizer left."""
        for stale in [folder / TEMPLATE_FILE, *(folder / TEMPLATE_FOLDER).glob("*.jinja")]:
            stale.unlink(missing_ok=True)
        files = self._settings.side_files | self.files() | {TOKENIZER_CONFIG_FILE: json_bytes(self._config())}
        for name, text in self._settings.templates.items():
            files[TEMPLATE_FILE if name == "default" else f"{TEMPLATE_FOLDER}/{name}.jinja"] = text.encode()
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)

    def files(self) -> dict[str, bytes]:
        """Those that split the text, by name."""
        return self._splitter.files()

    def with_tokens(self, tokens: Sequence[str]) -> "HFTokenizer":
        """Adds those that are not yet one token, at the next ids."""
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
        return replace(self, _splitter=self._splitter.with_added(new)) if new else self

    def with_template(self, text: str | None) -> "HFTokenizer":
        """`text` takes the place of all templates, the named ones too. None leaves it without any."""
        templates = {} if text is None else {"default": text}
        return replace(self, _settings=replace(self._settings, templates=templates))

    def with_variables(self, variables: Mapping[str, Any]) -> "HFTokenizer":
        check_variables_are_read(self._settings.templates, variables)
        templates = {name: with_variables(each, variables) for name, each in self._settings.templates.items()}
        return replace(self, _settings=replace(self._settings, templates=templates)) if variables else self

    def encode(self, text: str) -> list[int]:
        """Adds no special tokens."""
        return self._splitter.encode(text)

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and the characters of `text` that each comes from."""
        return self._splitter.encode_with_offsets(text)

    def encode_continuation(self, text: str) -> list[int]:
        """Encodes text that follows other tokens, so without the space that may be put before a text."""
        # No text merges with both a digit and a line break before it.
        for anchor in ("0", "\n"):
            head, ids = self.encode(anchor), self.encode(anchor + text)
            if ids[: len(head)] == head:
                return ids[len(head) :]
        return self.encode(text)

    def within(self, ids: list[int], rows: int) -> list[int]:
        """Refuses a token that a model with so many rows lacks."""
        if (last := max(ids, default=0)) >= rows:
            fault = f"the tokenizer has the token {self.tokens[last]}, but the model has no row for it"
            raise UserError(f"{fault}; list it in added_tokens")
        return ids

    def decode(self, ids: Sequence[int], after: Sequence[int] = ()) -> str:
        """The text of `ids`, special tokens included, as the continuation of the prompt `after`."""
        known, prompt = self._known(ids), self._known(after)
        if self.special_ids.issuperset(prompt):
            return self._splitter.decode(known)
        # Decoders drop the space that starts a text, so something must stand before the continuation.
        anchor = self._splitter.decode([self.eos_id])
        return self._splitter.decode([self.eos_id, *known])[len(anchor) :]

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
        return None if self._settings.kind == NLLB else self._splitter.start_id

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
        """The tokens that are matched whole in text, special or not."""
        return frozenset(self._splitter.added)

    @cached_property
    def special_ids(self) -> frozenset[int]:
        listed = [
            self._ids[token.content] for token in [*self._settings.named.values(), *self._settings.extra]
        ]
        flagged = [i for i, token in self._splitter.added.items() if token.special]
        return frozenset([*listed, *flagged, *self.languages.values()])

    @cached_property
    def languages(self) -> dict[str, int]:
        if isinstance(self._splitter, NumberedPieces):
            return dict(self._splitter.languages)
        added = self._splitter.added.items() if self._settings.kind == NLLB else ()
        return {token.content: i for i, token in added if _NLLB_LANGUAGE.fullmatch(token.content)}

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that decides the ids of plain text."""
        matching = [
            [i, token.normalized, token.lstrip, token.rstrip, token.single_word]
            for i, token in self._splitter.added.items()
        ]
        facts = [self.tokens, matching, self._splitter.rules(), self.start_id, self.eos_id]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    @cached_property
    def _ids(self) -> dict[str, int]:
        return self._splitter.vocabulary()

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
        return {
            # The generic class takes the written pipeline as it is. Only translation needs a class's code.
            "tokenizer_class": settings.kind if settings.kind in (M2M100, NLLB) else GENERIC,
            # The generic class of transformers 4 would add token_type_ids, which `generate` refuses.
            "model_input_names": _USUAL_INPUTS,
            **{name: value for name, value in options.items() if not _UNWRITTEN_OPTION.fullmatch(name)},
            **{name: options[name] for name in ("processor_class",) if name in options},
            **({"extra_special_tokens": roles} if roles else {}),
            # A null keeps a class from putting its own default in place of a token that is absent.
            **dict.fromkeys(ROLES),
            **named,
            "additional_special_tokens": [token.content for token in settings.extra],
            "added_tokens_decoder": added_tokens_table(self._splitter.added),
        }


def _build_splitter(
    source: Path, description: dict[str, Any] | None, settings: TokenizerSettings
) -> TokenizerPipeline | NumberedPieces:
    folder = source.parent
    has_table = (folder / "vocab.json").exists() and "auto_map" not in settings.options
    if settings.kind == M2M100 and has_table and (folder / PIECES_FILE).exists():
        return NumberedPieces.load(folder, settings)
    if description is not None:
        # With no M2M100 files beside it, a tokenizer.json can only be taken as it stands.
        return build_pipeline(source, description, settings)
    if settings.kind in (GPT2, QWEN2) and has_table and (folder / "merges.txt").exists():
        return build_pipeline(folder / "vocab.json", describe_tables(folder, settings), settings)
    reason = "its tokenizer is remote code, which is never run" if "auto_map" in settings.options else ""
    raise UserError(
        f"{folder}: has no {PIPELINE_FILE}, and {reason or 'no other tokenizer that trainkit can read'}; "
        "write one with transformers: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
    )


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
