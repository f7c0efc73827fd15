"""FASTA files: detecting them, and joining each record's lines into one sequence."""

import codecs
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from trainkit.errors import UserError
from trainkit.readers.lines import MAX_LINE_BYTES, LineReader, OverlongLineError, inner_suffix

_SUFFIXES = (".fa", ".fasta", ".fna", ".faa", ".ffn", ".frn", ".fas")
# These are also the language codes of Persian.
_TEXT_SUFFIXES = (".fa", ".fas")
_OPENING_LINES = 1000

_HEADER, _COMMENT = b">", b";"
_NOT_RESIDUE = re.compile(rb"[^A-Za-z*.-]")
# Unlike prose: one run of ASCII, bases with spaces among them, or residues in groups of ten. It admits
# more than a sequence may hold, so that a damaged file is refused and not taken for text.
_SEQUENCE_LIKE = re.compile(rb"[A-Za-z*.-][!-~]*|[ACGTUNacgtun \t]+|(?:[A-Za-z]{10} )++[A-Za-z]{1,10}")
_LONGER_THAN_WORDS = re.compile(rb"[A-Za-z]{40,}")

Sequences = Iterator[tuple[int, bytes]]
"""For each record, its header's line number and its sequence."""


def fasta_suffix(path: Path) -> str | None:
    """The extension by which a file may be FASTA, in lower case."""
    suffix = inner_suffix(path)
    return suffix if suffix in _SUFFIXES else None


def detect_fasta(path: Path, reader: LineReader) -> tuple[bool, Iterator[bytes]]:
    """Whether the file is FASTA, and all its lines. It is read only once, so it may be a pipe."""
    lines, suffix = iter(reader), fasta_suffix(path)
    if suffix is None or suffix == ".fasta":
        return suffix is not None, lines
    opening = _opening(lines, reader.name)
    return _looks_like_fasta(opening, suffix), chain(opening, lines)


def _opening(lines: Iterator[bytes], name: str) -> list[bytes]:
    opening, size, header = [], 0, 0
    try:
        for number, line in enumerate(lines, start=1):
            opening.append(line)
            size += len(line)
            header = number if _bare(line).startswith(_HEADER) else header
            if number == _OPENING_LINES or size > MAX_LINE_BYTES:
                break
    except OverlongLineError as error:
        if header:
            raise _overlong(name, header) from error
        raise
    return opening


def _looks_like_fasta(opening: list[bytes], suffix: str) -> bool:
    lines = [line for line in map(_bare, opening) if line and not line.startswith(_COMMENT)]
    has_header = any(line.startswith(_HEADER) for line in lines)
    if not has_header or suffix not in _TEXT_SUFFIXES:
        return has_header
    body = [line for line in lines if not line.startswith(_HEADER)]
    # With stray text before the first header, damaged FASTA is harder to distinguish from a word list.
    pattern = _SEQUENCE_LIKE if lines[0].startswith(_HEADER) else _LONGER_THAN_WORDS
    return 2 * sum(pattern.fullmatch(line) is not None for line in body) > len(body)


def read_sequences(lines: Iterator[bytes], name: str) -> Sequences:
    """A header with no sequence gives an empty one, so that the sides of a corpus stay in step."""
    header, sequence = 0, bytearray()
    try:
        for number, line in enumerate(map(_bare, lines), start=1):
            if line.startswith(_HEADER):
                if header:
                    yield header, bytes(sequence)
                header, sequence = number, bytearray()
            elif line and not line.startswith(_COMMENT):
                sequence += _residues(line, name, number, header)
                if len(sequence) > MAX_LINE_BYTES:
                    raise _overlong(name, header)
    except OverlongLineError as error:
        if header:
            raise _overlong(name, header) from error
        raise
    if header:
        yield header, bytes(sequence)


def _bare(line: bytes) -> bytes:
    # Files that were joined end to end keep their byte-order marks in the middle.
    return line.removeprefix(codecs.BOM_UTF8).strip()


def _residues(line: bytes, name: str, number: int, header: int) -> bytes:
    if not header:
        hint = "add one, or give the file another extension to read it as text"
        raise UserError(f"{name}:{number}: a FASTA record must begin with a `>` header line; {hint}")
    residues = line.translate(None, b" \t")
    if stray := _NOT_RESIDUE.search(residues):
        character = residues[stray.start() : stray.start() + 4].decode(errors="replace")[0]
        found = f"{character!r} is not part of a FASTA sequence (in the record at line {header})"
        raise UserError(f"{name}:{number}: {found}; a sequence holds only letters, `*`, `-` and `.`")
    return residues


def _overlong(name: str, header: int) -> UserError:
    limit = f"{MAX_LINE_BYTES >> 20} MiB"
    return UserError(f"{name}:{header}: this FASTA record is over {limit}; split it into shorter records")
