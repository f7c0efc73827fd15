"""A pipeline of the `tokenizers` library, built from a folder as transformers builds it."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.tokenization.hf_settings import (
    GPT2,
    LLAMA,
    NLLB,
    QWEN2,
    TOKENIZER_CONFIG_FILE,
    AddedToken,
    TokenizerSettings,
    read_json,
    read_text,
)
from trainkit.tokenization.sentencepiece import WORD_START

PIPELINE_FILE = "tokenizer.json"


class TokenizerPipeline:
    """It travels to worker processes, and into model folders, as its JSON."""

    def __init__(self, serialized: str, splits_specials: bool) -> None:
        import tokenizers

        self._serialized = serialized
        self._splits_specials = splits_specials
        self._tokenizer = tokenizers.Tokenizer.from_str(serialized)
        self._tokenizer.encode_special_tokens = splits_specials
        self._is_byte_level = isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel)
        self.added = {
            i: AddedToken.parse(token.__getstate__())
            for i, token in sorted(self._tokenizer.get_added_tokens_decoder().items())
        }
        self.start_id = self._find_start_id()
        # Even when it adds no tokens, a post-processor may trim the spaces from offsets.
        self._tokenizer.post_processor = None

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
        tables = [model.pop("vocab"), [_as_pair(merge) for merge in model.pop("merges", [])]]
        if isinstance(tables[0], dict):
            # Ids are in the fingerprint already, whether as the model's or as added tokens.
            tables[0] = None
        steps = [description["normalizer"], description["pre_tokenizer"], model]
        return [tables, _without_unset(steps), self._splits_specials]

    def _find_start_id(self) -> int | None:
        # What an empty text gives is all added, but only a text shows which of it comes before.
        encoding = self._tokenizer.encode("a")
        return encoding.ids[0] if encoding.special_tokens_mask[:2] == [1, 0] else None


def _as_pair(merge: str | Sequence[str]) -> list[str]:
    return merge.split(" ") if isinstance(merge, str) else list(merge)


def _without_unset(part: Any) -> Any:
    """Newer versions of the library write further options, switched off, which must not count as a change."""
    if isinstance(part, list):
        return [_without_unset(item) for item in part]
    if isinstance(part, dict):
        return {key: _without_unset(value) for key, value in part.items() if value and key != "trim_offsets"}
    return part


# Builds a folder's pipeline as transformers does: most classes take only the tables from tokenizer.json.


QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def build_pipeline(
    source: Path, description: dict[str, Any], settings: TokenizerSettings
) -> TokenizerPipeline:
    """`description` is the content of `source`, a tokenizer.json, or what `describe_tables` gave."""
    if settings.kind in _STEPS:
        steps = _STEPS[settings.kind](description, settings)
        tables = {"type": "BPE", **{name: description["model"][name] for name in ("vocab", "merges")}}
        description = description | steps | {"model": tables | steps.get("model", {}), "added_tokens": []}
    model = description["model"] | {"dropout": None}
    tokenizer = _parse(source, description | {"model": model, "truncation": None, "padding": None})
    _add(tokenizer, list(settings.added.values()))
    present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    _add(tokenizer, [token for token in settings.unnumbered() if token.content not in present])
    if settings.kind == QWEN2:
        specials = [*settings.named.values(), *settings.extra]
        _add(tokenizer, [AddedToken(token.content, special=True) for token in specials])
    _check_ids(source, tokenizer, settings)
    if description.get("adds_start_token"):
        _put_start_token_first(tokenizer, settings.named["bos_token"].content)
    return TokenizerPipeline(tokenizer.to_str(), bool(settings.options.get("split_special_tokens")))


def describe_tables(folder: Path, settings: TokenizerSettings) -> dict[str, Any]:
    """What vocab.json and merges.txt hold, in the shape of a tokenizer.json."""
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    return {
        "model": {"vocab": read_json(folder / "vocab.json"), "merges": merges},
        # Beside a tokenizer.json, transformers ignores this option and follows the file's post-processor.
        "adds_start_token": settings.options.get("add_bos_token") and "bos_token" in settings.named,
    }


def _parse(source: Path, description: dict[str, Any]) -> Any:
    import tokenizers

    known = {name: part for name, part in description.items() if name != "adds_start_token"}
    try:
        return tokenizers.Tokenizer.from_str(json.dumps(known))
    except Exception as error:  # The library raises no narrower class.
        raise UserError(
            f"{source}: is not a valid tokenizer ({error}); fetch it again, or upgrade `tokenizers`"
        ) from error


def _add(tokenizer: Any, tokens: list[AddedToken]) -> None:
    import tokenizers

    tokenizer.add_tokens([tokenizers.AddedToken(**asdict(token)) for token in tokens])


def _check_ids(source: Path, tokenizer: Any, settings: TokenizerSettings) -> None:
    """The library renumbers added tokens in silence, which would point them at other tokens' embeddings."""
    for stated, token in settings.added.items():
        if (actual := tokenizer.token_to_id(token.content)) != stated:
            raise UserError(
                f"{source}: the added token {token.content!r} is listed with id {stated}, but would get "
                f"{actual}; number the added tokens, here and in {TOKENIZER_CONFIG_FILE}, with no gaps"
            )


