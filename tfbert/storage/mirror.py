"""Keeps a folder in a bucket equal to a local one, from a thread of its own."""

import os
import shutil
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tfbert.console import log
from tfbert.errors import TfbertError, explain
from tfbert.storage import copies
from tfbert.storage.bucket import Bucket, Entry, in_parallel

_IDLE_SECONDS = 120  # After so long, files that have grown are sent again.
_PAUSE_SECONDS = 10  # After a failure.
_UNKNOWN = Entry(-1, "")


class Whole(NamedTuple):
    """A folder that counts as absent without its manifest, which is sent last and deleted first."""

    manifest: str
    others: Sequence[str]
    is_needed: bool  # Those that are come first. The rest are passed over while a newer snapshot waits.


class _Snapshot(NamedTuple):
    links: Path  # Hard links, so that the local files may be replaced or deleted meanwhile.
    loose: Sequence[str]
    wholes: Sequence[Whole]


class Mirror:
    """Uploads snapshots of a folder, of which a newer replaces one that waits. It deletes only after it has sent.

    Args:
        bucket: Nobody else may write the names that this mirror covers.
        folder: The local one.
        there: The objects that the bucket holds now, of those that this mirror covers.
        is_manifest: Whether a name is that of a `Whole`'s manifest, also of one that is no longer on the disk.
    """

    def __init__(
        self, bucket: Bucket, folder: Path, there: Mapping[str, Entry], is_manifest: Callable[[str], bool]
    ) -> None:
        self._bucket = bucket
        self._folder = folder
        self._there = dict(there)
        self._is_manifest = is_manifest
        self._changed = threading.Condition()
        self._newest: _Snapshot | None = None
        self._sending: _Snapshot | None = None
        self._sent: _Snapshot | None = None
        self._failure: TfbertError | None = None
        self._is_closed = False
        self._is_urgent = False  # Someone waits for the newest snapshot.
        shutil.rmtree(folder / ".outgoing", ignore_errors=True)
        threading.Thread(target=self._keep_sending, name="mirror", daemon=True).start()

    @property
    def is_failing(self) -> bool:
        return self._failure is not None

    @property
    def has_sent(self) -> bool:
        return self._sent is not None

    @property
    def is_behind(self) -> bool:
        return self._sent is not self._newest

    def offer(self, loose: Sequence[str], wholes: Sequence[Whole]) -> None:
        """Takes a snapshot of all that the bucket is to hold, in the order of sending, and returns at once."""
        links = self._folder / ".outgoing" / uuid.uuid4().hex
        for name in _names(loose, wholes):
            (links / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(self._folder / name, links / name)
        with self._changed:
            older = self._newest
            self._newest = _Snapshot(links, loose, wholes)
            if older and older is not self._sending:
                shutil.rmtree(older.links, ignore_errors=True)
            self._changed.notify_all()

    def wait(self) -> None:
        """Returns once the newest snapshot is in the bucket, or raises if sending fails once more."""
        with self._changed:
            self._failure = None
            self._is_urgent = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._failure or not self.is_behind)
            self._is_urgent = False
            if self._failure and self.is_behind:
                raise self._failure

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        shutil.rmtree(self._folder / ".outgoing", ignore_errors=True)

    def _keep_sending(self) -> None:
        while True:
            with self._changed:
                if self._failure:
                    self._changed.wait_for(lambda: self._is_closed or not self._failure, _PAUSE_SECONDS)
                self._changed.wait_for(lambda: self._is_closed or self.is_behind, _IDLE_SECONDS)
                if self._is_closed:
                    return
                self._sending = snapshot = self._newest
            if snapshot:
                self._attempt(snapshot)

    def _attempt(self, snapshot: _Snapshot) -> None:
        failure = None
        try:
            self._send(snapshot)
        except Exception as error:  # Whoever waits must hear of it.
            failure = explain(error) if isinstance(error, TfbertError | OSError) else TfbertError(repr(error))
        with self._changed:
            if failure and not (self._is_closed or self._is_urgent or self._failure):
                log.warning(f"{failure} Training goes on, but the bucket is falling behind.")
            elif self._failure and not failure:
                log.info(f"{self._bucket.url} has caught up.")
            self._sending = None
            self._failure = failure
            if not failure:
                self._sent = snapshot
            if snapshot is not self._newest:
                shutil.rmtree(snapshot.links, ignore_errors=True)
            self._changed.notify_all()

    def _send(self, snapshot: _Snapshot) -> None:
        def is_stale(name: str) -> bool:
            return not copies.is_copy(self._folder / name, self._there.get(name, _UNKNOWN), snapshot.links / name)

        def upload(name: str) -> None:
            status = (snapshot.links / name).stat()
            self._there[name] = _UNKNOWN  # It may arrive although the request fails.
            self._bucket.upload(snapshot.links / name, name)
            self._there[name] = self._bucket.entry(name) or _UNKNOWN
            copies.note_copy(self._folder / name, self._there[name], status)

        wanted = set(_names(snapshot.loose, snapshot.wholes))
        for group in (snapshot.loose[:1], snapshot.loose[1:]):  # The first says whose the others are.
            in_parallel(upload, filter(is_stale, group))
        for manifest, others, is_needed in snapshot.wholes:
            if snapshot is not self._newest and self._is_urgent:
                return
            if snapshot is not self._newest and not is_needed:
                break
            prefix = manifest.rpartition("/")[0] + "/"
            left_over = [name for name in self._there if name.startswith(prefix) and name not in wanted]
            stale = [name for name in others if is_stale(name)]
            if stale or left_over or is_stale(manifest):
                self._delete([name for name in (manifest, *left_over) if name in self._there])
                in_parallel(upload, stale)
                upload(manifest)
        self._delete([name for name in self._there if name not in wanted])

    def _delete(self, names: Sequence[str]) -> None:
        def delete(name: str) -> None:
            self._there[name] = _UNKNOWN
            self._bucket.delete(name)
            del self._there[name]
            copies.note_path(self._folder / name).unlink(missing_ok=True)

        in_parallel(delete, [name for name in names if self._is_manifest(name)])
        in_parallel(delete, [name for name in names if not self._is_manifest(name)])


def _names(loose: Sequence[str], wholes: Sequence[Whole]) -> list[str]:
    return [*loose, *(name for whole in wholes for name in (whole.manifest, *whole.others))]
