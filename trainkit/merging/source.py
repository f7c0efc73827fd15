"""A model as a merge sees it: tensors by name, its tokens, and the settings that must agree."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from trainkit.formats.description import ModelDescription
from trainkit.merging.names import layer_of

Tokens = list[str | None]
"""By id. None is an id that no token has."""


@dataclass(frozen=True)
class TokenizerInfo:
    """`tokens` are by side; a Hugging Face model has `src` alone. They are empty without a tokenizer.

    `ends` are the tokens that end an output. `can_grow` says that tokens can be added to this tokenizer.
    `whole` are those that it matches whole in text. `takes_pieces` says that a further piece in its
    vocabulary changes no text's ids.
    """

    tokens: Mapping[str, Tokens]
    specials: frozenset[str] = frozenset()
    ends: tuple[str, ...] = ()
    chat_template: str | None = None
    can_chat: bool = False
    can_grow: bool = False
    whole: frozenset[str] = frozenset()
    takes_pieces: bool = True


@dataclass(frozen=True)
class HFFiles:
    """What a Hugging Face output takes over. `write_side_files` writes tokenizer and generation settings."""

    config: dict[str, Any]
    write_side_files: Callable[[Path], None]


@dataclass(frozen=True, eq=False)
class Source:
    """`label` is for messages, and `name` finds this very model again. `folders` hold all that it reads.

    `tables` gives the side of each tensor whose rows are tokens. `stored_name` leads from a tied tensor to
    the one that stands for it. `settings` decide its results, beside the tensors.
    """

    label: str
    name: str
    folders: list[Path]
    meta_tensors: Mapping[str, Tensor] = field(repr=False)
    read: Callable[[str], Tensor]
    stored_name: Callable[[str], str]
    tables: Mapping[str, str]
    settings: Mapping[str, Any]
    language: TokenizerInfo = field(repr=False)
    form: HFFiles | ModelDescription = field(repr=False)

    @cached_property
    def depths(self) -> dict[str, int]:
        """The number of layers in each stack."""
        depths: dict[str, int] = {}
        for layer in filter(None, map(layer_of, self.meta_tensors)):
            depths[layer.stack] = max(depths.get(layer.stack, 0), layer.number + 1)
        return depths

    def rows(self, side: str) -> int:
        """How many tokens of that side it has room for."""
        table = next((name for name, own in self.tables.items() if own == side), None)
        table = table or next(iter(self.tables), None)
        return len(self.meta_tensors[table]) if table else 0
