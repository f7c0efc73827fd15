"""Reads the tables of post-training, in TRL's layouts: preference pairs, labelled replies, and prompts.

Each example is a supervised one, with more keys: `rejected`, which is another, and a JSON object `extra`.
"""

import json
import os
import re
from typing import Any

from trainkit.errors import UserError
from trainkit.readers.columns import (
    ColumnRoles,
    Row,
    chat_columns,
    check_fields,
    check_unread_columns,
    detect_roles,
    input_column,
    unread_columns,
)
from trainkit.readers.conversations import Message, conversation
from trainkit.readers.examples import Example, ToExample, example_of, holds_messages, is_blank, read_score
from trainkit.readers.json import as_text, check_storable
from trainkit.records import Reading

_QUESTIONS = ("question", "problem", "query", "input")
_TURNS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", *_TURNS, *_QUESTIONS, "src")
_REFERENCES = ("response", "completion", "output", "tgt", "answer", "solution", "ground_truth", "reference")
_LABELS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_REPLY = "the reply"


def to_example_for(reading: Reading) -> ToExample | None:
    """None for the readings that take the tables of supervised training."""
    converters: dict[str, ToExample] = {
        "preferences": _pair,
        "rankings": _ranked_pair,
        "labels": _labelled,
        "prompts": _prompt,
    }
    return converters.get(reading)


def _roles(row: Row, fields: ColumnRoles, *replies: str) -> ColumnRoles:
    """The roles that `fields` names, over those found by name. With `fields`, no other text is read."""
    fields = {"prompt" if role == "messages" else role: name for role, name in fields.items()}
    known = {"prompt", "src", "system", "tools", "history", "score", *replies}
    if unknown := fields.keys() - known:
        raise UserError(f"{row.where}: this objective does not read the `{min(unknown)}` in `fields`")
    found = {role: role for role in replies if role in ("chosen", "rejected", "label") or row.has(role)}
    if "prompt" not in fields and "src" not in fields and (name := next(filter(row.has, _PROMPTS), None)):
        found["src" if name == "src" else "prompt"] = name
    if not fields:
        found |= chat_columns(row)
        found["input" if found.get("prompt") == "instruction" else "unread_input"] = input_column(row)
        del found["reasoning"]  # It would be one reply's.
        check_unread_columns(row, unread_columns(row, found))
    return {**found, **fields}


def _pair(row: Row, fields: ColumnRoles, *others: str) -> Example:
    roles = _roles(row, fields, "chosen", "rejected", *others)
    # ShareGPT's layout has one message for a reply, and no list.
    replies = (row.value(roles[each]) for each in ("chosen", "rejected"))
    chosen, rejected = ([each] if isinstance(each, dict) else each for each in replies)
    prompt = row.get(column := roles.get("prompt") or roles.get("src"))
    if holds_messages(chosen) != holds_messages(rejected):
        raise UserError(
            f"{row.where}: one reply is a list of messages and the other is not; write both alike"
        )
    if holds_messages(chosen):
        first, second = (conversation(each, row.where) for each in (chosen, rejected))
        if first[0]["role"] != "assistant" or prompt is None:
            prompt, chosen, rejected = _split_conversations(row, prompt, first, second)
            roles = {role: name for role, name in roles.items() if role != "src"} | {"prompt": "prompt"}
    elif prompt is None:
        if column:
            raise UserError(f"{row.where}: its `{column}` is empty")
        # Two replies may begin alike by chance, and their question be in another column.
        texts = [each for each in unread_columns(row, roles) if isinstance(row.cells[each], str | list)]
        if texts and not fields:
            hint = "name it in `fields`, or name only `chosen` and `rejected` there if they begin with it"
            raise UserError(f"{row.where}: the prompt may be in `{texts[0]}` or another column; {hint}")
        prompt, chosen, rejected = _split_texts(row, row.text(roles["chosen"]), row.text(roles["rejected"]))
        roles = {**roles, "src": "src"}
    better, worse = (_answered(row, roles, prompt, each) for each in (chosen, rejected))
    margin = row.get(roles.get("margin"))
    extra = {} if is_blank(margin) else {"margin": read_score(margin, row.where)}
    return better | {"rejected": worse, "extra": extra}


def _ranked_pair(row: Row, fields: ColumnRoles) -> Example:
    return _pair(row, fields, "margin")


def _split_conversations(
    row: Row, prompt: Any, first: list[Message], second: list[Message]
) -> tuple[list[Message], list[Message], list[Message]]:
    """Two whole conversations, as their common turns and the rest of each."""
    shortest = min(len(first), len(second)) - 1
    count = next((at for at in range(shortest) if first[at] != second[at]), shortest)
    if not count or {first[count]["role"], second[count]["role"]} != {"assistant"}:
        raise UserError(f"{row.where}: the two conversations must begin alike, and first differ in a reply")
    asked = [each["content"] for each in first[:count]]
    turns = (
        conversation(prompt, row.where) if holds_messages(prompt) else [{"role": "user", "content": prompt}]
    )
    stated = [each["content"] for each in turns if each["role"] != "assistant"]
    if prompt is not None and not all(
        any(str(each).strip() in str(turn) for turn in asked) for each in stated
    ):
        raise UserError(
            f"{row.where}: its prompt is not among the turns of its conversations; keep one of them"
        )
    return first[:count], first[count:], second[count:]


