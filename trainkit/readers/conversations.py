"""Normalizes data sets' messages and tools to the OpenAI format that chat templates take."""

from typing import Any

from trainkit.errors import UserError
from trainkit.readers.json import as_text, check_storable, describe_value, parse_json_cell

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function": "tool",
    "ipython": "tool",
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA = ("image", "audio", "video", "input_")
# The keys by which other trainers' data sets mark a turn, each with the value at which it is trained.
_TRAINS_IF = {
    **dict.fromkeys(("train", "training", "trainable", "label"), True),
    **dict.fromkeys(("loss", "loss_mask", "loss_weight", "loss_scale", "sample_weight"), True),
    "masked": False,
}
# `mask: true` means "train" in some data sets and "skip" in others. The other two mask a part of a turn.
_UNCLEAR_KEYS = ("mask", "train_detail", "training_detail")
_UNTRAINED_HINT = "use `weight: 0` to leave a whole turn untrained, or remove it"


def conversation(value: Any, where: str) -> list[Message]:
    """Returns normalized copies of a list of messages, or of its JSON. It need not hold a reply."""
    turns = parse_json_cell(value, where, "the list of messages")
    if not isinstance(turns, list | tuple) or not turns:
        found = "empty" if isinstance(turns, list | tuple) else describe_value(turns)
        hint = 'write a list such as [{"role": "user", "content": "..."}]'
        raise UserError(f"{where}: the conversation is {found}; {hint}")
    messages = [_message(turn, f"{where}: message {number}") for number, turn in enumerate(turns, start=1)]
    check_storable(messages, where)
    return messages


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def tool_schemas(value: Any, where: str) -> list[dict[str, Any]]:
    """Normalizes a list of tools, or its JSON."""
    tools = [_tool_schema(tool, where) for tool in _objects(value, where, "`tools`")]
    check_storable(tools, where)
    return tools


def _tool_schema(tool: dict[str, Any], where: str) -> dict[str, Any]:
    if "function" not in tool and "type" not in tool:
        # ShareGPT lists bare functions.
        tool = {"type": "function", "function": tool}
    function = tool.get("function")
    if isinstance(function, dict) and "parameters" in function:
        parameters = parse_json_cell(function["parameters"], where, "a tool's `parameters`")
        return {**tool, "function": {**function, "parameters": parameters}}
    return tool


def _message(turn: Any, where: str) -> Message:
    if not isinstance(turn, dict):
        raise UserError(f"{where} is {describe_value(turn)}; write an object with `role` and `content`")
    # Tables give every message every key, with null where it had none.
    rest = {key: value for key, value in turn.items() if value is not None}
    speaker = _speaker(_take(rest, "role", "from", where), where)
    role, content = _ROLES[speaker], _take(rest, "content", "value", where)
    calls = _take(rest, "tool_calls", "function_call", where)
    if speaker == "function_call" and not calls:
        calls, content = content, None
    if calls := [_tool_call(call, where) for call in _objects(calls or [], where, "a tool call")]:
        if role != "assistant":
            raise UserError(f"{where}: a {role} turn has tool calls; move them to an assistant turn")
        rest["tool_calls"] = calls
    trains = all(_training_flags(rest, role, where).values())
    rest.pop("weight", None)
    if not trains and role == "assistant":
        rest["weight"] = 0
    if content is None and not calls:
        raise UserError(f"{where} has no `content` or `value`; put text there, or remove the row")
    if not (role == "tool" and _is_object(content)):
        content = _content("" if content is None else content, role, trains, where)
    # Sorted, because file formats differ in the order that they keep.
    return {"role": role, "content": content, **{key: rest[key] for key in sorted(rest, key=str)}}


