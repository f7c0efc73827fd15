"""Collectives on JSON and bytes among a job's ranks, without torch. By default there is one rank."""

import json
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

Item = TypeVar("Item")


class Timer:
    """Times blocks by the host's clock. `parallel/timing.py` has the GPU's version."""

    serializes = False
    """Whether computation waits for a collective on another stream, whose full time then counts."""

    @contextmanager
    def timing(self, count: Callable[[float], None]) -> Iterator[None]:
        """Call `count` with the block's seconds, once they are known."""
        started = time.perf_counter()
        yield
        count(time.perf_counter() - started)

    def collect(self, *, wait: bool = False) -> None:
        """Count the blocks that the device has finished or, with `wait`, all of them."""


_HOST_TIMER = Timer()


@dataclass
class Meter:
    """A rank's traffic, as ring collectives would send it, and its time waiting or in sharded attention."""

    bytes_sent: float = 0.0
    host_bytes: float = 0.0
    """The part of `bytes_sent` that went through a `Comm`: token ids and messages."""
    gradient_bytes: float = 0.0
    uncompressed_gradient_bytes: float = 0.0
    seconds_waiting: float = 0.0
    seconds_attending: float = 0.0
    timer: Timer = field(default_factory=Timer)
    _loop_thread: int = field(default_factory=threading.get_ident)

    @property
    def compression_ratio(self) -> float:
        return self.uncompressed_gradient_bytes / self.gradient_bytes if self.gradient_bytes else 1.0

    def waiting(self) -> AbstractContextManager[None]:
        """Time a collective on the model's tensors."""
        return self.timer.timing(self._count_waiting)

    def host_collective(self) -> AbstractContextManager[None]:
        """Time a host-side collective. Only the training loop's thread counts as waiting."""
        is_loop = threading.get_ident() == self._loop_thread
        return _HOST_TIMER.timing(self._count_waiting) if is_loop else nullcontext()

    def attending(self) -> AbstractContextManager[None]:
        return self.timer.timing(self._count_attending)

    def _count_waiting(self, seconds: float) -> None:
        self.seconds_waiting += seconds

    def _count_attending(self, seconds: float) -> None:
        self.seconds_attending += seconds


class DataRank:
    """A data-parallel rank. The ranks that split one micro-batch share it."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def share(self, items: Iterable[Item]) -> Iterator[Item]:
        """This rank's items, distributed round-robin."""
        return islice(items, self.rank, None, self.size)


class Comm(DataRank):
    """A group for host-side collectives. All its ranks must make the same calls, in the same order.

    This base class is the group of one process. Values are sent as JSON or bytes, so nothing from the network
    is ever unpickled.
    """

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def is_waiting(self) -> bool:
        """Whether some thread is within an `exchange`."""
        return False

    def exchange(self, payload: bytes) -> list[bytes]:
        """All-gather: every rank's payload, in rank order."""
        return [payload]

    def sum(self, *values: float) -> list[float]:
        return list(values)

    def max(self, *values: float) -> list[float]:
        return list(values)

    def close(self) -> None:
        """Unblock the ranks that wait in a collective which this one will never reach."""

    def barrier(self) -> None:
        self.sum(0)

    def gather(self, value: Any) -> list[Any]:
        return [json.loads(each) for each in self.exchange(json.dumps(value).encode())]

    def from_leader(self, value: Any) -> Any:
        return self.gather(value if self.is_leader else None)[0]


SINGLE_PROCESS = Comm()


def interleave(shares: Sequence[Sequence[Item]]) -> list[Item]:
    """The inverse of `DataRank.share`: all ranks' items, in their original order."""
    return [shares[index % len(shares)][index // len(shares)] for index in range(sum(map(len, shares)))]


@dataclass(frozen=True)
class DistContext:
    """A rank's view of its job. Each thread that communicates has a separate `Comm`.

    hosts, nodes: each rank's host name, and its node's number.
    job: an id that stays the same across an elastic job's restarts. None for other jobs.
    """

    control: Comm = SINGLE_PROCESS
    data: Comm = SINGLE_PROCESS
    saving: Comm = SINGLE_PROCESS
    hosts: Sequence[str] = field(default_factory=lambda: [socket.gethostname()])
    nodes: Sequence[int] = (0,)
    local_rank: int = 0
    job: str | None = None
    meter: Meter = field(default_factory=Meter)

    @property
    def rank(self) -> int:
        return self.control.rank

    @property
    def size(self) -> int:
        return self.control.size

    @property
    def is_leader(self) -> bool:
        return self.control.is_leader

    @property
    def node_ranks(self) -> list[int]:
        return [rank for rank, node in enumerate(self.nodes) if node == self.nodes[self.rank]]


def name_ranks(ranks: Sequence[int], hosts: Sequence[str | None]) -> str:
    """As in "rank 2 on node-b, rank 3 on node-b and 7 more"."""
    named = [f"rank {rank} on {hosts[rank]}" if hosts[rank] else f"rank {rank}" for rank in ranks[:4]]
    return ", ".join(named) + (f" and {len(ranks) - 4} more" if len(ranks) > 4 else "")
