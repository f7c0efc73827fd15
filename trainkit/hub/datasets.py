"""Downloads the files of a data set by its `hf://` address, also in eole's form that names a column."""

import glob
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import yaml

from trainkit.errors import UserError
from trainkit.hub.client import LOG_IN, Snapshot, describe_failure, is_commit, is_hub_name, is_offline

logger = logging.getLogger(__name__)

SCHEME = "hf://"
PREFIX = f"{SCHEME}datasets/"
FORM = f"{PREFIX}ORG/NAME[@REVISION]/FILES"

# The Hub's special references may be written with their slashes. Any other slash in a revision is `%2F`.
_SPECIAL_REVISION = r"refs/(?:convert/[\w.-]+|pr/\d+)"
_ADDRESS = re.compile(
    rf"{PREFIX}(?P<repository>[^/@]+/[^/@]+)"
    rf"(?:@(?P<revision>{_SPECIAL_REVISION}|[^/:]+)(?::(?P<commit>[0-9a-f]{{40}}))?)?(?:/(?P<path>.*))?"
)
_FILES_SHOWN = 8
# Any other key of a card's config is an option of `datasets`, such as a delimiter, that changes the rows.
_PLAIN_KEYS = {"config_name", "data_files", "default", "description", "version"}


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
    """Downloads the matching files. An address with a commit whose files are cached needs no network."""
    snapshot, path = _DatasetSnapshot(address), address.path
    if not address.commit:
        snapshot.resolve()
        snapshot.warn_if_stale(address)
    # A cached file needs no list. For a folder or a glob, only the list shows that none is missing.
    is_lone_file = snapshot.cached_files is None and (snapshot.folder / path).is_file()
    files = [path] if is_lone_file else snapshot.files()
    # An entire data set would mix its splits, and its description.
    if not path or not (names := _matches(files, path)):
        files = [name for name in files if not name.startswith(".")]
        shown = ", ".join(files[:_FILES_SHOWN]) + ", ..." * (len(files) > _FILES_SHOWN)
        fault = "matches no file" if path else "needs a file, a folder or a glob after the name"
        raise NoSuchFiles(f"{address}: {fault}; the data set has {shown or 'none'}")
    if (missing := snapshot.missing(names)) and not (snapshot.failure or is_offline()):
        logger.info("Downloading %d file(s) of %s", len(missing), address)
    snapshot.download(names)
    snapshot.save_ref()
    return Fetched(replace(address, commit=snapshot.commit), [snapshot.folder / name for name in names])


class _DatasetSnapshot(Snapshot):
    repo_type = "dataset"

    def __init__(self, address: Address) -> None:
        super().__init__(address.repository, address.commit or address.revision or "main")
        self.address = address

    def error(self, cause: Exception, missing: list[str]) -> UserError:
        from huggingface_hub import constants, errors

        url, file = f"{constants.ENDPOINT}/datasets/{self.repo_id}", next(iter(missing), "")
        if isinstance(cause, errors.GatedRepoError):
            fault = f"is in a gated data set. Accept its terms at {url}, then {LOG_IN}"
        elif isinstance(cause, errors.RevisionNotFoundError):
            fault = f"the data set has no revision `{self.revision}`; see {url}"
        elif isinstance(cause, errors.RepositoryNotFoundError):
            fault = f"there is no such data set on the hub. Check the name; if it is private, {LOG_IN}"
        else:
            lack = f"{file or 'it'} is not in the hub cache, and {describe_failure(cause)}"
            fault = (
                file and self.storage_fault(cause, file)
            ) or f"{lack}. Run this again when the hub answers"
        return UserError(f"{self.address}: {fault}")


def _matches(listing: list[str], pattern: str) -> list[str]:
    """As on a disk: an exact file or folder name wins over a glob, and a glob skips hidden files."""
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


@dataclass(frozen=True)
class ColumnAddress:
    """eole's `hf://ORG/NAME[/CONFIG]/COLUMN`: a column of the training split in a data set's card."""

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
            patterns = _training_patterns(
                self._select_config((metadata_load(card.files[0]) or {})["configs"])
            )
            return [replace(card.address, path=pattern.removeprefix("./")) for pattern in patterns]
        except (NoSuchFiles, yaml.YAMLError, ValueError, LookupError, TypeError, AttributeError):
            return []

    def _select_config(self, configs: list[dict[str, Any]]) -> dict[str, Any]:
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
    entries = _as_list(config["data_files"]) if config.keys() <= _PLAIN_KEYS else []
    paths = [each["path"] for each in entries if isinstance(each, dict) and each["split"] == "train"]
    return [pattern for each in paths or entries for pattern in _as_list(each) if isinstance(pattern, str)]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
