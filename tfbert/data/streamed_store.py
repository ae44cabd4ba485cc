"""A store of any size, of which a host holds only the shards that training is at, and the next ones."""

import collections
import contextlib
import fcntl
import functools
import hashlib
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from tfbert import files, hashing, locks, urls
from tfbert.data.shared_work import MANIFEST
from tfbert.data.shelf import Shelf
from tfbert.data.store import Arrays, Damaged, Store, read_manifest, views
from tfbert.errors import TfbertError
from tfbert.storage.bucket import in_parallel

WINDOW_SHARDS = 16  # So many are shuffled together. It decides results.
Mapped = tuple[mmap.mmap, Arrays]


class StreamedStore(Store):
    """A store whose manifest and shards are on a shelf. A shard is fetched and checked when it is first needed.

    Args:
        shelf: It has the store's manifest in the folder `name`.
        local_bytes: The most that this host keeps of shards from buckets, unless more than that are in use.
    """

    def __init__(self, shelf: Shelf, name: str, local_bytes: float) -> None:
        self._shelf = shelf
        self._manifest = f"{name}/{MANIFEST}"
        path = shelf.folder / self._manifest
        if shelf.bucket and not path.exists() and (content := shelf.read(self._manifest)):
            files.write_text(path, content.decode(errors="replace"))
        manifest = read_manifest(path.parent)
        self._describe(path.parent, manifest)
        self._entries = manifest["shards"]
        self._copies = LocalShards(local_bytes)
        self._open = collections.OrderedDict[int, Mapped]()  # The one that was used last is the last.
        self._open_lock = threading.Lock()
        self._shard_locks: dict[int, threading.Lock] = {}
        self._checked: set[int] = set()  # Of a shelf in a folder.
        self._announced = collections.deque[tuple[int, int, int]](maxlen=4)  # The windows that were fetched ahead.
        self._epoch = functools.lru_cache(4)(self._order_shards)
        if len(self._entries) <= WINDOW_SHARDS:  # The first step needs them all.
            self._fetch(range(len(self._entries)))
            for number in range(len(self._entries)):
                self._mapped(number)

    @property
    def sampled(self) -> int:
        return int(self._first_ids[1]) if len(self._entries) > WINDOW_SHARDS else len(self)

    def shuffled(self, positions: np.ndarray, seed: int, epoch: int) -> np.ndarray:
        """The shards take a random order, and the examples of each window of them are shuffled together.

        The next window is fetched once all the positions are past the middle of this one. Training is behind them, and
        has then left the window before.
        """
        windows, starts = self._epoch(seed, epoch)
        numbers = np.searchsorted(starts, positions, side="right") - 1
        ids = np.zeros(len(positions), np.int64)
        for number in np.unique(numbers).tolist():
            shards = windows[number]
            offsets = np.cumsum([0, *(self._first_ids[shards + 1] - self._first_ids[shards])])
            keys = (seed, epoch, number) if number else (seed, epoch)  # One window is shuffled as any store is.
            rows = numbers == number
            places = hashing.permute(positions[rows] - starts[number], int(offsets[-1]), hashing.Purpose.SHUFFLE, *keys)
            among = np.searchsorted(offsets, places, side="right") - 1
            ids[rows] = self._first_ids[shards[among]] + places - offsets[among]
        if len(positions) and len(windows) > 1:
            first = int(numbers.min())
            is_halfway = 2 * int(positions.min()) >= int(starts[first] + starts[first + 1])
            for ahead in range(first + 1, max(int(numbers.max()), first + is_halfway) + 1):
                self._fetch_ahead(seed, epoch + ahead // len(windows), ahead % len(windows))
        return ids

    def _order_shards(self, seed: int, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        """The shards of each window of an epoch, and the positions at which the windows start."""
        count = len(self._entries)
        order = hashing.permute(np.arange(count), count, hashing.Purpose.SHARDS, seed, epoch)
        windows = [np.sort(window) for window in np.array_split(order, -(-count // WINDOW_SHARDS))]
        sizes = np.diff(self._first_ids)
        return windows, np.cumsum([0, *(sizes[window].sum() for window in windows)])

    def _fetch_ahead(self, seed: int, epoch: int, window: int) -> None:
        if (seed, epoch, window) not in self._announced:
            self._announced.append((seed, epoch, window))
            shards = self._epoch(seed, epoch)[0][window].tolist()
            threading.Thread(target=self._fetch, args=[shards], name="shards ahead", daemon=True).start()

    def _fetch(self, numbers: Sequence[int]) -> None:
        """Opens several shards at once. A failure is left for whoever needs that shard."""

        def attempt(number: int) -> None:
            with contextlib.suppress(TfbertError, OSError):
                self._mapped(number)

        self._close_oldest(room=sum(number not in self._open for number in numbers))
        in_parallel(attempt, numbers)

    def _close_oldest(self, room: int = 0) -> None:
        """Two windows stay open, and two more shards, as an example of a rare length may wait from an earlier one."""
        with self._open_lock:
            while len(self._open) + room > 2 * WINDOW_SHARDS + 2:
                self._open.popitem(last=False)

    def by_shard(self, ids: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        if self._shelf.bucket:
            numbers = np.unique(np.searchsorted(self._first_ids, ids, side="right") - 1).tolist()
            absent = [number for number in numbers if number not in self._open]
            if len(absent) > 1:
                self._fetch(absent[:WINDOW_SHARDS])
        return super().by_shard(ids)

    def _mapped(self, number: int) -> Mapped:
        with self._shard_locks.setdefault(number, threading.Lock()):
            mapped = self._open.get(number) or self._map_checked(number)
            with self._open_lock:
                self._open[number] = mapped
                self._open.move_to_end(number)
            self._close_oldest()
            return mapped

    def _map_checked(self, number: int) -> Mapped:
        entry = self._entries[number]
        name = f"shards/{Path(entry['file']).name}"  # Whatever a bucket holds, no path leads out of the cache.
        path = self._shelf.folder / name
        memory = None
        if self._shelf.bucket:
            memory = self._copies.mapped(Path(entry["sha256"]).name, lambda: self._shelf.read(name))
        else:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                memory = _map(file, None if number in self._checked else entry["sha256"])
        if memory is None:
            self._shelf.delete(name)
            self._shelf.delete(self._manifest)
            raise Damaged(f"The prepared store is damaged at {path}. The same command builds that part again.")
        self._checked.add(number)
        return memory, views(memory)


class LocalShards:
    """A host's copies of shards from buckets, which all its processes and stores share. They are named by checksum.

    Those that were used longest ago make room for new ones. One that a process has mapped stays.
    """

    def __init__(self, limit: float) -> None:
        self._folder = urls.copies_folder() / "shards"
        self._locks = urls.copies_folder() / "shard-locks"
        self._limit = limit

    def mapped(self, checksum: str, download: Callable[[], bytes | None]) -> mmap.mmap | None:
        """The shard with this checksum, or None if the bucket has no sound one."""
        path = self._folder / checksum
        with locks.lock(self._locks / checksum[:3]):  # Of a host's processes, only one downloads.
            with contextlib.suppress(FileNotFoundError):
                if memory := self._hold(path, checksum):
                    return memory
            content = download()
            if content is None or hashlib.sha256(content).hexdigest() != checksum:
                return None
            with locks.lock(self._locks / "room"):
                self._make_room(len(content))
                with files.replacing(path) as partial:
                    partial.write_bytes(content)
                return self._hold(path, None)

    def _hold(self, path: Path, checksum: str | None) -> mmap.mmap | None:
        with path.open("rb") as file:
            if locks.has_flock(self._folder):
                fcntl.flock(file, fcntl.LOCK_SH)  # The mapping inherits it.
            os.utime(file.fileno())
            return _map(file, checksum)

    def _make_room(self, needed: int) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        found = {}
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                found[path] = path.stat()
        excess = needed + sum(status.st_size for status in found.values()) - self._limit
        for path in sorted(found, key=lambda path: found[path].st_mtime_ns):
            if excess <= 0:
                return
            with contextlib.suppress(BlockingIOError, FileNotFoundError), path.open("r+b") as file:
                if locks.has_flock(self._folder):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
                excess -= found[path].st_size


def _map(file: BinaryIO, checksum: str | None) -> mmap.mmap | None:
    """A file's content, unless it lacks the checksum that is given."""
    if not os.fstat(file.fileno()).st_size:
        return None
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if checksum and hashlib.sha256(memory).hexdigest() != checksum:
        return None
    memory.madvise(mmap.MADV_DONTNEED)  # Its pages stay in the system's cache, but are no longer ours.
    return memory
