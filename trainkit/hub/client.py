"""Downloads from a Hugging Face Hub repository, with timeouts, retries and a fallback to the local cache."""

import glob
import itertools
import json
import logging
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar
from urllib.parse import quote

import filelock
import psutil

from trainkit.errors import UserError
from trainkit.storage import write_text

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# In seconds. With a cached copy to fall back on, a dead network should not hold up a run.
TIMEOUT, TIMEOUT_IF_CACHED = 30.0, 3.0
LOG_IN = "run `hf auth login` or set HF_TOKEN"

_PART = r"\w(?:[\w.-]{0,94}\w)?"
_NAME = re.compile(rf"(?P<repository>{_PART}(?:/{_PART})?)(?:@\w[\w.+-]*(?:/\w[\w.+-]*)*)?", re.ASCII)
_BUSY = (429, 502, 503, 504)
_RETRIES = 4
_MAX_DELAY_SECONDS = 300
_FRESH_SECONDS = 60


class Snapshot(ABC):
    """One revision of a repository in huggingface_hub's cache. Subclasses word the errors.

    `commit` is empty until it is resolved. `failure` is why the Hub did not answer; after one, nothing more
    is requested, as each request would be retried for half a minute. Requests are caught as `Exception`,
    because the HTTP client, and so its errors, change with the library's version.
    """

    repo_type: ClassVar[str]

    def __init__(self, repo_id: str, revision: str) -> None:
        from huggingface_hub import constants

        self.repo_id, self.revision = repo_id, revision
        self.commit = revision if is_commit(revision) else ""
        self.failure: Exception | None = None
        self.cache = Path(constants.HF_HUB_CACHE).expanduser().absolute()
        self._root = self.cache / f"{self.repo_type}s--{repo_id.replace('/', '--')}"
        # A folder beside the repositories would pass for a damaged one.
        self._locks = self.cache / ".locks" / self._root.name
        self._hub_files: list[str] | None = None

    @abstractmethod
    def error(self, cause: Exception, missing: list[str]) -> UserError:
        """`missing` are the files that could not be downloaded, if it came to that."""

    @property
    def folder(self) -> Path:
        return self._root / "snapshots" / self.commit

    def resolve(self) -> None:
        """Asks the Hub for the revision's commit. Without an answer, takes the cached commit."""
        from huggingface_hub import HfApi

        cached = self.commit
        with suppress(OSError, ValueError):
            cached = cached or (self._root / "refs" / self.revision).read_text(encoding="ascii").strip()
        is_cached = is_commit(cached) and (self._root / "snapshots" / cached).is_dir()

        def request() -> tuple[str, list[str] | None]:
            timeout = TIMEOUT_IF_CACHED if is_cached else TIMEOUT
            info = HfApi().repo_info(
                self.repo_id, repo_type=self.repo_type, revision=self.revision, timeout=timeout
            )
            if not info.sha or not is_commit(info.sha):
                raise ValueError("its answer names no commit")
            # A large data set's list would be cut short here.
            files = [each.rfilename for each in getattr(info, "siblings", None) or ()]
            return info.sha, files if self.repo_type == "model" else None

        try:
            self.commit, self._hub_files = _once_per_job(
                self._locks / f"trainkit-{quote(self.revision, safe='')}.json",
                request if is_cached else partial(_with_retries, request),
            )
        except Exception as error:
            if not is_cached:
                raise self.error(error, []) from error
            self.commit, self.failure = cached, error

    @cached_property
    def cached_files(self) -> list[str] | None:
        """All files of the commit, downloaded or not, if `snapshot_download` has cached their list."""
        from huggingface_hub import errors, get_cached_repo_tree

        with suppress(errors.CachedRepoTreeNotFoundError):
            tree = get_cached_repo_tree(
                self.repo_id, repo_type=self.repo_type, revision=self.commit, cache_dir=self.cache
            )
            return [each.path for each in tree]
        return None

    def files(self) -> list[str]:
        """All files of the commit."""
        from huggingface_hub import HfApi

        if self.cached_files is None and self._hub_files is None:
            request = partial(HfApi().list_repo_files, self.repo_id, repo_type=self.repo_type)
            self._hub_files = self._request(partial(request, revision=self.commit), [])
        return sorted(self.cached_files or self._hub_files or ())

    def missing(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not (self.folder / name).is_file()]

    def download(self, names: list[str]) -> None:
        """Downloads those that are not cached, and caches the commit's list of files for offline use."""
        from huggingface_hub import snapshot_download, utils

        class TerminalBar(utils.tqdm):
            """The library would draw its bar of files into a redirected stderr too."""

            def __init__(self, *args: Any, disable: bool | None = None, **kwargs: Any) -> None:
                super().__init__(*args, disable=disable, **kwargs)

        lacks_list = self.cached_files is None and self._hub_files is not None
        if not (self.missing(names) or lacks_list):
            return
        request = partial(
            snapshot_download,
            self.repo_id,
            repo_type=self.repo_type,
            revision=self.commit,
            cache_dir=self.cache,
            allow_patterns=[glob.escape(name) for name in names],
            tqdm_class=TerminalBar,
        )
        # Under the lock, only one rank asks for the list.
        with _locked(self._locks / f"trainkit-{self.commit}.lock"):
            self._request(request, names)
        # When it cannot get the list, the library returns whatever is cached.
        if missing := self.missing(names):
            raise self.error(ConnectionError("it gave no list of files"), missing)

    def save_ref(self) -> None:
        """Points the cached branch or tag at the commit. Until then, the earlier commit serves."""
        ref = self._root / "refs" / self.revision
        with suppress(OSError):  # A shared cache may be read-only.
            if self.revision != self.commit and not (ref.is_file() and ref.read_text() == self.commit):
                write_text(ref, self.commit)

    def warn_if_stale(self, name: object) -> None:
        if self.failure and not is_offline():
            reason = describe_failure(self.failure)
            logger.warning("%s: using the cached commit %.7s, since %s", name, self.commit, reason)

    def storage_fault(self, cause: Exception, file: str) -> str | None:
        """What to say if the download failed on the local disk."""
        if not isinstance(cause, OSError) or not cause.errno or isinstance(cause, ConnectionError):
            return None
        hint = "set HF_HUB_CACHE to a writable folder with room"
        return f"cannot store {file} in {self.cache}: {cause.strerror}; {hint}"

    def _request(self, request: Callable[[], Result], names: list[str]) -> Result:
        if self.failure:
            raise self.error(self.failure, self.missing(names)) from self.failure
        try:
            return _with_retries(request)
        except Exception as error:
            raise self.error(error, self.missing(names)) from error


