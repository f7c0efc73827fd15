"""A job's pieces in OpenAI's formats: as chunks for a stream, and added up for a whole reply."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any, ClassVar

from trainkit.generation.request import Alternatives
from trainkit.serving.engine import Job, Piece
from trainkit.serving.tool_calls import ToolCallParser

Json = dict[str, Any]

# OpenAI's value for a token that cannot come, as JSON has no infinity.
_IMPOSSIBLE = -9999.0
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Reply(ABC):
    kind: ClassVar[str]
    chunk_kind: ClassVar[str]
    prefix: ClassVar[str]

    def __init__(self, job: Job, prompt_tokens: int, has_logprobs: bool) -> None:
        self._job, self._has_logprobs = job, has_logprobs
        self._prompt_tokens, self._output_tokens = prompt_tokens, 0
        self._text_of = job.model.token_text
        self._heading = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": job.model.name,
        }

    @abstractmethod
    def _choice(self, piece: Piece) -> Json | None:
        """A chunk's choice, unless the piece adds nothing to it."""

    async def _choices(self) -> AsyncIterator[Json]:
        async for piece in self._job.pieces():
            self._output_tokens += len(piece.delta.tokens) if piece.delta else 0
            if choice := self._choice(piece):
                yield choice

    async def chunks(self, with_usage: bool) -> AsyncIterator[Json]:
        heading = self._heading | {"object": self.chunk_kind} | ({"usage": None} if with_usage else {})
        async for choice in self._choices():
            yield heading | {"choices": [choice]}
        if with_usage:
            yield heading | {"choices": [], "usage": self._usage()}

    async def whole(self) -> Json:
        sums: list[Json] = [{} for _ in self._job.requests]
        async for choice in self._choices():
            _add(sums[choice["index"]], choice)
        choices = [self._finished(each) for each in sums]
        return self._heading | {"object": self.kind, "choices": choices, "usage": self._usage()}

    def _finished(self, choice: Json) -> Json:
        return choice

    def _usage(self) -> Json:
        read, written = self._prompt_tokens, self._output_tokens
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _add(total: Json, part: Json) -> None:
    """Texts and lists are joined, as a client joins a stream's."""
    for key, value in part.items():
        if isinstance(value, dict):
            _add(total.setdefault(key, {}), value)
        elif isinstance(value, str | list) and total.get(key) is not None:
            total[key] += value
        elif value is not None or key not in total:
            total[key] = value


class CompletionReply(Reply):
    """`prompts` are the texts to echo, one for each output."""

    kind = chunk_kind = "text_completion"
    prefix = "cmpl"

    def __init__(self, job: Job, prompt_tokens: int, has_logprobs: bool, prompts: Sequence[str]) -> None:
        super().__init__(job, prompt_tokens, has_logprobs)
        self._prompts = prompts
        self._offsets = [0] * len(job.requests)
        # Each output's latest tokens that are only parts of characters.
        self._parts: list[list[int]] = [[] for _ in job.requests]

    def _choice(self, piece: Piece) -> Json | None:
        text, logprobs = piece.text if piece.delta else self._prompts[piece.index], None
        if self._has_logprobs and (delta := piece.delta):
            logprobs = self._logprobs(piece.index, delta.tokens, [(delta.logprobs[0], delta.alternatives)])
        elif piece.prompt_scores is not None:
            prompt = self._job.requests[piece.index].prompt
            logprobs = self._logprobs(piece.index, prompt, [None, *piece.prompt_scores], text)
        choice = {
            "index": piece.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason,
        }
        return choice if text or logprobs or piece.finish_reason else None

    def _logprobs(
        self,
        index: int,
        tokens: Sequence[int],
        scores: Sequence[tuple[float, Alternatives] | None],
        prompt: str | None = None,
    ) -> Json:
        lists: dict[str, list[Any]] = {
            "tokens": [],
            "token_logprobs": [],
            "top_logprobs": [],
            "text_offset": [],
        }
        for token, score in zip(tokens, scores, strict=True):
            text, top = self._text_of(token), dict[str, float]()
            # Parts of a character all read alike, and the likeliest stands for them.
            for other, logprob in (*score[1], (token, score[0])) if score else ():
                top.setdefault(self._text_of(other), max(logprob, _IMPOSSIBLE))
            if (parts := self._parts[index]) and _BROKEN not in text:
                self._offsets[index] += len(self._job.model.spelled(parts))
                parts.clear()
            values = text, score and max(score[0], _IMPOSSIBLE), top or None, self._offsets[index]
            for column, value in zip(lists.values(), values, strict=True):
                column.append(value)
            if _BROKEN in text:
                parts.append(token)
            elif prompt is None:
                self._offsets[index] += len(text)
            else:  # A start token, or a tokenizer's leading space, is not in the prompt's text.
                found = (
                    each for each in (text, text.lstrip()) if prompt.startswith(each, self._offsets[index])
                )
                self._offsets[index] += len(next(found, ""))
        if prompt is not None:
            self._offsets[index], self._parts[index] = len(prompt), []
        return lists


class ChatReply(Reply):
    kind, chunk_kind, prefix = "chat.completion", "chat.completion.chunk", "chatcmpl"

    def __init__(self, job: Job, prompt_tokens: int, has_logprobs: bool, tools: Sequence[Json]) -> None:
        super().__init__(job, prompt_tokens, has_logprobs)
        self._parsers = [ToolCallParser(tools) for _ in job.requests] if tools else []
        self._started: set[int] = set()

    def _choice(self, piece: Piece) -> Json | None:
        assert piece.delta
        text, calls, reason, logprobs = piece.text, list[Json](), piece.finish_reason, None
        if self._parsers:
            text = self._parsers[piece.index].add(text)
            if reason:
                rest, calls = self._parsers[piece.index].finish()
                text += rest
        delta: Json = {} if piece.index in self._started else {"role": "assistant", "content": ""}
        self._started.add(piece.index)
        delta |= {"content": text} if text else {}
        delta |= {"tool_calls": [{"index": at, **each} for at, each in enumerate(calls)]} if calls else {}
        # The end token is no part of the content.
        if self._has_logprobs:
            (token,), (logprob,) = piece.delta.tokens, piece.delta.logprobs
            entry = self._token(token, logprob) | {
                "top_logprobs": [self._token(*each) for each in piece.delta.alternatives]
            }
            logprobs = {"content": [] if token in self._job.requests[piece.index].params.end_ids else [entry]}
        finish = "tool_calls" if calls and reason == "stop" else reason
        choice = {"index": piece.index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}
        return choice if delta or logprobs or reason else None

    def _token(self, token: int, logprob: float) -> Json:
        text = self._text_of(token)
        data = None if _BROKEN in text else list(text.encode())
        return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": data}

    def _finished(self, choice: Json) -> Json:
        message = choice.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return choice | {"message": message}
