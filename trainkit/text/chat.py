"""Turns conversations into ids by a tokenizer's chat template, and marks what the assistant writes."""

import datetime
import json
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from trainkit.errors import UserError
from trainkit.text.omissions import check_nothing_is_left_out
from trainkit.text.published import HFTokenizer
from trainkit.text.replies import Replies, Reply
from trainkit.text.templates import ChatTemplate, Message, Tools
from trainkit.text.turn_layout import SAMPLE_TOOLS, plain_reply
from trainkit.text.turn_spans import RenderedConversation

Marked = tuple[list[int], list[bool]]
"""Ids, and for each whether it belongs to a reply that is trained, or is that reply's end token."""

_SAMPLE: list[Message] = [{"role": "user", "content": "q"}, plain_reply("r")] * 2


class ChatFormat:
    """`today` is the date that templates see, so that a conversation gives the same ids on any day."""

    def __init__(self, tokenizer: HFTokenizer, today: datetime.date) -> None:
        if tokenizer.chat_template is None:
            raise UserError("the tokenizer has no chat template; give one, or use an instruction-tuned model")
        self.tokenizer, self.today = tokenizer, today
        texts = [tokenizer.chat_template, tokenizer.chat_templates.get("tool_use", tokenizer.chat_template)]
        self.uses_date = any("strftime_now" in text for text in texts)
        compiled = {text: ChatTemplate(text, tokenizer.named_tokens, today) for text in set(texts)}
        self._without_tools = Replies(compiled[texts[0]], tokenizer, None)
        self._with_tools = Replies(compiled[texts[1]], tokenizer, SAMPLE_TOOLS)

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatFormat, (self.tokenizer, self.today)

    def encode(self, messages: Sequence[Message], tools: Tools = None) -> list[Marked]:
        """One sequence, and one more for each reply that the template rewrites once it is history."""
        replies, whole = self._replies(tools), self._rendered(messages, tools)
        turns = _trained_turns(messages)
        found = [replies.last(whole.messages[: index + 1], tools) for index in turns]
        check_nothing_is_left_out(whole, turns)
        sequences: dict[str, list[Reply]] = {whole.text: []}
        for reply in reversed(found):
            text = next((each for each in sequences if each.startswith(reply.text)), reply.text)
            sequences.setdefault(text, []).append(reply)
        return [self._marked(text, own) for text, own in reversed(sequences.items()) if own or not found]

    def whole(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        """The ids of the conversation as the template renders it."""
        conversation = self._rendered(messages, tools)
        check_nothing_is_left_out(conversation, [])
        return self.tokenizer.encode(conversation.text)

    def prompt(self, messages: Sequence[Message], tools: Tools = None) -> list[int]:
        """The ids after which the model writes the next reply."""
        template = self._replies(tools).template
        text = template.render(_as_accepted(template, messages, tools), tools, asks_for_reply=True)
        return self.tokenizer.encode(text)

    @cached_property
    def end_ids(self) -> list[int]:
        """The tokens that end an assistant's turn. Empty if the template has none, which `encode` refuses."""
        return list(dict.fromkeys([*self._without_tools.end_ids, *self._with_tools.end_ids]))

    @cached_property
    def marker_ids(self) -> list[int]:
        """The tokens that the template writes around turns, of those that are matched whole in text."""
        return sorted(self.tokenizer.added_ids & {each for ids, _ in self._sample for each in ids})

    @property
    def rewrites_history(self) -> bool:
        return len(self._sample) > 1

    @cached_property
    def _sample(self) -> list[Marked]:
        with suppress(UserError):
            return self.encode(_SAMPLE)
        return []

    def _replies(self, tools: Tools) -> Replies:
        return self._without_tools if tools is None else self._with_tools

    def _rendered(self, messages: Sequence[Message], tools: Tools) -> RenderedConversation:
        template = self._replies(tools).template
        return RenderedConversation(template, _as_accepted(template, messages, tools), tools)

    def _marked(self, text: str, replies: list[Reply]) -> Marked:
        ids, offsets = self.tokenizer.encode_with_offsets(text)
        mask = [False] * len(ids)
        for reply in replies:
            places = self._places(reply, ids, offsets)
            mask[places.start : places.stop] = [True] * len(places)
        return ids, mask

    def _places(self, reply: Reply, ids: list[int], offsets: list[tuple[int, int]]) -> range:
        """The tokens with a character in it: a reply's first word often holds the space before it."""
        first = bisect_right(offsets, reply.start, key=lambda offset: offset[1])
        stop = bisect_left(offsets, len(reply.text), key=lambda offset: offset[0])
        if first < stop and ids[first] in self.tokenizer.added_ids:
            start, end = offsets[first]
            # A header's token that strips the spaces after it is still the header's.
            first += start < reply.start and not reply.text[reply.start : end].strip()
        return range(first, stop)


def _as_accepted(template: ChatTemplate, messages: Sequence[Message], tools: Tools) -> list[Message]:
    """Without weights. A tool's result that is an object becomes its JSON, if the template needs text."""
    if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
        raise UserError('a conversation must be a list of one or more messages, each with a "role"')
    plain = [{key: value for key, value in message.items() if key != "weight"} for message in messages]
    objects = [
        each for each in plain if each["role"] == "tool" and isinstance(each.get("content"), dict | list)
    ]
    if objects:
        with suppress(UserError):
            check_nothing_is_left_out(RenderedConversation(template, plain, tools), range(len(plain)))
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
