"""This process's share of the cores and the memory, given a container's limits and the other ranks on its node."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No limit is "max", or in version 1 a negative number.
                quota, period = map(int, " ".join((group / name).read_text() for name in files).split())
                cores = min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return max(1, cores // _local_ranks())


def free_memory() -> int:
    """Return the free bytes. Cached pages of files count as free."""
    free = psutil.virtual_memory().available
    for group in _groups("memory"):
        for file, own in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError, KeyError):
                used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                free = min(free, int((group / file).read_text()) - int(used[own]))
    return max(0, free // _local_ranks())


def _local_ranks() -> int:
    return max(1, int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def _groups(controller: str) -> Iterator[Path]:
    """Yield the process's control groups and all above them, of which any may set a limit."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controller in controllers.split(",") or not controllers:
                own = Path(name.lstrip("/"))
                yield from (CGROUPS / controllers / group for group in (own, *own.parents))
