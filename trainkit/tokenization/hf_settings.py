"""What the files around a published vocabulary say: its class, its special tokens and its chat templates."""

import json
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.storage import read_whole

TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"
GENERIC = "PreTrainedTokenizerFast"
"""The class that takes a tokenizer.json as it stands."""
GPT2, LLAMA, QWEN2 = "GPT2Tokenizer", "LlamaTokenizer", "Qwen2Tokenizer"
M2M100, NLLB = "M2M100Tokenizer", "NllbTokenizer"

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
"""In the order in which transformers numbers those that the vocabulary lacks."""

_SIDE_FILES = ("tokenizer.model", "*processor_config.json")
_END_OF_TEXT = "<|endoftext|>"
_PIECES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_TRANSLATION = {**_PIECES, "sep_token": "</s>", "pad_token": "<pad>"}
_CLASS_DEFAULTS: dict[str, dict[str, str]] = {
    GPT2: dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END_OF_TEXT),
    QWEN2: dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END_OF_TEXT),
    LLAMA: {**_PIECES, "padding_side": "left"},
    M2M100: _TRANSLATION,
    NLLB: {**_TRANSLATION, "cls_token": "<s>", "mask_token": "<mask>"},
}
_CLASS_OF_MODEL = {"gpt2": GPT2, "qwen2": QWEN2, "qwen3": QWEN2, "m2m_100": M2M100}


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched whole in text, before the rest is split."""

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
    """The transformers class whose ids are to be matched."""
    options: dict[str, Any]
    added: dict[int, AddedToken]
    named: dict[str, AddedToken]
    """By the name that templates know them under, such as `eos_token`."""
    extra: list[AddedToken]
    templates: dict[str, str]
    side_files: dict[str, bytes]
    """Those that only other tools read, by name."""

    def unnumbered(self) -> list[AddedToken]:
        """The special tokens for which no file gives an id."""
        tokens = {token.content: token for token in self.added.values()}
        numbered = len(tokens)
        for token in [*self.named.values(), *self.extra]:
            tokens.setdefault(token.content, token)
        return list(tokens.values())[numbered:]


def read_settings(folder: Path, pipeline: dict[str, Any] | None) -> TokenizerSettings:
    """`pipeline` is the content of tokenizer.json, if there is one."""
    options = _read_if_present(folder / TOKENIZER_CONFIG_FILE)
    kind = _choose_class(options, _read_if_present(folder / "config.json"), pipeline)
    # transformers looks at the older files only where this table is absent.
    has_table = "added_tokens_decoder" in options
    if not has_table:
        options |= _read_if_present(folder / "special_tokens_map.json")
    options = _CLASS_DEFAULTS.get(kind, {}) | options
    named, extra = _named_tokens(options, kind), _extra_tokens(options)
    if has_table:
        added = {int(i): AddedToken.parse(entry) for i, entry in options["added_tokens_decoder"].items()}
    else:
        added = _older_added_tokens(folder, pipeline, {token.content for token in [*named.values(), *extra]})
    side_files = {path.name: read_bytes(path) for pattern in _SIDE_FILES for path in folder.glob(pattern)}
    templates = _templates(folder, options)
    return TokenizerSettings(kind, options, dict(sorted(added.items())), named, extra, templates, side_files)


def added_tokens_table(added: dict[int, AddedToken]) -> dict[str, Any]:
    return {str(i): asdict(token) for i, token in sorted(added.items())}


def read_bytes(path: Path) -> bytes:
    try:
        return read_whole(path)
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


def _read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _choose_class(options: dict[str, Any], model: dict[str, Any], pipeline: dict[str, Any] | None) -> str:
    """AutoTokenizer's choice, which for some model types overrules the class that the files name."""
    model_type = str(model.get("model_type"))
    declared = (options.get("tokenizer_class") or model.get("tokenizer_class") or "").removesuffix("Fast")
    if model_type == "mistral":
        return GENERIC
    if model_type == "qwen2" or not declared:
        return _CLASS_OF_MODEL.get(model_type, GENERIC)
    if declared == LLAMA and pipeline and _is_byte_level(pipeline):
        return GENERIC
    return declared if declared in _CLASS_DEFAULTS else GENERIC


def _is_byte_level(pipeline: dict[str, Any]) -> bool:
    return '"ByteLevel"' in json.dumps([part for name, part in pipeline.items() if name != "model"])


def _named_tokens(options: dict[str, Any], kind: str) -> dict[str, AddedToken]:
    entries = dict.fromkeys(ROLES) | {key: entry for key, entry in options.items() if key.endswith("_token")}
    if isinstance(options.get("extra_special_tokens"), dict):
        entries |= options["extra_special_tokens"]
    named = {
        name: AddedToken.parse(entry, special=True)
        for name, entry in entries.items()
        if entry and isinstance(entry, str | dict)
    }
    if kind == NLLB and isinstance(entries["mask_token"], str):
        named["mask_token"] = replace(named["mask_token"], normalized=True, lstrip=True)
    return named


def _extra_tokens(options: dict[str, Any]) -> list[AddedToken]:
    entries = options.get("extra_special_tokens") or options.get("additional_special_tokens")
    return [AddedToken.parse(entry, special=True) for entry in entries] if isinstance(entries, list) else []


def _older_added_tokens(
    folder: Path, pipeline: dict[str, Any] | None, specials: set[str]
) -> dict[int, AddedToken]:
    listed = _read_if_present(folder / "added_tokens.json")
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
