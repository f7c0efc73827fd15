"""Finds each reply in a rendered conversation, with the prompt that the model has when it writes it.

Templates may render a reply otherwise once it is history: without its reasoning, say, or with another end
token. So each is taken from the conversation as far as that reply.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from trainkit.errors import UserError
from trainkit.readers.conversations import REASONING_KEYS
from trainkit.tokenization.chat.templates import ChatTemplate, Message, Tools
from trainkit.tokenization.hf import HFTokenizer

_QUESTION, _REPLY, _NEXT = "Qx7question", "Qx7reply", "Qx7next"
_CALL_ID = "call00001"  # Mistral's templates insist on nine characters.
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": []}
SAMPLE_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "f", "parameters": _PARAMETERS}}
]

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class Reply:
    """`text` runs from the conversation's start through the end token. The model writes it from `start`."""

    text: str
    start: int


class ReplyFinder:
    """Locates replies under one template. `sample_tools` stand in for the conversations' tools."""

    def __init__(self, template: ChatTemplate, tokenizer: HFTokenizer, sample_tools: Tools) -> None:
        self.template, self._tokenizer, self._sample_tools = template, tokenizer, sample_tools

    @cached_property
    def end_ids(self) -> list[int]:
        """The tokens that end a reply. Empty if the template has none."""
        ids = [] if isinstance(self._markers, UserError) else [each.end_id for each in self._markers if each]
        for reply in (plain_reply("r"), _calling_reply("f")):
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
        if reply is None and isinstance(self._markers, UserError):
            raise UserError(str(self._markers))
        if reply is None:
            raise UserError(
                f"cannot determine where the chat template puts message {len(messages)} (assistant); "
                "use a template that writes each reply once, after its generation prompt, and ends it "
                "with {{ eos_token }}"
            )
        return _after_full_prompt(_with_reasoning(reply, messages, prompt), messages[-1], prompt)

    @cached_property
    def _markers(self) -> "TurnMarkers | UserError":
        probe = partial(_TemplateProbe, self.template, self._tokenizer, self._sample_tools)
        try:
            return probe([]).markers()
        except UserError as error:
            with suppress(UserError):  # Some templates insist on a system turn.
                return probe([{"role": "system", "content": "s"}]).markers()
            return error

    def _in_known_frame(self, conversation: "RenderedConversation", prompt: str | None) -> Reply | None:
        if isinstance(self._markers, UserError):
            return None
        span = conversation.last_span(self._markers)
        if span is None:
            return None
        head, written = conversation.text[: span.start], conversation.text[span]
        # With a reply after it, a template may render the last question otherwise than the model saw it.
        if prompt and not (prompt.startswith(head.rstrip()) or head.startswith(prompt)):
            header = head[len(head.rstrip()) - 1 :]
            head = prompt if prompt.endswith(header) else head
        return Reply(head + written, len(head))

    def _after_prompt(self, conversation: "RenderedConversation", prompt: str | None) -> Reply | None:
        """For a template whose turns have no fixed frame: all that follows its generation prompt."""
        *history, reply = conversation.messages
        text, tools, marker = conversation.text, conversation.tools, conversation.marker
        if not prompt or prompt == self.template.render(history, tools):
            return None
        head = prompt if text.startswith(prompt) else prompt.rstrip().removesuffix(THINK)
        if not text.startswith(head):
            return None
        closing = self.template.render([*history, plain_reply(marker)], tools).rpartition(marker)[2]
        if _added_tokens_in(self._tokenizer, closing):
            ends = _added_tokens_in(self._tokenizer, text[len(head) :])
            return Reply(text[: len(head) + ends[-1][1]], len(head)) if ends else None
        # Nothing closes a turn, so the model stops by opening the next one.
        following = _call_result(_NEXT) if reply.get("tool_calls") else {"role": "user", "content": _NEXT}
        stand_in = _calling_reply(marker) if reply.get("tool_calls") else plain_reply(marker)
        alone, followed = (
            self.template.render([*history, stand_in, *more], tools).rpartition(marker)[2]
            for more in ([], [following])
        )
        opening = followed.removeprefix(alone).partition(_NEXT)[0]
        ends = _added_tokens_in(self._tokenizer, opening) if followed.startswith(alone) else []
        return Reply(text + opening[: ends[0][1]], len(head)) if ends else None


