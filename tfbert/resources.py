"""The cores and the memory that this process may use. A container's limits count."""

import contextlib
import ctypes
import os
import re
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_MEMINFO = Path("/proc/meminfo")
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def visible_cores() -> int:
    """The number of cores on which this process may run. TensorFlow starts a thread for each."""
    return len(_cores_of(0))


def _cores_of(process: int) -> set[int]:
    try:
        return os.sched_getaffinity(process)
    except (AttributeError, OSError):
        return set(range(os.cpu_count() or 1))


def usable_cores(ranks_on_host: int = 1) -> int:
    """This rank's part of the cores. A launcher may have bound it to some of those that the launcher itself has."""
    import joblib

    own = joblib.cpu_count()
    has_quota = own < visible_cores()  # It is the container's, and so all ranks'.
    shared = own if has_quota else max(len(_cores_of(os.getppid())), own)
    return max(min(own, shared // ranks_on_host), 1)


def cpu_quota() -> list[int]:
    """A container's limit, as its control group states it. Empty if there is none."""
    return _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us")


def usable_memory() -> int:
    """The bytes of memory that the machine has, or that its container is allowed."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *_memory_limit()])


def free_memory() -> int:
    """The bytes that are free now. In a container this errs on the low side, as cached files count as used."""
    found = re.search(r"MemAvailable:\s*(\d+)", _MEMINFO.read_text()) if _MEMINFO.exists() else None
    used = _numbers("memory.current") or _numbers("memory/memory.usage_in_bytes")
    limit = _memory_limit()
    in_container = [limit[0] - used[0]] if limit and used else []
    return min([int(found[1]) * 1024 if found else usable_memory(), *in_container])


def settle_allocator() -> None:
    """Sets glibc's allocator up for the steps, once a shape has been compiled. Without glibc it does nothing.

    What the compiler has freed goes back to the system. What steps free from now on stays with malloc, for the next
    step's scratch memory: `Dataset.from_generator` has told malloc to give back everything above 128 KiB.
    """
    with contextlib.suppress(AttributeError, OSError):
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**28)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # The most that it allows.


def _memory_limit() -> list[int]:
    return _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")


def _numbers(name: str) -> list[int]:
    """What a file of the control group (version 2 or 1) holds; nothing where it sets no limit."""
    try:
        words = (_CGROUP / name).read_text().split()
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
