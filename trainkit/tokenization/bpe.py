"""Byte-pair encoding by a file of codes, as subword-nmt writes them.

That library draws its dropout from the global random generator, and then serves the dropped splits from its
cache, also outside training. So the merging is done here, and the tests compare the two.
"""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from random import Random
from typing import Any

from trainkit.errors import UserError
from trainkit.readers.lines import read_lines

SEPARATOR = "@@"
WORD_END = "</w>"

_VERSION = re.compile(r"#version: *(0\.[12])\b.*")
# The first line of what OpenNMT's Lua scripts wrote, which only its Tokenizer reads.
_LUA_HEADER = "v3;"
_CACHED_WORDS = 2**16


class Merges:
    """BPE codes. They are pickled and saved as their bytes."""

    def __init__(self, serialized: bytes) -> None:
        self.serialized = serialized
        self.split = lru_cache(_CACHED_WORDS)(self.sample)

    @classmethod
    def load(cls, path: Path) -> "Merges":
        if not path.exists():
            hint = f"learn them with `subword-nmt learn-bpe -s 32000 < TEXT > {path.name}`"
            raise UserError(f"{path}: these BPE codes do not exist; {hint}")
        lines: list[str] = []
        for number, line in enumerate(read_lines(path, keep_marks=True), start=1):
            line = line.strip(" \r")
            if not lines and (version := _VERSION.fullmatch(line)):
                lines.append(f"#version: {version[1]}")
            elif line.count(" ") == 1 or (not lines and line.startswith(_LUA_HEADER)):
                lines.append(line)
            elif line and not (len(lines) <= 1 and line.startswith("#")):
                raise UserError(f"{path}:{number}: BPE codes have two pieces on a line, not {line[:60]!r}")
        if not lines:
            raise UserError(f"{path}: holds no BPE codes")
        return cls("\n".join([*lines, ""]).encode())

    def __reduce__(self) -> tuple[Any, ...]:
        return Merges, (self.serialized,)

    @property
    def is_from_lua(self) -> bool:
        return self.serialized.startswith(_LUA_HEADER.encode())

    @property
    def glues_word_end(self) -> bool:
        """Whether a word's end is part of its last character, as it is from version 0.2 on."""
        return self.serialized.startswith(b"#version: 0.2")

    def pairs(self) -> list[tuple[str, str]]:
        """The merges by priority."""
        ranked = sorted(self._ranks, key=self._ranks.__getitem__)
        return [(each[0], each[1]) for each in ranked if len(each) == 2 and each[0] != "#version:"]

    @cached_property
    def _ranks(self) -> dict[tuple[str, ...], int]:
        lines = self.serialized.decode().split("\n")
        return {tuple(line.split(" ")): rank for rank, line in reversed(list(enumerate(lines)))}

    def sample(self, word: str, dropout: float = 0.0, random: Random | None = None) -> tuple[str, ...]:
        """The word's pieces. In each round, every possible merge is skipped with probability `dropout`."""
        is_glued = self.glues_word_end
        pieces, ranks = [*word[:-1], word[-1] + WORD_END] if is_glued else [*word, WORD_END], self._ranks
        while merges := [
            (ranks[pair], place)
            for place, pair in enumerate(pairwise(pieces))
            if pair in ranks and not (random and random.random() < dropout)
        ]:
            best = min(merges)[0]
            pieces = _merged(pieces, [place for rank, place in merges if rank == best])
        *first, last = filter(None, [*pieces[:-1], pieces[-1].removesuffix(WORD_END)])
        return *(piece + SEPARATOR for piece in first), last


def _merged(pieces: list[str], places: Sequence[int]) -> list[str]:
    """Of two merges that overlap, the left one is made."""
    result: list[str] = []
    done = 0
    for place in places:
        if place >= done:
            result += [*pieces[done:place], pieces[place] + pieces[place + 1]]
            done = place + 2
    return result + pieces[done:]


def join_pieces(pieces: Sequence[str]) -> str:
    return " ".join(pieces).replace(f"{SEPARATOR} ", "").removesuffix(SEPARATOR)