def _put_start_token_first(tokenizer: Any, start: str) -> None:
    import tokenizers

    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=[start, "$A"],
        pair=[start, "$A", f"{start}:1", "$B:1"],
        special_tokens=[(start, tokenizer.token_to_id(start))],
    )


def _byte_level(settings: TokenizerSettings, *, use_regex: bool) -> dict[str, Any]:
    prefix = bool(settings.options.get("add_prefix_space"))
    return {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True, "use_regex": use_regex}


def _gpt2_steps(description: dict[str, Any], settings: TokenizerSettings) -> dict[str, Any]:
    step = _byte_level(settings, use_regex=True)
    return {"normalizer": None, "pre_tokenizer": step, "decoder": step}


def _qwen2_steps(description: dict[str, Any], settings: TokenizerSettings) -> dict[str, Any]:
    words = {"type": "Split", "pattern": {"Regex": QWEN2_WORDS}, "behavior": "Isolated", "invert": False}
    step = _byte_level(settings, use_regex=False)
    return {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, step]},
        "decoder": step,
    }


def _metaspace(scheme: str, *, split: bool) -> dict[str, Any]:
    return {"type": "Metaspace", "replacement": WORD_START, "prepend_scheme": scheme, "split": split}


def _llama_steps(description: dict[str, Any], settings: TokenizerSettings) -> dict[str, Any]:
    decoders: list[dict[str, Any]] = [
        {"type": "Replace", "pattern": {"String": WORD_START}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    scheme = "never"
    if settings.options.get("add_prefix_space") is not False:
        scheme = "always" if settings.options.get("legacy") else "first"
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": None,
        "pre_tokenizer": _metaspace(scheme, split=False),
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"fuse_unk": True, "byte_fallback": True},
    }


def _nllb_steps(description: dict[str, Any], settings: TokenizerSettings) -> dict[str, Any]:
    stated = description.get("normalizer") or {}
    maps = [step for step in stated.get("normalizers", [stated]) if step.get("type") == "Precompiled"]
    one_space = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
    return {
        "normalizer": {"type": "Sequence", "normalizers": [maps[0], one_space]} if maps else None,
        "pre_tokenizer": _metaspace("always", split=True),
        "decoder": _metaspace("always", split=True),
        "model": {"fuse_unk": True, "unk_token": settings.named["unk_token"].content},
    }


_STEPS = {GPT2: _gpt2_steps, QWEN2: _qwen2_steps, LLAMA: _llama_steps, NLLB: _nllb_steps}
