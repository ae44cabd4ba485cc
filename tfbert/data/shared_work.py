"""Builds a store once, and splits the work among processes that have only a folder or a bucket in common."""

import collections
import contextlib
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import safetensors.numpy

from tfbert import files, locks, urls
from tfbert.data.remote_cache import RemotePieces, RemoteStore
from tfbert.errors import UserError

A = TypeVar("A")
Piece = dict[str, np.ndarray]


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
