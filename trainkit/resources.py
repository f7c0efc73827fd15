"""The CPU and memory that this process may use: cgroup limits, torch's threads and the C allocator.

An OpenMP thread that waits for another spins for milliseconds. Beside a busy process it spends its turn on
that, while the thread that it waits for has no core. Sleeping at once would cost an idle machine a wake-up
for each operator, and fewer threads would round otherwise. So only the spinning follows the machine's load.
"""

import ctypes
import math
import os
import platform
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path

# Tells the C library when to hand freed tensors back to the system.


_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
LARGEST_IN_HEAP_BYTES = 2**25


def return_large_blocks(least_bytes: int = 2**20) -> None:
    """Sharding and activation checkpointing free tensors all the time, and save memory only if those go.

    glibc would serve those of up to 32 MiB from its heap, where it cannot reuse an aligned hole for a
    tensor of the same size, so the heap grows by each one. A fixed threshold maps them on their own.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, least_bytes)


def return_free_pages() -> None:
    """For work that goes block by block, where small tensors that live on pin the holes between them.

    Unlike a fixed threshold, this costs no speed, and changes nothing for the rest of the process.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_blocks() -> None:
    """For steps that each need the same memory again.

    glibc would hand the top of its heap back after each step, and the next would fault every page in anew.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        library = ctypes.CDLL(None)
        library.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # Fixing one threshold fixes both, so this one is set to where it would have grown.
        library.mallopt(_M_MMAP_THRESHOLD, LARGEST_IN_HEAP_BYTES)


# What Linux's control groups leave to this process, as in a container or a SLURM job.


_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")

# For cgroup v2 and v1: the limit, the use, and the prefix of the keys in memory.stat that count subgroups.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def cpu_quota() -> float:
    """In cores. Infinite without a quota."""
    quotas = [math.inf]
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # "max" and -1 both stand for no quota.
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def memory_bytes() -> tuple[float, float]:
    """The limit, and how much of it is free. Cached files count as free. Infinite without a limit."""
    limit = free = math.inf
    for group in _groups("memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                own, used = (int((group / name).read_text()) for name in (limit_file, use_file))
                counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cached = sum(int(counts.get(f"{prefix}{each}_file", 0)) for each in ("active", "inactive"))
                limit, free = min(limit, own), min(free, own - used + cached)
    return limit, free


def _groups(controller: str) -> Iterator[Path]:
    """The process's group and all above it. A container mounts its own group as the root."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_MOUNT / controllers / each for each in (own, *own.parents))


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
