"""The rendezvous: ranks find each other through a TCP store, and learn which are missing."""

import ipaddress
import json
import os
import secrets
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import cache

import psutil
from torch import distributed

from trainkit.comm import name_ranks
from trainkit.config.launcher import RankEnv
from trainkit.errors import UserError
from trainkit.parallel.group.failure import RendezvousTimeout

Address = tuple[str, int]

LOOPBACK = "127.0.0.1"

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Member:
    """A rank's details. `address` is its end of the route to the store, and `cores` its CPU affinity."""

    host: str
    address: str
    size: int
    node_ranks: list[int]
    cores: list[int]
    ticket: str


@cache
def serve_store(address: Address) -> distributed.TCPStore:
    """Serve a store for the life of this process. A loopback address keeps it off the network."""
    host, port = address
    try:
        if host == "localhost" or host.startswith("127."):
            listener = socket.create_server((host, port), backlog=socket.SOMAXCONN)
        else:
            dual_stack = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if dual_stack else socket.AF_INET
            listener = socket.create_server(
                ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual_stack
            )
    except OSError as error:
        raise UserError(
            f"cannot listen on port {port}: {os.strerror(error.errno or 0)}; choose another"
        ) from error
    port = listener.getsockname()[1]
    local_host = host if host.startswith("127.") else LOOPBACK
    return distributed.TCPStore(
        local_host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def connect_to_store(address: Address, timeout: float, served_by: str) -> distributed.TCPStore:
    """Connect, polling the port first, because torch's retries are noisy and overrun their timeout."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            with socket.create_connection(address, timeout=min(timeout, 5)) as probe:
                found = probe.getpeername()[0]
            return distributed.TCPStore(found, address[1], timeout=timedelta(seconds=timeout))
        except OSError as error:
            if time.monotonic() > deadline:
                reason = f"nothing answered at {address[0]}:{address[1]} within {timeout:g} s ({error})"
                raise RendezvousTimeout(f"{served_by} never joined: {reason}") from error
            time.sleep(4 * _POLL_SECONDS)


def exchange_members(
    store: distributed.Store, env: RankEnv, address: Address, timeout: float
) -> tuple[str, list[Member]]:
    """Return a key prefix that is unique to this job, and every rank's details.

    A store may outlive a job and keep its keys. Each rank is therefore admitted by a fresh ticket.
    """
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    host, ticket = socket.gethostname(), secrets.token_hex(8)
    local = Member(host, route_to(address[0]), env.size, list(env.node_ranks), cores, ticket)
    leader = f"rank 0 on {address[0]}"
    store.set(f"hello/{env.rank}", json.dumps(asdict(local)))
    if env.rank == 0:
        prefix = ticket
        _collect_members(store, prefix, env.size, timeout)
    else:
        prefix = _wait_for_key(store, f"welcome/{ticket}", timeout, f"{leader} never joined")
        store.set(f"{prefix}/here/{env.rank}", json.dumps(asdict(local)))
    roster = json.loads(_wait_for_key(store, f"{prefix}/roll", timeout + 5, f"{leader} went silent"))
    if "members" in roster:
        return prefix, [Member(**each) for each in roster["members"]]
    if env.rank == 0:
        time.sleep(10 * _POLL_SECONDS)  # The others must read the reason before the store goes.
    raise (UserError if roster["is_wrong"] else RendezvousTimeout)(roster["reason"])


def _collect_members(store: distributed.Store, prefix: str, size: int, timeout: float) -> None:
    members = {0: json.loads(store.get("hello/0"))}
    deadline = time.monotonic() + timeout
    while (missing := [rank for rank in range(size) if rank not in members]) and time.monotonic() < deadline:
        for rank in missing:
            if store.check([f"{prefix}/here/{rank}"]):
                members[rank] = json.loads(store.get(f"{prefix}/here/{rank}"))
            elif store.check([f"hello/{rank}"]):
                store.set(f"welcome/{json.loads(store.get(f'hello/{rank}'))['ticket']}", prefix)
        time.sleep(_POLL_SECONDS)
    known = {rank: each["host"] for key, each in members.items() for rank in (key, *each["node_ranks"])}
    hosts = [known.get(rank) for rank in range(size)]
    if mismatched := [rank for rank, each in members.items() if each["size"] != size]:
        other_size = members[mismatched[0]]["size"]
        reason = f"{name_ranks(mismatched, hosts)}: world_size is {other_size}, but on rank 0 it is {size}"
        roster = {"reason": reason, "is_wrong": True}
    elif missing:
        present = ", ".join(dict.fromkeys(each["host"] for each in members.values()))
        reason = f"{name_ranks(missing, hosts)} never joined within {timeout:g} s (training.timeout)"
        roster = {"reason": f"{reason}; the ranks that did are on {present}", "is_wrong": False}
    else:
        roster = {"members": [members[rank] for rank in range(size)]}
    store.set(f"{prefix}/roll", json.dumps(roster))


def _wait_for_key(store: distributed.Store, key: str, timeout: float, message: str) -> str:
    deadline = time.monotonic() + timeout
    with suppress(distributed.DistError):
        while time.monotonic() < deadline:
            if store.check([key]):
                return store.get(key).decode()
            time.sleep(_POLL_SECONDS)
    raise RendezvousTimeout(f"{message} within {timeout:g} s (training.timeout)")


def route_to(host: str) -> str:
    """This machine's address on the route to `host`. Connecting a datagram socket sends nothing."""
    *_, (family, kind, _, _, target) = sorted(
        socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM), key=lambda each: each[0] == socket.AF_INET
    )
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def interface_for(rank: int, members: Sequence[Member]) -> str | None:
    """The network interface on which the others can reach this rank.

    gloo would go by the host's name, which many systems resolve to a loopback address.
    """
    addresses = [each.address for each in (members[rank], *members)]
    external = [each for each in addresses if not ipaddress.ip_address(each).is_loopback]
    return interface_with(route_to(external[0]) if external else LOOPBACK)


def interface_with(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if any(each.address == address for each in found)), None)


def is_one_node(members: Sequence[Member]) -> bool:
    """Compare addresses too: different machines, or containers with separate networks, may share a name."""
    return len({(each.host, each.address) for each in members}) == 1
