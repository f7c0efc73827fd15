"""Indexes a text file into blocks of lines, so that any block can be read alone.

A FASTA file counts as one line for each record, and a table as one line of JSON for each example.
"""

import hashlib
import json
import os
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np

from trainkit.errors import UserError
from trainkit.readers.examples import BAD, Example, read_examples, table_kind
from trainkit.readers.fasta import detect_fasta, fasta_suffix, read_sequences
from trainkit.readers.lines import LineReader, decode_lines
from trainkit.readers.post_training import to_example_for
from trainkit.records import Integers, Reading
from trainkit.storage import replacing

_INDEX_FOLDER = "index-1"
# A table is cached as its examples, so this must rise whenever `read_examples` reads a row differently.
_TABLE_READING = 4
# No UTF-8 text begins with these bytes.
_MARKS = {"text": b"", "fasta": b"\xff", "table": b"\xfe"}
_SAMPLE_BYTES = 4096
_ABANDONED_SECONDS = 60

Kind = Literal["text", "fasta", "table"]


@dataclass(frozen=True, slots=True)
class Block:
    """Some texts of a file, and the number of the line at which each begins."""

    texts: list[str]
    lines: Sequence[int]

    @classmethod
    def decode(cls, content: bytes, path: Path, first_line: int, kind: Kind) -> "Block":
        """Undoes `_text_blocks` or `_record_blocks`."""
        texts = decode_lines(content, str(path), first_line)
        if kind != "text":
            return cls(texts[1:], json.loads(texts[0]))
        return cls(texts, range(first_line, first_line + len(texts)))


def _text_blocks(lines: Iterator[bytes], size: int) -> Iterator[bytes]:
    while block := list(islice(lines, size)):
        yield b"\n".join(block)


def _record_blocks(records: Iterable[tuple[int, bytes]], size: int) -> Iterator[bytes]:
    """A block opens with the line numbers of its records, which would otherwise swell the index."""
    records = iter(records)
    while block := list(islice(records, size)):
        lines, contents = zip(*block, strict=True)
        yield b"\n".join([json.dumps(lines).encode(), *contents])


@dataclass(frozen=True, slots=True)
class Extent:
    """Where one block's bytes lie: in `path` itself, or compressed in the cache's `repacked` file.

    `lines` leaves out a blank end that `trim_blank_ends` has removed.
    """

    path: Path
    repacked: Path | None
    offset: int
    size: int
    checksum: int
    first_line: int
    lines: int
    entry: Path
    kind: Kind

    def read(self) -> Block:
        try:
            with (self.repacked or self.path).open("rb") as file:
                file.seek(self.offset)
                content = file.read(self.size)
            content = zlib.decompress(content) if self.repacked else content.removesuffix(b"\n")
        except (OSError, zlib.error) as error:
            raise self._stale("or its copy in the cache can't be read any more") from error
        if zlib.crc32(content) != self.checksum:
            raise self._stale("changed while it was in use")
        block = Block.decode(content, self.path, self.first_line, self.kind)
        return Block(block.texts[: self.lines], block.lines[: self.lines])

    def _stale(self, reason: str) -> UserError:
        with suppress(OSError):
            self.entry.unlink()
        return UserError(f"{self.path} {reason}; put it back as it was, and run the command again")


