"""A cache in a bucket: hosts with no disk in common share the preparing through it, and fetch its stores."""

import contextlib
import shutil
import time
from collections.abc import Callable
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
