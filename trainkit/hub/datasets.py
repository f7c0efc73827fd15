"""Downloads the files of a data set by its `hf://` address, also in eole's form that names a column."""

import glob
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import yaml

from trainkit.errors import UserError
from trainkit.hub.client import CachedRepository, is_commit, once_per_job, with_retries
from trainkit.hub.models import LOG_IN, PATIENCE, PATIENCE_IF_CACHED, is_hub_name, is_offline, why_no_answer

logger = logging.getLogger(__name__)

SCHEME = "hf://"
PREFIX = f"{SCHEME}datasets/"
FORM = f"{PREFIX}ORG/NAME[@REVISION]/FILES"

# The hub's own references may be written with their slashes. Any other slash in a revision is `%2F`.
_SPECIAL_REVISION = r"refs/(?:convert/[\w.-]+|pr/\d+)"
_ADDRESS = re.compile(
    rf"{PREFIX}(?P<repository>[^/@]+/[^/@]+)"
    rf"(?:@(?P<revision>{_SPECIAL_REVISION}|[^/:]+)(?::(?P<commit>[0-9a-f]{{40}}))?)?(?:/(?P<path>.*))?"
)
_FILES_SHOWN = 8


@dataclass(frozen=True)
class Address:
    """A file, a folder or a glob in a data set.

    `revision` is a branch or tag. Once `commit` is known it decides, and both are written: `@v1:COMMIT`.
    """

    repository: str
    revision: str | None
    commit: str | None
    path: str

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _ADDRESS.fullmatch(text)
        revision = match and match["revision"] and unquote(match["revision"])
        if not match or not is_hub_name(f"{match['repository']}@{revision or 'main'}"):
            raise UserError(f"{text}: is not the address of a data set's files; write {FORM}")
        path = (match["path"] or "").strip("/")
        if revision and is_commit(revision):
            return cls(match["repository"], None, revision, path)
        return cls(match["repository"], revision or None, match["commit"], path)

    def __str__(self) -> str:
        revision = self.revision
        if revision and not re.fullmatch(_SPECIAL_REVISION, revision):
            revision = quote(revision, safe="")
        version = ":".join(filter(None, (revision, self.commit)))
        return f"{PREFIX}{self.repository}{'@' if version else ''}{version}/{self.path}"


@dataclass(frozen=True)
class Fetched:
    """`address` names its commit. `files` are in the cache, sorted by their paths in the data set."""

    address: Address
    files: list[Path]


class NoSuchFiles(UserError):
    """The data set exists, and has nothing under the address's path."""


def fetch_files(address: Address) -> Fetched:
    """Asks the hub nothing if the address names a commit whose files are here."""
    fetch = _Fetch(address, CachedRepository(address.repository, "dataset"))
    commit = address.commit or fetch.current_commit()
    files = fetch.downloaded(commit, fetch.named_files(commit))
    if not address.commit:
        fetch.cached.remember_revision(fetch.revision, commit)
    return Fetched(replace(address, commit=commit), files)


@dataclass
class _Fetch:
    """`failure` is why the hub did not answer. Each later request would be retried for half a minute."""

    address: Address
    cached: CachedRepository
    failure: Exception | None = None

    @property
    def revision(self) -> str:
        return self.address.revision or "main"

    def current_commit(self) -> str:
        from huggingface_hub import HfApi

        known = self.cached.commit_of(self.revision)

        def ask() -> str | None:
            timeout = PATIENCE_IF_CACHED if known else PATIENCE
            return HfApi().dataset_info(self.cached.name, revision=self.revision, timeout=timeout).sha

        try:
            commit: str | None = once_per_job(
                self.cached.answer_file(self.revision), ask if known else partial(with_retries, ask)
            )
            if not commit or not is_commit(commit):
                raise ValueError("its answer names no commit")
        except Exception as error:  # The HTTP client, and so its errors, change with the library's version.
            if known is None:
                raise self._refusal(error) from error
            if not is_offline():
                message = "%s: using the cached commit %.7s, since %s"
                logger.warning(message, self.address, known, why_no_answer(error))
            self.failure = error
            return known
        return commit

    def named_files(self, commit: str) -> list[str]:
        path, listing = self.address.path, self.cached.listing(commit)
        if listing is None and (self.cached.snapshot(commit) / path).is_file():
            return [path]  # Another program cached it. For a folder or a glob, files might be missing.
        listing = self._listed(commit) if listing is None else listing
        # A whole data set would mix its splits, and its description.
        if not path or not (names := _matches(listing, path)):
            files = [name for name in listing if not name.startswith(".")]
            shown = ", ".join(files[:_FILES_SHOWN]) + ", ..." * (len(files) > _FILES_SHOWN)
            fault = "matches no file" if path else "needs a file, a folder or a glob after the name"
            raise NoSuchFiles(f"{self.address}: {fault}; the data set has {shown or 'none'}")
        return names

    def _listed(self, commit: str) -> list[str]:
        from huggingface_hub import HfApi

        if self.failure:
            raise self._refusal(self.failure) from self.failure
        try:
            ask = partial(HfApi().list_repo_files, self.cached.name, revision=commit, repo_type="dataset")
            listing = sorted(with_retries(ask))
        except Exception as error:
            raise self._refusal(error) from error
        self.cached.remember_listing(commit, listing)
        return listing

    def downloaded(self, commit: str, names: list[str]) -> list[Path]:
        """The library locks each file, so processes that share a cache download it once."""
        from huggingface_hub import hf_hub_download

        folder = self.cached.snapshot(commit)
        missing = [name for name in names if not (folder / name).is_file()]
        if missing and self.failure:
            raise self._refusal(self.failure, missing[0]) from self.failure
        if missing and not is_offline():
            logger.info("Downloading %d file(s) of %s", len(missing), self.address)
        download = partial(hf_hub_download, self.cached.name, repo_type="dataset", revision=commit)
        for name in missing:
            try:
                with_retries(partial(download, name, cache_dir=self.cached.cache))
            except Exception as error:
                raise self._refusal(error, name) from error
        return [folder / name for name in names]

    def _refusal(self, error: Exception, file: str | None = None) -> UserError:
        from huggingface_hub import constants, errors

        page = f"{constants.ENDPOINT}/datasets/{self.cached.name}"
        if isinstance(error, errors.GatedRepoError):
            fault = f"is in a gated data set. Accept its terms at {page}, then {LOG_IN}"
        elif isinstance(error, errors.RevisionNotFoundError):
            fault = f"the data set has no revision `{self.address.commit or self.revision}`; see {page}"
        elif isinstance(error, errors.RepositoryNotFoundError):
            fault = f"there is no such data set on the hub. Check the name; if it is private, {LOG_IN}"
        elif file and isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            hint = "set HF_HUB_CACHE to a writable folder with room"
            fault = f"cannot store {file} in {self.cached.cache}: {error.strerror}; {hint}"
        else:
            lack = f"{file or 'it'} is not in the hub cache"
            fault = f"{lack}, and {why_no_answer(error)}. Run this again when the hub answers"
        return UserError(f"{self.address}: {fault}")


