"""The CPU and memory that this process may use: cgroup limits, torch's threads and the C allocator."""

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

LARGEST_IN_HEAP_BYTES = 2**25
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_MEMBERSHIP = Path("/proc/self/cgroup")
_MOUNT = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the limit, the usage, and the prefix of memory.stat's keys that count subgroups.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)

_STATISTICS = Path("/proc/stat")
_WATCH_SECONDS = 0.25
# The kernel counts time in ticks of 10 ms, so a smaller shortfall is noise.
_MISSING_CORES = 0.25


def return_large_blocks(least_bytes: int = 2**20) -> None:
    """Make glibc return freed tensors to the system, or sharding and activation checkpointing save nothing.

    glibc would serve blocks of up to 32 MiB from its heap, where it cannot reuse an aligned hole for a tensor
    of the same size, so the heap grows by each one. A fixed threshold makes it mmap them.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, least_bytes)


def return_free_pages() -> None:
    """Trim the heap, for block-by-block work in which small, long-lived tensors fragment it.

    Unlike a fixed threshold, this costs no speed, and changes nothing for the rest of the process.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_blocks() -> None:
    """Make glibc keep freed memory, for steps that each need the same amount again.

    It would trim its heap after each step, and the next would fault every page in again.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        library = ctypes.CDLL(None)
        library.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # Fixing one threshold fixes both, so this one is set to where it would have grown.
        library.mallopt(_M_MMAP_THRESHOLD, LARGEST_IN_HEAP_BYTES)


def cpu_quota() -> float:
    """The cgroup's CPU quota in cores, as in a container or a SLURM job. Infinite without one."""
    quotas = [math.inf]
    for group in _groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            # "max" and -1 both stand for no quota.
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def memory_bytes() -> tuple[float, float]:
    """The cgroup's memory limit, and how much of it is free, page cache included. Infinite without one."""
    limit = free = math.inf
    for group in _groups("memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                maximum, used = (int((group / name).read_text()) for name in (limit_file, use_file))
                counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cached = sum(int(counts.get(f"{prefix}{each}_file", 0)) for each in ("active", "inactive"))
                limit, free = min(limit, maximum), min(free, maximum - used + cached)
    return limit, free


def _groups(controller: str) -> Iterator[Path]:
    """The process's cgroup and its ancestors. A container mounts its cgroup as the root."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            leaf = Path(path.lstrip("/"))
            yield from (_MOUNT / controllers / each for each in (leaf, *leaf.parents))


def usable_cores() -> int:
    """The cores in this process's affinity mask, or its cgroup's quota, rounded up, if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))


def limit_threads() -> None:
    """Cap torch's threads at the usable cores, unless the user set a number. torch counts the host's."""
    torch, cores = import_module("torch"), usable_cores()
    if not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys() and torch.get_num_threads() > cores:
        torch.set_num_threads(cores)


def adapt_spinning() -> None:
    """Make OpenMP's spin-waiting follow the machine's load, unless the user set a wait policy.

    A waiting OpenMP thread spins for milliseconds. Next to a busy process it wastes its time slice, while the
    thread that it waits for has no core. Sleeping at once would cost an idle machine a wake-up for each op,
    and fewer threads would change the rounding. Call this whenever the thread count is settled.
    """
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
