"""Reads a table's rows as examples, in one form whatever its file format and columns."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.readers.columns import (
    KNOWN_COLUMNS,
    OPTIONAL_ROLES,
    ColumnRoles,
    Row,
    check_fields,
    check_unread_columns,
    check_unread_replies,
    detect_roles,
    unread_columns,
)
from trainkit.readers.conversations import REASONING_KEYS, Message, conversation, is_trained, tool_schemas
from trainkit.readers.csv import read_delimited
from trainkit.readers.json import as_text, parse_json_cell, read_json
from trainkit.readers.lines import inner_suffix
from trainkit.readers.parquet import read_parquet

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
# Batches hold scores in fp32.
_MAX_SCORE = 3.4e38

_KINDS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}

Example = dict[str, Any]

ToExample = Callable[[Row, ColumnRoles], Example]
"""Makes an example of a row and the corpus's `fields`."""

BAD = "bad_row"
_FAULTS_SHOWN = 50
_MAX_LEADING_FAULTS = 100

# Python's single quotes match too, so that such a cell is refused and not trained as plain text.
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{.*?["'](?:role|from)["']\s*:""", re.DOTALL)


def read_examples(
    path: Path,
    fields: Mapping[str, str],
    *,
    needs_reply: bool = True,
    skips: bool = False,
    to_example: ToExample | None = None,
    on_row: Callable[[Any], None] | None = None,
) -> Iterator[tuple[int, Example]]:
    """Yields (line, example). Without `needs_reply`, a reply that a row lacks is left out.

    An empty row is then an empty text, as each row of a file of prompts must get its output.
    Bad rows are all named at the end. With `skips`, each gives `{BAD: its fault}` instead.
    `to_example` takes the place of the layouts of supervised training. `on_row` gets each example's cells.
    """
    if fields and not to_example:
        check_fields(fields, str(path), needs_reply=needs_reply)
    reader, faults = _Reader(fields, needs_reply, to_example), list[str]()
    try:
        for line, cells in read_rows(path, fields.values(), keeps_empty=not needs_reply):
            example = reader.example(cells, path, line)
            if BAD in example:
                faults.append(example[BAD])
            if skips or not faults:
                if on_row:
                    on_row(cells)
                yield line, example
            # So many at a file's start are not bad rows, but the wrong columns or format.
            if len(faults) >= _MAX_LEADING_FAULTS and not reader.first_line:
                break
    except UserError as error:
        raise UserError("\n".join([*faults[:_FAULTS_SHOWN], str(error)])) from error
    if faults and not reader.first_line:
        raise UserError(faults[0])
    if faults and not skips:
        raise bad_rows(faults, may_skip=needs_reply)
    reader.check_optional_columns()


def table_kind(path: Path) -> str | None:
    return _KINDS.get(inner_suffix(path))


def read_rows(
    path: Path, columns: Collection[str] = (), *, keeps_empty: bool = False
) -> Iterator[tuple[int, dict[str, Any] | UserError]]:
    """Yields (line, row) for each row, but for blank ones only with `keeps_empty`.

    In Parquet, the line is the row's number.
    A broken row is yielded as its error, if reading can go on after it.
    A header is distinguished from a title above it by `columns`, or else by the names of the known layouts.
    """
    kind = table_kind(path)
    if kind is None:
        known = f"{', '.join(_KINDS)}, which .gz, .bz2, .xz or .zst may follow"
        raise UserError(f"{path}: the extension does not say what kind of table this is; use one of {known}")
    rows: Iterator[tuple[int, dict[str, Any] | UserError]]
    if kind in ("csv", "tsv"):
        rows = read_delimited(path, columns or KNOWN_COLUMNS, is_tsv=kind == "tsv")
    else:
        rows = read_parquet(path) if kind == "parquet" else read_json(path)
    return (
        (line, row)
        for line, row in rows
        if keeps_empty or isinstance(row, UserError) or not all(map(is_blank, row.values()))
    )


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def read_score(value: Any, where: str) -> float:
    """Parses a score. A comma is a decimal point, unless it could also separate thousands."""
    text = "" if value is None else str(value).strip().replace("\N{MINUS SIGN}", "-")
    if not text:
        raise UserError(f"{where}: the score is missing; write a number there, or remove the example")
    if _THOUSANDS.fullmatch(text):
        raise UserError(f"{where}: the comma in `{text}` may mark decimals or thousands; use a point or none")
    is_number = isinstance(value, str | int | float | Decimal) and _NUMBER.fullmatch(text)
    if not is_number or abs(score := float(text.replace(",", "."))) > _MAX_SCORE:
        raise UserError(f"{where}: a score must be one finite number, such as 0.85, not {text[:60]!r}")
    return score


def bad_rows(faults: Sequence[str], *, may_skip: bool = True) -> UserError:
    if len(faults) == 1:
        return UserError(faults[0] + ". A corpus's `on_bad_row: skip` leaves such rows out" * may_skip)
    more = [f"and {len(faults) - _FAULTS_SHOWN:,} more"] if len(faults) > _FAULTS_SHOWN else []
    heading = f"{len(faults):,} bad rows{', which `on_bad_row: skip` on the corpus leaves out' * may_skip}:"
    return UserError("\n  ".join([heading, *faults[:_FAULTS_SHOWN], *more]))


def first_unread_columns(path: Path) -> list[str]:
    """The first row's columns that have no role, when roles are detected by name."""
    with suppress(UserError):
        for _, cells in read_rows(path):
            if isinstance(cells, dict):
                return unread_columns(row := Row(cells, str(path)), detect_roles(row, needs_reply=True))
    return []


class _Reader:
    """Turns rows into examples, and checks that all have the first one's layout."""

    def __init__(self, fields: ColumnRoles, needs_reply: bool, to_example: ToExample | None) -> None:
        self._fields = self._layout = fields
        self._to_example = to_example
        self._needs_reply = needs_reply
        self._columns: Any = None
        self._unread: list[str] = []
        self._unseen = [fields[role] for role in OPTIONAL_ROLES if role in fields]
        self._first: Row | None = None
        self.first_line, self._first_form = 0, ""

    def example(self, cells: dict[str, Any] | UserError, path: Path, line: int) -> Example:
        try:
            return (
                {BAD: str(cells)}
                if isinstance(cells, UserError)
                else self._read(Row(cells, f"{path}:{line}"), line)
            )
        except UserError as error:
            return {BAD: str(error)}

    def check_optional_columns(self) -> None:
        """Any row may lack an optional column, but one that every row lacks is misspelt."""
        if self._first and self._unseen:
            raise self._first.missing(self._unseen[0])

    def _read(self, row: Row, line: int) -> Example:
        if all(map(is_blank, row.cells.values())):
            return {"text": ""}
        fields, needs_reply, self._first = self._fields, self._needs_reply, self._first or row
        self._unseen = [name for name in self._unseen if not row.has(name)]
        example = self._to_example(row, fields) if self._to_example else self._supervised(row)
        if needs_reply and "score" in fields:
            example["score"] = read_score(row.value(fields["score"]), row.where)
        form = _form(example, needs_reply)
        if not self.first_line:
            self.first_line, self._first_form = line, form
        elif form != self._first_form:
            found = f"this row has {form}, but line {self.first_line} has {self._first_form}"
            raise UserError(f"{row.where}: {found}; give all rows the same columns, or split the file")
        return example

    def _supervised(self, row: Row) -> Example:
        fields, needs_reply = self._fields, self._needs_reply
        if not fields.keys() - {"score"} and row.cells.keys() != self._columns:
            self._layout, self._columns = detect_roles(row, needs_reply=needs_reply), row.cells.keys()
            is_chat = needs_reply and {"messages", "prompt"} & self._layout.keys()
            self._unread = unread_columns(row, {**self._layout, **fields}) if is_chat else []
        check_unread_columns(row, self._unread)
        example = example_of(row, self._layout, needs_reply)
        if "messages" in self._layout:
            check_unread_replies(row, self._unread, example["messages"])
        return example


def _form(example: Example, needs_reply: bool) -> str:
    optional = OPTIONAL_ROLES if needs_reply else (*OPTIONAL_ROLES, "tgt", "response")
    return " and ".join(f"`{role}`" for role in example if role not in optional)


def example_of(row: Row, layout: ColumnRoles, needs_reply: bool) -> Example:
    if "text" in layout:
        return {"text": row.text(layout["text"])}
    if "src" in layout:
        return {"src": row.text(layout["src"]), **_reply(row, layout, "tgt", needs_reply)}
    if "messages" in layout:
        return _chat(row, layout, conversation(row.value(layout["messages"]), row.where), needs_reply)
    if messages := _prompt_and_reply_as_messages(row, layout, needs_reply):
        return _chat(row, layout, messages, needs_reply)
    return _exchange(row, layout, needs_reply)


def _history(row: Row, layout: ColumnRoles) -> list[list[str]]:
    """Alpaca's earlier exchanges."""
    if _is_empty_list(value := row.get(layout.get("history"))):
        return []
    pairs = parse_json_cell(value, row.where, "`history`")
    if not isinstance(pairs, list) or not all(isinstance(each, list) and len(each) == 2 for each in pairs):
        raise UserError(f'{row.where}: `history` must list pairs, as in [["a question", "its reply"]]')
    return [[as_text(text, row.where, "a turn of `history`") for text in each] for each in pairs]


def _reply(row: Row, layout: ColumnRoles, role: str, needs_reply: bool) -> Example:
    if role not in layout or (not needs_reply and row.get(layout[role]) is None):
        return {}
    return {role: row.text(layout[role])}


def _optional_text(row: Row, layout: ColumnRoles, role: str) -> str:
    value = row.get(layout.get(role))
    # NaN, which differs from itself, is how pandas writes a missing cell.
    return "" if is_blank(value) or value != value else row.text(layout[role])


def _is_empty_list(value: Any) -> bool:
    return is_blank(value) or value in ([], "[]", "null") or value != value


def _exchange(row: Row, layout: ColumnRoles, needs_reply: bool) -> Example:
    if not _is_empty_list(row.get(layout.get("tools"))):
        raise UserError(f"{row.where}: a plain prompt cannot have tools; write the row as `messages`")
    prompt = row.text(layout["prompt"])
    _check_input_is_in(prompt, row, layout.get("unread_input"))
    if extra := _optional_text(row, layout, "input"):
        prompt = f"{prompt}\n\n{extra}"
    example = {"prompt": prompt, **_reply(row, layout, "response", needs_reply)}
    optional = {role: _optional_text(row, layout, role) for role in ("system", "reasoning")}
    if not needs_reply or optional["reasoning"].strip() in example["response"]:
        del optional["reasoning"]
    return example | {
        role: each for role, each in (optional | {"history": _history(row, layout)}).items() if each
    }


def _check_input_is_in(prompt: str, row: Row, column: str | None) -> None:
    """A `prompt` is often built from the input already, so joining the two could repeat it."""
    value = row.get(column)
    if isinstance(value, str) and value.strip() not in prompt:
        hint = "rename `prompt` to `instruction` to join them, or name the columns in `fields` to omit it"
        raise UserError(f"{row.where}: the text in `{column}` is not part of `prompt`; {hint}")


def _prompt_and_reply_as_messages(row: Row, layout: ColumnRoles, needs_reply: bool) -> list[Message]:
    """TRL's layout, in which only the reply is trained. Empty if the row is not in it."""
    prompt, reply = row.value(layout["prompt"]), row.get(layout.get("response"))
    lacks_reply = not needs_reply and _is_empty_list(reply)
    if not holds_messages(prompt) or not (lacks_reply or holds_messages(reply)):
        return []
    turns = conversation(prompt, f"{row.where}: in `{layout['prompt']}`")
    context = conversation([{**turn, "weight": 0} for turn in turns], row.where)
    return (
        context if lacks_reply else context + conversation(reply, f"{row.where}: in `{layout['response']}`")
    )


def holds_messages(value: Any) -> bool:
    if isinstance(value, str):
        return _MESSAGES_AS_TEXT.match(value) is not None
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _chat(row: Row, layout: ColumnRoles, messages: list[Message], needs_reply: bool) -> Example:
    if needs_reply and not any(map(is_trained, messages)):
        raise UserError(f"{row.where}: no assistant turn here is trained; add a reply, or remove the row")
    if _history(row, layout):
        raise UserError(f"{row.where}: a conversation has no `history`; put those turns among its messages")
    if needs_reply and (reasoning := _optional_text(row, layout, "reasoning")):
        last = [each for each in messages if is_trained(each)][-1]
        if reasoning.strip() not in last["content"] and not any(map(last.get, REASONING_KEYS)):
            last["reasoning_content"] = reasoning
    example = {"messages": _with_system(messages, _optional_text(row, layout, "system"), row.where)}
    tools = row.get(layout.get("tools"))
    if not _is_empty_list(tools) and (schemas := tool_schemas(tools, row.where)):
        example["tools"] = schemas
    return example


def _with_system(messages: list[Message], system: str, where: str) -> list[Message]:
    if not system:
        return messages
    if messages[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *messages]
    if messages[0]["content"] != system:
        raise UserError(f"{where}: the system column and the system message differ; keep one")
    return messages
