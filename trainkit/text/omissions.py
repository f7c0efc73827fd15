"""Refuses a conversation of which the chat template would silently leave a part out."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from trainkit.errors import UserError
from trainkit.text.templates import REASONING_KEYS, Message
from trainkit.text.turn_spans import RenderedConversation


def check_nothing_is_left_out(conversation: RenderedConversation, trained: Collection[int]) -> None:
    """Renders it again with a tag on every part, since a part's own text may be escaped or occur twice.

    It is enough that a part shows when one of the `trained` messages is asked for, or is the last.
    """
    tags = _Tags(conversation.marker)
    messages = [tags.on_message(message, number) for number, message in enumerate(conversation.messages, 1)]
    for index in trained:
        messages[index] = tags.on_reasoning(messages[index], index + 1)
    tools = conversation.tools and [tags.on_function(tool, "the tools") for tool in conversation.tools]
    render, lacking = partial(conversation.template.render, tools=tools), list(tags.parts)
    views = [(len(messages), False), *((index + more, not more) for index in trained for more in (1, 0))]
    for count, asks_for_reply in views:
        with suppress(UserError):
            text = render(messages[:count], asks_for_reply=asks_for_reply) if lacking else ""
            lacking = [tag for tag in lacking if tag not in text]
    untagged = [tags.parts[tag] for tag in lacking]
    if missing := dict.fromkeys([*untagged, *_ignored_values(conversation)]):
        raise UserError(
            f"the chat template leaves out {' and '.join(list(missing)[:3])}; use a template that writes "
            "all of this conversation, or remove that part from the data"
        )


def _ignored_values(conversation: RenderedConversation) -> Iterator[str]:
    """Content that is not text cannot carry a tag, so it is taken out to see if that changes anything."""
    for index, message in enumerate(conversation.messages):
        if isinstance(message.get("content"), str | None) or message["content"] == []:
            continue
        emptied = list(conversation.messages)
        emptied[index] = {**message, "content": ""}
        with suppress(UserError):
            if conversation.template.render(emptied, conversation.tools) == conversation.text:
                yield f"the content of message {index + 1}, which is not a string"


class _Tags:
    def __init__(self, marker: str) -> None:
        self._marker = marker
        self.parts: dict[str, str] = {}

    def on_message(self, message: Message, number: int) -> Message:
        tagged = dict(message)
        if content := message.get("content"):
            tagged["content"] = self._on_content(content, f"the text of message {number} ({message['role']})")
        if calls := message.get("tool_calls"):
            tagged["tool_calls"] = [
                self.on_function(call, f"the tool_calls of message {number}") for call in calls
            ]
        if call := message.get("function_call"):
            tagged["function_call"] = self.on_function(call, f"the function_call of message {number}")
        return tagged

    def on_reasoning(self, message: Message, number: int) -> Message:
        keys = [key for key in REASONING_KEYS if isinstance(message.get(key), str) and message[key].strip()]
        if not keys:
            return message
        tagged = self._on_text(message[keys[0]], f"the {keys[0]} of message {number}")
        return {**message, **dict.fromkeys(keys, tagged)}

    def on_function(self, entry: Any, part: str) -> Any:
        """`entry` is a tool or a call, with its name at the top or under `function`."""
        if isinstance(entry, Mapping) and isinstance(entry.get("function"), Mapping):
            return {**entry, "function": self.on_function(entry["function"], part)}
        if not isinstance(entry, Mapping) or not isinstance(entry.get("name"), str):
            raise UserError(f'each of {part} must be an object such as {{"function": {{"name": "f", ...}}}}')
        return {**entry, "name": self._on_text(entry["name"], part)}

    def _on_content(self, content: Any, part: str) -> Any:
        if isinstance(content, list):
            return [self._on_content(block, part) for block in content]
        if isinstance(content, Mapping) and content.get("text"):
            return {**content, "text": self._on_content(content["text"], part)}
        return self._on_text(content, part) if isinstance(content, str) and content.strip() else content

    def _on_text(self, text: str, part: str) -> str:
        # At the end, it outlasts the reasoning that templates rightly drop from earlier replies.
        tag = f"{self._marker}{len(self.parts)}x"
        self.parts[tag] = part
        return text + tag
