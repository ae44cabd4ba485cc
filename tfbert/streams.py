"""Work in streams and on threads, with a bounded amount in memory."""

import collections
import contextlib
import itertools
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tfbert.errors import UserError
from tfbert.resources import usable_cores

A = TypeVar("A")
B = TypeVar("B")


def in_groups(items: Iterable[A], limit: int, size: Callable[[A], int] = lambda _: 1) -> Iterator[list[A]]:
    """Consecutive items, in groups that end once their sizes add up to `limit`."""
    group, total = [], 0
    for item in items:
        group.append(item)
        total += size(item)
        if total >= limit:
            yield group
            group, total = [], 0
    if group:
        yield group


def look_ahead(items: Iterable[A], count: int) -> tuple[list[A], Iterator[A]]:
    """The first items, and all of them. A fault among the first is raised only in its turn, after any earlier one."""
    items, first = iter(items), []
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
        self._file, self._count = tempfile.TemporaryFile(), 0  # noqa: SIM115

    def keep(self, item: Any) -> Any:
        with _naming_the_folder():
            pickle.dump(item, self._file)
        self._count += 1
        return item

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        with _naming_the_folder():
            self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))

    def __del__(self) -> None:
        with contextlib.suppress(OSError):  # On a full disk, what is still buffered fails once more.
            self._file.close()


@contextlib.contextmanager
def _naming_the_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = tempfile.gettempdir()
        raise


def map_on_threads(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """`map` on threads, in order, reading only a little ahead. TensorFlow's ops run outside the interpreter lock."""
    threads = min(usable_cores(), 16)
    with ThreadPoolExecutor(threads) as pool:
        pending: collections.deque[Future[B]] = collections.deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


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
