"""What Linux's control groups leave to this process, as in a container or a SLURM job."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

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
