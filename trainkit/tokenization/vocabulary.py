"""Vocabularies, and the `token<TAB>count` files that they are read from."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path

from trainkit.errors import UserError
from trainkit.readers.csv import MAX_TITLE_LINES, QUOTED_CELL
from trainkit.readers.lines import read_lines
from trainkit.records import Integers
from trainkit.storage import write_text

logger = logging.getLogger(__name__)

_MAX_UNKNOWN_SHARE = 0.1
_OPENING_LINES = MAX_TITLE_LINES + 20
_FILLER = re.compile(r"｟unused\d+｠")
_NUMBER = re.compile(r"[-+]?(?:\d++\.?+\d*+(?:[eE][-+]?\d+)?|inf)")
_ENTRY = re.compile(rf'[^ \t]+(?:[ \t]+|[,;] ?)"?{_NUMBER.pattern}"?')
_HEADER = re.compile(r'"?(?:token|word|piece)s?"?[\t ,;]+"?(?:counts?|freq|frequency|score)"?', re.IGNORECASE)


class Vocabulary:
    """A fixed list of tokens. A token's id is its index in the list.

    `unknown` is None for the list of a tokenizer that writes no other tokens.
    """

    def __init__(self, tokens: Sequence[str], unknown: str | None) -> None:
        self.tokens = list(tokens)
        self._ids = {token: index for index, token in enumerate(self.tokens)}
        self.unknown_id = None if unknown is None else self._ids[unknown]

    def __len__(self) -> int:
        return len(self.tokens)

    def __contains__(self, token: object) -> bool:
        return token in self._ids

    def __getitem__(self, token: str) -> int:
        return self._ids[token]

    def ids_of(self, tokens: Iterable[str]) -> list[int]:
        find, unknown = self._ids.get, self.unknown_id
        if unknown is None:
            return [self._ids[token] for token in tokens]
        return [find(token, unknown) for token in tokens]

    def tokens_of(self, ids: Iterable[int]) -> list[str]:
        return [self.tokens[index] for index in ids]

    def unknown_warning(self, ids: Integers) -> str | None:
        """A warning if so many of `ids` are unknown that a model would learn or score little else."""
        unknown = int((ids == self.unknown_id).sum())
        if self.unknown_id is None or unknown <= _MAX_UNKNOWN_SHARE * len(ids):
            return None
        share = f"{unknown / len(ids):.0%} of the tokens are not in the vocabulary"
        return (
            f"{share}, and all count as {self.tokens[self.unknown_id]}; check that it was made for this text"
        )

    def filler_ids(self) -> list[int]:
        """The ids that only round the size up."""
        return [index for index, token in enumerate(self.tokens) if _FILLER.fullmatch(token)]


def filler(index: int) -> str:
    """The name of an id that stands for no token."""
    return f"｟unused{index}｠"


def complete(tokens: Sequence[str], specials: Sequence[str], multiple: int) -> list[str]:
    """Puts the missing special tokens first, and pads the size to a multiple."""
    known = set(tokens)
    tokens = [*(token for token in specials if token not in known), *tokens]
    return [*tokens, *map(filler, range(len(tokens), len(tokens) + -len(tokens) % multiple))]


def most_frequent(
    counts: Mapping[str, int | None], room: int, min_frequency: int, specials: Sequence[str]
) -> list[str]:
    """The special tokens in `counts` and up to `room` others, in their given order. None is uncounted."""
    others = [
        token
        for token, count in counts.items()
        if token not in specials and (count is None or count >= min_frequency)
    ]
    kept = {*specials, *sorted(others, key=lambda token: -(counts[token] or 0))[:room]}
    return [token for token in counts if token in kept]


def read_counts(path: Path) -> dict[str, int | None]:
    """Reads lines of `token` or `token<TAB>count`. A SentencePiece `.vocab` has scores, not counts."""
    numbers: dict[str, float | None] = {}
    first_lines: dict[str, int] = {}
    for line_number, token, number in _entries(path):
        if token in first_lines:
            where = f"{path}:{line_number}: the token {token!r} is already on line {first_lines[token]}"
            raise UserError(f"{where}; remove one of the two")
        first_lines[token] = line_number
        numbers[token] = number
    if not numbers:
        raise UserError(f"{path}: this vocabulary is empty; delete it to have it built")
    numbers = _unquoted(numbers)
    scored = any(
        number is not None and (number < 0 or not number.is_integer()) for number in numbers.values()
    )
    return {token: None if scored or number is None else int(number) for token, number in numbers.items()}


def _unquoted(numbers: dict[str, float | None]) -> dict[str, float | None]:
    """Between tabs, a quote is part of its token, unless all quotes show that a spreadsheet added it."""
    quoted = [token for token in numbers if '"' in token]
    shows = len(quoted) == len(numbers) > 1 or '""""' in numbers or ('","' in numbers and "," not in numbers)
    if not shows or not all(map(QUOTED_CELL.fullmatch, quoted)):
        return numbers
    plain = {
        token[1:-1].replace('""', '"') if '"' in token else token: number for token, number in numbers.items()
    }
    return plain if len(plain) == len(numbers) and "" not in plain else numbers


