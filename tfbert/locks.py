"""Locks that end with their process, however that ends."""

import errno
import fcntl
import functools
import tempfile
from pathlib import Path

import filelock

Taken = filelock.Timeout


class _NoLock:
    """Stands in for a lock on a file system that has none."""

    def acquire(self, timeout: float | None = None) -> None:
        pass

    def release(self) -> None:
        pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


def lock(path: str | Path, timeout: float = -1) -> filelock.BaseFileLock | _NoLock:
    """A lock on this file. Without flock it keeps nobody out: a lock by the file's presence would outlast a kill."""
    folder = Path(path).absolute().parent
    folder.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(path, timeout=timeout, thread_local=False) if has_flock(folder) else _NoLock()


@functools.lru_cache
def has_flock(folder: Path) -> bool:
    with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                return False
            raise
    return True
