"""What a model has before it when it writes a reply, and what it then has to write.

Templates may render a reply otherwise once it is history: without its reasoning, say, or with another end
token. So each is taken from the conversation as far as that reply.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from trainkit.errors import UserError
from trainkit.text.published import HFTokenizer
from trainkit.text.templates import REASONING_KEYS, ChatTemplate, Message, Tools
from trainkit.text.turn_layout import (
    TurnMarkers,
    added_tokens_in,
    call_result,
    calling_reply,
    learn_turn_markers,
    plain_reply,
)
from trainkit.text.turn_spans import RenderedConversation

THINK, END_THINK = "<think>", "</think>"
_NEXT = "Qx7next"


@dataclass(frozen=True)
class Reply:
    """`text` runs from the conversation's start through the end token. The model writes it from `start`."""

    text: str
    start: int


class Replies:
    """Those of conversations under one template. `sample_tools` stand for theirs, if they have any."""

    def __init__(self, template: ChatTemplate, tokenizer: HFTokenizer, sample_tools: Tools) -> None:
        self.template, self._tokenizer, self._sample_tools = template, tokenizer, sample_tools

    @cached_property
    def end_ids(self) -> list[int]:
        """The tokens that end a reply. Empty if the template has none."""
        ids = [] if isinstance(self._layout, UserError) else self._layout.end_ids
        for reply in (plain_reply("r"), calling_reply("f")):
            with suppress(UserError):
                found = self.last([{"role": "user", "content": "q"}, reply], self._sample_tools)
                ids = [*ids, self._tokenizer.encode(found.text)[-1]]
        return list(dict.fromkeys(ids))

    def last(self, messages: Sequence[Message], tools: Tools) -> Reply:
        conversation, prompt = RenderedConversation(self.template, messages, tools), None
        with suppress(UserError):  # Not every template renders a conversation's first turns alone.
            prompt = (
                self.template.render(messages[:-1], tools, asks_for_reply=True) if messages[:-1] else None
            )
        reply = self._in_known_frame(conversation, prompt) or self._after_prompt(conversation, prompt)
        if reply is None and isinstance(self._layout, UserError):
            raise UserError(str(self._layout))
        if reply is None:
            raise UserError(
                f"cannot tell for certain where the chat template puts message {len(messages)} (assistant); "
                "use a template that writes each reply once, after its generation prompt, and ends it "
                "with {{ eos_token }}"
            )
        return _after_whole_prompt(_with_thought(reply, messages, prompt), messages[-1], prompt)

    @cached_property
    def _layout(self) -> TurnMarkers | UserError:
        try:
            return learn_turn_markers(self.template, self._tokenizer, self._sample_tools)
        except UserError as error:
            return error

    def _in_known_frame(self, conversation: RenderedConversation, prompt: str | None) -> Reply | None:
        if isinstance(self._layout, UserError):
            return None
        span = conversation.last_span(self._layout)
        if span is None:
            return None
        head, written = conversation.text[: span.start], conversation.text[span.start : span.end]
        # With a reply after it, a template may render the last question otherwise than the model saw it.
        if prompt and not (prompt.startswith(head.rstrip()) or head.startswith(prompt)):
            header = head[len(head.rstrip()) - 1 :]
            head = prompt if prompt.endswith(header) else head
        return Reply(head + written, len(head))

    def _after_prompt(self, conversation: RenderedConversation, prompt: str | None) -> Reply | None:
        """For a template whose turns have no fixed frame: all that follows its generation prompt."""
        *history, reply = conversation.messages
        text, tools, marker = conversation.text, conversation.tools, conversation.marker
        if not prompt or prompt == self.template.render(history, tools):
            return None
        head = prompt if text.startswith(prompt) else prompt.rstrip().removesuffix(THINK)
        if not text.startswith(head):
            return None
        closing = self.template.render([*history, plain_reply(marker)], tools).rpartition(marker)[2]
        if added_tokens_in(self._tokenizer, closing):
            ends = added_tokens_in(self._tokenizer, text[len(head) :])
            return Reply(text[: len(head) + ends[-1][1]], len(head)) if ends else None
        # Nothing closes a turn, so the model stops by opening the next one.
        following = call_result(_NEXT) if reply.get("tool_calls") else {"role": "user", "content": _NEXT}
        stand_in = calling_reply(marker) if reply.get("tool_calls") else plain_reply(marker)
        alone, followed = (
            self.template.render([*history, stand_in, *more], tools).rpartition(marker)[2]
            for more in ([], [following])
        )
        opening = followed.removeprefix(alone).partition(_NEXT)[0]
        ends = added_tokens_in(self._tokenizer, opening) if followed.startswith(alone) else []
        return Reply(text + opening[: ends[0][1]], len(head)) if ends else None


def _after_whole_prompt(reply: Reply, message: Message, prompt: str | None) -> Reply:
    """A generation prompt may open or close a thought, which the template omits from a reply without one."""
    head, written = reply.text[: reply.start], reply.text[reply.start :]
    thinks = END_THINK in str(message.get("content")) or any(map(message.get, REASONING_KEYS))
    if not prompt or thinks or not prompt.startswith(head) or not prompt[len(head) :].strip():
        return reply
    _, closed, answer = written.rpartition(END_THINK)
    if prompt.rstrip().endswith(THINK):
        answer = END_THINK + (answer if closed else f"\n\n{answer.lstrip()}")
    return Reply(prompt + answer, len(prompt))


def _with_thought(reply: Reply, messages: Sequence[Message], prompt: str | None) -> Reply:
    """Some templates cut the reasoning out of every reply, as they only expect to render history."""
    content, written = messages[-1].get("content"), reply.text[reply.start :]
    thought, closed, answer = content.rpartition(END_THINK) if isinstance(content, str) else ("", "", "")
    opening = (prompt or reply.text[: reply.start]).rstrip()
    opens_twice = opening.endswith(THINK) and THINK in written
    if not closed or (thought.rpartition(THINK)[2].strip() in written and not opens_twice):
        return reply
    if opening.endswith(END_THINK):
        fault = f"the chat template leaves out the reasoning in message {len(messages)}, and asks for none"
        raise UserError(f"{fault}; turn its thinking on with chat_template_kwargs, or remove that part")
    if opening.endswith(THINK):
        thought = thought.lstrip().removeprefix(THINK).lstrip()
    gap = answer[: len(answer) - len(answer.lstrip())]
    head = prompt if prompt and opening.endswith(THINK) else reply.text[: reply.start]
    return Reply(head + thought + closed + gap + written.rpartition(END_THINK)[2].lstrip(), len(head))
