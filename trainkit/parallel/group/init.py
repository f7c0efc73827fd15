"""Joins this process to a distributed job, and creates its process groups and host-side `Comm`s."""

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
from trainkit.kernels.device import SEVERAL_RANKS, pick_device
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

# Heartbeats catch dead ranks, so a collective may wait as long as any healthy job could need.
PATIENCE = timedelta(days=1)
_CLOSING = -1
# Launchers whose ranks must end with them. Ranks that a shell started may outlive it.
_SUPERVISED = ("TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


def new_subgroup(groups: Sequence[Sequence[int]], backend: str | None = None) -> Any:
    """Create disjoint process groups, and return this rank's, if it is in one. Every rank must call it."""
    members = [list(each) for each in groups]
    return distributed.new_subgroups_by_enumeration(members, timeout=PATIENCE, backend=backend)[0]


class GlooComm(Comm):
    """Host-side collectives over a gloo group that nothing else uses."""

    def __init__(self, group: distributed.ProcessGroup, meter: Meter) -> None:
        super().__init__(group.rank(), group.size())
        self._group = group
        self._meter = meter
        self._lock = threading.Lock()
        self._is_closed = False

    @property
    def is_waiting(self) -> bool:
        return self._lock.locked()

    def exchange(self, payload: bytes) -> list[bytes]:
        with self._lock, self._meter.host_collective():
            if self._is_closed or _CLOSING in (sizes := self._gather_sizes(len(payload))):
                raise RunError("the other ranks have finished")
            local = np.zeros(max(*sizes, 1), np.uint8)
            local[: len(payload)] = np.frombuffer(payload, np.uint8)
            return [each[:size].tobytes() for each, size in zip(self._all_gather(local), sizes, strict=True)]

    def close(self) -> None:
        # A prefetch thread may be further ahead on one rank than on another. This matches its next call.
        with self._lock:
            if not self._is_closed:
                self._gather_sizes(_CLOSING)

    def sum(self, *values: float) -> list[float]:
        return self._all_reduce(values, distributed.ReduceOp.SUM)

    def max(self, *values: float) -> list[float]:
        return self._all_reduce(values, distributed.ReduceOp.MAX)

    def _gather_sizes(self, size: int) -> list[int]:
        sizes = [int(each[0]) for each in self._all_gather(np.array([size], np.int64))]
        self._is_closed = _CLOSING in sizes
        return sizes

    def _all_gather(self, local: np.ndarray[Any, Any]) -> list[np.ndarray[Any, Any]]:
        parts = [np.empty_like(local) for _ in range(self.size)]
        distributed.all_gather(list(map(torch.from_numpy, parts)), torch.from_numpy(local), self._group)
        self._meter.bytes_sent += local.nbytes * (self.size - 1)
        self._meter.host_bytes += local.nbytes * (self.size - 1)
        return parts

    def _all_reduce(self, values: Sequence[float], operation: Any) -> list[float]:
        numbers = torch.tensor(values, dtype=torch.float64, device="cpu")
        with self._meter.host_collective():
            distributed.all_reduce(numbers, operation, self._group)
        return numbers.tolist()


def print_failure(failure: Failure) -> None:
    """Report another rank's failure, where no trainkit launcher does so."""
    files_only.error("%s", failure.message)
    say(f"error: {failure.headline}")


@dataclass(frozen=True)
class JoinOptions:
    """`silence` is the heartbeat timeout, in seconds. See `Heartbeat` for `announce`."""

    silence: float
    announce: Callable[[Failure], None] = print_failure
    job: str | None = None


def init_distributed(
    env: RankEnv, config: RendezvousConfig, options: JoinOptions
) -> tuple[DistContext, Heartbeat]:
    """Rendezvous with the other ranks, start the heartbeat, and initialize torch's default group."""
    if any(name in os.environ for name in _SUPERVISED):
        die_with(os.getppid())
    address = (env.host or config.master_ip, env.port or config.master_port)
    if env.rank == 0 and not env.store_is_up:
        serve_store(address)
    store_address = (LOOPBACK, env.tunnel_port) if env.tunnel_port else address
    store = connect_to_store(store_address, config.timeout, f"rank 0 on {address[0]}")
    prefix, members = exchange_members(store, env, address, config.timeout)
    if options.job and env.rank == 0:
        supersede(store, prefix)
    hosts = [each.host for each in members]
    store_name = f"the store at {address[0]}:{address[1]}" if options.job else f"rank 0 on {hosts[0]}"
    # A connection serves one call at a time, and creating groups blocks the first for long.
    beats = heartbeat_store(connect_to_store(store_address, config.timeout, store_name), prefix)
    heartbeat = Heartbeat(beats, env.rank, hosts, store_name, options.silence, options.announce)
    try:
        _share_cores(env.rank, members)
        _choose_interfaces(env.rank, members)
        device = pick_device(
            config.device,
            index=env.local_rank,
            hint="training.device=cpu",
            beyond_webgpu=SEVERAL_RANKS if env.size > 1 else None,
        )
        job_store = distributed.PrefixStore(prefix, store)
        job_store.set_timeout(PATIENCE)
        _check_gpu_not_shared(job_store, env, hosts, device)
        _init_default_group(job_store, env, config, device)
        nodes = [(each.host, *each.node_ranks[:1]) for each in members]
        world = _make_context(nodes, env.local_rank, options.job)
        time_on(device, world.meter)
        return world, heartbeat
    except BaseException as error:
        heartbeat.report(error)
        raise


@contextmanager
def distributed_job(env: RankEnv, config: RendezvousConfig, options: JoinOptions) -> Iterator[DistContext]:
    """Run a block as a rank. An error ends every rank: the first to fail raises it, and the others exit."""
    world, heartbeat = init_distributed(env, config, options)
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
        heartbeat.stop()
        world.control.barrier()  # The store must stay until no rank beats any more.
    except BaseException as error:
        heartbeat.report(error)
        raise
    distributed.destroy_process_group()
    if stop:
        raise stop


def from_default_group() -> DistContext:
    """The context of a default process group that the caller has initialized."""
    comm = GlooComm(new_subgroup([range(distributed.get_world_size())], "gloo"), Meter())
    hosts, rank = comm.gather(socket.gethostname()), distributed.get_rank()
    return _make_context([(host,) for host in hosts], hosts[:rank].count(hosts[rank]), None)


def _make_context(nodes: Sequence[tuple[object, ...]], local_rank: int, job: str | None) -> DistContext:
    """`nodes` identify each rank's node, and start with its host."""
    meter = Meter()
    control, data, saving = (GlooComm(new_subgroup([range(len(nodes))], "gloo"), meter) for _ in range(3))
    numbers = {node: number for number, node in enumerate(dict.fromkeys(nodes))}
    hosts = [str(node[0]) for node in nodes]
    node_numbers = [numbers[node] for node in nodes]
    return DistContext(control, data, saving, hosts, node_numbers, local_rank, job, meter)


def _choose_interfaces(rank: int, members: Sequence[Member]) -> None:
    """Set gloo's and NCCL's interfaces, unless the user has. NCCL would use an external one on one node."""
    if interface := interface_for(rank, members):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if is_one_node(members) and (loopback := interface_with(LOOPBACK)):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={loopback}")  # Without the sign it is a prefix.


def _check_gpu_not_shared(
    store: distributed.Store, env: RankEnv, hosts: Sequence[str], device: torch.device
) -> None:
    """Compare GPU identities. A count would not do: a rank that sees one GPU may or may not share it."""
    local = _gpu_identity(device)
    store.set(f"gpu/{env.rank}", local)
    if not local:
        return
    neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[env.rank]]
    gpus = {rank: store.get(f"gpu/{rank}").decode() for rank in neighbours}
    if len(sharing := [rank for rank in neighbours if gpus[rank] == local]) > 1:
        raise UserError(
            f"{name_ranks(sharing, hosts)} would share one GPU: {env.launcher} started {len(neighbours)}"
            f" ranks there, and they have {len(set(gpus.values()) - {''})} GPU(s) among them; start one rank"
            " for each GPU, or set training.device=cpu"
        )


