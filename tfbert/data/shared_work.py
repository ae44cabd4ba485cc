"""Work that is split among all processes that see one folder. They need no other way to reach each other."""

import collections
import contextlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import filelock
import numpy as np
import safetensors.numpy

from tfbert import files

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
    """

    def __init__(self, folder: Path, goal: Path) -> None:
        self.folder, self._goal = folder, goal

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

        def ensure(path: Path, item: A, wait: bool) -> None:
            if self._goal.exists():
                raise Needless
            if not path.exists():
                with filelock.FileLock(f"{path}.lock", timeout=-1 if wait else 0):
                    if not path.exists():
                        with files.replacing(path) as partial:
                            content = safetensors.numpy.save(make(item))
                            partial.write_bytes(content + _checksum(content))

        def attempt(numbered: tuple[int, A]) -> tuple[Path, A]:
            number, item = numbered
            path = self.folder / f"{number}-{digest(item)[:32]}"
            with contextlib.suppress(filelock.Timeout):
                ensure(path, item, wait=False)
            return path, item

        def collect(path: Path, item: A) -> Piece:
            ensure(path, item, wait=True)  # Whoever was making it may have been killed.
            stored = path.read_bytes()
            return safetensors.numpy.load(stored[:-4]) if _checksum(stored[:-4]) == stored[-4:] else make(item)

        waiting: collections.deque[tuple[Path, A]] = collections.deque()
        for attempted in mapper(attempt, enumerate(items)):
            waiting.append(attempted)
            while waiting and (len(waiting) > ahead or waiting[0][0].exists()):
                yield collect(*waiting.popleft())
        while waiting:
            yield collect(*waiting.popleft())


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4) if content else b"none"
