"""Work in streams and on threads, with a bounded amount in memory."""

import collections
import contextlib
import itertools
import pickle
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any, TypeVar

from tfbert import files
from tfbert.errors import UserError
from tfbert.resources import usable_cores

A = TypeVar("A")
B = TypeVar("B")
_GRACE_SECONDS = 2  # For the work that is under way when a map on threads is interrupted.


def in_groups(items: Iterable[A], limit: int, size: Callable[[A], int] = lambda _: 1) -> Iterator[list[A]]:
    """Consecutive items, in groups that end once their sizes add up to `limit`."""
    group = []
    total = 0
    for item in items:
        group.append(item)
        total += size(item)
        if total >= limit:
            yield group
            group = []
            total = 0
    if group:
        yield group


def look_ahead(items: Iterable[A], count: int) -> tuple[list[A], Iterator[A]]:
    """The first items, and all of them. A fault among the first is raised only in its turn, after any earlier one."""
    items = iter(items)
    first = []
    try:
        for item in itertools.islice(items, count):
            first.append(item)
    except UserError as error:
        items = _raising(error)
    return first, itertools.chain(first, items)


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error


class Spool:
    """Keeps items in a temporary file that has no name, for more passes, one at a time."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._folder = Path(tempfile.gettempdir())  # For the message if it is full.
        self._count = 0

    def keep(self, item: Any) -> Any:
        with files.naming(self._folder):
            pickle.dump(item, self._file)
        self._count += 1
        return item

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        with files.naming(self._folder):
            self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def __del__(self) -> None:
        with contextlib.suppress(OSError):  # On a full disk, what is still buffered fails once more.
            self._file.close()


def map_on_threads(function: Callable[[A], B], items: Iterable[A], threads: int | None = None) -> Iterator[B]:
    """`map` on threads, by default one for each core, in order and reading only a little ahead.

    After a failure no more items are begun, and it is raised once the others have ended. The threads are daemons, so
    that a request that hangs does not keep the process from ending.
    """
    threads = threads or min(usable_cores(), 16)
    pending: collections.deque[AsyncResult[B]] = collections.deque()
    failures: list[Exception] = []

    def unless_failed(item: A) -> B:
        if failures:
            raise failures[0]
        try:
            return function(item)
        except Exception as error:
            failures.append(error)
            raise

    def oldest() -> B:
        result = pending[0].get()
        pending.popleft()
        return result

    with ThreadPool(threads) as pool:
        try:
            for item in items:
                pending.append(pool.apply_async(unless_failed, [item]))
                if len(pending) > 2 * threads:
                    yield oldest()
            while pending:
                yield oldest()
        finally:
            deadline = time.monotonic() + _GRACE_SECONDS
            for work in pending:
                work.wait(None if failures else deadline - time.monotonic())


class Background:
    """Does work in order on one other thread. What it raises there is raised by the next `submit` or `wait`."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1)
        self._pending: collections.deque[Future[None]] = collections.deque()

    @property
    def failed(self) -> bool:
        return any(work.done() and work.exception() for work in self._pending)

    def submit(self, work: Callable[[], None]) -> None:
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        self._pending.append(self._pool.submit(work))

    def wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def close(self) -> None:
        """Lets the work end, and raises nothing."""
        self._pool.shutdown()
