"""Builds a store once, and splits the work among processes that have only a folder or a bucket in common."""

import collections
import contextlib
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import safetensors.numpy

from tfbert import files, locks, urls
from tfbert.console import log
from tfbert.distributed import launcher
from tfbert.errors import StorageError, UserError
from tfbert.storage import Bucket
from tfbert.storage.bucket import in_parallel
from tfbert.storage.uploads import delete_folder, send_folder

MANIFEST = "store.json"
_PATIENCE = 30  # Seconds for another rank's piece, beyond what such a piece takes.
A = TypeVar("A")
Piece = dict[str, np.ndarray]


class RemoteStore:
    """The place in the bucket of a store's local folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._bucket = Bucket(urls.as_urls(str(folder)))

    def exists(self) -> bool:
        return self._bucket.entry(MANIFEST) is not None

    def fetch(self) -> bool:
        """Downloads the store, and says whether the local folder is there afterwards. The caller holds its lock."""
        entries = {} if self._folder.exists() else self._bucket.listing()
        if MANIFEST not in entries:
            return self._folder.exists()
        log.info(f"Fetching the prepared store, {sum(entry.size for entry in entries.values()) / 1e6:,.0f} MB.")
        files.remove_abandoned(self._folder.parent, self._folder.name)
        with files.hidden_folder(self._folder) as partial, contextlib.suppress(FileNotFoundError):
            in_parallel(lambda name: self._bucket.download(name, partial / name, entries[name].size), entries)
            files.publish_once(partial, self._folder)
            for other in files.partials(self._folder.parent, self._folder.name):
                shutil.rmtree(other, ignore_errors=True)
        return self._folder.exists()

    def fetch_alone(self) -> bool:
        """Takes the local folder's lock, and does `fetch`."""
        with locks.lock(f"{self._folder}.lock"):
            return self.fetch()

    def offer(self) -> None:
        """Rank 0 sends the store if the bucket lacks it. A run does not depend on that."""
        try:
            if launcher.launched_rank() == 0 and not self.exists():
                send_folder(self._folder, self._bucket, MANIFEST)
        except (StorageError, UserError) as error:
            log.warning(f"{error} Other hosts will prepare the data for themselves.")

    def withdraw(self) -> None:
        """Marks a damaged store as missing, so that a sound one can take its place."""
        self._bucket.delete(MANIFEST)


class RemotePieces:
    """Pieces of work in a bucket. The ranks take them in turn, and whoever waits too long for a piece makes it."""

    def __init__(self, folder: Path, goal: RemoteStore, is_split: bool) -> None:
        self.goal = goal
        self._bucket = Bucket(urls.as_urls(str(folder)))
        self._rank = launcher.launched_rank() if is_split else 0
        self._ranks = launcher.launched_size() if is_split else 1
        self._absent: set[int] = set()  # Ranks whose last piece was overdue. They are not waited for.
        self._longest_seconds = 0.0  # That a piece has taken here.

    def is_mine(self, number: int) -> bool:
        return number % self._ranks == self._rank

    def get_or_put(self, name: str, make: Callable[[], bytes]) -> bytes:
        """The piece that was put first. All take that one, as a teacher's outputs vary a little between processors."""
        found = self._bucket.read(name)
        if found:
            return found
        began = time.monotonic()
        content = make()
        self._longest_seconds = max(self._longest_seconds, time.monotonic() - began)
        return self._bucket.create(name, content)

    def wait_for(self, number: int, name: str) -> bytes | None:
        """Another rank's piece; or None if it is overdue, or the whole store has arrived."""
        owner = number % self._ranks
        began = time.monotonic()
        while (content := self._bucket.read(name)) is None:
            waited = time.monotonic() - began
            if owner in self._absent or waited > _PATIENCE + 3 * self._longest_seconds or self.goal.exists():
                self._absent.add(owner)
                return None
            time.sleep(min(0.05 + waited / 4, 2))
        self._absent.discard(owner)
        return content

    def clear(self) -> None:
        with contextlib.suppress(StorageError, UserError):
            if self.goal.exists():
                delete_folder(self._bucket)


class Needless(Exception):
    """Another process has finished what the work was for."""


class _Job(NamedTuple):
    number: int
    path: Path  # Of its piece.
    make: Callable[[], Piece]


