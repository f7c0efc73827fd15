"""Makes this process a rank of a job."""

import logging
import math
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributed

from trainkit.config.distributed import RendezvousConfig
from trainkit.config.launcher import RankEnv
from trainkit.container import cpu_quota
from trainkit.cores import adapt_spinning, limit_threads
from trainkit.errors import Interrupted, UserError
from trainkit.model.placement import pick_device
from trainkit.parallel import meeting
from trainkit.parallel.failure import Failure
from trainkit.parallel.groups import PATIENCE, GlooComm, new_subgroup
from trainkit.parallel.tether import die_with
from trainkit.parallel.timing import time_on
from trainkit.parallel.watch import Heartbeat, heartbeat_store, supersede
from trainkit.peers import DistContext, Meter, name_ranks
from trainkit.runs.logs import files_only, say

logger = logging.getLogger(__name__)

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
        meeting.serve_store(address)
    door = (meeting.LOOPBACK, place.tunnel_port) if place.tunnel_port else address
    store = meeting.connect_to_store(door, config.timeout, f"rank 0 on {address[0]}")
    prefix, members = meeting.exchange_members(store, place, address, config.timeout)
    if terms.job and place.rank == 0:
        supersede(store, prefix)
    hosts = [each.host for each in members]
    store_name = f"the store at {address[0]}:{address[1]}" if terms.job else f"rank 0 on {hosts[0]}"
    # A connection serves one call at a time, and setting groups up blocks the first for long.
    own_line = heartbeat_store(meeting.connect_to_store(door, config.timeout, store_name), prefix)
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


def _choose_interfaces(rank: int, members: Sequence[meeting.Member]) -> None:
    """Unless the user has. NCCL would listen on an outer interface even where no rank is outside."""
    if interface := meeting.interface_for(rank, members):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if meeting.is_one_node(members) and (loopback := meeting.interface_with(meeting.LOOPBACK)):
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


def _share_cores(rank: int, members: Sequence[meeting.Member]) -> None:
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
