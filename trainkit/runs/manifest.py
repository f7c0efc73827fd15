"""A checkpoint's manifest: what it holds, and all of its state that is not a tensor."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.storage import write_text

# Version 2 has fingerprints by key, where version 1 had them by position.
FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
DEFAULTS = 3
"""The edition of the defaults that shape a run's updates and scores. A run keeps the one that it began with.

In the first, a schedule's last step has the rate 0, a fragment's `epochs` and `warmup_ratio` overrule the
recipe's keys, and validation cuts translations at 250 tokens, or at twice their source plus 5.
In the first two, the learning-rate schedule spans `train_steps` even if `epochs` ends the run sooner.
"""


class DamagedCheckpoint(Exception):
    """A checkpoint's files are not the ones that were saved."""


@dataclass(frozen=True)
class Manifest:
    """`recipe` is the resolved recipe. `files` maps each relative path to its `bytes` and `sha256`."""

    step: int
    recipe: dict[str, Any]
    fingerprints: dict[str, Any]
    progress: dict[str, Any]
    files: dict[str, dict[str, Any]]

    @property
    def defaults(self) -> int:
        return int(self.fingerprints.get("defaults", 1))

    @property
    def inherited(self) -> dict[str, Any] | None:
        """The settings that the run took over from `train_from`."""
        return self.fingerprints.get("legacy")

    def write(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        write_text(folder / MANIFEST_FILE, json.dumps(content | {"checksum": _checksum(content)}, indent=1))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            content = json.loads((folder / MANIFEST_FILE).read_bytes())
            check_format_version(content["format_version"], FORMAT_VERSION, folder)
            if content.pop("checksum") != _checksum(content):
                raise DamagedCheckpoint(f"{MANIFEST_FILE} was changed")
            del content["format_version"]
            return cls(**content)
        except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
            raise DamagedCheckpoint(f"{MANIFEST_FILE} is missing or unreadable") from error

    def verify(self, folder: Path, part: str = "") -> None:
        """Checks the files whose path starts with `part`."""
        for name, expected in self.files.items():
            if not name.startswith(part):
                continue
            if not (folder / name).is_file():
                raise DamagedCheckpoint(f"{name} is missing")
            if (found := _describe(folder / name)) != expected:
                same_size = found["bytes"] == expected["bytes"]
                sizes = f"has {found['bytes']} bytes, not {expected['bytes']}"
                raise DamagedCheckpoint(f"{name} {'was changed' if same_size else sizes}")


def check_format_version(version: int, supported: int, folder: Path) -> None:
    if version > supported:
        found = f"{folder} has format version {version}, but this trainkit reads up to {supported}"
        raise UserError(f"{found}; upgrade trainkit")


def describe_files(folder: Path, files: list[Path]) -> dict[str, dict[str, Any]]:
    return {path.relative_to(folder).as_posix(): _describe(path) for path in files}


def _describe(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
