"""A cache in a bucket: hosts with no disk in common share the preparing through it, and fetch its stores."""

import contextlib
import shutil
import time
from pathlib import Path

from tfbert import files, locks, urls
from tfbert.console import log
from tfbert.distributed import launcher
from tfbert.errors import StorageError, UserError
from tfbert.storage import Bucket
from tfbert.storage.bucket import in_parallel
from tfbert.storage.uploads import delete_folder, send_folder

MANIFEST = "store.json"
_PATIENCE = 30  # Seconds for another rank's piece, beyond what such a piece takes.


class RemoteStore:
    """The place in the bucket of a store's local folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._bucket = folder, Bucket(urls.as_urls(str(folder)))

    def exists(self) -> bool:
        return self._bucket.entry(MANIFEST) is not None

    def fetch(self) -> bool:
        """Whether the local folder is there afterwards. The caller holds its lock."""
        if self._folder.exists() or MANIFEST not in (entries := self._bucket.listing()):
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
        """For a damaged one."""
        self._bucket.delete(MANIFEST)


class RemotePieces:
    """Piece n is the work of rank n, counted round. Whoever waits too long for a piece makes it."""

    def __init__(self, folder: Path, goal: RemoteStore, is_split: bool) -> None:
        self._bucket, self.goal = Bucket(urls.as_urls(str(folder))), goal
        self._rank, self._ranks = (launcher.launched_rank(), launcher.launched_size()) if is_split else (0, 1)
        self._absent: set[int] = set()
        self.longest_seconds = 0.0  # That a piece has taken here.

    def is_mine(self, number: int) -> bool:
        return number % self._ranks == self._rank

    def get(self, name: str) -> bytes | None:
        return self._bucket.read(name)

    def put(self, name: str, content: bytes) -> bytes:
        """All take the first that was put, since a teacher's outputs differ a little from one processor to another."""
        return self._bucket.create(name, content)

    def wait_for(self, number: int, name: str) -> bytes | None:
        """None if the store is there, or the piece is overdue. A rank that was overdue last time gets no time."""
        owner, began = number % self._ranks, time.monotonic()
        while (content := self.get(name)) is None:
            waited = time.monotonic() - began
            if owner in self._absent or waited > _PATIENCE + 3 * self.longest_seconds or self.goal.exists():
                self._absent.add(owner)
                return None
            time.sleep(min(0.05 + waited / 4, 2))
        self._absent.discard(owner)
        return content

    def clear(self) -> None:
        with contextlib.suppress(StorageError, UserError):
            if self.goal.exists():
                delete_folder(self._bucket)
