"""Opens the port, and runs uvicorn in a thread beside the engine's."""

import logging
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn

from trainkit.errors import UserError
from trainkit.serving.guard import Guard, is_loopback

if TYPE_CHECKING:
    from trainkit.serving.served import ServedModel

logger = logging.getLogger(__name__)


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    if not 0 <= port < 2**16:
        raise UserError(f"{port} is not a port; choose one from 1 to 65535")
    if api_key is not None and not (
        api_key.isascii() and api_key.isprintable() and api_key.strip() == api_key != ""
    ):
        raise UserError("the API key must be printable ASCII, with no space at either end")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if api_key is None and not is_loopback(str(address[0])):
            hint = "set TRAINKIT_API_KEY or --api-key"
            raise UserError(f"on {host}, other machines could use the model; {hint}")
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UserError(
            f"cannot listen on {host}:{port}: {reason}; choose another --host or --port"
        ) from None
    # Connections inherit it. Otherwise a reply's second write would wait for the client's delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_server(
    listener: socket.socket,
    load: Callable[[], dict[str, "ServedModel"]],
    api_key: str | None,
    most_running: int,
    most_requests: int,
) -> None:
    """A signal closes the port, and lets the requests that have come finish."""
    from trainkit.serving.engine import Engine
    from trainkit.serving.routes import Routes

    host, port = listener.getsockname()[:2]
    url, failures = f"http://{f'[{host}]' if ':' in host else host}:{port}", list[BaseException]()
    engine, preparing = Engine(most_running), ThreadPoolExecutor(1)
    app = Guard(Routes(engine, preparing).app(), api_key, most_requests)
    options = {"log_config": None, "log_level": "critical", "access_log": False, "proxy_headers": False}
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", server_header=False, **options))  # type: ignore[arg-type]

    def serve_http() -> None:
        try:
            server.run([listener])
        except BaseException as error:
            failures.append(error)
        finally:
            engine.stop()

    thread = threading.Thread(target=serve_http, name="http")
    thread.start()
    try:
        logger.info("Loading the model; %s/health tells when it is ready", url)
        models = load()
        with _finishing_on_signals(server):
            engine.load(models)
            logger.info("Serving %s at %s", ", ".join(models), url)
            engine.run()
    finally:
        server.should_exit = server.force_exit = True
        thread.join()
        preparing.shutdown(cancel_futures=True)
    if failures:
        raise failures[0]


@contextmanager
def _finishing_on_signals(server: uvicorn.Server) -> Iterator[None]:
    """The first signal reaches its usual handler once the requests are answered. A second ends those."""
    received: list[int] = []

    def handle(number: int, _frame: FrameType | None) -> None:
        received.append(number)
        server.should_exit, server.force_exit = True, len(received) > 1
        if len(received) == 1 and server.server_state.tasks:
            logger.info("Stopping once the running requests are answered; another signal ends them")

    is_main = threading.current_thread() is threading.main_thread()
    usual = {each: signal.signal(each, handle) for each in (signal.SIGINT, signal.SIGTERM) if is_main}
    try:
        yield
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])
