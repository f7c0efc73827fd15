"""Learns what a chat template writes around an assistant's turn, from conversations made of markers."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainkit.errors import UserError
from trainkit.text.published import HFTokenizer
from trainkit.text.templates import ChatTemplate, Message, Tools

_QUESTION, _REPLY, _NEXT_MARKER = "Qx7question", "Qx7reply", "Qx7next"
_CALL_ID = "call00001"  # Mistral's templates insist on nine characters.
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": []}
SAMPLE_TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "f", "parameters": _PARAMETERS}}
]


def plain_reply(text: str) -> dict[str, Any]:
    return {"role": "assistant", "content": text}


def calling_reply(name: str) -> dict[str, Any]:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": {"x": "y"}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def call_result(text: str) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": _CALL_ID, "name": "f", "content": text}


def common_start(first: str, second: str) -> str:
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


@dataclass(frozen=True)
class TurnMarkers:
    plain: Frame
    calling: Frame | None

    @property
    def end_ids(self) -> list[int]:
        return [frame.end_id for frame in (self.plain, self.calling) if frame]


def learn_turn_markers(template: ChatTemplate, tokenizer: HFTokenizer, tools: Tools) -> TurnMarkers:
    try:
        return _Study(template, tokenizer, tools, []).layout()
    except UserError as error:
        # Some templates insist on a system turn.
        with suppress(UserError):
            return _Study(template, tokenizer, tools, [{"role": "system", "content": "s"}]).layout()
        raise error


class _Study:
    def __init__(
        self, template: ChatTemplate, tokenizer: HFTokenizer, tools: Tools, system: list[Message]
    ) -> None:
        self._template, self._tokenizer, self._tools = template, tokenizer, tools
        self._start = [*system, {"role": "user", "content": _QUESTION}]
        self._prompt = template.render(self._start, tools, asks_for_reply=True).rpartition(_QUESTION)[2]
        self._unprompted = template.render(self._start, tools).rpartition(_QUESTION)[2]
        self._exchange = [{"role": "user", "content": _NEXT_MARKER}, plain_reply("r")]
        self._before_last, self._after_last = self._around(plain_reply(_REPLY))
        self._before_earlier, self._after_earlier = self._around(plain_reply(_REPLY), *self._exchange)

    def layout(self) -> TurnMarkers:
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
        return before.rpartition(_QUESTION)[2], after.partition(_NEXT_MARKER)[0]

    def _plain_frame(self) -> Frame:
        shared = self._added_tokens(common_start(self._after_last, self._after_earlier))
        candidates = shared or self._added_tokens(self._after_last)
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
        before_last, after = self._around(calling_reply(_REPLY))
        result, befores = call_result(_NEXT_MARKER), [before_last]
        with suppress(UserError):
            befores.append(self._around(calling_reply(_REPLY), result, plain_reply("r"), *self._exchange)[0])
        closing = after.removesuffix(self._after_last[len(plain.closing) :])
        end_id, end = (self._added_tokens(closing) or [(-1, -1)])[-1]
        if end != len(closing) or end_id not in {plain.end_id, *self._tokenizer.special_ids}:
            return None
        return Frame(self._openings(*befores), closing, end_id, self._tokenizer.tokens[end_id] or "")

    def _openings(self, *befores: str) -> list[Opening]:
        # What closes the user's turn is left out, since a reply may follow a turn of another role.
        closed = len(common_start(self._prompt, self._unprompted))
        has_prompt = self._prompt != self._unprompted
        openings = []
        for before in befores:
            head = next((head for head in self._heads() if before.startswith(head)), None)
            if head is not None:
                header, rest = (head[closed:], self._prompt[len(head) :]) if has_prompt else ("", "")
                openings.append(Opening(header, before[len(head) :], rest))
        return sorted(openings, key=lambda opening: -len(opening.header + opening.generated))

    def _heads(self) -> list[str]:
        """The texts after a question at whose end the model's own writing may begin, the longest first."""
        prompt, before = self._prompt, self._before_earlier
        if prompt != self._unprompted:
            return [prompt, before] if prompt.startswith(before) else [prompt]
        if before.startswith(prompt) and not before[len(prompt) :].strip():
            return [prompt]
        # The template ignores the request for a generation prompt, so what is left is the role's header.
        return [before.rstrip(" ")]

    def _added_tokens(self, text: str) -> list[tuple[int, int]]:
        return added_tokens_in(self._tokenizer, text)


def added_tokens_in(tokenizer: HFTokenizer, text: str) -> list[tuple[int, int]]:
    """The id of each token that is matched whole in `text`, and where it ends."""
    found = []
    for i, (start, _) in zip(*tokenizer.encode_with_offsets(text), strict=True):
        token = tokenizer.tokens[i] or ""
        # Offsets take in the spaces that a token strips, and unknown text has the id of <unk>.
        if i in tokenizer.added_ids and token.strip() and (place := text.find(token, start)) >= 0:
            found.append((i, place + len(token)))
    return found
