"""Uploads a model's files to a Hugging Face Hub repository, in one commit that replaces any earlier model."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trainkit.errors import RunError, UserError
from trainkit.hub.client import LOG_IN, TIMEOUT, describe_failure, is_hub_name, is_offline
from trainkit.hub.models import SIDE_FILES

logger = logging.getLogger(__name__)

_WEIGHTS = ("*.safetensors", "*.gguf", "*.bin", "*.h5", "*.msgpack")
# A loader would take any of these that an earlier upload left for part of the new model.
_MODEL_FILES = (
    *(*_WEIGHTS, *SIDE_FILES, "config.json", "adapter_config.json"),
    *("*.index.json", "*.model", "*.codes", "*.tiktoken", "*vocabulary.json"),
)
_NEEDS_WRITE = f"{LOG_IN}, with a token that may write there"


@dataclass(frozen=True)
class Destination:
    """A model repository, which may not exist yet. `name` is `owner/name`.

    Requests are caught as `Exception`, for the reason that `Snapshot` gives.
    """

    name: str
    public: bool
    token: str = field(repr=False)

    @classmethod
    def checked(cls, name: str, *, public: bool) -> "Destination":
        """Checks the name, the token, its permission and the repository's visibility. It writes nothing."""
        from huggingface_hub import HfApi, get_token

        if "@" in name or not is_hub_name(name):
            raise UserError(f"`{name}` is not a repository's name; write --push-to-hub NAME or OWNER/NAME")
        if is_offline():
            raise UserError("HF_HUB_OFFLINE forbids uploading; unset it, or leave out --push-to-hub")
        if not (token := get_token()):
            raise UserError(f"--push-to-hub needs a token; {_NEEDS_WRITE}")
        try:
            account = HfApi(token=token).whoami()
            destination = cls(name if "/" in name else f"{account['name']}/{name}", public, token)
            destination._check_permission(account)
        except UserError:
            raise
        except Exception as error:
            if _status(error) == 401:
                raise UserError(f"the hub does not accept your token; {_NEEDS_WRITE}") from error
            if _status(error) == 403:
                raise UserError(f"your token may not write to {name}; {_NEEDS_WRITE}") from error
            hint = "Run this again when the hub answers, or leave out --push-to-hub"
            raise UserError(f"cannot upload to {name}: {describe_failure(error)}. {hint}") from error
        return destination

    @property
    def url(self) -> str:
        return f"{self._api.endpoint}/{self.name}"

    def upload(self, files: Mapping[str, Path | bytes]) -> None:
        """Commits the files, by their names in the repository, and removes the files of an earlier model."""
        try:
            self._commit(files)
        except UserError:
            raise
        except Exception as error:
            # The library wraps the error of a large file's upload.
            cause = error.__cause__ if _status(error) is None and _status(error.__cause__) else error
            assert isinstance(cause, Exception)
            said = str(getattr(cause, "server_message", None) or "").partition("\n")[0]
            reason = describe_failure(cause) + (f" ({said})" if said else "")
            raise RunError(f"the upload to {self.name} failed: {reason}") from error
        logger.info("Uploaded to %s, which is %s", self.url, "public" if self.public else "private")

    @property
    def _api(self) -> Any:
        from huggingface_hub import HfApi

        return HfApi(token=self.token)

    def _commit(self, files: Mapping[str, Path | bytes]) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        # Asked again, as an export can take long enough for someone to create or publish the repository.
        if (info := self._existing()) is None:
            self._api.create_repo(self.name, private=not self.public)
        others = [each for each in self._api.list_repo_files(self.name) if each not in files]
        stale = [each for each in others if _is_model_file(each)]
        if "example.json" in others:  # Without a CTranslate2 export's settings, the script is the user's.
            stale += [each for each in others if each in ("example.json", "example.py")]
        operations = [
            *(CommitOperationDelete(name, is_folder=False) for name in stale),
            *(CommitOperationAdd(name, content) for name, content in files.items()),
        ]
        logger.info("Uploading %d file(s) to %s", len(files), self.name)
        self._api.create_commit(
            self.name, operations, commit_message="Upload with trainkit", parent_commit=info and info.sha
        )
        if stale:
            logger.warning(
                "Removed an earlier model's %s; the repository's history keeps them", ", ".join(stale)
            )
        if kept := [each for each in others if each not in stale and _fits(each, _WEIGHTS)]:
            logger.warning("The repository's subfolders still hold other weights, such as %s", kept[0])
        # The library skips, with no error, what the repository's .gitignore names.
        if ".gitignore" in others and (left := sorted(files.keys() - self._api.list_repo_files(self.name))):
            raise UserError(f"the .gitignore of {self.name} kept {left[0]} out; remove that rule")

    def _existing(self) -> Any:
        """The repository's record, or None if there is none. Its visibility must be the one asked for."""
        from huggingface_hub import errors

        try:
            info = self._api.repo_info(self.name, timeout=TIMEOUT)
        except errors.RepositoryNotFoundError:
            return None
        if not info.private and not self.public:
            raise UserError(
                f"{self.name} exists and is public; pass --public to upload to it, or another name"
            )
        if info.private and self.public:
            hint = f"make it public at {self.url}/settings, or leave out --public"
            raise UserError(f"{self.name} is private, and publishing it would show its history too; {hint}")
        return info

    def _check_permission(self, account: Mapping[str, Any]) -> None:
        if self._existing():
            self._api.auth_check(self.name, write=True)
            return
        # Only creating the repository would prove it, and a failed export would then leave an empty one.
        owner, user = self.name.partition("/")[0].lower(), account["name"]
        roles = {each["name"].lower(): each.get("roleInOrg") for each in account.get("orgs") or ()}
        if not _may_write((account.get("auth") or {}).get("accessToken") or {}, owner):
            raise UserError(f"your token may not create {self.name}; {_NEEDS_WRITE}")
        if owner != user.lower() and roles.get(owner, "no_access") in ("read", "no_access"):
            hint = f"name an organization in which you may write, or {user}/{self.name.partition('/')[2]}"
            raise UserError(f"you are logged in as {user}, who may not create {self.name}; {hint}")


def _may_write(token: Mapping[str, Any], owner: str) -> bool:
    """False only if the token's record rules it out. Otherwise the upload itself will tell."""
    scopes = (token.get("fineGrained") or {}).get("scoped")
    if token.get("role") != "fineGrained" or scopes is None:
        return token.get("role") != "read"
    return any(
        (scope.get("entity", {}).get("name") or owner).lower() == owner
        and any(each.startswith("repo.") and each.endswith("write") for each in scope.get("permissions", ()))
        for scope in scopes
    )


def _is_model_file(name: str) -> bool:
    """A subfolder is the user's, unless a pattern names it."""
    return _fits(name, tuple(each for each in _MODEL_FILES if each.count("/") == name.count("/")))


def _fits(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, each) for each in patterns)


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