def _gpu_identity(device: torch.device) -> str:
    """An id that is the same in every process of a host, whichever devices it sees. Empty for the CPU."""
    if device.type not in ("cuda", "xpu"):
        return ""
    properties = torch.get_device_module(device).get_device_properties(device)
    # The instances of a partitioned GPU can report their parent's properties.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    instance = [each for each in visible[device.index : device.index + 1] if each.startswith("MIG-")]
    return f"{properties.uuid} {getattr(properties, 'pci_bus_id', '')} {instance}"


def _init_default_group(
    store: distributed.Store, env: RankEnv, config: RendezvousConfig, device: torch.device
) -> None:
    backend = distributed.get_default_backend_for_device(device)
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
        backend = config.gpu_backend if config.given("gpu_backend") else backend
    elif config.given("gpu_backend") and config.gpu_backend != backend and env.rank == 0:
        logger.warning("gpu_backend has no effect on the CPU, where ranks always use gloo")
    distributed.init_process_group(backend, store=store, rank=env.rank, world_size=env.size, timeout=PATIENCE)


def _share_cores(rank: int, members: Sequence[Member]) -> None:
    """Divide torch's threads among the ranks on the same cores, unless the user has set their number.

    A container's quota covers all of a host's ranks, even if each is bound to separate cores.
    """
    if "OMP_NUM_THREADS" not in os.environ:
        limit_threads()
        local, quota = members[rank], cpu_quota()
        neighbours = [each for each in members if each.host == local.host]
        sharing = sum(not local.cores or bool({*local.cores} & {*each.cores}) for each in neighbours)
        threads = min(torch.get_num_threads() / sharing, quota / len(neighbours))
        torch.set_num_threads(max(1, math.floor(threads)))
    adapt_spinning()
