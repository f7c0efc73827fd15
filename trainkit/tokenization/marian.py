"""Marian's tokenizer: each side has a SentencePiece model, and one vocab.json numbers the pieces of both."""

import hashlib
import re
from functools import partial
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.tokenization.hf_settings import TOKENIZER_CONFIG_FILE, TokenizerSettings, json_bytes, read_json
from trainkit.tokenization.python_backend import PythonBackend, numbered_added_tokens
from trainkit.tokenization.sentencepiece import SubwordModel

_MODEL_FILES = ("source.spm", "target.spm")
_LANGUAGE_TAG = re.compile(r">>.*?<<", re.DOTALL)


class MarianBackend(PythonBackend):
    def __init__(self, folder: Path, settings: TokenizerSettings) -> None:
        if settings.options.get("separate_vocabs"):
            raise UserError(
                f"{folder / TOKENIZER_CONFIG_FILE}: separate_vocabs asks for a vocabulary on each side, which"
                " trainkit does not implement; use a Marian model with one vocab.json"
            )
        self._source, self._target = (SubwordModel.load(folder / name) for name in _MODEL_FILES)
        table = read_json(folder / "vocab.json")
        super().__init__(table, numbered_added_tokens(table, settings), settings.named["unk_token"].content)

    def encode(self, text: str) -> list[int]:
        return self._encode(text, partial(_split, self._source))

    def encode_target(self, text: str) -> list[int]:
        return self._encode(text, partial(_split, self._target))

    def decode(self, ids: list[int]) -> str:
        return self._target.join([self._tokens[i] for i in ids]).strip(" ")

    def files(self) -> dict[str, bytes]:
        models = dict(zip(_MODEL_FILES, (self._source.serialized, self._target.serialized), strict=True))
        return models | {"vocab.json": json_bytes(self._table)}

    def rules(self) -> Any:
        return [
            *(hashlib.sha256(each.serialized).hexdigest() for each in (self._source, self._target)),
            self._unk,
        ]


def _split(model: SubwordModel, text: str) -> list[str]:
    """A tag such as `>>deu<<` that opens a text is one token, which names the language to write."""
    tag = _LANGUAGE_TAG.match(text)
    return [tag[0], *model.split(text[tag.end() :])] if tag else model.split(text)
