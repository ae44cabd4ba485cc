"""The cores and the memory that this process may use. A container's limits count."""

import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def visible_cores() -> int:
    """Those on which this process may run. TensorFlow starts a thread for each."""
    return len(_cores_of(0))


def _cores_of(process: int) -> set[int]:
    try:
        return os.sched_getaffinity(process)
    except (AttributeError, OSError):
        return set(range(os.cpu_count() or 1))


def usable_cores(ranks_on_host: int = 1) -> int:
    """This rank's part of the cores. A launcher may have bound it to some of those that the launcher itself has."""
    own = visible_cores()
    shared = max(len(_cores_of(os.getppid())), own)
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if len(quota) == 2:
        shared = min(shared, math.ceil(quota[0] / quota[1]))
    return max(min(own, shared // ranks_on_host), 1)


def usable_memory() -> int:
    """In bytes."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *_numbers("memory.max"), *_numbers("memory/memory.limit_in_bytes")])


def _numbers(*names: str) -> list[int]:
    """What files of the control group (version 2 or 1) hold; nothing where they set no limit."""
    try:
        words = [word for name in names for word in (_CGROUP / name).read_text().split()]
    except OSError:
        return []
    return [*map(int, words)] if all(word.isdigit() for word in words) else []