def _matches(listing: list[str], pattern: str) -> list[str]:
    """As on a disk: a file's or folder's own name comes before a glob, which passes over hidden files."""
    if pattern in listing:
        return [pattern]
    if any(name.startswith(f"{pattern}/") for name in listing):
        pattern = f"{glob.escape(pattern)}/**"
    paths = (name.split("/") for name in listing)
    found = (parts for parts in paths if _fits(parts, pattern.split("/")))
    return ["/".join(parts) for parts in sorted(found) if not any(part.startswith(".") for part in parts)]


def _fits(parts: Sequence[str], patterns: Sequence[str]) -> bool:
    if not parts or not patterns:
        return not parts and not patterns
    if patterns[0] == "**":
        return len(patterns) == 1 or any(_fits(parts[at:], patterns[1:]) for at in range(len(parts)))
    return fnmatchcase(parts[0], patterns[0]) and _fits(parts[1:], patterns[1:])


# eole's `hf://ORG/NAME[/CONFIG]/COLUMN`: a column of the training split that a data set's card describes.


# Any other key is an option of the `datasets` library, such as a delimiter, that would change the rows.
_PLAIN_KEYS = {"config_name", "data_files", "default", "description", "version"}


@dataclass(frozen=True)
class ColumnAddress:
    repository: str
    config: str | None
    column: str

    @classmethod
    def parse(cls, text: str) -> "ColumnAddress":
        parts = text.removeprefix(SCHEME).split("/")
        repository = "/".join(parts[:2])
        if len(parts) not in (3, 4) or not all(parts) or "@" in repository or not is_hub_name(repository):
            raise UserError(f"{text}: is not the address of a data set's files; write {FORM}")
        return cls(repository, parts[2] if len(parts) == 4 else None, parts[-1])

    def training_files(self, commit: str | None) -> list[Address]:
        """Empty unless the card lists them: the `datasets` library would guess them from their names."""
        from huggingface_hub import metadata_load

        try:
            card = fetch_files(Address(self.repository, None, commit, "README.md"))
            patterns = _training_patterns(self._chosen((metadata_load(card.files[0]) or {})["configs"]))
            return [replace(card.address, path=pattern.removeprefix("./")) for pattern in patterns]
        except (NoSuchFiles, yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError):
            return []

    def _chosen(self, configs: list[dict[str, Any]]) -> dict[str, Any]:
        """Raises a ValueError unless exactly one fits."""
        if self.config:
            configs = [each for each in configs if each["config_name"] == self.config]
        elif len(configs) > 1:
            configs = [each for each in configs if each.get("default") or each["config_name"] == "default"]
        (chosen,) = configs
        return chosen


def is_column_address(text: str) -> bool:
    return text.startswith(SCHEME) and not text.startswith(PREFIX)


def _training_patterns(config: dict[str, Any]) -> list[str]:
    """Files that are listed under no split are for training."""
    entries = _listed(config["data_files"]) if config.keys() <= _PLAIN_KEYS else []
    paths = [each["path"] for each in entries if isinstance(each, dict) and each["split"] == "train"]
    return [pattern for each in paths or entries for pattern in _listed(each) if isinstance(pattern, str)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
