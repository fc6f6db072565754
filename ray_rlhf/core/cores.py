"""How many cores and how much memory this process may use."""

import math
import os
from contextlib import suppress
from pathlib import Path

from psutil import virtual_memory

# The files of a quota and its period, in cgroups v2 and v1.
_QUOTAS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
_MEMORY_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")


def core_count(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """A container sees all of its machine's cores, but its quota may allow only a few."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for names in _QUOTAS:
        with suppress(OSError, ValueError):  # with no quota, v2 says "max" and v1 says -1
            quota, period = (int(n) for name in names for n in (cgroup / name).read_text().split())
            if quota > 0:
                limits.append(math.ceil(quota / period))
    return min(limits)


def memory_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The machine's, or a container's limit."""
    limits = [virtual_memory().total]
    for name in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # with no limit, v2 says "max"
            limits.append(int((cgroup / name).read_text()))
    return min(limits)
