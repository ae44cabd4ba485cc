"""Builds a store once, and splits the work among processes that have only a folder or a bucket in common."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from tfbert import files, locks, urls
from tfbert.console import log
from tfbert.data import shelf
from tfbert.data.shelf import Job, Piece, Shelf
from tfbert.distributed import launcher
from tfbert.errors import StorageError, UserError
from tfbert.storage import Bucket
from tfbert.storage.bucket import in_parallel
from tfbert.storage.uploads import delete_folder, send_folder
from tfbert.streams import in_groups

MANIFEST = "store.json"
A = TypeVar("A")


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


class Needless(Exception):
    """Another process has finished what the work was for."""


class SharedWork:
    """Work on a stream of items, which several processes share. Work that was killed goes on where it was.

    Args:
        folder: Where the pieces are kept.
        goal: What the work is for. Once it exists, `map` raises Needless.
        is_split: Whether all ranks of the job come to share the work.
    """

    def __init__(self, folder: Path, goal: Path, is_split: bool = True) -> None:
        self.shelf = Shelf(folder, is_split, self._require_need)
        self._goal = goal

    def map(
        self, make: Callable[[A], Piece], items: Iterable[A], digest: Callable[[A], str], ahead: int
    ) -> Iterator[Piece]:
        """Gives each item's piece in turn, whichever process has made it.

        Args:
            make: Makes an item's piece.
            items: The same in every process.
            digest: Names an item's content, so that no piece is taken for input which has since changed.
            ahead: How many items are shared out at a time.
        """

        def packed(item: A) -> bytes:
            return shelf.pack(make(item), level=0)

        for group in in_groups(enumerate(items), ahead):
            jobs = {
                f"{number}-{digest(item)[:32]}": Job(functools.partial(packed, item), shelf.PATIENCE)
                for number, item in group
            }
            self.shelf.make_all(jobs)
            yield from (self.shelf.piece(name, job.make) for name, job in jobs.items())

    def _require_need(self) -> None:
        if self._goal.exists() or (self.shelf.bucket and RemoteStore(self._goal).exists()):
            raise Needless


def build_once(
    folder: Path, write: Callable[[Path, SharedWork], None], helping: Callable[[SharedWork], Iterable[object]] | None
) -> None:
    """Has one process `write` a store's folder. The others run `helping`, which makes pieces for the writer.

    Locks only spare work. Where they fail, several processes write, and the first to finish has done it for all.
    """
    pieces = folder.with_name(f".{folder.name}.pieces")
    remote = RemoteStore(folder) if urls.url_of(folder) else None
    work = SharedWork(pieces, goal=folder, is_split=bool(helping))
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
    if remote and work.shelf.bucket:
        remote.offer()
        with contextlib.suppress(StorageError, UserError):
            if remote.exists():
                delete_folder(work.shelf.bucket)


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
        shutil.rmtree(work.shelf.folder, ignore_errors=True)
        raise
    finally:
        lock.release()
