"""A model as a merge sees it: tensors by name, its tokens, and the settings that must agree."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from trainkit.formats.description import ModelDescription

_LAYER = re.compile(r"(?:(.*?)\.)?(\d+)\.(.+)")
_HEAD = re.compile(r"lm_head|embed_out|predictions|(^|\.)output(_layer)?\.")
_EMBEDDING = re.compile(r"embed|wte|wpe|shared")
_NOT_BY_TOKEN = re.compile(r"pos|wpe|norm|type|patch|dense|transform\.", re.IGNORECASE)

Tokens = list[str | None]
"""By id. None is an id that no token has."""


@dataclass(frozen=True)
class Layer:
    """A parsed tensor name, in any family.

    `model.layers.3.mlp.weight` is the `rest` mlp.weight of layer 3 in the `stack` model.layers.
    """

    stack: str
    number: int
    rest: str

    def renumbered(self, number: int) -> str:
        return f"{self.stack}.{number}.{self.rest}".removeprefix(".")


def layer_of(name: str) -> Layer | None:
    match = _LAYER.fullmatch(name)
    return Layer(match[1] or "", int(match[2]), match[3]) if match else None


def is_head(name: str) -> bool:
    return not layer_of(name) and bool(_HEAD.search(name))


def precedes_layers(name: str) -> bool:
    return not layer_of(name) and not is_head(name) and bool(_EMBEDDING.search(name))


def may_have_token_rows(name: str) -> bool:
    """Whether the name suggests a tensor with a row for each token."""
    return (is_head(name) or precedes_layers(name)) and not _NOT_BY_TOKEN.search(name)


def in_model_order(name: str) -> tuple[int, str, int, str]:
    """A sort key. It keeps embeddings and head, the largest tensors, from being in memory together."""
    if layer := layer_of(name):
        return 1, layer.stack, layer.number, layer.rest
    return 0 if precedes_layers(name) else 2, "", 0, name


@dataclass(frozen=True)
class TokenizerInfo:
    """What a merge needs of a tokenizer.

    `tokens` are by side, and empty without a tokenizer; a Hugging Face model has only `src`. `ends` are the
    EOS tokens. `added_tokens` are matched verbatim in text. `can_grow` says that tokens can be added, and
    `takes_pieces` that a further subword in the vocabulary changes no text's ids.
    """

    tokens: Mapping[str, Tokens]
    specials: frozenset[str] = frozenset()
    ends: tuple[str, ...] = ()
    chat_template: str | None = None
    can_chat: bool = False
    can_grow: bool = False
    added_tokens: frozenset[str] = frozenset()
    takes_pieces: bool = True


@dataclass(frozen=True)
class HFFiles:
    """What a Hugging Face output inherits. `write_side_files` writes tokenizer and generation settings."""

    config: dict[str, Any]
    write_side_files: Callable[[Path], None]


@dataclass(frozen=True, eq=False)
class Source:
    """An input model.

    `label` is for messages, and `name` identifies it for good. `folders` hold all that it reads.
    `vocab_tensors` gives the side of each tensor whose rows are tokens. `stored_name` maps a tied tensor to
    the one that is stored. `settings` are what affects its outputs, besides the tensors.
    """

    label: str
    name: str
    folders: list[Path]
    meta_tensors: Mapping[str, Tensor] = field(repr=False)
    read: Callable[[str], Tensor]
    stored_name: Callable[[str], str]
    vocab_tensors: Mapping[str, str]
    settings: Mapping[str, Any]
    tokenizer: TokenizerInfo = field(repr=False)
    metadata: HFFiles | ModelDescription = field(repr=False)
    system_prompt: str | None = None

    @cached_property
    def depths(self) -> dict[str, int]:
        """The number of layers in each stack."""
        depths: dict[str, int] = {}
        for layer in filter(None, map(layer_of, self.meta_tensors)):
            depths[layer.stack] = max(depths.get(layer.stack, 0), layer.number + 1)
        return depths

    def rows(self, side: str) -> int:
        """How many tokens of that side it has room for."""
        embedding = next((name for name, each in self.vocab_tensors.items() if each == side), None)
        embedding = embedding or next(iter(self.vocab_tensors), None)
        return len(self.meta_tensors[embedding]) if embedding else 0
