"""The server's routes."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException

from trainkit.errors import UserError
from trainkit.generation.predictor import PromptTooLong
from trainkit.generation.text_stream import TextStream
from trainkit.serving.engine import Engine, Job
from trainkit.serving.guard import CLEANUP, error_response
from trainkit.serving.protocol import ApiError, Body, ChatBody, CompletionBody, SamplingBody, TranslateBody
from trainkit.serving.replies import ChatReply, CompletionReply, Json, Reply
from trainkit.serving.served import Prepared, ServedModel, too_long

AnyBody = TypeVar("AnyBody", bound=Body)
Result = TypeVar("Result")

# A client knows these as keys of a body.
_FLAG = re.compile("--(src|tgt)-(lang|prefix)")


class Routes:
    """Bodies are parsed and tokenized on `preparing`, so that a long one delays no stream."""

    def __init__(self, engine: Engine, preparing: Executor) -> None:
        self._engine, self._preparing = engine, preparing
        self._started = int(time.time())

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, redirect_slashes=False)
        app.add_route("/health", self._health, ["GET"])
        app.add_route("/v1/models", self._models, ["GET"])
        app.add_route("/v1/models/{name:path}", self._one_model, ["GET"])
        app.add_route("/v1/completions", self._complete, ["POST"])
        app.add_route("/v1/chat/completions", self._chat, ["POST"])
        app.add_route("/translate", self._translate, ["POST"])
        for kind in (ApiError, UserError, HTTPException, Exception):
            app.add_exception_handler(kind, _refusal)
        return app

    async def _health(self, _: Request) -> Response:
        if not self._engine.models:
            return JSONResponse({"status": "loading"}, 503)
        return JSONResponse({"status": "ready", **self._engine.counts})

    async def _models(self, _: Request) -> Response:
        self._model(None)
        return JSONResponse({"object": "list", "data": list(map(self._card, self._engine.models.values()))})

    async def _one_model(self, request: Request) -> Response:
        return JSONResponse(self._card(self._model(request.path_params["name"])))

    def _card(self, model: ServedModel) -> Json:
        card = {"id": model.name, "object": "model", "created": self._started, "owned_by": "trainkit"}
        return card | {"max_model_len": model.context_length}

    def _model(self, name: str | None) -> ServedModel:
        if not (models := self._engine.models):
            raise ApiError(503, "the model is still loading; /health tells when it is ready")
        if name is not None and name not in models:
            message = f"there is no model `{name[:100]}`; choose from {', '.join(models)}"
            raise ApiError(404, message, "model", "model_not_found")
        return next(iter(models.values())) if name is None else models[name]

    async def _prepare(
        self, request: Request, kind: type[AnyBody], prepare: Callable[[ServedModel, AnyBody], Result]
    ) -> tuple[AnyBody, ServedModel, Result]:
        def work(data: bytes) -> tuple[AnyBody, ServedModel, Result]:
            model = self._model((body := kind.parse(data)).model)
            return body, model, prepare(model, body)

        return await asyncio.get_running_loop().run_in_executor(self._preparing, work, await request.body())

    def _submit(self, request: Request, job: Job) -> Job:
        request.scope[CLEANUP].callback(job.cancel)
        self._engine.submit(job)
        return job

    def _start(
        self, request: Request, model: ServedModel, body: SamplingBody, prepared: Prepared, **options: Any
    ) -> Job:
        if body.stream_options and not body.stream:
            raise ApiError(400, "`stream_options` needs `stream: true`", "stream_options")
        streams = [TextStream(prepared.predictor, each, body.stops) for each in prepared.requests]
        return self._submit(request, Job(model, prepared.requests, streams, body.stream, **options))

    async def _complete(self, request: Request) -> Response:
        body, model, prepared = await self._prepare(request, CompletionBody, ServedModel.completion)
        job = self._start(request, model, body, prepared, echoes=body.echo, prompt_top=body.logprobs)
        texts = (
            each if isinstance(each, str) else prepared.predictor.spelled(each, ()) for each in body.prompts
        )
        echoed = [text for text in texts for _ in range(body.n)] if body.echo else []
        return await _respond(
            CompletionReply(job, prepared.prompt_tokens, body.logprobs is not None, echoed), body
        )

    async def _chat(self, request: Request) -> Response:
        body, model, offered = await self._prepare(request, ChatBody, ServedModel.chat)
        prepared, tools = offered
        job = self._start(request, model, body, prepared)
        return await _respond(ChatReply(job, prepared.prompt_tokens, body.logprobs, tools), body)

    async def _translate(self, request: Request) -> Response:
        _, model, translations = await self._prepare(request, TranslateBody, ServedModel.translation)
        job = Job(model, translations.requests, on_completion=translations.take)
        async for _ in self._submit(request, job).pieces():
            pass
        return JSONResponse({"model": model.name, "translations": translations.reply()})


async def _respond(reply: Reply, body: SamplingBody) -> Response:
    if not body.stream:
        return JSONResponse(await reply.whole())
    chunks = reply.chunks(bool(body.stream_options and body.stream_options.include_usage))
    return StreamingResponse(
        _events(chunks), media_type="text/event-stream", headers={"cache-control": "no-cache"}
    )


async def _events(chunks: AsyncIterator[Json]) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps(chunk)}\n\n"
    except ApiError as error:  # The status has been sent.
        yield f"data: {json.dumps(error.body)}\n\n"
    yield "data: [DONE]\n\n"


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {request.url.path[:100]}: {error.detail}")
    elif not isinstance(error, ApiError | UserError):
        error = ApiError(500, "the server failed; its log says why")
    elif not isinstance(error, ApiError):
        message = _FLAG.sub(r"`\1_\2`", str(error))
        error = too_long(message) if isinstance(error, PromptTooLong) else ApiError(400, message)
    return error_response(error)
