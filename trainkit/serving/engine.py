"""The loop that runs the models. Requests join its running batch between any two steps."""

import asyncio
import logging
import math
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from trainkit.errors import explain_error
from trainkit.generation.generator import Generator
from trainkit.generation.prompt_scores import prompt_logprobs
from trainkit.generation.request import Alternatives, Completion, Delta, FinishReason, Request
from trainkit.generation.text_stream import TextStream
from trainkit.serving.protocol import ApiError
from trainkit.serving.served import ServedModel

logger = logging.getLogger(__name__)

# Prompts join a step up to this many tokens, so that the running outputs do not stall for long.
_JOINING_TOKENS = 2048


@dataclass
class Piece:
    """What a step added to the output of a job's request `index`. An echoed prompt has no `delta`."""

    index: int
    text: str = ""
    delta: Delta | None = None
    finish_reason: FinishReason | None = None
    prompt_scores: list[tuple[float, Alternatives]] | None = None


@dataclass
class Job:
    """An HTTP request's work. With `echoes`, each output starts with a piece for its prompt.

    That has its scores, if `prompt_top` says how many alternatives they need. `on_completion` gets each
    request's index and output, on the engine's thread.
    """

    model: ServedModel
    requests: Sequence[Request]
    streams: Sequence[TextStream] = ()
    is_streamed: bool = False
    echoes: bool = False
    prompt_top: int | None = None
    on_completion: Callable[[int, Completion], None] | None = None
    is_over: bool = False
    _pending: list[Piece] = field(default_factory=list)
    _finished: int = 0

    def __post_init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._delivered: asyncio.Queue[list[Piece] | ApiError] = asyncio.Queue()

    def cancel(self) -> None:
        self.is_over = True

    async def pieces(self) -> AsyncIterator[Piece]:
        left = len(self.requests)
        while left:
            if isinstance(delivered := await self._delivered.get(), ApiError):
                raise delivered
            for piece in delivered:
                left -= piece.finish_reason is not None
                yield piece

    def add(self, piece: Piece) -> None:
        """From the engine's thread, as is `fail`."""
        self._pending.append(piece)
        self._finished += piece.finish_reason is not None
        if self.is_streamed or self._finished == len(self.requests):
            self._deliver(self._pending)
            self._pending = []

    def fail(self, error: ApiError) -> None:
        self.cancel()
        self._deliver(error)

    def _deliver(self, what: list[Piece] | ApiError) -> None:
        with suppress(RuntimeError):  # The server has stopped.
            self._loop.call_soon_threadsafe(self._delivered.put_nowait, what)


class Engine:
    """`models` is empty until they have loaded. Each has a generator, and those take their steps in turn."""

    def __init__(self, most_running: int) -> None:
        self.models: dict[str, ServedModel] = {}
        self._most_running = most_running
        self._generators: dict[ServedModel, Generator] = {}
        self._arrived: deque[Job] = deque()
        self._waiting: deque[tuple[Job, int]] = deque()
        self._running: dict[tuple[ServedModel, int], tuple[Job, int]] = {}
        self._wake = threading.Event()
        self._is_stopped = False

    @property
    def counts(self) -> dict[str, int]:
        return {"running": len(self._running), "waiting": len(self._waiting)}

    def submit(self, job: Job) -> None:
        self._arrived.append(job)
        self._wake.set()

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()

    def load(self, models: dict[str, ServedModel]) -> None:
        self._generators = {each: Generator(each.model) for each in models.values()}
        self.models = models

    def run(self) -> None:
        """Until `stop`."""
        while not self._is_stopped:
            self._wake.clear()
            self._drop_cancelled()
            self._admit()
            for model in dict.fromkeys(model for model, _ in self._running):
                self._step(model)
            if not (self._running or self._waiting or self._is_stopped):
                self._wake.wait()

    def _drop_cancelled(self) -> None:
        for (model, number), (job, _) in list(self._running.items()):
            if job.is_over:
                self._generators[model].abort(number)
                del self._running[model, number]
        self._waiting = deque(each for each in self._waiting if not each[0].is_over)

    def _admit(self) -> None:
        while self._arrived:
            job = self._arrived.popleft()
            self._waiting += ((job, index) for index in range(len(job.requests)))
        tokens = 0
        while self._waiting and len(self._running) < self._most_running and tokens < _JOINING_TOKENS:
            job, index = self._waiting.popleft()
            request = job.requests[index]
            tokens += len(request.prompt) + len(request.source or ())
            try:
                if job.echoes and not job.is_over:
                    self._echo(job, index)
                if request.params.max_length:
                    self._running[job.model, self._generators[job.model].add(request)] = job, index
            except Exception as error:
                job.fail(_reported(error))

    def _echo(self, job: Job, index: int) -> None:
        request, top = job.requests[index], job.prompt_top
        scores = None if top is None else prompt_logprobs(job.model.model, request.prompt, top)
        _check_not_nan([own for own, _ in scores or ()])
        job.add(
            Piece(index, finish_reason=None if request.params.max_length else "length", prompt_scores=scores)
        )

    def _step(self, model: ServedModel) -> None:
        try:
            deltas = self._generators[model].step()
        except Exception as error:
            # The step has left its caches half written.
            failure, self._generators[model] = _reported(error), Generator(model.model)
            for key in [each for each in self._running if each[0] is model]:
                self._running.pop(key)[0].fail(failure)
            return
        for delta in deltas:
            job, index = self._running[key := (model, delta.request_id)]
            try:
                _check_not_nan([*delta.logprobs, delta.completion.score if delta.completion else 0])
                if job.on_completion and delta.completion:
                    job.on_completion(index, delta.completion)
                stream = job.streams[index] if job.streams else None
                text = stream.add(delta) if stream else ""
                job.add(piece := Piece(index, text, delta, (stream or delta).finish_reason))
            except Exception as error:
                job.fail(_reported(error))
                continue
            if piece.finish_reason:
                del self._running[key]
                if not delta.completion:  # It has met a stop string.
                    self._generators[model].abort(delta.request_id)


def _check_not_nan(logprobs: Sequence[float]) -> None:
    if any(map(math.isnan, logprobs)):
        raise ApiError(500, "the model's scores are not finite: it overflows its dtype, or has diverged")


def _reported(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        logger.error("%s", error)
        return error
    if known := explain_error(error, "lower --max-num-seqs or --max-model-len"):
        logger.error("%s", known)
        return ApiError(503, str(known))
    logger.error("A step failed", exc_info=error)
    return ApiError(500, "the server failed; its log says why")
