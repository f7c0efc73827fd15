"""Writes that a crash cannot leave half done, and JSON files."""

import glob
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from trainkit.errors import NO_ROOM, UserError


@contextmanager
def writing(path: Path | str, draft: Path | None = None) -> Iterator[None]:
    """Makes an error name `path`: a failed write names no file, and its `draft` means nothing to a user."""
    try:
        yield
    except OSError as error:
        is_of_draft = draft and error.filename and Path(os.fsdecode(error.filename)).is_relative_to(draft)
        if is_of_draft or (error.filename is None and error.errno in NO_ROOM):
            error.filename = str(path)
        raise


MAX_WHOLE_FILE_BYTES = 256 * 2**20
"""Of a model's config, index, vocabulary or tokenizer, which are read at once."""


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with writing(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def start_saving(file: BinaryIO, count: int) -> None:
    """Lets the disk begin on the last bytes that were written, so that `sync` has less to wait for."""
    if sys.platform == "linux" and count > 2**20:
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), file.tell() - count, count, os.POSIX_FADV_DONTNEED)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a sibling to write, which takes the place of `path` only if the block succeeds."""
    path = path.resolve() if path.is_symlink() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft(path)
    try:
        with writing(path, draft):
            if path.is_file():  # What was private stays so.
                draft.touch(path.stat().st_mode & 0o777 | 0o600)
            yield draft
            if durable:
                sync(draft)
            draft.replace(path)
    finally:
        with suppress(OSError):  # A read-only disk refuses even this, which would hide the first error.
            draft.unlink()


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields an empty sibling to fill, which takes the place of `path` only if the block succeeds."""
    path = path.resolve()
    draft, old = _draft(path), _draft(path)
    try:
        with writing(path, draft):
            draft.mkdir(path.stat().st_mode & 0o777 | 0o700 if path.is_dir() else 0o777, parents=True)
            yield draft
            for each in (*draft.rglob("*"), draft):
                sync(each)
            if path.exists():
                path.rename(old)
            draft.rename(path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if old.exists() and not path.exists():
            old.rename(path)
        shutil.rmtree(old, ignore_errors=True)


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """Yields an empty sibling, on the disk that `path` is meant for, and removes it afterwards."""
    scratch = _draft(path.resolve())
    try:
        with writing(path, scratch):
            scratch.mkdir(parents=True)
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")


def drafts_of(path: Path) -> list[Path]:
    """The siblings that are being written in its place, or that a kill has left."""
    return sorted(path.parent.glob(f".{glob.escape(path.name)}.????????.tmp"))


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def read_whole(path: Path) -> bytes:
    """Refuses a file that is over the limit before reading any of it. May raise an OSError."""
    if path.stat().st_size > MAX_WHOLE_FILE_BYTES:
        fault = f"is over {MAX_WHOLE_FILE_BYTES >> 20} MiB, too large for a model's settings or tokenizer"
        raise UserError(f"{path}: {fault}; check that it is the right file")
    return path.read_bytes()


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_whole(path))
    except OSError as error:
        raise UserError(f"{path}: cannot read this file: {error.strerror}") from error
    except RecursionError as error:
        raise UserError(f"{path}: its JSON is nested too deeply; copy or download it again") from error
    except ValueError as error:
        raise UserError(f"{path}: is not valid JSON: {error}; mend it, or copy the file again") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_bytes(text.encode())


def check_not_existing(path: Path, hint: str = "pass --force to replace it") -> None:
    if path.exists():
        raise UserError(f"{path} already exists; {hint}")
