"""CSV and TSV files: their header, which may stand below a title, their delimiter and their rows."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from trainkit.errors import UserError
from trainkit.readers.columns import normalize_column_name
from trainkit.readers.json import MAX_ROW_CHARACTERS
from trainkit.readers.lines import read_lines

logger = logging.getLogger(__name__)

MAX_TITLE_LINES = 30

_QUOTED = r'"(?:[^"]++|"")*+"'
QUOTED_CELL = re.compile(_QUOTED)

_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_USUAL_DELIMITERS = (",", ";", "\t")
_DELIMITERS = (*_USUAL_DELIMITERS, "|")
# In a table of one column, only its name marks the header, so the search stops early.
_MAX_TITLES_OVER_ONE_COLUMN = 2

# `csv` lets a quote stand in an unquoted cell, but a program that quotes its cells never writes one.
_QUOTED_TSV_ROW = re.compile(rf'(?:{_QUOTED}|[^"\t]*+)(?:\t(?:{_QUOTED}|[^"\t]*+))*+[\r\n]*')
_LONE_CR = "a lone CR stands in this line; save the file with LF or CRLF line ends"
# A title or a header is short. This much of each line is enough to tell them apart.
_OPENING_CHARACTERS = 2**16

Lines = Iterator[tuple[int, str]]
Records = Iterator[tuple[int, list[str]]]
Rows = Iterator[tuple[int, dict[str, str] | UserError]]


def read_delimited(path: Path, sought: Collection[str], *, is_tsv: bool) -> Rows:
    """Yields (line, row), or a broken row's error. `sought` has names that the header may hold."""
    # The limit is process-wide, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    filled = ((number, line[:_OPENING_CHARACTERS]) for number, line in _lines(path) if line.strip(" \t,;"))
    opening = list(islice(filled, MAX_TITLE_LINES + 1))
    hint = _EXCEL_HINT.fullmatch(opening[0][1]) if opening else None
    names = set(map(normalize_column_name, sought))
    lines = [
        line
        for number, text in opening[bool(hint) :]
        if (line := _split(number, text, [hint[1]] if hint else _delimiters(text, is_tsv), names)).filled
    ]
    if not lines:
        return
    header = _find_header(lines)
    if not (header.known or hint or is_tsv):
        _check_delimiter(header.text, f"{path}:{header.number}")
    if header is not lines[0]:
        logger.info(
            "%s:%d: taking this line for the header, and those above for a title", path, header.number
        )
    if hint or not is_tsv or header.delimiter != "\t":
        yield from _csv(path, header, is_hinted=bool(hint))
    elif _tsv_is_quoted(path, header.number):
        yield from _quoted_tsv(path, header.number)
    else:
        records = _raw_records(path, header.number)
        yield from _named_rows(path, records, "remove tabs and line breaks from inside cells")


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


def _find_header(lines: list[_Line]) -> _Line:
    """The first line, unless that looks like a title and a later one names more of the sought columns."""
    candidates = list(_candidates(lines))
    best = max(candidates, key=lambda line: line.known)
    if best.known:
        return best
    return next((line for line in candidates if line.filled > 1 or not line.cells[0].strip()), best)


def _candidates(lines: list[_Line]) -> Iterator[_Line]:
    """The first line, and each later one above which there may be nothing but a title."""
    yield lines[0]
    for place, line in enumerate(lines[1:], start=1):
        above, widest = lines[place - 1], max(each.filled for each in lines[:place])
        if (above.known and above.filled > 1) or above.text.count('"') % 2:
            return
        stands_apart = line.number > above.number + 1 or (
            widest == 1 and place <= _MAX_TITLES_OVER_ONE_COLUMN
        )
        if line.filled > widest or (line.filled == widest and stands_apart):
            yield line


def _delimiters(text: str, is_tsv: bool) -> list[str]:
    """The candidate delimiters, the likeliest first."""
    ranked = sorted(_USUAL_DELIMITERS, key=QUOTED_CELL.sub("", text).count, reverse=True)
    return list(dict.fromkeys([*(["\t"] if is_tsv else []), *ranked, *_DELIMITERS]))


def _split(number: int, text: str, delimiters: list[str], names: set[str]) -> _Line:
    """Splits at the delimiter that gives most of the sought names, or else at the first."""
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


def _lines(path: Path, first: int = 1) -> Lines:
    return islice(enumerate(read_lines(path, keep_marks=True), start=1), first - 1, None)


def _csv(path: Path, header: _Line, *, is_hinted: bool) -> Rows:
    """`is_hinted` says that a `sep=` line named the delimiter."""
    text, delimiter = header.text, header.delimiter
    # A header typed as `a, b` shows that the space belongs to the delimiter.
    is_spaced = not is_hinted and text.count(delimiter + " ") == text.count(delimiter) > 0
    records = _quoted_records(path, _lines(path, header.number), delimiter, is_spaced=is_spaced)
    return _named_rows(path, records, "put quotes around a cell that holds the delimiter or a line break")