def plain_reply(text: str) -> dict[str, Any]:
    return {"role": "assistant", "content": text}


def _calling_reply(name: str) -> dict[str, Any]:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": {"x": "y"}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _call_result(text: str) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": _CALL_ID, "name": "f", "content": text}


def _common_prefix(first: str, second: str) -> str:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return first[: next(differences, len(second))]


@dataclass(frozen=True)
class Opening:
    """What stands before the marker of a reply."""

    header: str
    """The generation prompt, as far as the turn repeats it. Empty if the template has none."""
    generated: str
    """What the model must write between the two: a space, an empty block of thought, the start of a call."""
    rest_of_prompt: str
    """What the generation prompt holds beyond `header`, such as `<think>`."""


@dataclass(frozen=True)
class Frame:
    """What may stand around one kind of reply."""

    openings: list[Opening]
    closing: str
    """From the marker to the end token, inclusive."""
    end_id: int
    end_token: str


class TurnMarkers(NamedTuple):
    plain: Frame
    calling: Frame | None


class _TemplateProbe:
    """Learns what a template writes around an assistant's turn, by rendering sample conversations."""

    def __init__(
        self, template: ChatTemplate, tokenizer: HFTokenizer, tools: Tools, system: list[Message]
    ) -> None:
        self._template, self._tokenizer, self._tools = template, tokenizer, tools
        self._start = [*system, {"role": "user", "content": _QUESTION}]
        self._prompt = template.render(self._start, tools, asks_for_reply=True).rpartition(_QUESTION)[2]
        self._unprompted = template.render(self._start, tools).rpartition(_QUESTION)[2]
        self._exchange = [{"role": "user", "content": _NEXT}, plain_reply("r")]
        self._before_last, self._after_last = self._around(plain_reply(_REPLY))
        self._before_earlier, self._after_earlier = self._around(plain_reply(_REPLY), *self._exchange)

    def markers(self) -> TurnMarkers:
        plain = self._plain_frame()
        try:
            return TurnMarkers(plain, self._calling_frame(plain))
        except UserError:
            return TurnMarkers(plain, None)

    def _around(self, *messages: Message) -> tuple[str, str]:
        """The text between the question and the reply, and from the reply to the next turn's content."""
        text = self._template.render([*self._start, *messages], self._tools)
        before, marker, after = text.partition(_REPLY)
        if not marker or _QUESTION not in before:
            raise UserError(
                "the chat template leaves out the user's or the assistant's text; make it write both"
            )
        return before.rpartition(_QUESTION)[2], after.partition(_NEXT)[0]

    def _plain_frame(self) -> Frame:
        shared = _added_tokens_in(self._tokenizer, _common_prefix(self._after_last, self._after_earlier))
        candidates = shared or _added_tokens_in(self._tokenizer, self._after_last)
        end_id, end = self._choose_end(candidates)
        openings = self._openings(self._before_last, self._before_earlier)
        if self._prompt == self._unprompted:
            openings.append(Opening("", "", ""))
        return Frame(openings, self._after_last[:end], end_id, self._tokenizer.tokens[end_id] or "")

    def _choose_end(self, candidates: list[tuple[int, int]]) -> tuple[int, int]:
        for candidate in candidates:
            if candidate[0] == self._tokenizer.eos_id:
                return candidate
        # A template that always adds its generation prompt has the next header here.
        is_only_a_header = len(candidates) == 1 and self._after_last == self._before_earlier
        if not candidates or is_only_a_header:
            raise UserError(
                "the chat template writes no end token after an assistant's turn, so the model could never "
                "learn to stop; add {{ eos_token }} after the turn's content, or add the template's own end "
                "marker to the tokenizer's tokens"
            )
        return candidates[0]

    def _calling_frame(self, plain: Frame) -> Frame | None:
        before_last, after = self._around(_calling_reply(_REPLY))
        result, befores = _call_result(_NEXT), [before_last]
        with suppress(UserError):
            befores.append(self._around(_calling_reply(_REPLY), result, plain_reply("r"), *self._exchange)[0])
        closing = after.removesuffix(self._after_last[len(plain.closing) :])
        end_id, end = (_added_tokens_in(self._tokenizer, closing) or [(-1, -1)])[-1]
        if end != len(closing) or end_id not in {plain.end_id, *self._tokenizer.special_ids}:
            return None
        return Frame(self._openings(*befores), closing, end_id, self._tokenizer.tokens[end_id] or "")

    def _openings(self, *befores: str) -> list[Opening]:
        # What closes the user's turn is left out, since a reply may follow a turn of another role.
        closed = len(_common_prefix(self._prompt, self._unprompted))
        has_prompt = self._prompt != self._unprompted
        openings = []
        for before in befores:
            head = next((head for head in self._heads() if before.startswith(head)), None)
            if head is not None:
                header, rest = (head[closed:], self._prompt[len(head) :]) if has_prompt else ("", "")
                openings.append(Opening(header, before[len(head) :], rest))
        return sorted(openings, key=lambda opening: -len(opening.header + opening.generated))

    def _heads(self) -> list[str]:
        """The texts after a question at whose end the model's output may begin, the longest first."""
        prompt, before = self._prompt, self._before_earlier
        if prompt != self._unprompted:
            return [prompt, before] if prompt.startswith(before) else [prompt]
        if before.startswith(prompt) and not before[len(prompt) :].strip():
            return [prompt]
        # The template ignores the request for a generation prompt, so what is left is the role's header.
        return [before.rstrip(" ")]


