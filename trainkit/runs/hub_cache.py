"""What the Hugging Face cache on this machine holds of one repository."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from trainkit.storage import replacing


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
