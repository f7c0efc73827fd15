"""Reads text files: decompression, encodings, line ends and limits.

A compressed file is recognized by its first bytes, whatever its name.
"""

import bz2
import codecs
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from trainkit.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_READ_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)
"""What decompression raises for a damaged or truncated file."""

_Decompress = Callable[[IO[bytes], int], Iterator[bytes]]
"""Gives the content of a stream in pieces of at most that many bytes."""

_SUFFIXES = (".gz", ".gzip", ".bgz", ".bz2", ".xz", ".zst", ".zstd")
# Large corpora are compressed with `zstd --long=31`, which the library refuses by default.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}

MAX_LINE_BYTES = 8 * 2**20
_CHUNK_BYTES = 2**18
_HEAD_BYTES = 64

_UNREADABLE = {
    b"PK\x03\x04": "is a zip archive or a spreadsheet; unpack it, or save it as text or CSV",
    b"version https://git-lfs.github.com/spec/": "is a Git LFS pointer; run `git lfs pull` in its folder",
}
# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_WIDE_ENCODINGS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


def read_lines(
    source: Path | IO[bytes], name: str | None = None, *, keep_marks: bool = False
) -> Iterator[str]:
    """Yields decoded lines. With `keep_marks`, a byte-order mark stays at the start of a later line."""
    reader = LineReader(source, name)
    return decode_each(reader, reader.name, keep_marks=keep_marks)


