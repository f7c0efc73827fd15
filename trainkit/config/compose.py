"""Stacks a recipe on what it extends, and the command line's overrides on top."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainkit.config.document import Document, Origin, read_file, read_override
from trainkit.config.shipped import shipped_fragments
from trainkit.config.spelling import did_you_mean
from trainkit.errors import UserError

MAX_FILES = 100


def compose(path: Path | None, overrides: Sequence[str] = ()) -> Document:
    composed = Document(Origin(path))
    layers = [read_file(path)] if path else []
    for layer in [*layers, *map(read_override, overrides)]:
        for document in _with_bases(layer, chain=(), opened=[]):
            composed.overlay(document)
    composed.values = _without_nulls(composed.values)
    return composed


def _with_bases(document: Document, chain: tuple[Path, ...], opened: list[Path]) -> list[Document]:
    """The documents that `document` extends, lowest first, and then itself."""
    names = document.values.pop("extends", None) or []
    if document.root.file:
        chain = (*chain, document.root.file.resolve())
    documents = []
    for name in names if isinstance(names, list) else [names]:
        base = _find_base(str(name), document)
        if base is None:
            mend = (
                did_you_mean(str(name), shipped_fragments()) or f"those are {', '.join(shipped_fragments())}"
            )
            message = f"`{name}` is neither a file nor a shipped fragment; {mend}"
            document.problems.append(document.problem(("extends",), message))
        elif base.resolve() in chain:
            document.problems.append(document.problem(("extends",), f"`{name}` leads back to this file"))
        else:
            opened.append(base)
            if len(opened) > MAX_FILES:
                raise UserError(str(document.problem(("extends",), f"draws on more than {MAX_FILES} files")))
            documents += _with_bases(read_file(base), chain, opened)
    return [*documents, document]


def _find_base(name: str, document: Document) -> Path | None:
    """Looks beside the extending file first, so that a folder of recipes works from anywhere."""
    path = Path(name).expanduser()
    candidates = [document.root.file.parent / path, path] if document.root.file else [path]
    return next((each for each in candidates if each.is_file()), shipped_fragments().get(name))


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if value is not None
    }
