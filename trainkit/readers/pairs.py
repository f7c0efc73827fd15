"""Files with a text and its translation on each line: termbases, dictionaries and translation memories."""

import csv
import logging
import re
import unicodedata
from pathlib import Path

from trainkit.errors import UserError
from trainkit.readers.csv import MAX_TITLE_LINES, QUOTED_CELL
from trainkit.readers.lines import read_lines

logger = logging.getLogger(__name__)

Pair = tuple[str, str]
_Row = tuple[int, list[str]]

_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_XML = re.compile(r"\s*<(\?xml|tmx|martif|tbx|xliff)\b", re.IGNORECASE)
_KIND = r"([ _-]?(term|phrase|text|segment|sentence)s?)?"
_LANGUAGE = (
    "(ar|cs|da|de|el|en|es|fi|fr|he|hi|hu|it|ja|ko|nl|pl|pt|ro|ru|sv|tr|uk|vi|zh)([_-][a-z]{2,4})?|arabic"
    "|chinese|czech|danish|dutch|english|finnish|french|german|greek|hebrew|hindi|hungarian|italian|japanese"
    "|korean|polish|portuguese|romanian|russian|spanish|swedish|turkish|ukrainian|vietnamese"
)
_HEADER = re.compile(
    rf"((src|source){_KIND}|term|phrase)\t((tgt|trg|target){_KIND}|translation)|({_LANGUAGE})\t({_LANGUAGE})"
)


def read_pairs(path: Path, delimiter: str = "\t") -> list[Pair]:
    """The distinct pairs, in order. A file with no tab, where one is expected, may be a CSV file."""
    lines = [(number, line) for number, line in enumerate(read_lines(path), start=1) if line.strip()]
    if lines and _XML.match(lines[0][1]):
        raise UserError(f"{path}: is XML, such as TMX or TBX; export it as text with two columns")
    if lines and (hint := _EXCEL_HINT.fullmatch(lines[0][1])):
        delimiter, lines = hint[1], lines[1:]
    elif delimiter == "\t" and not any("\t" in line for _, line in lines):
        delimiter = _csv_delimiter(lines, path)
    rows = _without_header(_rows(lines, delimiter), path)
    shown = "a tab" if delimiter == "\t" else repr(delimiter)
    for number, cells in rows:
        if len(cells) != 2 or not cells[0]:
            found = f"{len(cells)} columns; keep two" if len(cells) > 2 else f"only {''.join(cells)[:60]!r}"
            expected = f"a text and its translation, with {shown} between them"
            raise UserError(f"{path}:{number}: expected {expected}, but found {found}")
    if not rows:
        raise UserError(f"{path}: holds no pairs; each line needs a text, {shown} and its translation")
    return list(dict.fromkeys((cells[0], cells[1]) for _, cells in rows))


def tidy(text: str) -> str:
    """The text as `read_pairs` would give it."""
    return re.sub(r"[ \t\r]+", " ", unicodedata.normalize("NFC", text)).strip()


def _csv_delimiter(lines: list[tuple[int, str]], path: Path) -> str:
    """Most rows decide, so that a bad one is named. A tab stands for neither."""
    for each in ",;":
        widths = [len(cells) for _, cells in _rows(lines, each)]
        is_headed = bool(lines) and _HEADER.fullmatch("\t".join(_csv_cells(lines[0][1], each)[:2]).lower())
        if is_headed or (min(widths, default=0) > 2 and not any(set(",;") <= set(line) for _, line in lines)):
            return each
    counts = {each: sum(len(cells) == 2 for _, cells in _rows(lines, each)) for each in ",;"}
    if counts[","] == counts[";"] > len(lines) / 2:
        raise UserError(f"{path}: its lines may be split at ',' or at ';'; put a tab between the columns")
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] > len(_rows(lines, best)) / 2 else "\t"


def _rows(lines: list[tuple[int, str]], delimiter: str) -> list[_Row]:
    """Leaves out comments, and the empty rows and columns that spreadsheets add."""
    if delimiter in (",", ";"):
        split = [_csv_cells(line, delimiter) for _, line in lines]
    else:
        split = _unquoted([line.split(delimiter) for _, line in lines])
    rows, filled = [], sorted({place for raw in split for place, cell in enumerate(raw) if cell.strip()})
    for (number, _), raw in zip(lines, split, strict=True):
        cells = [tidy(raw[place]) for place in filled if place < len(raw)]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not (len(cells) == 1 and cells[0].startswith("#")):
            rows.append((number, cells))
    return rows


def _csv_cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return line.split(delimiter)


def _unquoted(rows: list[list[str]]) -> list[list[str]]:
    """Quotes are part of the text, unless all of them stand where a spreadsheet would have put them."""
    cells = [cell for row in rows for cell in row if cell]
    quoted = [cell for cell in cells if '"' in cell]
    is_needed = all(re.search('[",;]', cell[1:-1]) for cell in quoted)
    if not (all(map(QUOTED_CELL.fullmatch, quoted)) and (is_needed or len(quoted) == len(cells))):
        return rows
    return [[cell[1:-1].replace('""', '"') if '"' in cell else cell for cell in row] for row in rows]


def _without_header(rows: list[_Row], path: Path) -> list[_Row]:
    """A header names the columns or their languages, and may stand below a title. Later columns are notes."""
    for place, (number, cells) in enumerate(rows[: MAX_TITLE_LINES + 1]):
        for order in (1, -1):
            if _HEADER.fullmatch("\t".join(cells[:2][::order]).lower()):
                logger.info("%s:%d: taking this line for a header", path, number)
                body = rows[place + 1 :]
                return [(at, row[:2][::order] if len(row) <= len(cells) else row) for at, row in body]
        if len(cells) > 1:
            break
    return rows
