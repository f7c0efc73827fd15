"""The rows of CSV and TSV files, under the names in their header."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from trainkit.errors import UserError
from trainkit.text.header import MAX_TITLE_LINES, QUOTED, QUOTED_CELL, Header, find_header
from trainkit.text.json_rows import MAX_ROW_CHARACTERS
from trainkit.text.lines import read_lines

logger = logging.getLogger(__name__)

# `csv` lets a quote stand in an unquoted cell, but a program that quotes its cells never writes one.
_QUOTED_TSV_ROW = re.compile(rf'(?:{QUOTED}|[^"\t]*+)(?:\t(?:{QUOTED}|[^"\t]*+))*+[\r\n]*')
_LONE_CR = "a lone CR stands in this line; save the file with LF or CRLF line ends"
# A title or a header is short. This much of each line is enough to tell them apart.
_OPENING_CHARACTERS = 2**16

Lines = Iterator[tuple[int, str]]
Records = Iterator[tuple[int, list[str]]]
Rows = Iterator[tuple[int, dict[str, str] | UserError]]


def read_delimited(path: Path, sought: Collection[str], *, is_tsv: bool) -> Rows:
    """`sought` has names that the header may hold."""
    # The limit is the whole process's, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    filled = ((number, line[:_OPENING_CHARACTERS]) for number, line in _lines(path) if line.strip(" \t,;"))
    header = find_header(list(islice(filled, MAX_TITLE_LINES + 1)), sought, str(path), is_tsv=is_tsv)
    if header is None:
        return
    if header.title_line:
        logger.info("%s:%d: taking this line for the header, and those above for a title", path, header.line)
    if header.is_hinted or not is_tsv or header.delimiter != "\t":
        yield from _csv(path, header)
    elif _tsv_is_quoted(path, header.line):
        yield from _quoted_tsv(path, header.line)
    else:
        yield from _named(
            path, _raw_records(path, header.line), "remove tabs and line breaks from inside cells"
        )


def _lines(path: Path, first: int = 1) -> Lines:
    return islice(enumerate(read_lines(path, keep_marks=True), start=1), first - 1, None)


def _csv(path: Path, header: Header) -> Rows:
    text, delimiter = header.text, header.delimiter
    # A header typed as `a, b` shows that the space belongs to the delimiter.
    is_spaced = not header.is_hinted and text.count(delimiter + " ") == text.count(delimiter) > 0
    records = _quoted_records(path, _lines(path, header.line), delimiter, is_spaced=is_spaced)
    return _named(path, records, "put quotes around a cell that holds the delimiter or a line break")


def _raw_records(path: Path, first: int) -> Records:
    return ((number, line.rstrip("\r").split("\t")) for number, line in _lines(path, first))


def _quoted_tsv(path: Path, first: int) -> Rows:
    records = _quoted_records(path, _lines(path, first), "\t", shape=_QUOTED_TSV_ROW)
    return _named(path, records, "put quotes around a cell that holds a tab or a line break")


def _quoted_records(
    path: Path, lines: Lines, delimiter: str, *, is_spaced: bool = False, shape: re.Pattern[str] | None = None
) -> Records:
    """With `shape`, the text of each record must match it."""
    start, taken = 0, io.StringIO(newline="")

    def feed() -> Iterator[str]:
        nonlocal start
        for number, line in lines:
            start = start or number
            taken.write(line + "\n")
            if taken.tell() > MAX_ROW_CHARACTERS:
                raise csv.Error(f"a quote in this row is not closed within {MAX_ROW_CHARACTERS:,} characters")
            yield line + "\n"

    try:
        for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=is_spaced, strict=True):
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


def _filled(records: Records) -> Records:
    return ((number, cells) for number, cells in records if any(cell.strip() for cell in cells))


def _named(path: Path, records: Records, hint: str) -> Rows:
    records = _filled(records)
    header_line, header = next(records, (0, []))
    names = _column_names(header, f"{path}:{header_line}")
    for number, cells in records:
        if len(cells) != len(header):
            counts = (
                f"this row has {len(cells)} cells, but the header on line {header_line} has {len(header)}"
            )
            yield number, UserError(f"{path}:{number}: {counts}; {hint}")
        elif any(cell.strip() for cell in cells[len(names) :]):
            yield (
                number,
                UserError(f"{path}:{number}: this row has a cell past the last named column; {hint}"),
            )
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
    records = _filled(_raw_records(path, first))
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
            raise UserError(f"{error}. {_if_raw(is_ragged)}") from error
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


def _if_raw(is_ragged: bool) -> str:
    hint = "give every line as many tabs as the header" if is_ragged else "save it as JSON Lines"
    return f"If this file's quotes are all part of its text, {hint}"
