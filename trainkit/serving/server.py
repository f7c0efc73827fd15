"""Opens the port, and runs uvicorn beside the engine's thread."""

import logging
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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
    options = {"log_config": None, "log_level": "error", "access_log": False, "proxy_headers": False}
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", server_header=False, **options))  # type: ignore[arg-type]

    def run_engine() -> None:
        try:
            engine.run(load, lambda: logger.info("Serving %s at %s", ", ".join(engine.models), url))
        except BaseException as error:
            failures.append(error)
            server.should_exit = server.force_exit = True

    logger.info("Loading the model; %s/health tells when it is ready", url)
    thread = threading.Thread(target=run_engine, name="engine")
    thread.start()
    try:
        server.run([listener])
    finally:
        engine.stop()
        preparing.shutdown(cancel_futures=True)
        thread.join()
    if failures:
        raise failures[0]