def is_commit(revision: str) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision) is not None


def is_hub_name(text: str) -> bool:
    """Whether this is spelt as `name` or `org/name`, with or without `@revision`."""
    match = _NAME.fullmatch(text)
    if match is None or ".." in text:
        return False
    return "--" not in match["repository"] and not match["repository"].endswith(".git")


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def describe_failure(error: Exception) -> str:
    if is_offline():
        return "HF_HUB_OFFLINE forbids asking the hub"
    if response := getattr(error, "response", None):
        return f"the hub answered with status {response.status_code}"
    detail = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
    return f"the hub cannot be reached ({detail})"


def _with_retries(request: Callable[[], Result]) -> Result:
    for attempt in itertools.count():
        try:
            return request()
        except Exception as error:
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            if response is None or response.status_code not in _BUSY or attempt == _RETRIES:
                raise
            if (delay := _retry_delay(response.headers, 2**attempt)) > _MAX_DELAY_SECONDS:
                raise
            logger.info("The hub is busy (status %d); asking again in %.0f s", response.status_code, delay)
            time.sleep(delay)
    raise AssertionError


def _retry_delay(headers: Mapping[str, str], default: float) -> float:
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return int(after)
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(after).timestamp() - time.time())
    window = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
    return int(window[1]) if window else default


def _once_per_job(path: Path, request: Callable[[], Any]) -> Any:
    """Shares a JSON result between ranks: one that another process saved since this one began is reused."""
    with _locked(path.with_name(f"{path.name}.lock")):
        with suppress(OSError, ValueError):
            pid, saved_at, result = json.loads(path.read_bytes())
            oldest = max(psutil.Process().create_time(), time.time() - _FRESH_SECONDS)
            if pid != os.getpid() and saved_at > oldest:
                return result
        result = request()
        with suppress(OSError):
            write_text(path, json.dumps([os.getpid(), time.time(), result]))
        return result


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # A shared cache may be read-only.
            stack.enter_context(filelock.FileLock(path))
        yield
