"""How torch's threads share the processor with other programs.

An OpenMP thread that waits for another spins for milliseconds. Beside a busy process it spends its turn on
that, while the thread that it waits for has no core. Sleeping at once would cost an idle machine a wake-up
for each operator, and fewer threads would round otherwise. So only the spinning follows the machine's load.
"""

import ctypes
import math
import os
import threading
import time
from importlib import import_module
from pathlib import Path

from trainkit.container import cpu_quota

_STATISTICS = Path("/proc/stat")
_WATCH_SECONDS = 0.25
# The kernel counts time in ticks of 10 ms, so a smaller shortfall is noise.
_MISSING_CORES = 0.25


def usable_cores() -> int:
    """Those that this process may run on, or its container's quota, rounded up, if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))


def limit_threads() -> None:
    """torch counts the host's cores, and threads past a quota stall each other. The user's number holds."""
    torch, cores = import_module("torch"), usable_cores()
    if not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys() and torch.get_num_threads() > cores:
        torch.set_num_threads(cores)


def adapt_spinning() -> None:
    """Call it whenever the number of threads is settled. The user's own way of waiting holds."""
    if not {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys():
        _WATCHER.follow(import_module("torch").get_num_threads())


class _LoadWatcher:
    """For the rest of the process, makes OpenMP spin only briefly whenever its threads lack cores."""

    def __init__(self) -> None:
        self._threads = 1
        self._thread = threading.Thread(target=self._watch, name="trainkit-cores", daemon=True)

    def follow(self, threads: int) -> None:
        self._threads = threads
        is_due = threads > 1 and self._thread.ident is None
        if is_due and _STATISTICS.exists() and hasattr(ctypes.CDLL(None), "GOMP_parallel"):
            self._thread.start()

    def _watch(self) -> None:
        while True:
            if self._is_crowded():
                holder = threading.Thread(target=self._hold_extra_threads, daemon=True)
                holder.start()
                holder.join()

    def _hold_extra_threads(self) -> None:
        """GNU OpenMP spins only briefly while it has more threads than the process has cores.

        That is its only switch once it has loaded. The extra threads sleep, and end with the calling one.
        """
        library, extra = ctypes.CDLL(None), max(1, len(os.sched_getaffinity(0)) + 1 - self._threads)
        library.GOMP_parallel(library.getpid, None, 1 + extra, 0)
        while self._is_crowded():
            pass

    def _is_crowded(self) -> bool:
        wanted = min(self._threads, len(os.sched_getaffinity(0)))
        return _free_cores() < wanted - _MISSING_CORES and wanted > 1


_WATCHER = _LoadWatcher()


def _free_cores() -> float:
    """Over the next moment, the mean number of this process's cores that are idle or working for it."""
    started, before = time.monotonic(), _unclaimed_seconds()
    time.sleep(_WATCH_SECONDS)
    return (_unclaimed_seconds() - before) / (time.monotonic() - started)


def _unclaimed_seconds() -> float:
    names = {f"cpu{each}" for each in os.sched_getaffinity(0)}
    rows = (line.split() for line in _STATISTICS.read_text().splitlines() if line.startswith("cpu"))
    idle_ticks = sum(int(row[4]) + int(row[5]) for row in rows if row[0] in names)
    return idle_ticks / os.sysconf("SC_CLK_TCK") + time.process_time()
