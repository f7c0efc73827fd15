"""Encodes a conversation with its assistant mask, and checks that the chat template leaves nothing out."""

import datetime
import json
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from trainkit.errors import UserError
from trainkit.readers.conversations import REASONING_KEYS
from trainkit.tokenization.chat.replies import (
    SAMPLE_TOOLS,
    RenderedConversation,
    Reply,
    ReplyFinder,
    plain_reply,
)
from trainkit.tokenization.chat.templates import ChatTemplate, Message, Tools
from trainkit.tokenization.hf import HFTokenizer

MaskedIds = tuple[list[int], list[bool]]
"""Token ids, and the assistant mask: true on trained replies and their end tokens."""

_SAMPLE: list[Message] = [{"role": "user", "content": "q"}, plain_reply("r")] * 2


class ChatFormat:
    """Encodes conversations with a tokenizer's chat template.

    `today` is the date that templates see, so that a conversation gives the same ids on any day.
    """

    def __init__(self, tokenizer: HFTokenizer, today: datetime.date) -> None:
        if tokenizer.chat_template is None:
            raise UserError("the tokenizer has no chat template; give one, or use an instruction-tuned model")
        self.tokenizer, self.today = tokenizer, today
        texts = [tokenizer.chat_template, tokenizer.chat_templates.get("tool_use", tokenizer.chat_template)]
        self.uses_date = any("strftime_now" in text for text in texts)
        compiled = {text: ChatTemplate(text, tokenizer.named_tokens, today) for text in set(texts)}
        self._without_tools = ReplyFinder(compiled[texts[0]], tokenizer, None)
        self._with_tools = ReplyFinder(compiled[texts[1]], tokenizer, SAMPLE_TOOLS)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatFormat, (self.tokenizer, self.today)

    def encode(self, messages: Sequence[Message], tools: Tools = None) -> list[MaskedIds]:
        """One sequence, and one more for each reply that has other ids once it is history."""
        finder, full = self._finder(tools), self._rendered(messages, tools)
        turns = _trained_turns(messages)
        found = [finder.last(full.messages[: index + 1], tools) for index in turns]
        _check_nothing_is_left_out(full, turns)
        sequences: dict[str, list[Reply]] = {full.text: []}
        for reply in reversed(found):
            text = next((each for each in sequences if each.startswith(reply.text)), reply.text)
            sequences.setdefault(text, []).append(reply)
        needed = ((text, group) for text, group in reversed(sequences.items()) if group or not found)
        return [sequence for text, group in needed for sequence in self._masked(text, group)]

    def encode_unmasked(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        """The ids of the conversation as the template renders it."""
        conversation = self._rendered(messages, tools)
        _check_nothing_is_left_out(conversation, [])
        return self.tokenizer.encode(conversation.text)

    def prompt(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        """The ids after which the model writes the next reply."""
        template = self._finder(tools).template
        render = partial(template.render, tools=tools, asks_for_reply=True)
        text = render(accepted := _as_accepted(template, messages, tools))
        if any(each.get("tool_calls") for each in messages):
            bare = [{key: each[key] for key in each if key != "tool_calls"} for each in accepted]
            is_same = False
            with suppress(UserError):  # It may refuse a tool's result that follows no call.
                is_same = render(bare) == text
            if is_same:
                raise UserError(
                    "the chat template leaves out tool calls; remove them, or use another template"
                )
        return self.tokenizer.encode(text)

    def check_not_rendered(self, messages: Sequence[Message]) -> None:
        """Refuses a user's turn that is itself a conversation in this template."""
        text = next((each.get("content") for each in messages if each["role"] == "user"), None)
        openers, markers = self._marker_texts
        if isinstance(text, str) and text.lstrip().startswith(openers) and sum(map(text.count, markers)) > 1:
            hint = "give its turns as messages, or set `chat_template: none`"
            raise UserError(
                f"this prompt is in the chat template already, as it begins {text[:30]!r}; {hint}"
            )

    @cached_property
    def _marker_texts(self) -> tuple[tuple[str, ...], set[str]]:
        """The markers with which a conversation can begin, and all of them."""
        ids = [each for ids, _ in self._sample[:1] for each in ids if each in self.tokenizer.added_ids]
        texts = [str(self.tokenizer.tokens[each]) for each in ids]
        return tuple(texts[:2]), set(texts)

    @cached_property
    def end_ids(self) -> list[int]:
        """The tokens that end an assistant's turn. Empty if the template has none, which `encode` refuses."""
        return list(dict.fromkeys([*self._without_tools.end_ids, *self._with_tools.end_ids]))

    @cached_property
    def marker_ids(self) -> list[int]:
        """The added tokens that the template writes around turns."""
        return sorted(self.tokenizer.added_ids & {each for ids, _ in self._sample for each in ids})

    @property
    def rewrites_history(self) -> bool:
        return len(self._sample) > 1

    @cached_property
    def _sample(self) -> list[MaskedIds]:
        with suppress(UserError):
            return self.encode(_SAMPLE)
        return []

    def _finder(self, tools: Tools) -> ReplyFinder:
        return self._without_tools if tools is None else self._with_tools

    def _rendered(self, messages: Sequence[Message], tools: Tools) -> RenderedConversation:
        template = self._finder(tools).template
        return RenderedConversation(template, _as_accepted(template, messages, tools), tools)

    def _masked(self, text: str, replies: list[Reply]) -> Iterator[MaskedIds]:
        """The ids of `text`, masked to `replies`. One that changes its prompt's ids gets its own sequence."""
        ids, offsets = self.tokenizer.encode_with_offsets(text)
        mask = [False] * len(ids)
        for reply in reversed(replies):
            positions, prompt = self._positions(reply, ids, offsets), text[: reply.start]
            if self._encodes_as(prompt, ids[: positions.start], offsets):
                mask[positions.start : positions.stop] = [True] * len(positions)
            else:
                head = self.tokenizer.encode(prompt)
                tail = self.tokenizer.encode_continuation(reply.text[reply.start :])
                yield head + tail, [False] * len(head) + [True] * len(tail)
        if any(mask) or not replies:
            yield ids, mask

    def _encodes_as(self, prompt: str, ids: list[int], offsets: list[tuple[int, int]]) -> bool:
        """Tries only the text from the last added token on first, to stay linear in a long conversation."""
        last = next((i for i in reversed(range(len(ids))) if ids[i] in self.tokenizer.added_ids), 0)
        if last and self.tokenizer.encode(prompt[offsets[last][0] :]) == ids[last:]:
            return True
        return self.tokenizer.encode(prompt) == ids

    def _positions(self, reply: Reply, ids: list[int], offsets: list[tuple[int, int]]) -> range:
        """The positions of the tokens that hold a character of the reply."""
        first = bisect_right(offsets, reply.start, key=lambda offset: offset[1])
        stop = bisect_left(offsets, len(reply.text), key=lambda offset: offset[0])
        if first < stop and ids[first] in self.tokenizer.added_ids:
            start, end = offsets[first]
            # A header's token that strips the spaces after it is still the header's.
            first += start < reply.start and not reply.text[reply.start : end].strip()
        return range(first, stop)


def _as_accepted(template: ChatTemplate, messages: Sequence[Message], tools: Tools) -> list[Message]:
    """The messages without weights. A tool's structured result becomes JSON if the template needs text."""
    if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
        raise UserError('a conversation must be a list of one or more messages, each with a "role"')
    plain = [{key: value for key, value in message.items() if key != "weight"} for message in messages]
    objects = [
        each for each in plain if each["role"] == "tool" and isinstance(each.get("content"), dict | list)
    ]
    if objects:
        with suppress(UserError):
            _check_nothing_is_left_out(RenderedConversation(template, plain, tools), range(len(plain)))
            return list(plain)
    for message in objects:
        message["content"] = json.dumps(message["content"], ensure_ascii=False)
    return list(plain)


def _trained_turns(messages: Sequence[Message]) -> list[int]:
    weights = {
        i: message.get("weight") for i, message in enumerate(messages) if message["role"] == "assistant"
    }
    for index, weight in weights.items():
        if weight not in (None, 0, 1):
            raise UserError(
                f'message {index + 1} has the "weight" {weight!r}; use 1 to train on it, or 0 not to'
            )
    return [index for index, weight in weights.items() if weight != 0]


def _check_nothing_is_left_out(conversation: RenderedConversation, trained: Collection[int]) -> None:
    """Refuses a conversation of which the template would silently drop a part.

    It is rendered again with a tag on every part, as a part's text may be escaped or occur twice. It is
    enough that a part shows when one of the `trained` messages is asked for, or is the last.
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
    """Appends a unique tag to each part of a conversation. `parts` describes them by tag."""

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
