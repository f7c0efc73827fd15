"""Composes a recipe from the files and shipped fragments that it extends, and the overrides."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from trainkit.config.loading.document import MAX_VALUES, Document, Origin, read_file, read_override
from trainkit.config.loading.mapping import read_mapping
from trainkit.config.loading.paths import as_on_disk
from trainkit.errors import UserError
from trainkit.options import did_you_mean

Overrides: TypeAlias = Sequence[str] | Mapping[str, Any]

MAX_FILES = 100
_PACKAGE = Path(__file__).resolve().parents[2]
_OVERRIDDEN_BY = {"train_steps": "epochs", "warmup_steps": "warmup_ratio"}


def shipped_folder(name: str) -> Path:
    """`configs` or `recipes`: inside an installed wheel, or at the top of a checkout."""
    installed = _PACKAGE / "shipped" / name
    return installed if installed.is_dir() else _PACKAGE.parent / name


def is_fragment(path: Path | None) -> bool:
    return path is not None and path.is_relative_to(shipped_folder("configs"))


def shipped_fragments() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped_folder("configs").rglob("*.yaml"))}


def drop_displaced_keys(document: Document) -> None:
    """Remove a shipped fragment's key where it would override one that the user set."""
    for name, rival_name in _OVERRIDDEN_BY.items():
        key, rival = ("training", name), ("training", rival_name)
        # With `epochs`, a `train_steps` of 0 sets no limit.
        is_set = document.get(key) not in (None, "0" if name == "train_steps" else None)
        if (
            is_set
            and is_fragment(document.origin_of(rival).file)
            and not is_fragment(document.origin_of(key).file)
        ):
            document.remove(rival)


def compose(source: Path | Mapping[str, Any] | None, overrides: Overrides = ()) -> Document:
    if isinstance(source, Mapping):
        layers = [read_mapping(source, "recipe")]
    else:
        layers = [read_file(source)] if source else []
    composed = Document(layers[0].root if layers else Origin())
    for layer in [*layers, *_read_overrides(overrides)]:
        for document in _with_bases(layer, chain=(), usage=_Usage()):
            composed.overlay(document)
    composed.values = _without_nulls(composed.values)
    return composed


def _read_overrides(overrides: Overrides) -> list[Document]:
    if isinstance(overrides, Mapping):
        return [read_mapping(overrides, "overrides")]
    if isinstance(overrides, str):
        raise UserError(f"`overrides` is one string; pass a list, as in [{overrides!r}]")
    listed = list(overrides) if isinstance(overrides, Iterable) else None
    if listed is None or not all(isinstance(each, str) for each in listed):
        raise UserError('`overrides` is a dict, as in {"seed": 1}, or a list of strings, as in ["seed=1"]')
    return list(map(read_override, listed))


@dataclass
class _Usage:
    """The files and values that a recipe has included so far. A file included twice counts twice."""

    files: int = 0
    values: int = 0

    def add(self, document: Document, files: int) -> None:
        self.files += files
        self.values += len(document.origins)
        if self.files > MAX_FILES:
            message = f"includes more than {MAX_FILES} files, counting those that they extend; merge some"
            raise UserError(str(document.problem(("extends",), message)))
        if self.values > MAX_VALUES:
            hint = "name many files by a folder or a glob"
            raise UserError(f"{document.root}: takes the recipe past {MAX_VALUES:,} values; {hint}")


def _with_bases(document: Document, chain: tuple[Path, ...], usage: _Usage) -> list[Document]:
    """The documents that `document` extends, lowest first, and then itself."""
    names = document.values.pop("extends", None) or []
    names = names if isinstance(names, list) else [names]
    usage.add(document, len(names))
    if document.root.file:
        chain = (*chain, document.root.file.resolve())
    documents = []
    for name in map(str, names):
        base = _find_base(name, document)
        if base is None:
            fragments = shipped_fragments()
            hint = did_you_mean(name, fragments) or f"those are {', '.join(fragments)}"
            document.report(("extends",), f"`{name}` is neither a file nor a shipped fragment; {hint}")
        elif base.resolve() in chain:
            document.report(("extends",), f"`{name}` leads back to this file")
        else:
            documents += _with_bases(read_file(base), chain, usage)
    return [*documents, document]


def _find_base(name: str, document: Document) -> Path | None:
    """Looks beside the extending file first, so that a folder of recipes works from anywhere."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises on an unknown user)
    candidates = map(as_on_disk, [document.root.file.parent / path, path] if document.root.file else [path])
    return next(filter(os.path.isfile, candidates), shipped_fragments().get(name))


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if value is not None
    }