def _entries(path: Path) -> Iterator[tuple[int, str, float | None]]:
    """Each token, with its line and its number."""
    numbered = enumerate(read_lines(path, keep_marks=True), start=1)
    lines = ((number, line) for number, line in numbered if line.strip(" \t"))
    opening = list(islice(lines, _OPENING_LINES))
    del opening[: _heading_length(opening, path)]
    delimiter = _csv_delimiter([line for _, line in opening])
    for number, line in chain(opening, lines):
        cells = _csv_cells(line, delimiter) if delimiter else _typed_cells(line)
        if delimiter and not any(cells):
            continue
        token, *rest = cells
        rest = [cell.strip('"') for cell in rest]
        is_counted = len(rest) == 1 and _NUMBER.fullmatch(rest[0])
        if not token or " " in token or "\t" in token or ((rest or delimiter) and not is_counted):
            expected = f"`token{delimiter}count`" if delimiter else "`token` or `token<TAB>count`"
            hint = f'; put a token that holds `{delimiter}` or `"` in quotes' if delimiter else ""
            raise UserError(f"{path}:{number}: expected {expected}, not {line[:60]!r}{hint}")
        yield number, token, float(rest[0]) if rest else None


def _heading_length(opening: list[tuple[int, str]], path: Path) -> int:
    """How many lines are a header and its title. A title stands apart, or no line of it ends in a count."""
    texts = [line.strip(" \t") for _, line in opening]
    place = next((at for at, text in enumerate(texts[: MAX_TITLE_LINES + 1]) if _HEADER.fullmatch(text)), -1)
    if place <= 0:
        return place + 1
    stands_apart = opening[place][0] > opening[place - 1][0] + 1 or not texts[place - 1].strip(",;")
    is_title = stands_apart or not any(map(_ENTRY.fullmatch, texts[:place]))
    if not is_title or not any(map(_ENTRY.fullmatch, texts[place + 1 : place + 2])):
        return 0
    logger.info(
        "%s:%d: taking this line for the header, and those above for a title", path, opening[place][0]
    )
    return place + 1


def _typed_cells(line: str) -> list[str]:
    """Spaces do for a tab. No other white space does, as a token may hold it."""
    return re.split(r"[ \t]+", line.strip(" \t"), maxsplit=2)


def _csv_delimiter(lines: list[str]) -> str | None:
    """That of a vocabulary which was saved as CSV. Tokens such as `1,000` show no such thing.

    Most rows decide, so that a bad one is named, and does not turn all the others into bare tokens.
    """
    for delimiter in ",;":
        rows = [cells for line in lines if any(cells := _csv_cells(line, delimiter))]
        counted = [cells[0] for cells in rows if len(cells) == 2 and _NUMBER.fullmatch(cells[1])]
        if len(counted) > max(1, len(rows) / 2) and any(map(str.isalpha, "".join(counted))):
            return delimiter
    return None


def _csv_cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return [line]


def write_counts(path: Path, counts: Mapping[str, int]) -> None:
    """Writes the most frequent token first; ties go by spelling, so equal counts give equal files."""
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    text = "".join(f"{token}\t{count}\n" for token, count in ranked)
    # A reader takes the first mark for the file's byte-order mark.
    write_text(path, "\ufeff" + text if text.startswith("\ufeff") else text)
