"""How the launchers of a job's nodes agree on who is in it."""

import logging
import os
import secrets
import socket
import time
from contextlib import suppress
from datetime import timedelta

from pydantic import TypeAdapter
from torch import distributed
from torch.distributed.elastic import rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

from trainkit.config.running import HardwareConfig
from trainkit.errors import RunError, UserError
from trainkit.launch.orders import JobOver
from trainkit.parallel import meeting, watch
from trainkit.training.rank import TrainResult

logger = logging.getLogger(__name__)

_NAME = "trainkit"
# How long a job that has enough nodes waits for more, before it starts without them.
_LAST_CALL = timedelta(seconds=3)
_SPARES_LOOK_WITHIN_SECONDS = 3


class Gathering(rendezvous.RendezvousHandler):
    """A job whose nodes are fixed. Its launchers need no word with each other, so each is a round of one.

    address: the store at which the ranks meet. must_reform: ask the agent for a new round.
    """

    def __init__(self, address: meeting.Address, job: str | None = None) -> None:
        self.address = address
        self.job = job
        self.must_reform = False

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        self.must_reform = False
        return rendezvous.RendezvousInfo(
            distributed.HashStore(), 0, 1, rendezvous.RendezvousStoreInfo(*self.address)
        )

    def num_nodes_waiting(self) -> int:
        return int(self.must_reform)

    def announce_end(self, result: TrainResult) -> None:
        """Tells the nodes that wait as spares."""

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


class ElasticGathering(Gathering):
    """torch's dynamic rendezvous. Its store serves the ranks too, so no node's name need resolve."""

    def __init__(self, address: meeting.Address, config: HardwareConfig) -> None:
        assert config.elastic
        self._elastic = config.elastic
        if _is_local(address[0]):
            with suppress(UserError):  # The port is taken by `trainkit rendezvous`, or by another launcher.
                meeting.serve(address)
        store = meeting.connect(address, config.timeout, "the node at elastic.endpoint")
        job = store.compare_set("job", "", secrets.token_hex(8)).decode()
        super().__init__(address, job)
        # With a store shared the default way, a node that rejoins waits for a key that is never set again.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        # A node may die just after a round has counted it, and leave the rest waiting for its keys.
        store.set_timeout(timedelta(seconds=self._elastic.heartbeat_timeout))
        self._store, self._is_full = store, False
        self._patience = config.timeout + self._elastic.heartbeat_timeout
        self._handler = DynamicRendezvousHandler.from_backend(
            job,
            store,
            C10dRendezvousBackend(store, job),
            self._elastic.min_nodes,
            self._elastic.max_nodes,
            socket.gethostname(),
            RendezvousTimeout(join=timedelta(seconds=self._patience), last_call=_LAST_CALL),
            keep_alive_interval=1,
            keep_alive_max_attempt=self._elastic.heartbeat_timeout,
        )

    def next_rendezvous(self) -> rendezvous.RendezvousInfo:
        self.must_reform = False
        endpoint, most = self._elastic.endpoint, self._elastic.max_nodes
        logger.info(
            "Waiting for the job's nodes at %s; if it has %d already, this is a spare", endpoint, most
        )
        try:
            while not (found := self._try_to_join()):
                # Its members may need any time to finish their step and save.
                if not watch.job_is_running(self._store):
                    count = f"fewer than elastic.min_nodes ({self._elastic.min_nodes}) nodes joined"
                    raise RunError(
                        f"{count} within {self._patience} s; start more, or raise training.timeout"
                    )
        except (rendezvous.RendezvousClosedError, rendezvous.api.RendezvousGracefulExitError):
            logger.info("The job has finished on its other nodes")
            result = TypeAdapter(TrainResult).validate_json(self._store.get(f"result/{self.job}"))
            raise JobOver(result) from None
        except (rendezvous.RendezvousConnectionError, distributed.DistNetworkError) as error:
            mend = "serve it with `trainkit rendezvous`, on a machine that outlives the nodes"
            raise RunError(f"the rendezvous at {endpoint} went away; {mend}") from error
        self._is_full = found.world_size == most
        return found

    def announce_end(self, result: TrainResult) -> None:
        """The endpoint is then free for another job, which gets a name of its own."""
        assert self.job
        # The store may go with a node that finished first, and has said the same.
        with suppress(rendezvous.RendezvousError, distributed.DistError):
            has_spares = self._handler.num_nodes_waiting() > 0
            self._store.set(f"result/{self.job}", TypeAdapter(TrainResult).dump_json(result).decode())
            self._store.compare_set("job", self.job, secrets.token_hex(8))
            self._handler.set_closed()
            time.sleep(_SPARES_LOOK_WITHIN_SECONDS if has_spares else 0)

    def _try_to_join(self) -> rendezvous.RendezvousInfo | None:
        try:
            return self._handler.next_rendezvous()
        except rendezvous.RendezvousTimeoutError:
            return None

    def num_nodes_waiting(self) -> int:
        # torch leaves a node that missed a full round on the waiting list, which must not end that round.
        if self.must_reform or self._is_full:
            return int(self.must_reform)
        try:
            return self._handler.num_nodes_waiting()
        except rendezvous.RendezvousError:
            return 0  # The store may go with a node that finished first. If not, the ranks will tell.


def gathering_for(config: HardwareConfig) -> Gathering:
    """Serves the store too, if it belongs on this node."""
    if config.elastic and config.elastic.address:
        return ElasticGathering(config.elastic.address, config)
    if config.node_size < config.world_size:
        if 0 in config.gpu_ranks:
            meeting.serve((config.master_ip, config.master_port))
        return Gathering((config.master_ip, config.master_port))
    port = config.master_port if config.given("master_port") and not config.elastic else 0
    address = ("127.0.0.1", meeting.serve(("127.0.0.1", port)).port)
    return Gathering(address, secrets.token_hex(8) if config.elastic else None)


def _is_local(host: str) -> bool:
    try:
        family, _, _, _, target = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family) as probe:
            probe.bind(target)
    except OSError:
        return False
    return True
