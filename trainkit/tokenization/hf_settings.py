"""Reads the files beside a tokenizer.json: the class, the special tokens and the chat templates."""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.storage import read_bounded

TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"
GENERIC = "PreTrainedTokenizerFast"
"""The class that takes a tokenizer.json as it stands."""
M2M100, NLLB = "M2M100Tokenizer", "NllbTokenizer"

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
"""In the order in which transformers numbers those that the vocabulary lacks."""

_SIDE_FILES = ("tokenizer.model", "*processor_config.json")
_M2M100_DEFAULTS = dict(zip(ROLES, ("<s>", "</s>", "<unk>", "</s>", "<pad>"), strict=False))


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched as a unit, before the rest is split."""

    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False

    @classmethod
    def parse(cls, entry: str | dict[str, Any], **forced: bool) -> "AddedToken":
        stated: dict[str, Any] = {"content": entry} if isinstance(entry, str) else entry
        known = {field.name: stated[field.name] for field in fields(cls) if field.name in stated}
        known.update(forced)
        known.setdefault("normalized", not known.get("special", False))
        return cls(**known)


@dataclass(frozen=True)
class TokenizerSettings:
    kind: str
    """The transformers class to save it under: `M2M100`, `NLLB` or `GENERIC`."""
    options: dict[str, Any]
    added: dict[int, AddedToken]
    named: dict[str, AddedToken]
    """By the name that templates know them under, such as `eos_token`."""
    extra: list[AddedToken]
    templates: dict[str, str]
    side_files: dict[str, bytes]
    """Those that only other tools read, by name."""

    def with_options(self, changes: dict[str, Any]) -> "TokenizerSettings":
        options = self.options | changes
        return replace(self, options=options, named=_named_tokens(options))

    def unnumbered(self) -> list[AddedToken]:
        """The special tokens for which no file gives an id."""
        tokens = {token.content: token for token in self.added.values()}
        numbered = len(tokens)
        for token in [*self.named.values(), *self.extra]:
            tokens.setdefault(token.content, token)
        return list(tokens.values())[numbered:]


def read_settings(folder: Path, pipeline: dict[str, Any] | None) -> TokenizerSettings:
    """`pipeline` is the content of tokenizer.json, if there is one."""
    options = read_optional_json(folder / TOKENIZER_CONFIG_FILE)
    model = read_optional_json(folder / "config.json")
    declared = str(options.get("tokenizer_class") or model.get("tokenizer_class") or "").removesuffix("Fast")
    declared = declared or (M2M100 if model.get("model_type") == "m2m_100" else GENERIC)
    kind = declared if declared in (M2M100, NLLB) else GENERIC
    # transformers looks at the legacy files only where this table is absent.
    has_table = "added_tokens_decoder" in options
    if not has_table:
        options |= read_optional_json(folder / "special_tokens_map.json")
    options = (_M2M100_DEFAULTS if kind == M2M100 else {}) | options
    named, extra = _named_tokens(options), _extra_tokens(options)
    if has_table:
        added = {int(i): AddedToken.parse(entry) for i, entry in options["added_tokens_decoder"].items()}
    else:
        added = _legacy_added_tokens(folder, pipeline, {token.content for token in [*named.values(), *extra]})
    side_files = {path.name: read_bytes(path) for pattern in _SIDE_FILES for path in folder.glob(pattern)}
    templates = _templates(folder, options)
    return TokenizerSettings(kind, options, dict(sorted(added.items())), named, extra, templates, side_files)


def read_bytes(path: Path) -> bytes:
    try:
        return read_bounded(path)
    except OSError as error:
        raise UserError(f"{path}: cannot read this file of the tokenizer: {error.strerror}") from error


def read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise UserError(f"{path}: is not UTF-8 text; fetch the file again") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: is not JSON ({error.msg}); fetch the file again") from error
    except RecursionError as error:
        raise UserError(f"{path}: its JSON is nested too deeply; fetch the file again") from error
    if not isinstance(content, dict):
        raise UserError(f"{path}: must hold a JSON object; fetch the file again")
    return content


def json_bytes(content: Any) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _named_tokens(options: dict[str, Any]) -> dict[str, AddedToken]:
    entries = dict.fromkeys(ROLES) | {key: entry for key, entry in options.items() if key.endswith("_token")}
    if isinstance(options.get("extra_special_tokens"), dict):
        entries |= options["extra_special_tokens"]
    return {
        name: AddedToken.parse(entry, special=True)
        for name, entry in entries.items()
        if entry and isinstance(entry, str | dict)
    }


def _extra_tokens(options: dict[str, Any]) -> list[AddedToken]:
    entries = options.get("extra_special_tokens") or options.get("additional_special_tokens")
    return [AddedToken.parse(entry, special=True) for entry in entries] if isinstance(entries, list) else []


def _legacy_added_tokens(
    folder: Path, pipeline: dict[str, Any] | None, specials: set[str]
) -> dict[int, AddedToken]:
    listed = read_optional_json(folder / "added_tokens.json")
    added = {i: AddedToken.parse(content, special=content in specials) for content, i in listed.items()}
    return added | {
        entry["id"]: AddedToken.parse(entry) for entry in (pipeline or {}).get("added_tokens", [])
    }


def _templates(folder: Path, options: dict[str, Any]) -> dict[str, str]:
    files = {"default": folder / TEMPLATE_FILE}
    files |= {path.stem: path for path in sorted((folder / TEMPLATE_FOLDER).glob("*.jinja"))}
    if in_files := {name: read_text(path) for name, path in files.items() if path.exists()}:
        return in_files
    stated = options.get("chat_template") or {}
    if isinstance(stated, str):
        return {"default": stated}
    templates = stated if isinstance(stated, dict) else {item["name"]: item["template"] for item in stated}
    for name in templates:
        # A name becomes a file's name when the tokenizer is written.
        if Path(name).name != name:
            raise UserError(
                f"{folder / TOKENIZER_CONFIG_FILE}: rename the chat template {name!r}: it must not be a path"
            )
    return templates
