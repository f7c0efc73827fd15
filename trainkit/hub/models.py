"""Fetches a model from the Hugging Face hub into its cache: the files that will be read, and no others."""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from trainkit.errors import UserError
from trainkit.hub.client import CachedRepository, is_commit, once_per_job, with_retries
from trainkit.hub.weight_files import ADAPTER_FILES, WEIGHT_FILES, is_index, shards_in

logger = logging.getLogger(__name__)

_PART = r"\w(?:[\w.-]{0,94}\w)?"
_NAME = re.compile(rf"(?P<repository>{_PART}(?:/{_PART})?)(?:@\w[\w.+-]*(?:/\w[\w.+-]*)*)?", re.ASCII)
# Each file that describes a model, and the files in which its weights may be, in order of choice.
_WEIGHTS_BY_CONFIG = {"config.json": WEIGHT_FILES, "adapter_config.json": ADAPTER_FILES}
SIDE_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "spiece.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.spm",
    "*processor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
"""Patterns of the files that go with a model's config and weights."""

# Seconds to wait for the hub. With a cached copy to fall back on, a dead network should not hold up a run.
PATIENCE, PATIENCE_IF_CACHED = 30.0, 3.0
LOG_IN = "run `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class HubModel:
    folder: Path
    repository: str
    commit: str


def is_hub_name(text: str) -> bool:
    """Whether this is spelt as `name` or `org/name`, with or without `@revision`."""
    match = _NAME.fullmatch(text)
    if match is None or ".." in text:
        return False
    return "--" not in match["repository"] and not match["repository"].endswith(".git")


def fetch_model(name: str, *, weights: bool) -> HubModel:
    """Asks the hub what `name` stands for now, unless it names a commit whose files are known."""
    if not is_hub_name(name):
        raise UserError(f"{name}: there is no such folder, and it is no hub name (org/name[@revision])")
    repository, _, revision = name.partition("@")
    return _Fetch(name, CachedRepository(repository), revision or "main", weights).run()


