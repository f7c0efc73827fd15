"""Finds the header of a CSV or TSV file, which may stand below a title, and the delimiter that it uses."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from trainkit.errors import UserError
from trainkit.text.columns import normalize_column_name

MAX_TITLE_LINES = 30

QUOTED = r'"(?:[^"]++|"")*+"'
QUOTED_CELL = re.compile(QUOTED)

_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_USUAL_DELIMITERS = (",", ";", "\t")
_DELIMITERS = (*_USUAL_DELIMITERS, "|")
# In a table of one column, nothing but its name tells the header from a row. It is not sought far down.
_MOST_TITLES_OVER_ONE_COLUMN = 2


@dataclass(frozen=True)
class Header:
    """`is_hinted` says that a `sep=` line named the delimiter. `title_line` is 0 if there is no title."""

    line: int
    text: str
    delimiter: str
    is_hinted: bool
    title_line: int


@dataclass(frozen=True)
class _Line:
    """A line that holds something. `known` counts its cells that name a column which is sought."""

    number: int
    text: str
    delimiter: str
    cells: list[str]
    known: int

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def find_header(
    opening: Sequence[tuple[int, str]], sought: Collection[str], name: str, *, is_tsv: bool
) -> Header | None:
    """`opening` has the file's first lines that are not blank, by number. None if there are no cells.

    The header is the first line, unless that looks like a title and a later one names more `sought` columns.
    """
    hint = _EXCEL_HINT.fullmatch(opening[0][1]) if opening else None
    names = {normalize_column_name(each) for each in sought}
    lines = [
        line
        for number, text in opening[bool(hint) :]
        if (line := _split(number, text, [hint[1]] if hint else _delimiters(text, is_tsv), names)).filled
    ]
    if not lines:
        return None
    candidates = list(_candidates(lines))
    chosen = max(candidates, key=lambda line: line.known)
    if not chosen.known:
        chosen = next((line for line in candidates if line.filled > 1 or not line.cells[0].strip()), chosen)
        if not hint and not is_tsv:
            _check_delimiter(chosen.text, f"{name}:{chosen.number}")
    title_line = 0 if chosen is lines[0] else lines[0].number
    return Header(chosen.number, chosen.text, chosen.delimiter, bool(hint), title_line)


def _candidates(lines: list[_Line]) -> Iterator[_Line]:
    """The first line, and each later one above which there may be nothing but a title."""
    yield lines[0]
    for place, line in enumerate(lines[1:], start=1):
        above, widest = lines[place - 1], max(each.filled for each in lines[:place])
        if (above.known and above.filled > 1) or above.text.count('"') % 2:
            return
        stands_apart = line.number > above.number + 1 or (
            widest == 1 and place <= _MOST_TITLES_OVER_ONE_COLUMN
        )
        if line.filled > widest or (line.filled == widest and stands_apart):
            yield line


def _delimiters(text: str, is_tsv: bool) -> list[str]:
    """The likeliest first."""
    ranked = sorted(_USUAL_DELIMITERS, key=QUOTED_CELL.sub("", text).count, reverse=True)
    return list(dict.fromkeys([*(["\t"] if is_tsv else []), *ranked, *_DELIMITERS]))


def _split(number: int, text: str, delimiters: list[str], names: set[str]) -> _Line:
    """At the delimiter that gives most of the sought names, or else at the first."""
    ways = []
    for delimiter in delimiters:
        cells = next(csv.reader([text.replace("\r", " ")], delimiter=delimiter, skipinitialspace=True))
        ways.append(
            _Line(number, text, delimiter, cells, len(names.intersection(map(normalize_column_name, cells))))
        )
    return max(ways, key=lambda way: way.known)


def _check_delimiter(header: str, where: str) -> None:
    unquoted = QUOTED_CELL.sub("", header)
    best, second, _ = sorted(_USUAL_DELIMITERS, key=unquoted.count, reverse=True)
    if unquoted.count(best) == unquoted.count(second) > 0:
        hint = "name the delimiter on a first line such as `sep=;`"
        raise UserError(f"{where}: the header may be split at {best!r} or at {second!r}; {hint}")
