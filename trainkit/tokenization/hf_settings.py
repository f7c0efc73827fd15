"""A Hugging Face tokenizer's files: the pipeline in tokenizer.json, special tokens and chat templates."""

import json
from dataclasses import asdict, dataclass, fields, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.options import MAX_VOCABULARY
from trainkit.storage import read_bounded

PIPELINE_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"
GENERIC = "PreTrainedTokenizerFast"
"""The class that takes a tokenizer.json as it stands."""
M2M100, NLLB, MARIAN, BYT5 = "M2M100Tokenizer", "NllbTokenizer", "MarianTokenizer", "ByT5Tokenizer"
MBART, MBART50 = "MBartTokenizer", "MBart50Tokenizer"

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
"""In the order in which transformers numbers those that the vocabulary lacks."""

_SIDE_FILES = ("tokenizer.model", "*processor_config.json")
_CLASS_OF_MODEL = {"m2m_100": M2M100, "marian": MARIAN, "mbart": MBART}
_USUAL_TOKENS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
# The classes that are more than a pipeline, with the defaults of those that AutoTokenizer does not convert.
_CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    M2M100: {"bos_token": "<s>", "sep_token": "</s>", **_USUAL_TOKENS},
    MARIAN: _USUAL_TOKENS,
    BYT5: _USUAL_TOKENS,
    NLLB: {},
    MBART: {},
    MBART50: {},
}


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
    """The transformers class to save it under: `GENERIC`, unless it needs the code of another."""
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


class TokenizerPipeline:
    """A `tokenizers.Tokenizer` that is pickled and saved as its JSON."""

    def __init__(self, serialized: str, splits_specials: bool) -> None:
        import tokenizers

        self._serialized = serialized
        self._splits_specials = splits_specials
        self._tokenizer = tokenizers.Tokenizer.from_str(serialized)
        self._tokenizer.encode_special_tokens = splits_specials
        self.is_bpe = isinstance(self._tokenizer.model, tokenizers.models.BPE)
        self._is_byte_level = isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel)
        self.added = {
            i: AddedToken.parse(token.__getstate__())
            for i, token in sorted(self._tokenizer.get_added_tokens_decoder().items())
        }
        # What an empty text gives is all added, but only a text shows which of it comes before.
        probe = self._tokenizer.encode("a")
        self.start_id = probe.ids[0] if probe.special_tokens_mask[:2] == [1, 0] else None
        text = [at for at, is_added in enumerate(probe.special_tokens_mask) if not is_added] or [0]
        self.frame = probe.ids[: text[0]], probe.ids[text[-1] + 1 :]
        # Even when it adds no tokens, a post-processor may trim the spaces from offsets.
        self._tokenizer.post_processor = None

    @classmethod
    def build(
        cls, source: Path, description: dict[str, Any], settings: TokenizerSettings, *, add_tokens: bool
    ) -> "TokenizerPipeline":
        """`description` is the content of `source`. With `add_tokens`, it gains those of `settings`."""
        import tokenizers

        model = description["model"] | {"dropout": None}
        description = description | {"model": model, "truncation": None, "padding": None}
        try:
            tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
        except Exception as error:  # The library raises no narrower class.
            raise invalid_tokenizer(source, error) from error
        if add_tokens:
            present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
            tokens = [
                *settings.added.values(),
                *(t for t in settings.unnumbered() if t.content not in present),
            ]
            tokenizer.add_tokens([tokenizers.AddedToken(**asdict(token)) for token in tokens])
        # The library silently renumbers added tokens, which would point them at other tokens' embeddings.
        for stated, token in settings.added.items():
            if (actual := tokenizer.token_to_id(token.content)) != stated:
                raise UserError(
                    f"{source}: the added token {token.content!r} is listed with id {stated}, but would get "
                    f"{actual}; number the added tokens, here and in {TOKENIZER_CONFIG_FILE}, with no gaps"
                )
        return cls(tokenizer.to_str(), bool(settings.options.get("split_special_tokens")))

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenizerPipeline, (self._serialized, self._splits_specials)

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab(with_added_tokens=True)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def decode(self, ids: list[int]) -> str:
        if not self._is_byte_level:
            return self._tokenizer.decode(ids, skip_special_tokens=False)
        # The byte-level decoder would take the é of an added token for a byte.
        return "".join(
            "".join(self.added[i].content for i in run) if is_added else self._tokenizer.decode(list(run))
            for is_added, run in groupby(ids, key=self.added.__contains__)
        )

    def with_added(self, new: dict[int, AddedToken]) -> "TokenizerPipeline":
        description = json.loads(self._serialized)
        added = self.added | new
        description["added_tokens"] = [{"id": i, **asdict(token)} for i, token in sorted(added.items())]
        vocabulary = description["model"]["vocab"]
        # The library numbers added tokens from the count of the others, which after a hole is a taken id.
        if isinstance(vocabulary, dict) and max(vocabulary.values()) >= len(vocabulary):
            vocabulary |= {token.content: i for i, token in added.items()}
        return TokenizerPipeline(json.dumps(description, ensure_ascii=False), self._splits_specials)

    def files(self) -> dict[str, bytes]:
        return {PIPELINE_FILE: self._serialized.encode()}

    def rules(self) -> Any:
        """All that decides how the text between added tokens is split."""
        description = json.loads(self._serialized)
        model = description["model"]
        vocabulary = model.pop("vocab")
        merges = [each.split(" ") if isinstance(each, str) else each for each in model.pop("merges", [])]
        steps = [description["normalizer"], description["pre_tokenizer"], model]
        # Ids are in the fingerprint already, whether as the model's or as added tokens.
        scores = None if isinstance(vocabulary, dict) else vocabulary
        return [[scores, merges], _without_unset(steps), self._splits_specials]


def invalid_tokenizer(source: Path, error: Exception) -> UserError:
    return UserError(f"{source}: is not a valid tokenizer ({error}); fetch it again, or upgrade `tokenizers`")


def _without_unset(part: Any) -> Any:
    """Newer versions of the library write further options, switched off, which must not count as a change."""
    if isinstance(part, list):
        return [_without_unset(item) for item in part]
    if isinstance(part, dict):
        return {key: _without_unset(value) for key, value in part.items() if value and key != "trim_offsets"}
    return part


def read_settings(folder: Path, pipeline: dict[str, Any] | None) -> TokenizerSettings:
    """`pipeline` is the content of tokenizer.json, if there is one."""
    options = read_optional_json(folder / TOKENIZER_CONFIG_FILE)
    model = read_optional_json(folder / "config.json")
    declared = str(options.get("tokenizer_class") or model.get("tokenizer_class") or "").removesuffix("Fast")
    declared = declared or _CLASS_OF_MODEL.get(model.get("model_type", ""), GENERIC)
    kind = declared if declared in _CLASS_DEFAULTS else GENERIC
    # transformers looks at the legacy files only where this key is absent.
    has_decoder = "added_tokens_decoder" in options
    if not has_decoder:
        options |= read_optional_json(folder / "special_tokens_map.json")
    options = _CLASS_DEFAULTS.get(kind, {}) | options
    if kind == BYT5 and not _extra_tokens(options):
        sentinels = [f"<extra_id_{i}>" for i in range(min(options.get("extra_ids", 125), MAX_VOCABULARY))]
        options["additional_special_tokens"] = sentinels
    named, extra = _named_tokens(options), _extra_tokens(options)
    if has_decoder:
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
