"""Word vectors as text: GloVe's lines of a word and its numbers, or word2vec's, which open with a header."""

import re
from collections.abc import Container, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainkit.errors import UserError
from trainkit.readers.lines import read_lines

_SEPARATOR = re.compile(r"[ \t]+")
_HEADER = re.compile(r"(\d+)[ \t]+(\d+)")


def read_word_vectors(path: Path, wanted: Container[str], width: int) -> dict[str, NDArray[np.float32]]:
    """The vector of each wanted word that the file has. Of a repeated word, the first counts."""
    vectors: dict[str, NDArray[np.float32]] = {}
    for where, line in _entries(path, width):
        # Most lines are for other words, and splitting them fully would take most of the time.
        word, *rest = _SEPARATOR.split(line, maxsplit=1)
        if word not in wanted or word in vectors:
            continue
        fields = _SEPARATOR.split(rest[0]) if rest else []
        # GloVe has a few entries with spaces in them, such as `. . .`, which no token can equal.
        if len(fields) > width and not _is_number(fields[0]):
            continue
        vectors[word] = _vector(fields, width, where)
    return vectors


def _entries(path: Path, width: int) -> Iterator[tuple[str, str]]:
    """The lines after any header. The first is checked whether or not its word is wanted."""
    promised, count = None, 0
    for number, line in enumerate(read_lines(path), start=1):
        if not (line := line.strip(" \t")):
            continue
        if promised is None and not count and (header := _HEADER.fullmatch(line)):
            promised = int(header[1])
            continue
        if not count:
            _vector(_SEPARATOR.split(line)[1:], width, f"{path}:{number}")
        count += 1
        yield f"{path}:{number}", line
    if promised not in (None, count):
        hint = "if the file is complete, fix or remove that line"
        raise UserError(f"{path}: its first line promises {promised} vectors, but it has {count}; {hint}")


def _vector(fields: list[str], width: int, where: str) -> NDArray[np.float32]:
    if wrong := next((each for each in fields if not _is_number(each)), None):
        raise UserError(
            f"{where}: expected a word and then numbers, but {wrong[:40]!r} is not a finite number"
        )
    if len(fields) != width:
        raise UserError(
            f"{where}: this vector has {len(fields)} numbers, but the model's hidden_size is {width}"
        )
    return np.array(fields, np.float64).astype(np.float32)


def _is_number(text: str) -> bool:
    try:
        return abs(float(text)) <= float(np.finfo(np.float32).max)
    except ValueError:
        return False
