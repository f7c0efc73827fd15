"""Finds the tool calls in a reply, in the forms that the common chat templates teach.

Qwen, Hermes, SmolLM3, Granite 4: <tool_call>{"name": ..., "arguments": ...}</tool_call>
Qwen3-Coder, Nemotron: <tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>
Mistral: [TOOL_CALLS][{"name": ...}], or [TOOL_CALLS]NAME[ARGS]{...}
Granite 3, Phi-4-mini: <|tool_call|>[{"name": ...}]
Llama 3: {"name": ..., "parameters": ...} as the whole reply, perhaps after <|python_tag|>
"""

import json
import re
import secrets
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainkit.generation.text_stream import longest_overlap

_OPENERS = ("<tool_call>", "[TOOL_CALLS]", "<|tool_call|>", "<|python_tag|>")
_OPENER = re.compile("|".join(map(re.escape, _OPENERS)))
_BETWEEN_CALLS = re.compile(rf"(?:\s|;|</tool_call>|<\|/tool_call\|>|{_OPENER.pattern})*")
_NAMED = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
_FUNCTION = re.compile(r"<function=([^>]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
# Mistral's templates take no other ids back.
_ID_CHARACTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9


def _not_json(constant: str) -> None:
    raise ValueError(constant)


_JSON = json.JSONDecoder(parse_constant=_not_json)


class ToolCallParser:
    """Passes a reply's text on until a call may have begun. What proves to be no call stays text."""

    def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
        self._schemas = {each["function"]["name"]: each["function"].get("parameters") for each in tools}
        self._held, self._has_sent, self._is_in_call = "", False, False

    def add(self, piece: str) -> str:
        self._held += piece
        if self._is_in_call:
            return ""
        if not self._has_sent and self._held.lstrip().startswith("{"):
            self._is_in_call = True
            return ""
        opener = _OPENER.search(self._held)
        self._is_in_call = opener is not None
        end = opener.start() if opener else len(self._held) - longest_overlap(self._held, _OPENERS)
        # Templates put a line break before a call, which is no part of the text.
        text = self._held[:end].rstrip()
        self._held, self._has_sent = self._held[len(text) :], self._has_sent or bool(text)
        return text

    def finish(self) -> tuple[str, list[dict[str, Any]]]:
        """The rest of the text, and the calls as OpenAI gives them."""
        calls, end = [], 0
        try:
            for name, arguments, end in self._calls() if self._is_in_call else ():  # noqa: B007
                if name not in self._schemas or not isinstance(arguments, dict):
                    return self._held, []
                function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
                identity = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))
                calls.append({"id": identity, "type": "function", "function": function})
        except (ValueError, LookupError, TypeError, RecursionError):
            return self._held, []
        return (self._held[self._after_markers(end) :], calls) if calls else (self._held, [])

    def _after_markers(self, at: int) -> int:
        between = _BETWEEN_CALLS.match(self._held, at)
        return between.end() if between else at

    def _calls(self) -> Iterator[tuple[str, Any, int]]:
        """Each one's name and arguments, and where it ends."""
        text, at = self._held, 0
        while (start := self._after_markers(at)) < len(text):
            if function := _FUNCTION.match(text, start):
                name, pairs, at = function[1], _PARAMETER.findall(function[2]), function.end()
                yield name, {key: self._typed(name, key, value) for key, value in pairs}, at
            elif named := _NAMED.match(text, start):
                arguments, at = _JSON.raw_decode(text, named.end())
                yield named[1], arguments, at
            elif text[start] in "{[" or _OPENER.search(text, at, start):
                value, at = _JSON.raw_decode(text, start)
                for call in value if isinstance(value, list) else [value]:
                    name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
                    yield name, _JSON.decode(arguments) if isinstance(arguments, str) else arguments, at
            else:
                return

    def _typed(self, function: str, key: str, text: str) -> Any:
        """This form writes a string bare, so only the schema tells `5` from `"5"`."""
        try:
            kind = self._schemas[function]["properties"][key]["type"]
            return (
                text if "string" in kind else _JSON.decode({"True": "true", "False": "false"}.get(text, text))
            )
        except (LookupError, TypeError, ValueError):
            return text
