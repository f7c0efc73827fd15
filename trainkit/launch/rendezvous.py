"""The rendezvous: how the agents of a job's nodes agree on who is in it."""

import hmac
import ipaddress
import logging
import os
import secrets
import socket
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from pydantic import TypeAdapter
from torch import distributed
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousBackend,
    RendezvousTimeout,
)

from trainkit.config.sections.runtime import HardwareConfig
from trainkit.errors import RunError, UserError
from trainkit.launch import gate
from trainkit.launch.worker import Outcome
from trainkit.parallel.group.heartbeat import job_is_running
from trainkit.parallel.group.store import LOOPBACK, Address, connect_to_store, serve_store
from trainkit.training.rank import TrainResult

logger = logging.getLogger(__name__)

_NAME = "trainkit"
# How long a job that has enough nodes waits for more, before it starts without them.
_LAST_CALL = timedelta(seconds=3)
_SPARES_POLL_WITHIN_SECONDS = 3


class JobOver(Exception):
    """Leaves the agent's loop. The ranks have agreed on their end, so its closing barrier is not needed."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class StaticRendezvous(rendezvous.RendezvousHandler):
    """A job whose nodes are fixed. Its agents never communicate, so each is a round of one.

    address: the store at which the ranks meet. tunnel_port: the loopback port that leads there, if it is
    behind a gate. needs_new_round: ask the agent for a new round.
    """

    tunnel_port: int | None = None

    def __init__(self, address: Address, job: str | None = None) -> None:
        self.address = address
        self.job = job
        self.needs_new_round = False

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        self.needs_new_round = False
        return rendezvous.RendezvousInfo(
            distributed.HashStore(), 0, 1, rendezvous.RendezvousStoreInfo(*self.address)
        )

    def num_nodes_waiting(self) -> int:
        return int(self.needs_new_round)

    def announce_end(self, result: TrainResult) -> None:
        """Passes the result to the nodes that wait as spares."""

    def get_backend(self) -> str:
        return _NAME

    def get_run_id(self) -> str:
        return _NAME

    # A node that leaves must never close the job for those that stay.
    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        return

    def shutdown(self) -> bool:
        return True


class SignedBackend(RendezvousBackend):
    """Signs the rendezvous state: torch unpickles it, and any user of a node can reach the store."""

    def __init__(self, store: distributed.Store, job: str, secret: bytes) -> None:
        self._plain, self._job, self._secret = C10dRendezvousBackend(store, job), job, secret

    def set_state(self, state: bytes, token: Any = None) -> tuple[bytes, Any, bool] | None:
        found = self._plain.set_state(self._signature(state) + state, token)
        return found and (self._verified(found[0]), *found[1:])

    def get_state(self) -> tuple[bytes, Any] | None:
        found = self._plain.get_state()
        return found and (self._verified(found[0]), found[1])

    @property
    def name(self) -> str:
        return _NAME

    def _signature(self, state: bytes) -> bytes:
        return gate.signature(self._secret, self._job.encode() + state)

    def _verified(self, signed: bytes) -> bytes:
        signature, state = signed[: gate.SIGNATURE_BYTES], signed[gate.SIGNATURE_BYTES :]
        if not hmac.compare_digest(signature, self._signature(state)):
            raise rendezvous.RendezvousStateError("its state was not written by a node of this job")
        return state


class ElasticRendezvous(StaticRendezvous):
    """torch's dynamic rendezvous. Its store serves the ranks too, so no node's name need resolve."""

    def __init__(self, address: Address, config: HardwareConfig) -> None:
        assert config.elastic
        self._elastic = config.elastic
        secret = gate.job_secret()
        with suppress(UserError):  # It is another node's address, or is served already.
            serve_gated(address, secret)
        self.tunnel_port = gate.open_tunnel(address, secret, config.timeout)
        store = connect_to_store((LOOPBACK, self.tunnel_port), config.timeout, "the node at elastic.endpoint")
        job = store.compare_set("job", "", secrets.token_hex(8)).decode()
        super().__init__(address, job)
        # With a store shared the default way, a node that rejoins waits for a key that is never set again.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        # A node may die just after a round has counted it, and leave the rest waiting for its keys.
        store.set_timeout(timedelta(seconds=self._elastic.heartbeat_timeout))
        self._store, self._is_full = store, False
        self._join_timeout = config.timeout + self._elastic.heartbeat_timeout
        self._handler = DynamicRendezvousHandler.from_backend(
            job,
            store,
            SignedBackend(store, job, secret),
            self._elastic.min_nodes,
            self._elastic.max_nodes,
            socket.gethostname(),
            RendezvousTimeout(join=timedelta(seconds=self._join_timeout), last_call=_LAST_CALL),
            keep_alive_interval=1,
            keep_alive_max_attempt=self._elastic.heartbeat_timeout,
        )

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        self.needs_new_round = False
        endpoint, most = self._elastic.endpoint, self._elastic.max_nodes
        logger.info(
            "Waiting for the job's nodes at %s; if it has %d already, this is a spare", endpoint, most
        )
        try:
            while not (found := self._try_to_join()):
                # Its members may need any time to finish their step and save.
                if not job_is_running(self._store):
                    count = f"fewer than elastic.min_nodes ({self._elastic.min_nodes}) nodes joined"
                    raise RunError(
                        f"{count} within {self._join_timeout} s; start more, or raise training.timeout"
                    )
        except (rendezvous.RendezvousClosedError, rendezvous.api.RendezvousGracefulExitError):
            logger.info("The job has finished on its other nodes")
            result = TypeAdapter(TrainResult).validate_json(self._store.get(f"result/{self.job}"))
            raise JobOver(result) from None
        except (rendezvous.RendezvousConnectionError, distributed.DistNetworkError) as error:
            hint = "serve it with `trainkit rendezvous`, on a machine that outlives the nodes"
            raise RunError(f"the rendezvous at {endpoint} went away; {hint}") from error
        except rendezvous.RendezvousStateError as error:
            raise RunError(f"the rendezvous at {endpoint} cannot be trusted: {error}") from error
        self._is_full = found.world_size == most
        return found

    def announce_end(self, result: TrainResult) -> None:
        """Stores the result, and frees the endpoint for another job, which gets a new name."""
        assert self.job
        # The store may go with a node that finished first, and has said the same.
        with suppress(rendezvous.RendezvousError, distributed.DistError):
            has_spares = self._handler.num_nodes_waiting() > 0
            self._store.set(f"result/{self.job}", TypeAdapter(TrainResult).dump_json(result).decode())
            self._store.compare_set("job", self.job, secrets.token_hex(8))
            self._handler.set_closed()
            time.sleep(_SPARES_POLL_WITHIN_SECONDS if has_spares else 0)

    def _try_to_join(self) -> rendezvous.RendezvousInfo | None:
        try:
            return self._handler.next_rendezvous()
        except rendezvous.RendezvousTimeoutError:
            return None

    def num_nodes_waiting(self) -> int:
        # torch leaves a node that missed a full round on the waiting list, which must not end that round.
        if self.needs_new_round or self._is_full:
            return int(self.needs_new_round)
        try:
            return self._handler.num_nodes_waiting()
        except rendezvous.RendezvousError:
            return 0  # The store may go with a node that finished first. If not, the ranks will fail.


def make_rendezvous(config: HardwareConfig) -> StaticRendezvous:
    """The recipe's rendezvous. It serves the store too, if that belongs on this node."""
    if config.elastic and config.elastic.address:
        return ElasticRendezvous(config.elastic.address, config)
    if config.node_size < config.world_size:
        if 0 in config.gpu_ranks:
            serve_store((config.master_ip, config.master_port))
        return StaticRendezvous((config.master_ip, config.master_port))
    port = config.master_port if config.given("master_port") and not config.elastic else 0
    address = ("127.0.0.1", serve_store(("127.0.0.1", port)).port)
    return StaticRendezvous(address, secrets.token_hex(8) if config.elastic else None)


def serve_gated(address: Address, secret: bytes) -> Address:
    """Serves an elastic job's store on that address alone, until this process ends. Returns its address."""
    try:
        family, _, _, _, target = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(target, family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        fault = f"cannot listen on {address[0]}:{address[1]}: {error.strerror}"
        raise UserError(f"{fault}; choose an address of this machine, and a free port") from error
    host, port = listener.getsockname()[:2]
    gate.open_gate(listener, serve_store((LOOPBACK, 0)).port, secret)
    if ipaddress.ip_address(host).is_loopback and address[0] not in (host, "localhost"):
        hint = "name this machine by the address at which they reach it"
        logger.warning("Here %s stands for %s, which no other node can reach; %s", address[0], host, hint)
    return host, port
