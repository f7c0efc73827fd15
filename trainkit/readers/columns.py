"""Looks up a row's columns by name, and assigns their roles, from `fields` or from known layouts."""

import json
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainkit.errors import UserError
from trainkit.options import did_you_mean
from trainkit.readers.json import as_text

_ABSENT = object()
_NAMES_SHOWN = 30

ROLES = ("src", "tgt", "text", "prompt", "response", "messages")
OPTIONAL_ROLES = ("system", "tools", "score", "reasoning", "history")
PREFERENCE_ROLES = ("chosen", "rejected", "label", "margin")
_PREFERENCE_HINT = "only training reads preferences, with objective.type dpo, cpo, orpo, kto or reward"
KNOWN_COLUMNS = (*ROLES, "conversations", "conversation", "instruction", "output", "completion", "chosen")
"""The column names of the layouts that `detect_roles` knows."""

ColumnRoles = Mapping[str, str]
"""Columns by role. A detected layout may also have Alpaca's `input`, and an `unread_input`."""

_COMPANIONS = {
    "messages": {"system", "tools", "reasoning"},
    "prompt": {"response", "system", "tools", "reasoning", "history"},
    "src": {"tgt"},
    "text": set(),
}
_REPLIES = ("output", "response", "completion", "answer")
# The values by which a column says that a row must not be trained on.
_DO_NOT_TRAIN = {
    **dict.fromkeys(("train", "trainable", "loss"), ("false", "0", "0.0")),
    **dict.fromkeys(("weight", "loss_weight", "sample_weight"), ("false", "0", "0.0")),
    **dict.fromkeys(("mask", "masked"), ("true", "1")),
    "label": ("false",),
}
_ATTACHMENTS = (
    "image",
    "images",
    "audio",
    "audios",
    "video",
    "videos",
    "documents",
    "chat_template_kwargs",
    "loss_mask",
)
_EMPTY_CELLS = ("none", "", "nan", "null", "[]", "{}")
_OTHER_NAMES_OF_TGT = ("target", "trg", "tar", "ref", "reference", "translation")


@dataclass(frozen=True)
class Row:
    """A table's row. Names match in any letter case, and `a.b` reaches into an object."""

    cells: dict[str, Any]
    where: str

    def has(self, name: str) -> bool:
        return self._find(self.cells, name) is not _ABSENT

    def get(self, name: str | None) -> Any:
        """The value, or None if there is no such column."""
        value = _ABSENT if name is None else self._find(self.cells, name)
        return None if value is _ABSENT else value

    def value(self, name: str) -> Any:
        value = self._find(self.cells, name)
        if value is _ABSENT:
            raise self.missing(name)
        return value

    def text(self, name: str) -> str:
        return as_text(self.value(name), self.where, f"`{name}`")

    def names(self) -> list[str]:
        """The columns, with `a.b` for those inside an object."""
        names = []
        for name, value in self.cells.items():
            names += [f"{name}.{inner}" for inner in value] if isinstance(value, dict) and value else [name]
        return names

    def listing(self) -> str:
        names = self.names()
        more = ", ..." if len(names) > _NAMES_SHOWN else ""
        return ", ".join(f"`{name[:60]}`" for name in names[:_NAMES_SHOWN]) + more

    def missing(self, name: str) -> UserError:
        hint = did_you_mean(name, self.names()) or "add it, or name another in `fields`"
        return UserError(f"{self.where}: there is no column `{name}` among {self.listing()}; {hint}")

    def _find(self, cells: dict[str, Any], name: str) -> Any:
        if name in cells:
            return cells[name]
        wanted = normalize_column_name(name)
        matches = [key for key in cells if normalize_column_name(key) == wanted]
        if len(matches) > 1:
            found = f"`{name}` could be {matches[0]!r} or {matches[1]!r}"
            raise UserError(f"{self.where}: {found}; name one of them exactly in `fields`")
        if matches:
            return cells[matches[0]]
        outer_name, dot, inner_name = name.rpartition(".")
        outer = self._find(cells, outer_name) if dot else None
        return self._find(outer, inner_name) if isinstance(outer, dict) else _ABSENT


def normalize_column_name(name: Any) -> str:
    return unicodedata.normalize("NFC", str(name)).strip().casefold()


def check_fields(fields: ColumnRoles, where: str, *, needs_reply: bool) -> None:
    known = ROLES + OPTIONAL_ROLES
    for role in fields:
        if role in PREFERENCE_ROLES:
            raise UserError(f"{where}: this objective does not read `{role}`; {_PREFERENCE_HINT}")
        if role not in known:
            hint = did_you_mean(role, known) or f"use {', '.join(known)}"
            raise UserError(f"{where}: `fields` has the unknown role `{role}`; {hint}")
    texts = fields.keys() - {"score"}
    fits = any(lead in texts and texts <= {lead, *others} for lead, others in _COMPANIONS.items())
    if (texts and not fits) or (needs_reply and "prompt" in fields and "response" not in fields):
        hint = "name `prompt` and `response`, `messages`, `src` with or without `tgt`, or `text`"
        raise UserError(f"{where}: the roles in `fields` ({', '.join(fields)}) make no example; {hint}")


