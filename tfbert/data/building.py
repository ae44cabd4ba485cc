"""Builds a store's folder once, however many processes and hosts ask for it."""

import collections
import contextlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tfbert import files, locks, urls
from tfbert.data.remote_cache import RemotePieces, RemoteStore
from tfbert.data.shared_work import Needless, SharedWork
from tfbert.errors import UserError


def build_once(
    folder: Path, write: Callable[[Path, SharedWork], None], helping: Callable[[SharedWork], Iterable[object]] | None
) -> None:
    """Locks only spare work. Where they fail, several processes write, and the first to finish has done it for all."""
    pieces, remote = folder.with_name(f".{folder.name}.pieces"), RemoteStore(folder) if urls.url_of(folder) else None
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
            collections.deque(helping(), maxlen=0)
        lock.acquire()
    try:
        yield
    except (UserError, OSError):  # The mended input will have other pieces, and a full disk needs the room.
        shutil.rmtree(work.folder, ignore_errors=True)
        raise
    finally:
        lock.release()
