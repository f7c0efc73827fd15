"""Keeps an elastic job's store from anyone who lacks the job's secret.

torch's store lets in every client. So it listens on loopback, behind a gate, and each node reaches it through
a tunnel that proves to know the secret. What then travels is not encrypted.
"""

import asyncio
import hmac
import os
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from trainkit.errors import UserError
from trainkit.parallel.group.failure import RendezvousTimeout
from trainkit.parallel.group.store import LOOPBACK, Address

SECRET_VARIABLE = "TRAINKIT_SECRET"
SIGNATURE_BYTES = 32

_LEAST_SECRET_BYTES = 16
_NONCE_BYTES = 32
_HANDSHAKE_SECONDS = 10
_RETRY_SECONDS = 0.2

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def secret_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "trainkit", "secret")


def job_secret() -> bytes:
    """The secret in the environment, or else the one in the user's file, which is generated on first use."""
    if not (secret := os.fsencode(os.environ.get(SECRET_VARIABLE, "")).strip()):
        try:
            secret = _stored_secret(secret_file())
        except OSError as error:
            fault = f"cannot keep the job's secret in {secret_file()}: {error.strerror}"
            raise UserError(f"{fault}; set {SECRET_VARIABLE} instead") from error
    if len(secret) < _LEAST_SECRET_BYTES:
        hint = f"give {SECRET_VARIABLE} or {secret_file()} at least {_LEAST_SECRET_BYTES} random characters"
        raise UserError(f"the job's secret could be guessed; {hint}")
    return secret


def _stored_secret(path: Path) -> bytes:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Linked into place, so that nodes which start at once all get the first one's.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            print(secrets.token_hex(32), file=draft, flush=True)
            os.link(draft.name, path)
    return path.read_bytes().strip()


def signature(secret: bytes, message: bytes) -> bytes:
    return hmac.digest(secret, message, "sha256")


def open_gate(listener: socket.socket, store_port: int, secret: bytes) -> None:
    """Relays clients that know the secret to the store, until this process ends."""

    async def admit(client: Stream) -> None:
        if await _shares_secret(client, secret, b"gate", b"node"):
            await _relay(client, await asyncio.open_connection(LOOPBACK, store_port))

    _serve(listener, admit)


def open_tunnel(gate: Address, secret: bytes, timeout: float) -> int:
    """Waits for the gate. Returns a loopback port that leads through it, for the rest of this process."""

    async def forward(client: Stream) -> None:
        server = await asyncio.open_connection(*gate)
        with closing(server[1]):
            if await _shares_secret(server, secret, b"node", b"gate"):
                await _relay(client, server)

    _await_gate(gate, secret, timeout)
    listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
    _serve(listener, forward)
    return int(listener.getsockname()[1])


def _await_gate(gate: Address, secret: bytes, timeout: float) -> None:
    async def handshake() -> bool:
        server = await asyncio.wait_for(asyncio.open_connection(*gate), min(timeout, _HANDSHAKE_SECONDS))
        with closing(server[1]):
            return await _shares_secret(server, secret, b"node", b"gate")

    deadline, where = time.monotonic() + timeout, f"{gate[0]}:{gate[1]}"
    # The caller's thread may run its own event loop, as a notebook's does.
    with ThreadPoolExecutor(1) as thread:
        while True:
            try:
                if thread.submit(asyncio.run, handshake()).result():
                    return
                hint = f"set {SECRET_VARIABLE} to the same text there and on every node"
                raise UserError(f"the rendezvous at {where} has a different secret from this node; {hint}")
            except (OSError, EOFError) as error:
                if time.monotonic() > deadline:
                    reason = f"nothing answered at {where} within {timeout:g} s ({str(error) or 'timed out'})"
                    hint = "`trainkit rendezvous` listens only on its --host"
                    raise RendezvousTimeout(
                        f"the node at elastic.endpoint never joined: {reason}; {hint}"
                    ) from error
                time.sleep(_RETRY_SECONDS)


async def _shares_secret(stream: Stream, secret: bytes, role: bytes, other_role: bytes) -> bool:
    """Mutual authentication. Each end signs both nonces and its role, so that no answer can be replayed."""
    (reader, writer), nonce = stream, secrets.token_bytes(_NONCE_BYTES)
    async with asyncio.timeout(_HANDSHAKE_SECONDS):
        writer.write(nonce)
        peer_nonce = await reader.readexactly(_NONCE_BYTES)
        writer.write(signature(secret, role + nonce + peer_nonce))
        answer = await reader.readexactly(SIGNATURE_BYTES)
    return hmac.compare_digest(answer, signature(secret, other_role + peer_nonce + nonce))


async def _relay(one: Stream, other: Stream) -> None:
    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError), closing(writer):
            while chunk := await reader.read(2**16):
                writer.write(chunk)
                await writer.drain()

    await asyncio.gather(copy(one[0], other[1]), copy(other[0], one[1]))


def _serve(listener: socket.socket, handle: Callable[[Stream], Awaitable[None]]) -> None:
    # The loop holds its tasks only weakly.
    running = set[asyncio.Task[None] | None]()

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        running.add(asyncio.current_task())
        with suppress(OSError, EOFError), closing(writer):
            await handle((reader, writer))
        running.discard(asyncio.current_task())

    async def serve() -> None:
        await (await asyncio.start_server(accept, sock=listener, backlog=socket.SOMAXCONN)).serve_forever()

    threading.Thread(target=asyncio.run, args=(serve(),), name="trainkit-gate", daemon=True).start()
