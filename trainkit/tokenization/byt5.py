"""ByT5's tokenizer: a token for each byte of UTF-8, after three special ones."""

from dataclasses import replace
from typing import Any

from trainkit.tokenization.hf_settings import TokenizerSettings
from trainkit.tokenization.python_backend import PythonBackend, numbered_added_tokens

_FIRST_ROLES = ("pad_token", "eos_token", "unk_token")


class ByT5Backend(PythonBackend):
    def __init__(self, settings: TokenizerSettings) -> None:
        first = {i: settings.named[role] for i, role in enumerate(_FIRST_ROLES)}
        # The class strips the spaces around one that its config gives as plain text.
        for i, role in enumerate(_FIRST_ROLES):
            if isinstance(settings.options[role], str):
                first[i] = replace(first[i], lstrip=True, rstrip=True)
        table = {chr(byte): len(first) + byte for byte in range(256)}
        added = numbered_added_tokens(table, replace(settings, added=first | settings.added))
        super().__init__(table, added, settings.named["unk_token"].content)

    def encode(self, text: str) -> list[int]:
        return self._encode(text, lambda part: list(map(chr, part.encode())))

    def decode(self, ids: list[int]) -> str:
        spelt = (self._tokens[i].encode("utf-8" if i in self.added else "latin-1") for i in ids)
        return b"".join(spelt).decode(errors="ignore")

    def files(self) -> dict[str, bytes]:
        return {}

    def rules(self) -> Any:
        return "bytes"
