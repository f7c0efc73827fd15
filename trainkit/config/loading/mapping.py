"""Reads a recipe or overrides from a Python dict, into the document that the same YAML would give."""

import os
from collections.abc import Mapping
from datetime import date
from enum import Enum
from numbers import Real
from typing import Any

from trainkit.config.loading.document import MAX_DEPTH, MAX_VALUES, Document, Origin, expand_variables
from trainkit.errors import UserError
from trainkit.options import KeyPath, Section


def read_mapping(values: Mapping[str, Any], name: str) -> Document:
    """`name` stands where a file's line would in messages.

    Top-level keys may be dotted. They merge with nested sections, and of two values for a key the later wins.
    """
    document = Document(Origin(name=name))
    for key, value in values.items():
        path = tuple(key.split(".")) if isinstance(key, str) else ()
        if not path or not all(path):
            document.report((), f'{key!r} is not a key; write one such as "training.train_steps"')
            continue
        layer = Document(document.root)
        plain = _plain(value, path, layer)
        for depth in range(len(path), 0, -1):
            layer.origins[path[:depth]] = layer.root
            plain = {path[depth - 1]: plain}
        layer.values = plain
        if clash := _clash(document.values, plain):
            document.report(clash, f"is given both as a value and as a section, by `{key}`; keep one")
        else:
            document.overlay(layer)
    return document


def _clash(earlier: Any, later: Any, path: KeyPath = ()) -> KeyPath | None:
    """Where a section meets a value, so that a merge would lose one of them. A later None unsets a key."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        shared = (key for key in later if key in earlier)
        return next(filter(None, (_clash(earlier[key], later[key], (*path, key)) for key in shared)), None)
    return path if isinstance(later, dict) or (isinstance(earlier, dict) and later is not None) else None


def _plain(value: Any, path: KeyPath, document: Document) -> Any:
    """A copy whose scalars are text, as a file's are until the schema types them."""
    document.origins[path] = document.root
    if len(path) > MAX_DEPTH or len(document.origins) > MAX_VALUES:
        limits = f"{MAX_VALUES:,} values or {MAX_DEPTH} levels"
        raise UserError(f"{document.root}: {path[0]} grows past {limits}; check whether it holds itself")
    if isinstance(value, Section):
        value = value.model_dump(exclude_unset=True)
    elif isinstance(value, Enum):
        value = value.value
    elif getattr(value, "ndim", None) == 0:  # A scalar of numpy or torch.
        value = value.item()
    if value is None:
        return None
    if isinstance(value, Mapping):
        return {str(key): _plain(each, (*path, str(key)), document) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each, (*path, index), document) for index, each in enumerate(value)]
    if isinstance(value, str):
        return expand_variables(document, value, path)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Real | date):
        return str(value)
    hint = 'name your code as "FILE.py:NAME"' if callable(value) else "use text, a number, a list or a dict"
    document.report(path, f"cannot be a Python {type(value).__name__}; {hint}")
    return None