def detect_roles(row: Row, *, needs_reply: bool) -> ColumnRoles:
    """Assigns roles by column names alone. `text` often renders the others, so they win over it."""
    if messages := _first(row, "messages", "conversations", "conversation"):
        return {"messages": messages, **chat_columns(row)}
    if row.has("instruction") and row.has("output"):
        return _alpaca(row)
    if row.has("prompt") and (response := _first(row, "response", "completion")):
        return {**_prompt(row), "response": response}
    if row.has("question") and row.has("response") and not row.has("instruction"):
        return {**_prompt(row), "prompt": "question", "response": "response"}
    if row.has("instruction") and _first(row, *_REPLIES):
        return _alpaca(row)
    if row.has("src") and row.has("tgt"):
        return {"src": "src", "tgt": "tgt"}
    if not needs_reply and row.has("instruction"):
        return _alpaca(row)
    if not needs_reply and row.has("prompt"):
        return _prompt(row)
    # Beside a reply, `text` may as well be the question or its passage.
    if row.has("text") and not (needs_reply and _first(row, *_REPLIES)):
        return {"text": "text"}
    if row.has("src") and not (needs_reply and _first(row, "text", *_OTHER_NAMES_OF_TGT)):
        return {"src": "src"}
    raise _unknown_layout_error(row)


def _first(row: Row, *names: str) -> str | None:
    return next(filter(row.has, names), None)


def chat_columns(row: Row) -> ColumnRoles:
    system, tools = _first(row, "system", "system_prompt"), _first(row, "tools", "functions")
    reasoning = _first(row, "reasoning", "reasoning_content", "thinking") or "reasoning"
    return {
        "system": system or "system",
        "tools": tools or "tools",
        "history": "history",
        "reasoning": reasoning,
    }


def input_column(row: Row) -> str:
    # Dolly's name for the input is `context`.
    return _first(row, "input", "context") or "input"


def _prompt(row: Row) -> ColumnRoles:
    return {"prompt": "prompt", "unread_input": input_column(row), **chat_columns(row)}


def _alpaca(row: Row) -> ColumnRoles:
    reply = _first(row, *_REPLIES) or "output"
    return {"prompt": "instruction", "input": input_column(row), "response": reply, **chat_columns(row)}


def _unknown_layout_error(row: Row) -> UserError:
    (name, value), *others = row.cells.items()
    if not others and isinstance(value, list) and value and isinstance(value[0], dict):
        hint = (
            f"if it lists the rows, save that list alone; if messages, write `fields: {{messages: {name}}}`"
        )
        return UserError(f"{row.where}: the only column, `{name}`, is a list of objects; {hint}")
    found = f"the columns {row.listing()} fit no known layout"
    if row.has("chosen") and row.has("rejected"):
        return UserError(f"{row.where}: this row holds a pair of replies; {_PREFERENCE_HINT}")
    return UserError(f"{row.where}: {found}; {_suggest_fields(row)}")


def _suggest_fields(row: Row) -> str:
    """A hint for `fields`. It omits no text column, which a user who copies it would silently lose."""
    names = [name for name in row.names() if name.strip()]
    texts = [name for name in names if isinstance(row.get(name), str) and not _is_identifier(name)] or names
    system = next((name for name in texts if normalize_column_name(name).startswith("system")), None)
    roles = {"system": system} if system and len(texts) > 2 else {}
    texts = sorted(
        (name for name in texts if name not in roles.values()),
        key=lambda name: normalize_column_name(name) in _REPLIES,
    )
    if len(texts) > 2:
        hint = (
            "name the roles of those that are to be read, as in `fields: {prompt: COLUMN, response: COLUMN}`"
        )
        return f"{len(texts)} of them hold text, so join any that belong together, and {hint}"
    roles |= (
        dict(zip(("prompt", "response"), texts, strict=True))
        if len(texts) == 2
        else {"text": next(iter(texts), "COLUMN")}
    )
    shown = (
        f"{role}: {name if name.replace('.', '_').isidentifier() else json.dumps(name[:60])}"
        for role, name in roles.items()
    )
    return f"name their roles in the corpus, as in `fields: {{{', '.join(shown)}}}`"


def _is_identifier(column: str) -> bool:
    return normalize_column_name(column) == "id" or normalize_column_name(column).endswith("_id")


def unread_columns(row: Row, layout: ColumnRoles) -> list[str]:
    read = {normalize_column_name(name) for name in layout.values()}
    return [name for name in row.cells if normalize_column_name(name) not in read]


def check_unread_columns(row: Row, columns: list[str]) -> None:
    """Refuses a prompt or conversation whose unread `columns` change what it means."""
    for name in columns:
        value, key = row.cells[name], normalize_column_name(name)
        text = str(value).strip().lower()
        if text not in _EMPTY_CELLS and (key in _ATTACHMENTS or text in _DO_NOT_TRAIN.get(key, ())):
            hint = "remove such rows, or name the columns in `fields` to train on them without it"
            raise UserError(f"{row.where}: its `{name}` changes what this row means, and is not read; {hint}")


def check_unread_replies(row: Row, columns: list[str], messages: list[dict[str, Any]]) -> None:
    """Among the unread `columns` beside a conversation, a reply may only repeat one of its turns."""
    replies = [each["content"] for each in messages if each["role"] == "assistant"]
    for name in columns:
        key, text = normalize_column_name(name), str(row.cells[name]).strip()
        # Beside a finished conversation, `answer` is usually the reference for grading it.
        is_reference = key == "answer" and messages[-1]["role"] == "assistant"
        if key not in _REPLIES or is_reference or row.cells[name] is None or text.lower() in _EMPTY_CELLS[1:]:
            continue
        if text not in map(str.strip, replies):
            hint = "add it to them as an assistant turn, or name the columns in `fields` to train without it"
            raise UserError(f"{row.where}: the reply in `{name}` is not among this row's messages; {hint}")
