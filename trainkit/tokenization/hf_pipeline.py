"""The pipeline in a tokenizer.json, run by the `tokenizers` library alone."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.tokenization.hf_settings import TOKENIZER_CONFIG_FILE, AddedToken, TokenizerSettings

PIPELINE_FILE = "tokenizer.json"


class TokenizerPipeline:
    """A `tokenizers.Tokenizer` that is pickled and saved as its JSON."""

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


def invalid_tokenizer(source: Path, error: Exception) -> UserError:
    return UserError(f"{source}: is not a valid tokenizer ({error}); fetch it again, or upgrade `tokenizers`")


def _as_pair(merge: str | Sequence[str]) -> list[str]:
    return merge.split(" ") if isinstance(merge, str) else list(merge)


def _without_unset(part: Any) -> Any:
    """Newer versions of the library write further options, switched off, which must not count as a change."""
    if isinstance(part, list):
        return [_without_unset(item) for item in part]
    if isinstance(part, dict):
        return {key: _without_unset(value) for key, value in part.items() if value and key != "trim_offsets"}
    return part
