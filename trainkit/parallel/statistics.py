"""What each rank holds and has done, as `"ranks"` rows and as a table."""

import resource
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.parallel.layout import local_tensor
from trainkit.parallel.sequence.division import imbalance
from trainkit.peers import Meter


class Stopwatch:
    """Splits its laps' time into computing and waiting for other ranks, and counts the tensors sent."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._seconds = self._seconds_waiting = self.bytes_sent = 0.0
        self.start()

    def start(self) -> None:
        self._meter.timer.collect()
        self._started, self._waited_before = time.perf_counter(), self._meter.seconds_waiting
        self._sent_before = self._meter.bytes_sent - self._meter.talk_bytes

    def lap(self) -> float:
        """Counts and returns the seconds since the last lap or `start`."""
        started, waited_before = self._started, self._waited_before
        self.bytes_sent += self._meter.bytes_sent - self._meter.talk_bytes - self._sent_before
        self.start()
        self._seconds += self._started - started
        self._seconds_waiting += self._waited_before - waited_before
        return self._started - started

    def totals(self) -> dict[str, float]:
        waiting = self._seconds_waiting
        return {"seconds_computing": self._seconds - waiting, "seconds_waiting": waiting}


def bytes_of(tensors: Iterable[Tensor | None]) -> int:
    """Of a sharded tensor, this rank's part counts."""
    return sum(local_tensor(each).nbytes for each in tensors if each is not None)


def peak_bytes(device: torch.device) -> int:
    """The most memory that this process has held: tensors on an accelerator, or all of it on the CPU."""
    if device.type not in ("cpu", "mps"):
        return torch.accelerator.max_memory_allocated(device)
    # Linux's getrusage would include the peak of the process that started this one.
    status = Path("/proc/self/status")
    if status.exists() and (after := status.read_text().partition("VmHWM:")[2]):
        return int(after.split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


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


def rank_table(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    keys = [key for key in _COLUMNS if key in rows[0]]
    cells = [[_COLUMNS[key] for key in keys], *([_shown(key, row[key]) for key in keys] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield from ("  ".join(map(str.rjust, line, widths)) for line in cells)
    if "tokens" in keys:
        tokens, pairs = (imbalance([row[key] for row in rows]) for key in ("tokens", "attention_pairs"))
        yield f"Between ranks, tokens differ by {tokens:.1%} and unmasked query-key pairs by {pairs:.1%}"


def _shown(key: str, value: Any) -> str:
    if "bytes" in key:
        return f"{value / 2**20:,.1f} MiB"
    return f"{value:,.1f} s" if "seconds" in key else value if key == "host" else f"{value:,}"