@dataclass(frozen=True, slots=True)
class FileIndex:
    """offsets: [blocks + 1]. checksums: [blocks]. The fingerprint is of the text, however it is stored."""

    path: Path
    entry: Path
    repacked: Path | None
    block_lines: int
    lines: int
    text_bytes: int
    fingerprint: str
    offsets: Integers
    checksums: Integers
    kind: Kind

    def extent(self, block: int) -> Extent:
        start, end = int(self.offsets[block]), int(self.offsets[block + 1])
        first_line = block * self.block_lines + 1
        checksum, lines = int(self.checksums[block]), min(self.block_lines, self.lines - first_line + 1)
        return Extent(
            self.path, self.repacked, start, end - start, checksum, first_line, lines, self.entry, self.kind
        )

    def last_filled_line(self) -> int:
        """The number of the last line that is not blank, or 0."""
        for block in reversed(range(-(-self.lines // self.block_lines))):
            texts = self.extent(block).read().texts
            if filled := [place for place, text in enumerate(texts, start=1) if text.strip()]:
                return block * self.block_lines + filled[-1]
        return 0


def trim_blank_ends(sides: Sequence[FileIndex]) -> list[FileIndex]:
    """Files that go line for line, less their blank ends if their lengths differ by nothing else."""
    if len({each.lines for each in sides}) == 1 or any(each.kind != "text" for each in sides):
        return list(sides)
    ends = {each.last_filled_line() for each in sides}
    return [replace(each, lines=min(ends)) for each in sides] if len(ends) == 1 else list(sides)


@dataclass(frozen=True)
class IndexCache:
    """Indexes on disk. One is trusted while its file's size, modification time and sampled hash agree.

    With `fields`, even empty ones, the files are tables.
    """

    folder: Path
    block_lines: int
    fields: Mapping[str, str] | None = None
    skips_bad_rows: bool = False
    reading: Reading = "supervised"

    def lookup(self, path: Path) -> FileIndex | None:
        entry = self._entry(path)
        try:
            saved = json.loads(entry.read_bytes())
            if saved["stamp"] != _stamp(path):
                return None
            repacked = self._repacked(path, saved["stamp"]) if saved["repacked"] else None
            if repacked and repacked.stat().st_size != saved["offsets"][-1]:
                return None
            offsets, checksums = np.array(saved["offsets"]), np.array(saved["checksums"], dtype=np.uint32)
            content = saved["lines"], saved["text_bytes"], saved["fingerprint"]
            kind: Kind = "table" if self.fields is not None else "fasta" if saved.get("fasta") else "text"
        except (OSError, ValueError, LookupError, TypeError):
            return None
        return FileIndex(path, entry, repacked, self.block_lines, *content, offsets, checksums, kind)

    def build(self, path: Path) -> FileIndex:
        try:
            self._write_entry(path)
        except OSError as error:
            reason = f"cannot write the index of {path} in {self.folder}: {error.strerror}"
            raise UserError(f"{reason}; set cache_dir to a writable folder with room") from error
        if (index := self.lookup(path)) is None:
            raise UserError(f"{path} changed while it was read; wait until it is complete")
        return index

    def _write_entry(self, path: Path) -> None:
        stamp, reader = _stamp(path), LineReader(path)
        kind, contents = self._blocks(path, reader)
        # Records are documents, and lines are not, so equal texts are not yet equal data.
        digest = hashlib.sha256(_MARKS[kind])
        sizes, checksums, lines, text_bytes = [], [], 0, 0
        with ExitStack() as stack:
            copy = None
            for content in contents:
                block = Block.decode(content, path, lines + 1, kind).texts
                lines += len(block)
                text = "\n".join([*block, ""]).encode()
                text_bytes += len(text)
                digest.update(text)
                checksums.append(zlib.crc32(content))
                if (kind != "text" or reader.start is None) and copy is None:
                    draft = stack.enter_context(replacing(self._repacked(path, stamp), durable=False))
                    copy = stack.enter_context(draft.open("wb"))
                sizes.append(copy.write(zlib.compress(content, 1)) if copy else len(content) + 1)
        saved = {
            "stamp": stamp,
            "repacked": copy is not None,
            "fasta": kind == "fasta",
            "lines": lines,
            "text_bytes": text_bytes,
            "fingerprint": digest.hexdigest(),
            "offsets": np.cumsum([0 if copy else reader.start or 0, *sizes]).tolist(),
            "checksums": checksums,
        }
        with replacing(self._entry(path), durable=False) as draft:
            draft.write_text(json.dumps(saved))
        for outdated in set(self._entry(path).parent.glob("*.blocks")) - {self._repacked(path, stamp)}:
            outdated.unlink(missing_ok=True)
        for draft in self._entry(path).parent.glob(".*.tmp"):
            with suppress(OSError):  # A recent one may be another process's work in progress.
                if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                    draft.unlink()

    def _blocks(self, path: Path, reader: LineReader) -> tuple[Kind, Iterator[bytes]]:
        """What the file is, and the content of each block."""
        if self.fields is not None:
            examples = read_examples(
                path, self.fields, skips=self.skips_bad_rows, to_example=to_example_for(self.reading)
            )
            rows = ((line, _stored(each, path)) for line, each in examples)
            return "table", _record_blocks(rows, self.block_lines)
        is_fasta, lines = detect_fasta(path, reader)
        if is_fasta:
            return "fasta", _record_blocks(read_sequences(lines, str(path)), self.block_lines)
        return "text", _text_blocks(lines, self.block_lines)

    def _entry(self, path: Path) -> Path:
        # The extension decides how a file is read, and a link's may differ from its target's. It also
        # keeps out the entries of versions that read every file as text.
        reading: object = fasta_suffix(path)
        if self.fields is not None:
            reading = (_TABLE_READING, table_kind(path), sorted(self.fields.items()), self.skips_bad_rows)
            reading = (reading, self.reading) if to_example_for(self.reading) else reading
        key = f"{self.block_lines}{reading or ''} {path.resolve()}"
        name = hashlib.sha256(os.fsencode(key)).hexdigest()[:32]
        return self.folder / _INDEX_FOLDER / name / "index.json"

    def _repacked(self, path: Path, stamp: str) -> Path:
        return self._entry(path).with_name(f"{stamp}.blocks")


def _stored(example: Example, path: Path) -> bytes:
    # A fault is kept without its location, or moving the file would change its fingerprint.
    kept = {BAD: example[BAD].removeprefix(f"{path}:").partition(": ")[2]} if BAD in example else example
    return json.dumps(kept, ensure_ascii=False).encode(errors="replace")


def _stamp(path: Path) -> str:
    try:
        if not path.is_file():
            raise UserError(
                f"{path} is not a regular file; a corpus is read more than once, so save it first"
            )
        status = path.stat()
        digest = hashlib.sha256(f"{status.st_size} {status.st_mtime_ns}".encode())
        with path.open("rb") as file:
            for offset in (0, status.st_size // 2, max(0, status.st_size - _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    except OSError as error:
        raise UserError(f"{path}: cannot read this file: {error.strerror}") from error
    return digest.hexdigest()[:32]


def cache_folder(chosen: str | None) -> Path:
    """A folder that only this user can open, as it gets copies of corpora.

    It is within `chosen`, else in the user's cache, else a temporary one where the home is read-only.
    """
    if not chosen:
        with suppress(OSError, RuntimeError):
            return _private(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "trainkit"))
    folder = Path(chosen or tempfile.gettempdir(), f"trainkit-cache-{os.getuid()}")
    try:
        return _private(folder)
    except OSError as error:
        fault = f"cannot keep indexes in {folder}: {error.strerror}"
        raise UserError(f"{fault}; set cache_dir to a writable folder with room") from error


def _private(folder: Path) -> Path:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)  # It fails if another user has made the folder.
    return folder