class SharedWork:
    """Work in pieces, which several processes share.

    Each process goes through all pieces, and makes those that nobody has made or is making. Pieces stay in the
    folder, so work that was killed goes on where it was.

    Args:
        folder: Where the pieces are kept.
        goal: What the work is for. Once it exists, `map` raises Needless.
        remote: Through it, hosts that do not see each other's folders pass the pieces on.
    """

    def __init__(self, folder: Path, goal: Path, remote: RemotePieces | None = None) -> None:
        self.folder = folder
        self.remote = remote
        self._goal = goal

    def map(
        self,
        make: Callable[[A], Piece],
        items: Iterable[A],
        digest: Callable[[A], str],
        ahead: int,
        mapper: Callable[..., Iterator[Any]] = map,
    ) -> Iterator[Piece]:
        """Gives each item's piece in turn, whichever process has made it.

        Args:
            make: Makes an item's piece.
            items: The same in every process.
            digest: Names an item's content, so that no piece is taken for input which has since changed.
            ahead: How many items may wait in memory while another process is at an earlier one.
            mapper: Runs this process's part: `map`, or one that uses threads.
        """

        def attempt(numbered: tuple[int, A]) -> _Job:
            number, item = numbered
            job = _Job(number, self.folder / f"{number}-{digest(item)[:32]}", lambda: make(item))
            if not self.remote or self.remote.is_mine(number):
                with contextlib.suppress(locks.Taken):
                    self._write(job, wait=False)
            return job

        waiting: collections.deque[_Job] = collections.deque()
        for job in mapper(attempt, enumerate(items)):
            waiting.append(job)
            while waiting and (len(waiting) > ahead or waiting[0].path.exists()):
                yield self._collect(waiting.popleft())
        while waiting:
            yield self._collect(waiting.popleft())

    def _write(self, job: _Job, wait: bool, content: bytes | None = None) -> None:
        """Writes the piece's file unless it is there. Without `wait`, raises Taken if another process is at it."""
        if self._goal.exists():
            raise Needless
        if job.path.exists():
            return
        with locks.lock(f"{job.path}.lock", timeout=-1 if wait else 0):
            if not job.path.exists():
                with files.replacing(job.path) as partial:
                    partial.write_bytes(content or self._content(job))

    def _content(self, job: _Job) -> bytes:
        def make() -> bytes:
            content = safetensors.numpy.save(job.make())
            return content + _checksum(content)

        return self.remote.get_or_put(job.path.name, make) if self.remote else make()

    def _collect(self, job: _Job) -> Piece:
        content = None
        if self.remote and not (job.path.exists() or self.remote.is_mine(job.number) or self._goal.exists()):
            content = self.remote.wait_for(job.number, job.path.name)
            if not content and self.remote.goal.exists():
                raise Needless
        self._write(job, wait=True, content=content)  # Whoever was making it may have been killed.
        stored = job.path.read_bytes()
        return safetensors.numpy.load(stored[:-4]) if _checksum(stored[:-4]) == stored[-4:] else job.make()


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4) if content else b"none"


def build_once(
    folder: Path, write: Callable[[Path, SharedWork], None], helping: Callable[[SharedWork], Iterable[object]] | None
) -> None:
    """Has one process `write` a store's folder. The others run `helping`, which makes pieces for the writer.

    Locks only spare work. Where they fail, several processes write, and the first to finish has done it for all.
    """
    pieces = folder.with_name(f".{folder.name}.pieces")
    remote = RemoteStore(folder) if urls.url_of(folder) else None
    work = SharedWork(pieces, goal=folder, remote=RemotePieces(pieces, remote, bool(helping)) if remote else None)
    with _as_writer(folder, work, lambda: helping(work) if helping else ()):
        files.remove_abandoned(folder.parent, folder.name)
        try:
            if not files.is_listed(folder):
                with files.hidden_folder(folder) as partial:
                    write(partial, work)
                    files.publish_once(partial, folder)
        except (Needless, OSError) as error:  # Whoever finishes clears the others' files away.
            if not (files.is_listed(folder) or (isinstance(error, Needless) and remote and remote.fetch())):
                raise
    for path in [*files.partials(folder.parent, folder.name), pieces]:
        shutil.rmtree(path, ignore_errors=True)
    if remote and work.remote:
        remote.offer()
        work.remote.clear()


@contextlib.contextmanager
def _as_writer(folder: Path, work: SharedWork, helping: Callable[[], Iterable[object]]) -> Iterator[None]:
    """Holds the store's lock. If another process has it, this one first goes through `helping`."""
    lock = locks.lock(f"{folder}.lock")
    try:
        lock.acquire(timeout=0)
    except locks.Taken:
        with contextlib.suppress(Needless, OSError):  # The writer clears the pieces away when it ends.
            for _ in helping():
                pass
        lock.acquire()
    try:
        yield
    except (UserError, OSError):  # The mended input will have other pieces, and a full disk needs the room.
        shutil.rmtree(work.folder, ignore_errors=True)
        raise
    finally:
        lock.release()
