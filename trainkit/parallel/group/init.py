"""Makes this process a rank of a job, and makes its process groups."""

import logging
import math
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import distributed

from trainkit.comm import Comm, DistContext, Meter, name_ranks
from trainkit.config.launcher import RankEnv
from trainkit.config.sections.distributed import RendezvousConfig
from trainkit.console import files_only, say
from trainkit.errors import Interrupted, RunError, UserError
from trainkit.kernels.device import pick_device
from trainkit.parallel.group.failure import Failure, die_with
from trainkit.parallel.group.heartbeat import Heartbeat, heartbeat_store, supersede
from trainkit.parallel.group.store import (
    LOOPBACK,
    Member,
    connect_to_store,
    exchange_members,
    interface_for,
    interface_with,
    is_one_node,
    serve_store,
)
from trainkit.parallel.timing import time_on
from trainkit.resources import adapt_spinning, cpu_quota, limit_threads

logger = logging.getLogger(__name__)

# Process groups, and `Comm` that talk through one.


# Heartbeats catch dead ranks, so a collective may wait as long as any healthy job could need.
PATIENCE = timedelta(days=1)
_CLOSING = -1


def new_subgroup(groups: Sequence[Sequence[int]], backend: str | None = None) -> Any:
    """Makes disjoint groups, and returns this rank's, if it is in one. Every rank must call it."""
    members = [list(each) for each in groups]
    return distributed.new_subgroups_by_enumeration(members, timeout=PATIENCE, backend=backend)[0]


class GlooComm(Comm):
    """`group` is a gloo group that nothing else uses."""

    def __init__(self, group: distributed.ProcessGroup, meter: Meter) -> None:
        super().__init__(group.rank(), group.size())
        self._group = group
        self._meter = meter
        self._turn = threading.Lock()
        self._is_closed = False

    @property
    def is_waiting(self) -> bool:
        return self._turn.locked()

    def exchange(self, payload: bytes) -> list[bytes]:
        with self._turn, self._meter.talking():
            if self._is_closed or _CLOSING in (sizes := self._announce(len(payload))):
                raise RunError("the other ranks have finished")
            own = np.zeros(max(*sizes, 1), np.uint8)
            own[: len(payload)] = np.frombuffer(payload, np.uint8)
            return [each[:size].tobytes() for each, size in zip(self._gathered(own), sizes, strict=True)]

    def close(self) -> None:
        # A thread that reads ahead may be further on in one rank than in another. This meets its next call.
        with self._turn:
            if not self._is_closed:
                self._announce(_CLOSING)

    def sum(self, *values: float) -> list[float]:
        return self._reduced(values, distributed.ReduceOp.SUM)

    def max(self, *values: float) -> list[float]:
        return self._reduced(values, distributed.ReduceOp.MAX)

    def _announce(self, size: int) -> list[int]:
        sizes = [int(each[0]) for each in self._gathered(np.array([size], np.int64))]
        self._is_closed = _CLOSING in sizes
        return sizes

    def _gathered(self, own: np.ndarray[Any, Any]) -> list[np.ndarray[Any, Any]]:
        parts = [np.empty_like(own) for _ in range(self.size)]
        distributed.all_gather(list(map(torch.from_numpy, parts)), torch.from_numpy(own), self._group)
        self._meter.bytes_sent += own.nbytes * (self.size - 1)
        self._meter.talk_bytes += own.nbytes * (self.size - 1)
        return parts

    def _reduced(self, values: Sequence[float], operation: Any) -> list[float]:
        numbers = torch.tensor(values, dtype=torch.float64, device="cpu")
        with self._meter.talking():
            distributed.all_reduce(numbers, operation, self._group)
        return numbers.tolist()