def _added_tokens_in(tokenizer: HFTokenizer, text: str) -> list[tuple[int, int]]:
    """The id of each added token in `text`, and where it ends."""
    found = []
    for i, (start, _) in zip(*tokenizer.encode_with_offsets(text), strict=True):
        token = tokenizer.tokens[i] or ""
        # Offsets take in the spaces that a token strips, and unknown text has the id of <unk>.
        if i in tokenizer.added_ids and token.strip() and (place := text.find(token, start)) >= 0:
            found.append((i, place + len(token)))
    return found


class RenderedConversation:
    """A conversation's text, in which the last reply can be located.

    It is rendered again with a marker in place of that turn. The two texts must agree up to the turn's
    header and from its end token on, and what lies between is the turn. So users' text is never searched,
    and a template may render a conversation's beginning differently when it stands alone.
    """

    def __init__(self, template: ChatTemplate, messages: Sequence[Message], tools: Tools) -> None:
        self.template, self.messages, self.tools = template, messages, tools
        self.text = template.render(messages, tools)
        self.marker = "Qx7marker"
        while self.marker in self.text:
            self.marker += "z"

    def last_span(self, markers: TurnMarkers) -> slice | None:
        """Where the last message is, with its end token; None if that is not certain."""
        # A call stands in for a call, since some templates count only the other turns when roles alternate.
        is_call = markers.calling is not None and self.messages[-1].get("tool_calls")
        span = self._span(_calling_reply, markers.calling) if is_call and markers.calling else None
        return span or self._span(plain_reply, markers.plain)

    def _span(self, stand_in: Callable[[str], Message], frame: Frame) -> slice | None:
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
        return slice(start, end) if self.text[start:end].endswith(frame.end_token) else None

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
        return len(words) + len(_common_prefix(head[len(words) :], self.text[len(words) : len(head)]))


def _after_full_prompt(reply: Reply, message: Message, prompt: str | None) -> Reply:
    """A generation prompt may open or close a thought, which the template omits from a reply without one."""
    head, written = reply.text[: reply.start], reply.text[reply.start :]
    thinks = END_THINK in str(message.get("content")) or any(map(message.get, REASONING_KEYS))
    if not prompt or thinks or not prompt.startswith(head) or not prompt[len(head) :].strip():
        return reply
    _, closed, answer = written.rpartition(END_THINK)
    if prompt.rstrip().endswith(THINK):
        answer = END_THINK + (answer if closed else f"\n\n{answer.lstrip()}")
    return Reply(prompt + answer, len(prompt))


def _with_reasoning(reply: Reply, messages: Sequence[Message], prompt: str | None) -> Reply:
    """Some templates strip the reasoning from every reply, as they only expect to render history."""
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
