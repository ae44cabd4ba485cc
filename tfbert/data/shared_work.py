"""Work that is split among all processes that see one folder or one bucket, with no other way to reach each other."""

import collections
import contextlib
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy

from tfbert import files, locks
from tfbert.data.remote_cache import RemotePieces

A = TypeVar("A")
Piece = dict[str, np.ndarray]


class Needless(Exception):
    """Another process has finished what the work was for."""


class SharedWork:
    """Each process goes through all pieces, and makes those that nobody has made or is making.

    Pieces stay in the folder, so work that was killed goes on where it was.

    Args:
        folder: For the pieces.
        goal: Once it exists, `map` raises Needless.
        remote: Through it, hosts that do not see each other's folders pass the pieces on.
    """

    def __init__(self, folder: Path, goal: Path, remote: RemotePieces | None = None) -> None:
        self.folder, self._goal, self.remote = folder, goal, remote

    def map(
        self,
        make: Callable[[A], Piece],
        items: Iterable[A],
        digest: Callable[[A], str],
        ahead: int,
        mapper: Callable[..., Iterator[Any]] = map,
    ) -> Iterator[Piece]:
        """`map(make, items)`.

        Args:
            make: Makes an item's piece.
            items: The same in every process.
            digest: Of an item's content, so that a piece is never taken for that of input which has since changed.
            ahead: How many items may wait in memory while another process is at an earlier one.
            mapper: Runs this process's part: `map`, or one that uses threads.
        """

        def content_of(name: str, item: A) -> bytes:
            if self.remote and (found := self.remote.get(name)):
                return found
            began, content = time.monotonic(), safetensors.numpy.save(make(item))
            if not self.remote:
                return content + _checksum(content)
            self.remote.longest_seconds = max(self.remote.longest_seconds, time.monotonic() - began)
            return self.remote.put(name, content + _checksum(content))

        def ensure(path: Path, item: A, wait: bool, content: bytes | None = None) -> None:
            if self._goal.exists():
                raise Needless
            if not path.exists():
                with locks.lock(f"{path}.lock", timeout=-1 if wait else 0):
                    if not path.exists():
                        with files.replacing(path) as partial:
                            partial.write_bytes(content or content_of(path.name, item))

        def attempt(numbered: tuple[int, A]) -> tuple[Path, int, A]:
            number, item = numbered
            path = self.folder / f"{number}-{digest(item)[:32]}"
            with contextlib.suppress(locks.Taken):
                if not self.remote or self.remote.is_mine(number):
                    ensure(path, item, wait=False)
            return path, number, item

        def collect(path: Path, number: int, item: A) -> Piece:
            content = None
            if self.remote and not (path.exists() or self.remote.is_mine(number) or self._goal.exists()):
                content = self.remote.wait_for(number, path.name)
                if not content and self.remote.goal.exists():
                    raise Needless
            ensure(path, item, wait=True, content=content)  # Whoever was making it may have been killed.
            stored = path.read_bytes()
            return safetensors.numpy.load(stored[:-4]) if _checksum(stored[:-4]) == stored[-4:] else make(item)

        waiting: collections.deque[tuple[Path, int, A]] = collections.deque()
        for attempted in mapper(attempt, enumerate(items)):
            waiting.append(attempted)
            while waiting and (len(waiting) > ahead or waiting[0][0].exists()):
                yield collect(*waiting.popleft())
        while waiting:
            yield collect(*waiting.popleft())


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4) if content else b"none"
