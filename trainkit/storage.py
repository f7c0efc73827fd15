"""Atomic writes of files and folders, and JSON files."""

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

MAX_UNSTREAMED_BYTES = 256 * 2**20
"""The limit on a model's config, index, vocabulary or tokenizer, which are read into memory at once."""


@contextmanager
def writing(path: Path | str, draft: Path | None = None) -> Iterator[None]:
    """Make an OSError name `path`: a failed write names no file, or only the temporary `draft`."""
    try:
        yield
    except OSError as error:
        is_temporary = draft and error.filename and Path(os.fsdecode(error.filename)).is_relative_to(draft)
        if is_temporary or (error.filename is None and error.errno in NO_ROOM):
            error.filename = str(path)
        raise


def sync(path: Path) -> None:
    """fsync a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with writing(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def start_saving(file: BinaryIO, count: int) -> None:
    """Start the write-back of the last `count` bytes, so that `sync` has less to wait for."""
    if sys.platform == "linux" and count > 2**20:
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), file.tell() - count, count, os.POSIX_FADV_DONTNEED)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary file, which atomically replaces `path` if the block succeeds."""
    path = path.resolve() if path.is_symlink() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _temporary_path(path)
    try:
        with writing(path, draft):
            if path.is_file():  # Keep a private file private.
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
    """Yield an empty temporary folder, which replaces `path` if the block succeeds."""
    path = path.resolve()
    draft, old = _temporary_path(path), _temporary_path(path)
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
    """Yield a scratch folder on the same disk as `path`, and remove it afterwards."""
    scratch = _temporary_path(path.resolve())
    try:
        with writing(path, scratch):
            scratch.mkdir(parents=True)
            yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")


def drafts_of(path: Path) -> list[Path]:
    """The temporary files for `path`: those being written, and those that a killed process left."""
    return sorted(path.parent.glob(f".{glob.escape(path.name)}.????????.tmp"))


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def read_bounded(path: Path) -> bytes:
    """Read a file, after checking its size against the limit. May raise an OSError."""
    if path.stat().st_size > MAX_UNSTREAMED_BYTES:
        problem = f"is over {MAX_UNSTREAMED_BYTES >> 20} MiB, too large for a model's settings or tokenizer"
        raise UserError(f"{path}: {problem}; check that it is the right file")
    return path.read_bytes()


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_bounded(path))
    except OSError as error:
        raise UserError(f"{path}: cannot read this file: {error.strerror}") from error
    except RecursionError as error:
        raise UserError(f"{path}: its JSON is nested too deeply; copy or download it again") from error
    except ValueError as error:
        raise UserError(f"{path}: is not valid JSON: {error}; fix it, or copy the file again") from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_bytes(text.encode())


def check_not_existing(path: Path, hint: str = "pass --force to replace it") -> None:
    if path.exists():
        raise UserError(f"{path} already exists; {hint}")


def check_not_current(folder: Path) -> None:
    """Replacing the working directory would leave this process, and the user's shell, in a deleted one."""
    if Path.cwd().is_relative_to(folder.resolve()):
        raise UserError(f"{folder} is replaced whole, and you are in it; name a new folder as --output")
