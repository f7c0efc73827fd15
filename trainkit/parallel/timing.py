"""Where a rank's time and memory go: timers for phases and collectives, and the table of ranks."""

import resource
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.comm import Meter, Timer
from trainkit.kernels.device import peak_device_bytes, synchronize
from trainkit.parallel.sequence.partition import imbalance
from trainkit.parallel.state import local_tensor

COMMUNICATION, OTHER = "communication", "other"
BESIDE_TRAINING = ("validation", "saving")
PHASES = (
    "data",
    "copying",
    "embedding",
    "forward",
    "loss",
    "backward",
    COMMUNICATION,
    "clipping",
    "optimizer",
    *BESIDE_TRAINING,
    OTHER,
)

_COLUMNS = {
    "rank": "rank",
    "host": "host",
    "parameter_bytes": "parameters",
    "optimizer_bytes": "optimizer",
    "peak_bytes": "peak",
    "bytes_sent": "sent",
    "seconds_computing": "computing",
    "seconds_waiting": "waiting",
    "tokens": "tokens",
    "attention_pairs": "pairs",
}


class Stopwatch:
    """Splits its laps' time into computing and waiting for other ranks, and counts the tensors sent."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._seconds = self._seconds_waiting = self.bytes_sent = 0.0
        self.start()

    def start(self) -> None:
        self._meter.timer.collect()
        self._started, self._waited_before = time.perf_counter(), self._meter.seconds_waiting
        self._sent_before = self._meter.bytes_sent - self._meter.host_bytes

    def lap(self) -> float:
        """Counts and returns the seconds since the last lap or `start`."""
        started, waited_before = self._started, self._waited_before
        self.bytes_sent += self._meter.bytes_sent - self._meter.host_bytes - self._sent_before
        self.start()
        self._seconds += self._started - started
        self._seconds_waiting += self._waited_before - waited_before
        return self._started - started

    def totals(self) -> dict[str, float]:
        waiting = self._seconds_waiting
        return {"seconds_computing": self._seconds - waiting, "seconds_waiting": waiting}


def bytes_of(tensors: Iterable[Tensor | None]) -> int:
    """Of a sharded tensor, the local shard counts."""
    return sum(local_tensor(each).nbytes for each in tensors if each is not None)


def peak_bytes(device: torch.device) -> int:
    """The most memory that this process has held: tensors on an accelerator, or all of it on the CPU."""
    if device.type not in ("cpu", "mps"):
        return peak_device_bytes(device)
    # Linux's getrusage would include the peak of the process that started this one.
    status = Path("/proc/self/status")
    if status.exists() and (after := status.read_text().partition("VmHWM:")[2]):
        return int(after.split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def rank_table(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    """The lines of a table of what each rank holds and has done, from the metrics log's `"ranks"` rows."""
    keys = [key for key in _COLUMNS if key in rows[0]]
    cells = [
        [_COLUMNS[key] for key in keys],
        *([_format_cell(key, row[key]) for key in keys] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield from ("  ".join(map(str.rjust, line, widths)) for line in cells)
    if "tokens" in keys:
        tokens, pairs = (imbalance([row[key] for row in rows]) for key in ("tokens", "attention_pairs"))
        yield f"Between ranks, tokens differ by {tokens:.1%} and unmasked query-key pairs by {pairs:.1%}"


def _format_cell(key: str, value: Any) -> str:
    if "bytes" in key:
        return f"{value / 2**20:,.1f} MiB"
    return f"{value:,.1f} s" if "seconds" in key else value if key == "host" else f"{value:,}"


def time_on(device: torch.device, meter: Meter) -> None:
    """Makes `meter` time collectives on a GPU by events. The compute stream must be the current one."""
    if device.type in ("cuda", "xpu"):
        meter.timer = _EventTimer(device)


class _EventTimer(Timer):
    """Times collectives on a GPU, where a call only queues work, and the host's clock would show nothing.

    It records an event on the compute stream at each end of a block, and reads both once they have passed.
    A collective thus counts for as long as it stalls that stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.accelerator.current_stream(device)
        self._pending: deque[tuple[torch.Event, torch.Event, Callable[[float], None]]] = deque()
        self._lock = threading.Lock()  # Backward passes run on another thread.

    @contextmanager
    def timing(self, count: Callable[[float], None]) -> Iterator[None]:
        start = self._record()
        yield
        if self.serializes and (current := torch.accelerator.current_stream(self._device)) != self._stream:
            self._stream.wait_stream(current)
        self._pending.append((start, self._record(), count))
        self.collect()

    def collect(self, *, wait: bool = False) -> None:
        with self._lock:
            while self._pending and (wait or self._pending[0][1].query()):
                start, end, count = self._pending.popleft()
                if wait:
                    end.synchronize()
                count(start.elapsed_time(end) / 1000)

    def _record(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record(self._stream)
        return event


class PhaseTimer:
    """The timer of a run without profiling. It reads no time, and never waits for the device."""

    def phase(self, name: str) -> AbstractContextManager[object]:
        return nullcontext()


UNTIMED = PhaseTimer()


class RunningPhaseTimer(PhaseTimer):
    """Every moment belongs to just one phase, so the phases add up to the wall time.

    Waiting for other ranks counts as communication, in whichever phase of training it happens.
    """

    def __init__(self, device: torch.device, meter: Meter) -> None:
        self._device = device
        self._meter = meter
        self._seconds: dict[str, float] = defaultdict(float)
        self._current = OTHER
        self.last_read, self._waited = time.perf_counter(), meter.seconds_waiting

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._current
        self.switch(name)
        with torch.profiler.record_function(name):
            yield
            self.switch(outer)

    def switch(self, name: str) -> None:
        if self._device.type != "cpu":
            # Queued kernels would otherwise count towards whichever phase first waits for them.
            synchronize(self._device)
            self._meter.timer.collect()
        now, waited = time.perf_counter(), self._meter.seconds_waiting
        elapsed = now - self.last_read
        waiting = 0.0 if self._current in BESIDE_TRAINING else min(waited - self._waited, elapsed)
        self._seconds[self._current] += elapsed - waiting
        self._seconds[COMMUNICATION] += waiting
        self._current, self.last_read, self._waited = name, now, waited

    def read(self) -> dict[str, float]:
        """The seconds of each phase so far."""
        self.switch(self._current)
        return dict(self._seconds)
