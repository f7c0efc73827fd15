"""Requests to the hub, with retries, and its cache on this machine."""

import itertools
import json
import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, Literal, TypeVar
from urllib.parse import quote

import filelock
import psutil

from trainkit.storage import replacing, write_text

logger = logging.getLogger(__name__)

# What the Hugging Face cache on this machine holds of one repository.


def is_commit(revision: str) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision) is not None


class CachedRepository:
    """Beside the cache's own files it keeps each commit's list of files.

    Without that list, a file that was never downloaded looks like one that the repository does not have.
    """

    def __init__(self, name: str, kind: Literal["model", "dataset"] = "model") -> None:
        from huggingface_hub import constants

        self.name = name
        self.cache = Path(constants.HF_HUB_CACHE).expanduser().absolute()
        self._root = self.cache / f"{kind}s--{name.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def commit_of(self, revision: str) -> str | None:
        """The commit that `revision` last stood for, if any of it is here."""
        commit = revision
        if not is_commit(revision):
            with suppress(OSError, ValueError):
                commit = (self._root / "refs" / revision).read_text(encoding="ascii").strip()
        return commit if is_commit(commit) and self.snapshot(commit).is_dir() else None

    def listing(self, commit: str) -> list[str] | None:
        """All files that the commit has on the hub, if that is known."""
        try:
            return [str(name) for name in json.loads(self._listing_path(commit).read_bytes())]
        except (OSError, ValueError, TypeError):
            return None

    def present(self, commit: str) -> list[str]:
        """The files that are here, and those that were here and have left a dangling link."""
        folder = self.snapshot(commit)
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()]

    def remember_listing(self, commit: str, files: list[str]) -> None:
        _keep(self._listing_path(commit), json.dumps(sorted(files)))

    def remember_revision(self, revision: str, commit: str) -> None:
        if not is_commit(revision):
            _keep(self._root / "refs" / revision, commit)

    def answer_file(self, revision: str) -> Path:
        """Among the cache's locks, since a folder beside the models would pass for a damaged one."""
        return self.cache / ".locks" / self._root.name / f"trainkit-{quote(revision, safe='')}.json"

    def _listing_path(self, commit: str) -> Path:
        return self._root / "trainkit" / f"{commit}.json"


def _keep(path: Path, text: str) -> None:
    # A shared cache may be read-only, and still serves what it has.
    with suppress(OSError):
        if not path.is_file() or path.read_bytes() != text.encode():
            with replacing(path, durable=False) as draft:
                draft.write_bytes(text.encode())


Answer = TypeVar("Answer")

_BUSY = (429, 502, 503, 504)
_RETRIES = 4
_LONGEST_DELAY_SECONDS = 300
_FRESH_SECONDS = 60


def with_retries(request: Callable[[], Answer]) -> Answer:
    for attempt in itertools.count():
        try:
            return request()
        except Exception as error:  # The HTTP client, and so its errors, change with the library's version.
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if response is None or response.status_code not in _BUSY or attempt == _RETRIES:
                raise
            if (delay := _delay(response.headers, 2**attempt)) > _LONGEST_DELAY_SECONDS:
                raise
            logger.info("The hub is busy (status %d); asking again in %.0f s", response.status_code, delay)
            time.sleep(delay)
    raise AssertionError


def _delay(headers: Mapping[str, str], usual: float) -> float:
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return int(after)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
    window = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    return int(window[1]) if window else usual


def once_per_job(note: Path, request: Callable[[], Any]) -> Any:
    """The answer, which is JSON. One that another process has just got, since this one began, serves too."""
    with ExitStack() as stack:
        with suppress(OSError):  # A shared cache may be read-only.
            stack.enter_context(filelock.FileLock(note.with_name(f"{note.name}.lock")))
        with suppress(OSError, ValueError):
            asker, asked_at, answer = json.loads(note.read_bytes())
            if asker != os.getpid() and asked_at > max(
                psutil.Process().create_time(), time.time() - _FRESH_SECONDS
            ):
                return answer
        answer = request()
        with suppress(OSError):
            write_text(note, json.dumps([os.getpid(), time.time(), answer]))
        return answer