def _raw_records(path: Path, first: int) -> Records:
    return ((number, line.rstrip("\r").split("\t")) for number, line in _lines(path, first))


def _quoted_tsv(path: Path, first: int) -> Rows:
    records = _quoted_records(path, _lines(path, first), "\t", shape=_QUOTED_TSV_ROW)
    return _named_rows(path, records, "put quotes around a cell that holds a tab or a line break")


def _quoted_records(
    path: Path, lines: Lines, delimiter: str, *, is_spaced: bool = False, shape: re.Pattern[str] | None = None
) -> Records:
    """With `shape`, the text of each record must match it."""
    start, taken = 0, io.StringIO(newline="")

    def inputs() -> Iterator[str]:
        nonlocal start
        for number, line in lines:
            start = start or number
            taken.write(line + "\n")
            if taken.tell() > MAX_ROW_CHARACTERS:
                raise csv.Error(f"a quote in this row is not closed within {MAX_ROW_CHARACTERS:,} characters")
            yield line + "\n"

    try:
        for cells in csv.reader(inputs(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True):
            if shape and not shape.fullmatch(taken.getvalue()):
                raise csv.Error("a quote stands inside an unquoted cell")
            yield start, cells
            start, taken = 0, io.StringIO(newline="")
    except csv.Error as error:
        raise UserError(f"{path}:{start}: {_quoting_fault(error)}") from error


def _quoting_fault(error: csv.Error) -> str:
    if "new-line character" in str(error):
        return _LONE_CR
    faults = {
        "unexpected end": "a quote in this row is never closed",
        "expected after": "a quote in this row is not closed at the end of its cell",
    }
    found = next((fault for words, fault in faults.items() if words in str(error)), str(error))
    return f'{found}; put the whole cell in quotes, and write a quote inside it as ""'


def _non_blank(records: Records) -> Records:
    return ((number, cells) for number, cells in records if any(cell.strip() for cell in cells))


def _named_rows(path: Path, records: Records, hint: str) -> Rows:
    header_line, header = next(_non_blank(records), (0, []))
    names = _column_names(header, f"{path}:{header_line}")
    for number, cells in records:
        if not any(cell.strip() for cell in cells):
            if len(cells) > 1 or len(header) == 1:  # A blank line is a row only in a table of one column.
                yield number, {}
        elif len(cells) != len(header):
            counts = (
                f"this row has {len(cells)} cells, but the header on line {header_line} has {len(header)}"
            )
            yield number, UserError(f"{path}:{number}: {counts}; {hint}")
        elif any(cell.strip() for cell in cells[len(names) :]):
            fault = "this row has a cell past the last named column"
            yield number, UserError(f"{path}:{number}: {fault}; {hint}")
        elif len(names) > 1 and [cells[0].lstrip("\ufeff"), *cells[1:]] == header:
            yield number, UserError(f"{path}:{number}: this row repeats the header; remove it")
        else:
            yield number, dict(zip(names, cells, strict=False))


def _column_names(header: list[str], where: str) -> list[str]:
    """Leaves out the unnamed columns that spreadsheets add on the right."""
    if any("\r" in name for name in header):
        raise UserError(f"{where}: {_LONE_CR}")
    names = list(header)
    while names and not names[-1].strip():
        names.pop()
    for name, count in Counter(names).items():
        if count > 1 and name.strip():
            raise UserError(f"{where}: the header names {name!r} twice; give each column its own name")
    return names


def _tsv_is_quoted(path: Path, first: int) -> bool:
    """Whether quotes wrap cells or are part of the text. Any row may settle it, so all are read."""
    records = _non_blank(_raw_records(path, first))
    _, header = next(records, (0, []))
    if any(map(QUOTED_CELL.fullmatch, header)):
        return True
    opening_line, has_doubled_quotes, is_ragged = _survey(records, len(header))
    if not opening_line:
        return False
    must_be_quoted = has_doubled_quotes or is_ragged
    try:
        for _, row in _quoted_tsv(path, first):
            if isinstance(row, UserError):
                raise row
    except UserError as error:
        if must_be_quoted:
            hint = "give every line as many tabs as the header" if is_ragged else "save it as JSON Lines"
            raise UserError(f"{error}. If this file's quotes are all part of its text, {hint}") from error
        return False
    if not must_be_quoted:
        doubt = "the quotes here may wrap the cell or be part of its text"
        hint = "if they wrap it, rename the file to .csv, and otherwise save it as JSON Lines"
        raise UserError(f"{path}:{opening_line}: {doubt}; {hint}")
    return True


def _survey(records: Records, width: int) -> tuple[int, bool, bool]:
    """The first line on which a quote opens a cell; whether a cell escapes a quote; whether widths differ."""
    opening_line, has_doubled_quotes, is_ragged = 0, False, False
    for number, cells in records:
        is_ragged |= len(cells) != width
        for cell in cells:
            if cell.startswith('"'):
                opening_line = opening_line or number
                has_doubled_quotes |= '""' in cell[1:-1] and bool(QUOTED_CELL.fullmatch(cell))
    return opening_line, has_doubled_quotes, is_ragged