@dataclass(frozen=True)
class _Fetch:
    name: str
    cached: CachedRepository
    revision: str
    weights: bool

    def run(self) -> HubModel:
        known = self.cached.commit_of(self.revision)
        listing = self.cached.listing(known) if known and is_commit(self.revision) else None
        if known and listing is not None:
            return self._downloaded(known, listing)
        try:
            commit, listing = once_per_job(
                self.cached.answer_file(self.revision), partial(self._ask_hub, is_cached=known is not None)
            )
        except Exception as error:  # The HTTP client, and so its errors, change with the library's version.
            if known is None:
                raise self._refusal(error) from error
            return self._from_cache(known, error)
        self.cached.remember_listing(commit, listing)
        model = self._downloaded(commit, listing)
        self.cached.remember_revision(self.revision, commit)
        return model

    def _ask_hub(self, *, is_cached: bool) -> tuple[str, list[str]]:
        from huggingface_hub import HfApi

        ask = partial(HfApi().model_info, self.cached.name, revision=self.revision)
        info = ask(timeout=PATIENCE_IF_CACHED) if is_cached else with_retries(partial(ask, timeout=PATIENCE))
        if not info.sha or not is_commit(info.sha):
            raise ValueError("its answer names no commit")
        return info.sha, [each.rfilename for each in info.siblings or ()]

    def _downloaded(self, commit: str, listing: list[str]) -> HubModel:
        from huggingface_hub import hf_hub_download

        def download(files: list[str]) -> None:
            for file in files:
                try:
                    with_retries(
                        partial(
                            hf_hub_download,
                            self.cached.name,
                            file,
                            revision=commit,
                            cache_dir=self.cached.cache,
                        )
                    )
                except Exception as error:
                    raise self._refusal(error, file) from error

        return self._gathered(commit, listing, download)

    def _from_cache(self, commit: str, error: Exception) -> HubModel:
        def refuse(files: list[str]) -> None:
            raise self._half_cached(", ".join(files), error) from error

        listing = self.cached.listing(commit)
        if listing is None:  # Another program filled the cache, so only what no model can lack is checked.
            listing = self.cached.present(commit)
            if not _WEIGHTS_BY_CONFIG.keys() & listing:
                refuse(["config.json"])
            if self.weights and not _weight_entries(listing):
                refuse(["the weights"])
        model = self._gathered(commit, listing, refuse)
        if not is_offline():
            logger.warning(
                "%s: using the cached commit %.7s, since %s", self.name, commit, why_no_answer(error)
            )
        return model

    def _gathered(self, commit: str, listing: list[str], obtain: Callable[[list[str]], None]) -> HubModel:
        """`obtain` gets the needed files that are not here. Only the index tells which shards are needed."""
        folder, entries = self.cached.snapshot(commit), _weight_entries(listing)
        indexes = [file for file in entries if is_index(file)]

        def need(files: Iterable[str]) -> None:
            if missing := [file for file in files if not (folder / file).is_file()]:
                obtain(missing)

        if not _WEIGHTS_BY_CONFIG.keys() & listing:
            raise UserError(
                f"{self.name}: has no config.json on the hub; name a model in transformers' format"
            )
        if self.weights and not entries:
            raise UserError(f"{self.name}: has no weights on the hub in safetensors or pytorch_model.bin")
        need([*(file for file in listing if _is_small(file)), *indexes])
        if self.weights:
            need([*entries, *(shard for index in indexes for shard in shards_in(folder / index))])
        return HubModel(folder, self.cached.name, commit)

    def _refusal(self, error: Exception, file: str | None = None) -> UserError:
        from huggingface_hub import constants, errors

        page, start = f"{constants.ENDPOINT}/{self.cached.name}", f"{self.name}: there is no such folder here"
        if isinstance(error, errors.GatedRepoError):
            return UserError(f"{self.name}: is a gated model. Accept its terms at {page}, then {LOG_IN}")
        if isinstance(error, errors.RevisionNotFoundError):
            return UserError(f"{start}, and the hub's model has no revision `{self.revision}`; see {page}")
        if isinstance(error, errors.RepositoryNotFoundError):
            return UserError(
                f"{start}, and no such model on the hub. Check the name; if it is private, {LOG_IN}"
            )
        if file is None and getattr(error, "response", None) is not None:
            return UserError(f"{self.name}: {why_no_answer(error)}. Run this again when the hub answers")
        if file is None:
            return UserError(f"{start}, it is not in the hub cache, and {why_no_answer(error)}")
        if isinstance(error, errors.RemoteEntryNotFoundError):
            return UserError(f"{self.name}: its index lists {file}, which is not on the hub; see {page}")
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
            hint = "set HF_HUB_CACHE to a writable folder with room"
            return UserError(
                f"{self.name}: cannot store {file} in {self.cached.cache}: {error.strerror}; {hint}"
            )
        return self._half_cached(file, error)

    def _half_cached(self, missing: str, error: Exception) -> UserError:
        lack = f"is only partly in the hub cache (it lacks {missing})"
        return UserError(
            f"{self.name}: {lack}, and {why_no_answer(error)}. Run this again when the hub answers"
        )


def _is_small(file: str) -> bool:
    return any(fnmatchcase(file, pattern) for pattern in (*_WEIGHTS_BY_CONFIG, *SIDE_FILES))


def _weight_entries(listing: list[str]) -> list[str]:
    """The weight file or index that will be read, for the model and for an adapter."""
    choices = (files for config, files in _WEIGHTS_BY_CONFIG.items() if config in listing)
    return [found[0] for files in choices if (found := [file for file in files if file in listing])]


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def why_no_answer(error: Exception) -> str:
    if is_offline():
        return "HF_HUB_OFFLINE forbids asking the hub"
    if response := getattr(error, "response", None):
        return f"the hub answered with status {response.status_code}"
    detail = str(error.__cause__ or error).partition("\n")[0] or type(error).__name__
    return f"the hub cannot be reached ({detail})"
