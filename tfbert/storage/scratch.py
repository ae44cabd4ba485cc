"""Room for copies of a user's texts while a command works."""

import contextlib
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tfbert import files, locks, urls

_LOCK = ".lock"
_IN_USE = ".in-use"


@contextlib.contextmanager
def private_folder(cache_dir: str | None, purpose: str) -> Iterator[Path]:
    """A temporary folder in the local cache that only this user can enter.

    If this process is killed, the next one that comes here deletes it.
    """
    cache = files.cache_folder(cache_dir)
    parent = (urls.local_cache() if urls.url_of(cache) else cache) / purpose
    parent.mkdir(parents=True, exist_ok=True)
    prefix = f"{files.digest(socket.gethostname())[:8]}-"  # A shared disk's locks may hold on one host only.
    if locks.has_flock(parent):
        for mark in parent.glob(f"{prefix}*/{_IN_USE}"):
            with contextlib.suppress(OSError, locks.Taken), locks.lock(mark.with_name(_LOCK), timeout=0):
                shutil.rmtree(mark.parent)
    with (
        tempfile.TemporaryDirectory(dir=parent, prefix=prefix, ignore_cleanup_errors=True) as folder,
        locks.lock(Path(folder, _LOCK)),
    ):
        Path(folder, _IN_USE).touch()  # Only now that the lock is held may another process try it.
        yield Path(folder)
