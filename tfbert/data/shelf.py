"""Work that is made once and kept by name, by processes that have only a folder or a bucket in common."""

import contextlib
import errno
import gzip
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from tfbert import files, locks, urls
from tfbert.console import log
from tfbert.distributed import launcher
from tfbert.errors import UserError, explain
from tfbert.storage import Bucket
from tfbert.streams import map_on_threads

PATIENCE = 30  # Seconds for another host's next piece, beyond what such a piece takes.
REQUESTS_AT_ONCE = 8
_BETWEEN_REPORTS = 30  # Seconds.
_WORTH_A_LISTING = 1000  # Names. Fewer are asked for one by one.
_FAILED = "failed"  # It holds the name of the last job that met a mistake.
Piece = dict[str, np.ndarray]


class Job(NamedTuple):
    make: Callable[[], bytes]
    seconds: float  # That it takes on a slow machine.


class _ReadOnly(UserError):
    """The shelf takes no writes. That is no fault for as long as it holds all that is needed."""


def pack(piece: Piece, level: int = 1) -> bytes:
    """Arrays as bytes with a checksum. At level 0 they are not compressed."""
    return gzip.compress(safetensors.numpy.save(piece), level, mtime=0)


def _unpack(content: bytes) -> Piece | None:
    with contextlib.suppress(gzip.BadGzipFile, EOFError, zlib.error, safetensors.SafetensorError):
        return safetensors.numpy.load(gzip.decompress(content))
    return None


class Shelf:
    """Named files in a folder of the cache, or in its place in the cache's bucket. A name must decide the content.

    Args:
        folder: For a bucket, the path of the local copy, which holds only locks.
        is_split: Whether all ranks of the job come to share the work.
        check: Is called before any work or wait, which it may call off by raising.
    """

    def __init__(self, folder: Path, is_split: bool = True, check: Callable[[], None] = lambda: None) -> None:
        self.folder = folder
        url = urls.url_of(folder)
        self.bucket = Bucket(url) if url else None
        self._rank = launcher.launched_rank() if is_split else 0
        self._ranks = launcher.launched_size() if is_split else 1
        self._check = check
        self._waits = self.bucket is not None  # In a folder, locks tell what others are at.
        self._longest_seconds = 0.0  # That a job has taken here.

    def has(self, name: str) -> bool:
        return self.bucket.entry(name) is not None if self.bucket else (self.folder / name).exists()

    def read(self, name: str) -> bytes | None:
        if self.bucket:
            return self.bucket.read(name)
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / name).read_bytes()
        return None

    def write(self, name: str, content: bytes, replace: bool = False) -> bytes:
        """Gives the content that stands. A bucket keeps the first, as a teacher's outputs vary between processors."""
        with self._writing():
            if not self.bucket:
                with files.replacing(self.folder / name) as partial:
                    partial.write_bytes(content)
            elif replace:
                self.bucket.write(name, content)
            else:
                return self.bucket.create(name, content)
        return content

    def delete(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)
        if self.bucket:
            self.bucket.delete(name)

    def piece(self, name: str, make: Callable[[], bytes]) -> Piece:
        """The packed arrays of this name. If they are missing or damaged, `make` gives them."""
        found = self.read(name)
        if piece := found and _unpack(found):
            return piece
        self._check()
        content = make()
        with contextlib.suppress(_ReadOnly):
            content = self.write(name, content, replace=found is not None)
        piece = _unpack(content)
        assert piece
        return piece

    def make_all(self, jobs: Mapping[str, Job], threads: int = 1) -> None:
        """Returns once every job's name is on the shelf, whichever process has made it, unless that is read-only.

        Each rank makes its own share. It then waits for the other hosts of a bucket, and takes on what is left over.
        """
        names = sorted(jobs, key=lambda name: -jobs[name].seconds)  # So that the shares are even.
        with contextlib.suppress(_ReadOnly):
            self._make_each(jobs, names[self._rank :: self._ranks], threads, wait=False)
            left = self._missing(names)
            if self._waits and self._ranks > 1:
                left = self._wait_for(jobs, left)
            left.reverse()  # Their owners go the other way, and other ranks begin elsewhere.
            start = len(left) * self._rank // self._ranks
            self._make_each(jobs, left[start:] + left[:start], threads, wait=False)
            self._make_each(jobs, self._missing(left), threads, wait=True)  # Whoever is at one may be killed.

    def _make_each(self, jobs: Mapping[str, Job], names: Sequence[str], threads: int, wait: bool) -> None:
        def make(name: str) -> None:
            self._make(name, jobs[name], wait)

        reported = time.monotonic()
        made = map_on_threads(make, names, threads) if min(threads, len(names)) > 1 else map(make, names)
        for done, _ in enumerate(made, 1):
            if time.monotonic() > reported + _BETWEEN_REPORTS:
                reported = time.monotonic()
                log.info(f"  {done:,} of this worker's {len(names):,} pieces")
                failed = (self.read(_FAILED) or b"").decode(errors="replace")
                if failed in jobs:  # Meeting another rank's mistake now spares it hours of waiting for this one.
                    make(failed)

    def _make(self, name: str, job: Job, wait: bool) -> None:
        if self.has(name):
            return
        self._check()
        lock_path = self.folder / "locks" / name.replace("/", "-")
        try:
            with self._writing():
                lock = locks.lock(lock_path)
                lock.acquire(timeout=-1 if wait else 0)
        except locks.Taken:
            return
        try:
            if not self.has(name):
                self.write(name, self._run(name, job))
            lock_path.unlink(missing_ok=True)
        finally:
            lock.release()

    def _run(self, name: str, job: Job) -> bytes:
        began = time.monotonic()
        try:
            content = job.make()
        except UserError:
            if self._ranks > 1:
                with contextlib.suppress(UserError, OSError):
                    self.write(_FAILED, name.encode(), replace=True)
            raise
        self._longest_seconds = max(self._longest_seconds, time.monotonic() - began)
        return content

    def _missing(self, names: Sequence[str]) -> list[str]:
        if not self.bucket:
            return [name for name in names if not self.has(name)]
        if len(names) > _WORTH_A_LISTING:
            there = self.bucket.listing(names[0].rpartition("/")[0])
            return [name for name in names if name not in there]
        found = map_on_threads(self.has, names, REQUESTS_AT_ONCE)
        return [name for name, is_there in zip(names, found, strict=True) if not is_there]

    def _wait_for(self, jobs: Mapping[str, Job], left: list[str]) -> list[str]:
        """Waits while pieces keep arriving, but not for longer than it would take to make them. Gives the others."""
        arrived = time.monotonic()
        while left:
            self._check()
            seconds = [jobs[name].seconds for name in left]
            waited = time.monotonic() - arrived
            if waited > 3 * self._longest_seconds + min(sum(seconds), PATIENCE + 3 * max(seconds)):
                self._waits = waited < PATIENCE  # A host that is so late is not waited for again.
                break
            time.sleep(min(0.05 + waited / 4, 2))
            still = self._missing(left)
            if len(still) < len(left):
                arrived = time.monotonic()
            left = still
        return left

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise _ReadOnly(str(error)) from None
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            raise _ReadOnly(f"{explain(error)} Give a --cache-dir that can be written.") from None
