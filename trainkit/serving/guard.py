"""What each request passes first: who may ask, how much, and how many at once. It also notices who leaves."""

import asyncio
import ipaddress
import json
import logging
import secrets
from contextlib import ExitStack
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trainkit.serving.protocol import MOST_BODY_BYTES, ApiError

logger = logging.getLogger(__name__)

CLEANUP = "trainkit.cleanup"
"""In a request's scope: an `ExitStack` that is left when the request ends, however it does."""
_BODY_SECONDS = 30
_HEADERS = {401: {"www-authenticate": "Bearer"}, 408: {"connection": "close"}, 429: {"retry-after": "1"}}


def error_response(error: ApiError) -> Response:
    return Response(json.dumps(error.body), error.status, _HEADERS.get(error.status), "application/json")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None, most_requests: int) -> None:
        self._app, self._api_key, self._most_requests = app, api_key, most_requests
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        counts = scope["method"] == "POST"
        try:
            self._check_caller(scope)
            if counts and self._requests >= self._most_requests:
                raise ApiError(429, f"{self._requests} requests are running or waiting; try again shortly")
            self._requests += counts
            try:
                if (body := await _read_body(scope, receive) if counts else b"") is not None:
                    await self._until_client_leaves(scope, body, receive, send)
            finally:
                self._requests -= counts
        except ApiError as error:
            await error_response(error)(scope, receive, send)
        except Exception:
            logger.exception("A request failed")
            raise

    def _check_caller(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        # A browser marks what another site's page sends. The server has no page of its own.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise ApiError(403, "a web page may not use this server")
        if self._api_key is None:
            # By rebinding its name in DNS, a page could otherwise pass for the server's own.
            if not is_loopback(_host_name(headers.get("host", "localhost"))):
                raise ApiError(403, "without an API key, the server answers only as localhost")
        elif scope["path"] != "/health":
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def _until_client_leaves(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        with ExitStack() as scope[CLEANUP]:
            answering = asyncio.ensure_future(self._app(scope, messages.get, send))
            leaving = asyncio.ensure_future(_wait_for_disconnect(receive))
            try:
                await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            finally:
                answering.cancel()
                leaving.cancel()
            if answering.done():
                answering.result()


def _host_name(header: str) -> str:
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


def _check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise ApiError(413, f"a request's body may have {MOST_BODY_BYTES:,} bytes")


async def _read_body(scope: Scope, receive: Receive) -> bytes | None:
    """None if the client has left."""
    _check_size(int(Headers(scope=scope).get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message.get("body", b"")
                _check_size(len(body))
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise ApiError(408, f"the request's body did not arrive in {_BODY_SECONDS} s") from None
    return None


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
