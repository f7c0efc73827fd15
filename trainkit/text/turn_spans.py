"""Finds the characters of the reply that ends a rendered conversation.

The whole conversation is rendered again with a marker in place of that turn. The two texts must agree up to
the turn's header and from its end token on, and what lies between is the turn. So nothing is searched for in
what people wrote, and a template is free to render a conversation's beginning otherwise when it stands alone.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from trainkit.errors import UserError
from trainkit.text.templates import ChatTemplate, Message, Tools
from trainkit.text.turn_layout import Frame, TurnMarkers, calling_reply, common_start, plain_reply


@dataclass(frozen=True)
class Span:
    start: int
    end: int


class RenderedConversation:
    def __init__(self, template: ChatTemplate, messages: Sequence[Message], tools: Tools) -> None:
        self.template, self.messages, self.tools = template, messages, tools
        self.text = template.render(messages, tools)
        self.marker = "Qx7marker"
        while self.marker in self.text:
            self.marker += "z"

    def last_span(self, layout: TurnMarkers) -> Span | None:
        """Where the last message is, with its end token; None if that is not certain."""
        # A call stands in for a call, since some templates count only the other turns when roles alternate.
        is_call = layout.calling is not None and self.messages[-1].get("tool_calls")
        span = self._span(calling_reply, layout.calling) if is_call and layout.calling else None
        return span or self._span(plain_reply, layout.plain)

    def _span(self, stand_in: Callable[[str], Message], frame: Frame) -> Span | None:
        try:
            probe = self.template.render([*self.messages[:-1], stand_in(self.marker)], self.tools)
            before, after = probe.split(self.marker)
        except (UserError, ValueError):
            return None
        start, end = self._start(before, frame), len(self.text) - len(after) + len(frame.closing)
        if (
            start is None
            or not after.startswith(frame.closing)
            or not self.text.endswith(after[len(frame.closing) :])
        ):
            return None
        return Span(start, end) if self.text[start:end].endswith(frame.end_token) else None

    def _start(self, before: str, frame: Frame) -> int | None:
        for opening in frame.openings:
            if before.endswith(opening.header + opening.generated):
                start = self._agreed_length(before.removesuffix(opening.generated))
                if start is not None and self.text.startswith(opening.rest_of_prompt, start):
                    return start + len(opening.rest_of_prompt)
                return start
        # After a tool's result, a template may write another header than after a question.
        with suppress(UserError):
            prompt = self.template.render(self.messages[:-1], self.tools, asks_for_reply=True)
            if any(before == prompt + opening.generated for opening in frame.openings):
                return self._agreed_length(prompt)
        return None

    def _agreed_length(self, head: str) -> int | None:
        """Where `head` ends in the text. Its last spaces may be missing, trimmed with an empty reply."""
        words = head.rstrip()
        if not self.text.startswith(words):
            return None
        return len(words) + len(common_start(head[len(words) :], self.text[len(words) : len(head)]))
