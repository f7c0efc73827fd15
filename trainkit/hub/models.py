"""Downloads a model from the Hugging Face Hub: the files that will be read, and no others."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from trainkit.errors import UserError
from trainkit.hub.client import LOG_IN, Snapshot, describe_failure, is_hub_name
from trainkit.hub.weight_files import ADAPTER_FILES, WEIGHT_FILES, is_index, shards_in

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
    "terminology.json",
    "fuzzymatch.json",
)
"""Patterns of the files that go with a model's config and weights."""

_ADDRESS = re.compile(r"(?:hf://|https?://(?:huggingface|hf)\.co/)(?:models/)?(?P<name>[^/]+(?:/[^/]+)?).*")


@dataclass(frozen=True)
class HubModel:
    folder: Path
    repository: str
    commit: str


def fetch_model(name: str, *, weights: bool) -> HubModel:
    """Asks the Hub what `name` stands for now, unless it names a commit whose list of files is cached."""
    if not is_hub_name(name):
        raise UserError(f"{name}: there is no such folder, and it is no hub name (org/name[@revision])")
    snapshot = _ModelSnapshot(name)
    if not snapshot.commit or snapshot.cached_files is None:
        snapshot.resolve()
    files = snapshot.model_files(weights=weights)
    entries = _weight_entries(files)
    if not _WEIGHTS_BY_CONFIG.keys() & files:
        raise UserError(f"{name}: has no config.json on the hub; name a model in transformers' format")
    if weights and not entries:
        raise UserError(f"{name}: has no weights on the hub in safetensors or pytorch_model.bin")
    indexes, patterns = list(filter(is_index, entries)), (*_WEIGHTS_BY_CONFIG, *SIDE_FILES)
    snapshot.download([file for file in files if any(fnmatchcase(file, each) for each in patterns)] + indexes)
    if weights:
        shards = [shard for index in indexes for shard in shards_in(snapshot.folder / index)]
        if not snapshot.failure and (absent := [shard for shard in shards if shard not in files]):
            raise UserError(
                f"{name}: its index lists {absent[0]}, which is not on the hub; see {snapshot.url}"
            )
        snapshot.download([*entries, *shards])
    snapshot.save_ref()
    snapshot.warn_if_stale(name)
    return HubModel(snapshot.folder, snapshot.repo_id, snapshot.commit)


def address_hint(address: str) -> str:
    """How to name a model that was given as an `hf://` address or a URL."""
    name = match["name"] if (match := _ADDRESS.fullmatch(address)) else ""
    if name.startswith("datasets/"):
        return "is a data set's address, not a model; name a model on the hub as ORG/NAME"
    return (
        f"a model on the hub is named without an address; write {name if is_hub_name(name) else 'ORG/NAME'}"
    )


class _ModelSnapshot(Snapshot):
    repo_type = "model"

    def __init__(self, name: str) -> None:
        from huggingface_hub import constants

        repo_id, _, revision = name.partition("@")
        super().__init__(repo_id, revision or "main")
        self.name, self.url = name, f"{constants.ENDPOINT}/{repo_id}"

    def model_files(self, *, weights: bool) -> list[str]:
        if not self.failure or self.cached_files is not None:
            return self.files()
        # The cache was filled file by file, so only what every model has can be checked. A dangling link
        # counts, as a file that has gone missing.
        paths = (path for path in self.folder.rglob("*") if not path.is_dir())
        files = [path.relative_to(self.folder).as_posix() for path in paths]
        if not _WEIGHTS_BY_CONFIG.keys() & files:
            raise self.error(self.failure, ["config.json"])
        if weights and not _weight_entries(files):
            raise self.error(self.failure, ["the weights"])
        return files

    def error(self, cause: Exception, missing: list[str]) -> UserError:
        from huggingface_hub import errors

        no_folder, reason = "there is no such folder here", describe_failure(cause)
        retry, lack = f"{reason}. Run this again when the hub answers", ", ".join(missing)
        if isinstance(cause, errors.GatedRepoError):
            fault = f"is a gated model. Accept its terms at {self.url}, then {LOG_IN}"
        elif isinstance(cause, errors.RevisionNotFoundError):
            fault = f"{no_folder}, and the hub's model has no revision `{self.revision}`; see {self.url}"
        elif isinstance(cause, errors.RepositoryNotFoundError):
            fault = f"{no_folder}, and no such model on the hub. Check the name; if it is private, {LOG_IN}"
        elif missing:
            partial = f"is only partly in the hub cache (it lacks {lack}), and {retry}"
            fault = self.storage_fault(cause, missing[0]) or partial
        elif getattr(cause, "response", None) is not None:
            fault = retry
        else:
            fault = f"{no_folder}, it is not in the hub cache, and {reason}"
        return UserError(f"{self.name}: {fault}")


def _weight_entries(files: list[str]) -> list[str]:
    """The weight file or index that will be read, for the model and for an adapter."""
    choices = (names for config, names in _WEIGHTS_BY_CONFIG.items() if config in files)
    return [found[0] for names in choices if (found := [name for name in names if name in files])]
