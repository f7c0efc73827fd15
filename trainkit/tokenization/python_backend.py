"""What the tokenizers that have no tokenizer.json share: a table of ids, and added tokens."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from typing import Any, Self

from trainkit.errors import UserError
from trainkit.tokenization.hf_settings import AddedToken, TokenizerSettings


class PythonBackend(ABC):
    """The counterpart of `TokenizerPipeline` for a class that transformers implements in Python."""

    start_id = None

    def __init__(self, table: dict[str, int], added: dict[int, AddedToken], unk: str) -> None:
        self._table, self._unk = table, unk
        self._set_added(added)

    def _set_added(self, added: dict[int, AddedToken]) -> None:
        self.added = dict(sorted(added.items()))
        self._ids = self._table | {token.content: i for i, token in added.items()}
        self._tokens = {i: token for token, i in self._ids.items()}
        longest_first = sorted((token.content for token in added.values()), key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def vocabulary(self) -> dict[str, int]:
        return self._ids

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    def _encode(self, text: str, split: Callable[[str], list[str]]) -> list[int]:
        """`split` makes tokens of the text between added tokens."""
        # Splitting at a group leaves the added tokens at the odd places.
        parts = self._added_pattern.split(text)
        for i in range(1, len(parts), 2):
            token = self.added[self._ids[parts[i]]]
            parts[i - 1] = parts[i - 1].rstrip() if token.lstrip else parts[i - 1]
            parts[i + 1] = parts[i + 1].lstrip() if token.rstrip else parts[i + 1]
        pieces = [piece for i, part in enumerate(parts) for piece in ([part] if i % 2 else split(part))]
        unknown = self._ids[self._unk]
        return [self._ids.get(piece, unknown) for piece in pieces]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        raise UserError("this tokenizer cannot take conversations or running text; train it on pairs")

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    def with_added(self, new: dict[int, AddedToken]) -> Self:
        grown = copy(self)
        grown._set_added(self.added | new)
        return grown

    @abstractmethod
    def files(self) -> dict[str, bytes]: ...

    @abstractmethod
    def rules(self) -> Any:
        """All that decides how the text between added tokens is split."""


def numbered_added_tokens(table: dict[str, int], settings: TokenizerSettings) -> dict[int, AddedToken]:
    """The added and special tokens. One for which neither a file nor `table` has an id takes the next."""
    added = dict(settings.added)
    taken = table | {token.content: i for i, token in added.items()}
    for token in settings.unnumbered():
        added[taken.setdefault(token.content, len(taken))] = token
    return added