def inner_suffix(path: Path) -> str:
    """The extension before that of any compression, in lower case."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _SUFFIXES else name.suffix


class OverlongLineError(UserError):
    """A line is over `MAX_LINE_BYTES`."""


class LineReader:
    """The lines of a file or stream, as UTF-8 bytes.

    LF or CRLF ends a line, and a lone CR does so only in a file with no LF. No other character does,
    so that the two sides of a parallel corpus cannot drift apart. A line comes without its LF, but with
    any CR before that: `decode_lines` removes it.
    """

    def __init__(self, source: Path | IO[bytes], name: str | None = None) -> None:
        self._source = source
        self.name = name or str(source)
        self.start: int | None = 0
        """Once reading has begun: the offset of the first line, or None if the file's bytes are not the
        lines' bytes, so that it cannot be entered midway."""

    def __iter__(self) -> Iterator[bytes]:
        return chain.from_iterable(self._line_groups())

    def utf8_chunks(self) -> Iterator[bytes]:
        """The text in bounded chunks, for formats with very long lines. One may end inside a character."""
        return self._with_lf(self._as_utf8(self.raw_chunks()))

    def _line_groups(self) -> Iterator[list[bytes]]:
        unfinished, count = b"", 0
        for chunk in self.utf8_chunks():
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            if len(lines[0] if lines else unfinished) > MAX_LINE_BYTES:
                where, limit = f"{self.name}:{count + 1}", f"{MAX_LINE_BYTES >> 20} MiB"
                raise OverlongLineError(f"{where}: this line is over {limit}; break it into lines")
            count += len(lines)
            yield lines
        if unfinished:
            yield [unfinished]

    def raw_chunks(self) -> Iterator[bytes]:
        """The bytes, decompressed and otherwise untouched."""
        try:
            with ExitStack() as stack:
                stream: Any = self._source
                if isinstance(stream, Path):
                    stream = stack.enter_context(stream.open("rb"))
                yield from self._decompressed(stream)
        except _READ_ERRORS as error:
            reason = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
            raise UserError(f"{self.name}: cannot read this file: {reason}") from error

    def _decompressed(self, stream: Any) -> Iterator[bytes]:
        head = stream.peek(_HEAD_BYTES) if hasattr(stream, "peek") else b""
        for magic, fault in _UNREADABLE.items():
            if head.startswith(magic):
                raise UserError(f"{self.name}: {fault}")
        for pattern, decompress in _DECOMPRESSORS.items():
            if re.match(pattern, head):
                self.start = None
                return _full_chunks(decompress(stream, _CHUNK_BYTES))
        return iter(partial(stream.read, _CHUNK_BYTES), b"")

    def _as_utf8(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        first = next(chunks, b"")
        encoding = next((name for marks, name in _WIDE_ENCODINGS.items() if first.startswith(marks)), None)
        if encoding:
            self.start = None
            try:
                yield from map(str.encode, codecs.iterdecode(chain([first], chunks), encoding))
            except UnicodeDecodeError as error:
                raise UserError(f"{self.name}: is not valid {encoding.upper()}; save it as UTF-8") from error
            return
        if first.count(0) * 8 > len(first) or first[257:263] == b"ustar\0" or first[257:264] == b"ustar  ":
            kinds = "a binary file, an archive, or UTF-16 with no byte-order mark"
            raise UserError(f"{self.name}: looks like {kinds}; save it as UTF-8 text")
        if first.startswith(codecs.BOM_UTF8):
            first = first.removeprefix(codecs.BOM_UTF8)
            self.start = None if self.start is None else len(codecs.BOM_UTF8)
        yield from chain([first], chunks)

    def _with_lf(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        """Turns CR into LF if the file has no LF. Past the longest line, a later LF is an error anyway."""
        head = b""
        for chunk in chunks:
            head += chunk
            if b"\n" in chunk or len(head) > MAX_LINE_BYTES:
                break
        if b"\n" in head or b"\r" not in head:
            yield from chain([head], chunks)
            return
        self.start = None
        for chunk in chain([head], chunks):
            if b"\n" in chunk:
                raise UserError(f"{self.name}: its lines end in CR at first and in LF later; use one kind")
            yield chunk.replace(b"\r", b"\n")


def _full_chunks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Joins short pieces, since the first chunk must be enough to detect the encoding."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk[:_CHUNK_BYTES])
            del chunk[:_CHUNK_BYTES]
    if chunk:
        yield bytes(chunk)


def decode_lines(joined: bytes, name: str, first_line: int = 1) -> list[str]:
    """Decodes lines that were joined by LF. `first_line` is the number of the first, for errors."""
    try:
        text = joined.decode()
    except UnicodeDecodeError as error:
        raise invalid_utf8(error, name, first_line) from error
    lines = text.split("\n")
    if "\r" in text or "\ufeff" in text:
        # Files that were joined end to end keep their byte-order marks in the middle.
        return [line.removesuffix("\r").removeprefix("\ufeff") for line in lines]
    return lines


def invalid_utf8(error: UnicodeDecodeError, name: str, first_line: int) -> UserError:
    line, byte = first_line + error.object.count(b"\n", 0, error.start), error.object[error.start]
    return UserError(f"{name}:{line}: byte 0x{byte:02x} is not valid UTF-8; save the file as UTF-8")


def decode_each(lines: Iterable[bytes], name: str, *, keep_marks: bool = False) -> Iterator[str]:
    for number, line in enumerate(lines, start=1):
        mark = "\ufeff" if keep_marks and line.startswith(codecs.BOM_UTF8) else ""
        yield mark + decode_lines(line, name, number)[0]


def _gzip_members(stream: IO[bytes], size: int) -> Iterator[bytes]:
    return iter(partial(gzip.open(stream).read, size), b"")


def _joined_streams(make_decompressor: Callable[[], Any], stream: IO[bytes], size: int) -> Iterator[bytes]:
    """`bz2.open` and `lzma.open` stop silently at a later stream that is damaged or follows padding."""
    decompressor, packed = None, b""
    while packed or (packed := stream.read(size)):
        if decompressor is None and not (packed := packed.lstrip(b"\0")):
            continue
        decompressor = decompressor or make_decompressor()
        yield decompressor.decompress(packed, size)
        while not (decompressor.needs_input or decompressor.eof):
            yield decompressor.decompress(b"", size)
        decompressor, packed = (None, decompressor.unused_data) if decompressor.eof else (decompressor, b"")
    if decompressor:
        raise EOFError("the compressed data has no end")


_DECOMPRESSORS: dict[bytes, _Decompress] = {
    rb"\x1f\x8b": _gzip_members,
    # After the header comes a block, or the end of an empty stream.
    rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)": partial(_joined_streams, bz2.BZ2Decompressor),
    rb"\xfd7zXZ\x00": partial(_joined_streams, lzma.LZMADecompressor),
    # A frame, or one of those that are skipped, with which `pzstd` opens a file.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(
        _joined_streams, partial(zstd.ZstdDecompressor, options=_ZSTD_OPTIONS)
    ),
}