def _split_texts(row: Row, first: str, second: str) -> tuple[str, str, str]:
    """Two whole texts, as their common words and the rest of each."""
    common = re.sub(r"\s+\S*\Z|\A\S*\Z", "", os.path.commonprefix([first, second]))  # noqa: RUF071
    if not common:
        hint = "name its column, as in `fields: {prompt: COLUMN}`"
        raise UserError(f"{row.where}: there is no prompt among {row.listing()}; {hint}")
    return common, first[len(common) :], second[len(common) :]


def _answered(row: Row, roles: ColumnRoles, prompt: Any, reply: Any) -> Example:
    """The supervised example of that prompt and reply, with the row's system prompt and the like."""
    _check_asks(row, prompt)
    if holds_messages(prompt) != holds_messages(reply):
        prompt, reply = _as_turns(row, prompt, "user"), _as_turns(row, reply, "assistant")
    is_plain = "src" in roles and not holds_messages(prompt)
    asked = roles.get("src") or roles["prompt"]
    layout = {"src": asked, "tgt": _REPLY} if is_plain else {**roles, "prompt": asked, "response": _REPLY}
    if not is_plain:
        layout.pop("src", None)
    return example_of(Row(row.cells | {asked: prompt, _REPLY: reply}, row.where), layout, needs_reply=True)


def _check_asks(row: Row, prompt: Any) -> None:
    if holds_messages(prompt) and conversation(prompt, row.where)[-1]["role"] == "assistant":
        fault = "its prompt ends with an assistant's turn, which trainkit cannot continue"
        raise UserError(f"{row.where}: {fault}; take that turn out")


def _as_turns(row: Row, value: Any, role: str) -> Any:
    return (
        value if holds_messages(value) else [{"role": role, "content": as_text(value, row.where, "a text")}]
    )


def _labelled(row: Row, fields: ColumnRoles) -> Example:
    if "chosen" in fields or (row.has("chosen") and "response" not in fields):
        return _pair(row, fields)
    reply = fields.get("response") or next(filter(row.has, _REFERENCES[:4]), "completion")
    roles = _roles(row, fields, "response", "label")
    prompt = row.value(roles.get("src") or roles.get("prompt", "prompt"))
    label = _LABELS.get(str(row.value(roles["label"])).strip().lower())
    if label is None:
        raise UserError(f"{row.where}: its `{roles['label']}` must be true or false, or 1 or 0")
    if holds_messages(prompt) and not row.has(reply):  # A whole conversation.
        turns = conversation(prompt, row.where)
        prompt, answer = turns[:-1], turns[-1:]
    else:
        answer = row.value(reply)
    return _answered(row, roles, prompt, [answer] if isinstance(answer, dict) else answer) | {
        "extra": {"label": label}
    }


def _prompt(row: Row, fields: ColumnRoles) -> Example:
    """Its `extra` has the `reference`, if the row has a reply or an answer, and all `columns`."""
    layout = dict(fields)
    if fields.keys() - {"score"}:
        check_fields(fields, row.where, needs_reply=False)
    else:
        name = next(filter(row.has, _PROMPTS), None)
        layout = dict(detect_roles(row, needs_reply=False)) if name not in _QUESTIONS else {}
        layout = layout or {"prompt": str(name), "unread_input": input_column(row), **chat_columns(row)}
        # A `label` may be what a reward compares with.
        check_unread_columns(row, unread_columns(row, layout | {"label": "label"}))
    _check_asks(row, row.get(layout.get("prompt")))
    if "text" in layout:
        raise UserError(f"{row.where}: there is no prompt among {row.listing()}; name it in `fields`")
    named = fields.get("response") or fields.get("tgt")
    reference = row.value(named) if named else row.get(next(filter(row.has, _REFERENCES), None))
    asked = {role: name for role, name in layout.items() if role not in ("response", "tgt")}
    example = example_of(row, asked, needs_reply=False)
    if holds_messages(reference):
        reference = conversation(reference, row.where)[-1]["content"]
    if reference is None and "messages" in example and example["messages"][-1]["role"] == "assistant":
        reference = example["messages"][-1]["content"]
    is_text = isinstance(reference, str | int | float) and not isinstance(reference, bool)
    # Parquet has dates and decimals.
    columns = json.loads(json.dumps(row.cells, default=str))
    check_storable(columns, row.where)
    extra = {
        "columns": columns,
        "reference": as_text(reference, row.where, "the answer") if is_text else None,
    }
    return example | {"extra": extra}
