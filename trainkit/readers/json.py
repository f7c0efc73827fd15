"""JSON and JSON Lines files, read row by row and strictly enough that no text is lost."""

import codecs
import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.readers.lines import LineReader, inner_suffix, invalid_utf8

MAX_DEPTH = 64
_TOO_DEEP = f"lists and objects are nested over {MAX_DEPTH} levels deep here; flatten them, or remove the row"

MAX_ROW_CHARACTERS = 32 * 2**20

# Files that were joined end to end keep their byte-order marks in the middle.
_CONTENT = re.compile(r"[^\s\ufeff]")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
# When the buffer ends inside `-Infinity` or a pair of `\u` escapes, the fault is placed at their start.
_LONGEST_TOKEN = 12


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice in one object")
        result[key] = value
    return result


class _Float(float):
    """A JSON float that keeps its spelling, so that `1.10` used as text does not become `1.1`."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=_Float)


def read_json(path: Path) -> Iterator[tuple[int, dict[str, Any] | UserError]]:
    """Yields (line, row). While each row has had one line, a broken one is yielded as its error."""
    cursor, is_by_line = _Cursor(path), None
    while character := cursor.peek():
        line = cursor.line
        try:
            yield from _array(cursor) if character == "[" else [cursor.row()]
            is_by_line = is_by_line is not False and cursor.line == line
        except _BadRow as fault:
            if not (is_by_line or (is_by_line is None and inner_suffix(path) != ".json")) or character == "[":
                raise
            yield line, fault
            cursor.skip_line()


def parse_json_cell(value: Any, where: str, what: str) -> Any:
    """Parses a string, which is how a flat table holds a list or an object. Other values pass."""
    if not isinstance(value, str):
        return value
    try:
        result = DECODER.decode(value)
    except RecursionError as error:
        raise UserError(f"{where}: {_TOO_DEEP}") from error
    except ValueError as error:
        hint = "write it as json.dumps does, with double quotes"
        raise UserError(f"{where}: {what} is not valid JSON ({error}); {hint}") from error
    _check_depth(result, where)
    check_storable(result, where)
    return result


def _check_depth(value: Any, where: str) -> None:
    """Templates and encoders recurse, and would fail far from the row that is to blame."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (holders := [each for each in level if isinstance(each, dict | list)]):
            return
        level = [item for each in holders for item in (each.values() if isinstance(each, dict) else each)]
    raise UserError(f"{where}: {_TOO_DEEP}")


def check_storable(value: Any, where: str, kind: type[UserError] = UserError) -> None:
    """Refuses a value that cannot be written as JSON in UTF-8."""
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        found = f"\\u{ord(error.object[error.start]):04x} is half of a character (a lone surrogate)"
        raise kind(f"{where}: {found}; remove it, or restore the other half") from error
    except (TypeError, ValueError, RecursionError) as error:
        raise kind(f"{where}: {error}; use only text, numbers, lists and objects") from error


def as_text(value: Any, where: str, what: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, _Float):
        return value.text
    # NaN is how pandas writes a missing cell.
    if type(value) in (int, Decimal) or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    raise UserError(
        f"{where}: {what} is {describe_value(value)}, not text; put text there, or remove the row"
    )


def describe_value(value: Any) -> str:
    """A value's kind, for messages."""
    if value is None or isinstance(value, bool | float):
        return json.dumps(value)
    kinds = {list: "a list", dict: "an object", str: "text", int: "a number"}
    return kinds.get(type(value), f"of type {type(value).__name__}")


class _BadRow(UserError):
    """The fault is in this row alone, and the reader is still at its start."""


def _array(cursor: "_Cursor") -> Iterator[tuple[int, dict[str, Any]]]:
    opened = cursor.line
    cursor.skip()
    while cursor.peek() not in ("]", ""):
        yield cursor.row()
        if cursor.peek() == ",":
            cursor.skip()
        elif cursor.peek() not in ("]", ""):
            raise cursor.error("a row in an array must be followed by `,` or `]`; add the comma")
    if not cursor.peek():
        raise cursor.error(f"the array from line {opened} has no `]`; check that the file is not cut short")
    cursor.skip()


class _Cursor:
    """A position in a file, of which little more than the current row is in memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._pieces = _decoded(path)
        self._buffer, self._at = "", 0
        self.line = 1

    def error(self, message: str, kind: type[UserError] = UserError) -> UserError:
        return kind(f"{self._path}:{self.line}: {message}")

    def peek(self) -> str:
        """Moves past white space and gives the next character, which is empty at the end of the file."""
        while not (found := _CONTENT.search(self._buffer, self._at)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found.group()

    def skip(self) -> None:
        self._move_to(self._at + 1)

    def skip_line(self) -> None:
        while (end := self._buffer.find("\n", self._at)) < 0:
            self._move_to(len(self._buffer))
            if not self._read_more():
                return
        self._move_to(end)

    def row(self) -> tuple[int, dict[str, Any]]:
        if (character := self.peek()) != "{":
            hint = 'write each row as a JSON object, such as {"text": "..."}'
            raise self.error(f"found {character!r} where a row should begin; {hint}", _BadRow)
        line = self.line
        row, end = self._decode()
        if self._buffer.count("{", self._at, end) + self._buffer.count("[", self._at, end) > MAX_DEPTH:
            _check_depth(row, f"{self._path}:{line}")
        if _SURROGATE_ESCAPE.search(self._buffer, self._at, end):
            check_storable(row, f"{self._path}:{line}", _BadRow)
        self._move_to(end)
        return line, row

    def _decode(self) -> tuple[dict[str, Any], int]:
        while True:
            try:
                row, end = DECODER.raw_decode(self._buffer, self._at)
            except JSONDecodeError as error:
                if not _may_be_truncated(error):
                    raise self._invalid(error) from error
                self._check_size(len(self._buffer))
                if not self._read_more():
                    raise self._invalid(error) from error
            except RecursionError as error:
                raise self.error(_TOO_DEEP) from error
            except ValueError as error:
                raise self.error(f"{error}; fix this row or remove it", _BadRow) from error
            else:
                self._check_size(end)
                return row, end

    def _invalid(self, error: JSONDecodeError) -> UserError:
        line = self.line + self._buffer.count("\n", self._at, error.pos)
        near = self._buffer[max(self._at, error.pos - 20) : error.pos + 10]
        fault = f"{error.msg.removesuffix(' at')} at line {line}, near {near!r}"
        return self.error(f"this row is not valid JSON ({fault}); fix it or remove it", _BadRow)

    def _check_size(self, end: int) -> None:
        if end - self._at > MAX_ROW_CHARACTERS:
            hint = "split it, or if it wraps the list of rows, save that list alone"
            raise self.error(f"this row is over {MAX_ROW_CHARACTERS:,} characters; {hint}")

    def _move_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long row is parsed only a few times."""
        rest, added, size = self._buffer[self._at :], [], 0
        for piece in self._pieces:
            added.append(piece)
            size += len(piece)
            if size > len(rest):
                break
        if size:
            self._buffer, self._at = "".join([rest, *added]), 0
        return size > 0


def _may_be_truncated(error: JSONDecodeError) -> bool:
    return error.msg.startswith("Unterminated string") or len(error.doc) - error.pos <= _LONGEST_TOKEN


def _decoded(path: Path) -> Iterator[str]:
    line = 1
    try:
        for piece in codecs.iterdecode(LineReader(path).utf8_chunks(), "utf-8"):
            line += piece.count("\n")
            yield piece
    except UnicodeDecodeError as error:
        raise invalid_utf8(error, str(path), line) from error