def _training_flags(turn: Message, role: str, where: str) -> dict[str, bool]:
    """For each key of a turn or a content part that says whether to train it, what the key says."""
    weight = turn.get("weight")
    if isinstance(weight, bool) or weight not in (None, 0, 1):
        raise UserError(f"{where} has the weight {weight!r}; use 0 to leave a turn untrained, or 1")
    flags = {} if weight is None else {"weight": weight == 1}
    for key in (*_TRAINS_IF, *_UNCLEAR_KEYS):
        value = turn.get(key)
        # A label that is not a boolean is an annotation, but 0 could be a class as well as "no".
        is_annotation = key == "label" and not isinstance(value, bool)
        if value is None or (is_annotation and str(value).lower() not in ("0", "0.0", "false")):
            continue
        if key in _UNCLEAR_KEYS or is_annotation or value not in (0, 1):
            raise UserError(f"{where}: trainkit cannot follow its `{key}`; {_UNTRAINED_HINT}")
        flags[key] = value == _TRAINS_IF[key]
        if flags[key] and role != "assistant":
            hint = "remove it, and for a loss on every turn set training.zero_out_prompt_loss: false"
            raise UserError(f"{where}: its `{key}` asks for a {role} turn to be trained; {hint}")
    return flags


def _content(content: Any, role: str, trains: bool, where: str) -> str:
    """A turn's text. A reply is trained entirely or not at all, so its parts must agree with it."""
    if not isinstance(content, list):
        return as_text(content, where, "its content")
    for number, part in enumerate(content, start=1):
        flags = _training_flags(part, role, f"{where}, part {number}") if isinstance(part, dict) else {}
        for key, flag in flags.items():
            if role == "assistant" and flag != trains:
                fault = f"its `{key}` differs from its turn's, and a part cannot be masked alone"
                raise UserError(f"{where}, part {number}: {fault}; {_UNTRAINED_HINT}")
    return "".join(_part_text(part, where) for part in content)


def _is_object(content: Any) -> bool:
    """Whether it is structured data, as opposed to text or a list of content parts."""
    if not isinstance(content, list):
        return isinstance(content, dict)
    kinds = (each.get("type") if isinstance(each, dict) else None for each in content)
    return not any(each in _TEXT_PARTS or str(each).startswith(_MEDIA) for each in kinds)


def _take(turn: Message, key: str, other_spelling: str, where: str) -> Any:
    value, other = turn.pop(key, None), turn.pop(other_spelling, None)
    if value and other and value != other:
        raise UserError(f"{where} has both `{key}` and `{other_spelling}`; keep one")
    return other if value is None or (other and not value) else value


def _speaker(name: Any, where: str) -> str:
    if isinstance(name, str) and name.strip().lower() in _ROLES:
        return name.strip().lower()
    found = "has no `role` or `from`" if name is None else f"has the unknown role {name!r}"
    raise UserError(f"{where} {found}; use system, user, assistant or tool")


def _part_text(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, dict) else describe_value(part)
    if not isinstance(part, dict) or kind not in _TEXT_PARTS:
        raise UserError(f"{where} has a part that is not text ({kind}); remove it, as only text is trained")
    return as_text(part.get("text"), where, "a part's `text`")


def _objects(value: Any, where: str, what: str) -> list[dict[str, Any]]:
    value = parse_json_cell(value, where, what)
    items = [parse_json_cell(item, where, what) for item in value] if isinstance(value, list) else [value]
    for item in items:
        if not isinstance(item, dict):
            raise UserError(f"{where}: {what} holds {describe_value(item)}; write a list of objects")
    return items


def _tool_call(call: dict[str, Any], where: str) -> dict[str, Any]:
    function = call.get("function") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"{where}: a tool call names no function; give it `name` and `arguments`")
    identity = {} if call.get("id") is None else {"id": call["id"]}
    called = {"name": function["name"], "arguments": _arguments(function, where)}
    return {**identity, "type": "function", "function": called}


def _arguments(function: dict[str, Any], where: str) -> dict[str, Any]:
    what = f"`arguments` in the call of `{function['name']}`"
    if function.get("arguments") in (None, ""):
        # Arguments under another key would be lost.
        if others := [key for key in function.keys() - {"name", "id", "type", "index"} if function[key]]:
            raise UserError(f"{where}: {what} is missing; rename `{min(others)}` to `arguments`")
        return {}
    arguments = parse_json_cell(function["arguments"], where, what)
    if not isinstance(arguments, dict):
        raise UserError(f"{where}: {what} is {describe_value(arguments)}; write an object")
    return arguments