# Ranks that a shell started by hand may well outlive it.
_SUPERVISED = ("TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def print_failure(failure: Failure) -> None:
    """For a rank that ends for another's failure, and has no launcher of ours to speak for it."""
    files_only.error("%s", failure.message)
    say(f"error: {failure.headline}")


@dataclass(frozen=True)
class JoinOptions:
    """`silence` is the seconds after which a rank counts as dead. See `Heartbeat` for `announce`."""

    silence: float
    announce: Callable[[Failure], None] = print_failure
    job: str | None = None


def init_distributed(
    place: RankEnv, config: RendezvousConfig, terms: JoinOptions
) -> tuple[DistContext, Heartbeat]:
    """Meets the other ranks, starts the heartbeat, and sets up torch's default process group."""
    if any(name in os.environ for name in _SUPERVISED):
        die_with(os.getppid())
    address = (place.host or config.master_ip, place.port or config.master_port)
    if place.rank == 0 and not place.store_is_up:
        serve_store(address)
    door = (LOOPBACK, place.tunnel_port) if place.tunnel_port else address
    store = connect_to_store(door, config.timeout, f"rank 0 on {address[0]}")
    prefix, members = exchange_members(store, place, address, config.timeout)
    if terms.job and place.rank == 0:
        supersede(store, prefix)
    hosts = [each.host for each in members]
    store_name = f"the store at {address[0]}:{address[1]}" if terms.job else f"rank 0 on {hosts[0]}"
    # A connection serves one call at a time, and setting groups up blocks the first for long.
    own_line = heartbeat_store(connect_to_store(door, config.timeout, store_name), prefix)
    watch = Heartbeat(own_line, place.rank, hosts, store_name, terms.silence, terms.announce)
    try:
        _share_cores(place.rank, members)
        _choose_interfaces(place.rank, members)
        device = pick_device(config.device, index=place.local_rank, hint="training.device=cpu")
        own_store = distributed.PrefixStore(prefix, store)
        own_store.set_timeout(PATIENCE)
        _check_own_gpu(own_store, place, hosts, device)
        _start_default_group(own_store, place, config, device)
        nodes = [(each.host, *each.node_ranks[:1]) for each in members]
        world = _world(nodes, place.local_rank, terms.job)
        time_on(device, world.meter)
        return world, watch
    except BaseException as error:
        watch.report(error)
        raise


@contextmanager
def distributed_job(place: RankEnv, config: RendezvousConfig, terms: JoinOptions) -> Iterator[DistContext]:
    """An error in the block ends every rank. The rank that failed first raises it; the others exit."""
    world, watch = init_distributed(place, config, terms)
    stop = None
    try:
        try:
            yield world
        except Interrupted as interruption:
            if not interruption.is_agreed:
                raise
            stop = interruption
        world.data.close()
        world.control.barrier()
        watch.stop()
        world.control.barrier()  # The store must stay until no rank beats any more.
    except BaseException as error:
        watch.report(error)
        raise
    distributed.destroy_process_group()
    if stop:
        raise stop


def from_default_group() -> DistContext:
    """The team of a process group that the caller has set up."""
    meter = Meter()
    hosts = GlooComm(new_subgroup([range(distributed.get_world_size())], "gloo"), meter).gather(
        socket.gethostname()
    )
    rank = distributed.get_rank()
    return _world([(host,) for host in hosts], hosts[:rank].count(hosts[rank]), None)


def _world(nodes: Sequence[tuple[object, ...]], local_rank: int, job: str | None) -> DistContext:
    """`nodes` identify each rank's node, and start with its host."""
    meter = Meter()
    control, data, saving = (GlooComm(new_subgroup([range(len(nodes))], "gloo"), meter) for _ in range(3))
    numbers = {node: number for number, node in enumerate(dict.fromkeys(nodes))}
    hosts = [str(node[0]) for node in nodes]
    return DistContext(
        control, data, saving, hosts, [numbers[node] for node in nodes], local_rank, job, meter
    )


def _choose_interfaces(rank: int, members: Sequence[Member]) -> None:
    """Unless the user has. NCCL would listen on an outer interface even where no rank is outside."""
    if interface := interface_for(rank, members):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if is_one_node(members) and (loopback := interface_with(LOOPBACK)):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={loopback}")  # Without the sign it is a prefix.


def _check_own_gpu(
    store: distributed.Store, place: RankEnv, hosts: Sequence[str], device: torch.device
) -> None:
    """Counting would not do: a rank that sees one GPU may see its own, or the only one."""
    own = _gpu_identity(device)
    store.set(f"gpu/{place.rank}", own)
    if not own:
        return
    neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[place.rank]]
    gpus = {rank: store.get(f"gpu/{rank}").decode() for rank in neighbours}
    if len(sharing := [rank for rank in neighbours if gpus[rank] == own]) > 1:
        raise UserError(
            f"{name_ranks(sharing, hosts)} would share one GPU: {place.launcher} started {len(neighbours)}"
            f" ranks there, and they have {len(set(gpus.values()) - {''})} GPU(s) among them; start one rank"
            " for each GPU, or set training.device=cpu"
        )


def _gpu_identity(device: torch.device) -> str:
    """The same in every process of a host, whichever devices it is shown. Empty for the CPU."""
    if device.type not in ("cuda", "xpu"):
        return ""
    properties = torch.get_device_module(device).get_device_properties(device)
    # The instances of a partitioned GPU can report their parent's properties.
    shown = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    instance = [each for each in shown[device.index : device.index + 1] if each.startswith("MIG-")]
    return f"{properties.uuid} {getattr(properties, 'pci_bus_id', '')} {instance}"


def _start_default_group(
    store: distributed.Store, place: RankEnv, config: RendezvousConfig, device: torch.device
) -> None:
    backend = distributed.get_default_backend_for_device(device)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
        backend = config.gpu_backend if config.given("gpu_backend") else backend
    elif config.given("gpu_backend") and config.gpu_backend != backend and place.rank == 0:
        logger.warning("gpu_backend has no effect on the CPU, where ranks talk through gloo")
    distributed.init_process_group(
        backend, store=store, rank=place.rank, world_size=place.size, timeout=PATIENCE
    )


def _share_cores(rank: int, members: Sequence[Member]) -> None:
    """Divides torch's threads by the ranks that run on the same cores, unless the user has set them.

    A container's quota is for all of a host's ranks, even if each is bound to cores of its own.
    """
    if "OMP_NUM_THREADS" not in os.environ:
        limit_threads()
        own, quota = members[rank], cpu_quota()
        neighbours = [each for each in members if each.host == own.host]
        rivals = sum(not own.cores or bool({*own.cores} & {*each.cores}) for each in neighbours)
        threads = min(torch.get_num_threads() / rivals, quota / len(neighbours))
        torch.set_num_threads(max(1, math.floor(threads)))
    adapt_spinning()
