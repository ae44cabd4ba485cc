"""Local copies of objects. A note beside each says which version it is, so that none travels twice."""

import contextlib
import glob
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from tfbert import files, locks, urls
from tfbert.storage.bucket import Bucket, Entry
from tfbert.storage.retrying import in_parallel


def note_path(path: Path) -> Path:
    return urls.copies_folder() / "notes" / files.digest(str(path))[:32]


def _note(entry: Entry, status: os.stat_result) -> str:
    return f"{entry.version} {entry.size} {status.st_size} {status.st_mtime_ns}"


def is_copy(path: Path, entry: Entry, linked: Path | None = None) -> bool:
    """`linked` is a hard link to what was at `path`, to be judged in its place."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return note_path(path).read_text("utf-8", "replace") == _note(entry, (linked or path).stat())
    return False


def note_copy(path: Path, entry: Entry, status: os.stat_result) -> None:
    (note := note_path(path)).parent.mkdir(parents=True, exist_ok=True)
    note.write_text(_note(entry, status), "utf-8")  # One that is cut short matches nothing.


def fetch(bucket: Bucket, name: str, entry: Entry, path: Path) -> None:
    """Of a host's processes, one downloads."""
    if is_copy(path, entry):
        return
    with locks.lock(f"{note_path(path)}.lock"):
        if is_copy(path, entry):
            return
        try:
            bucket.download(name, path, entry.size)
        except FileNotFoundError:
            if is_copy(path, entry):  # Where locks fail, another process has finished and cleared this download away.
                return
            raise
        note_copy(path, entry, path.stat())
        for partial in files.partials(path.parent, glob.escape(path.name)):
            partial.unlink(missing_ok=True)


def fetch_folder(
    bucket: Bucket, entries: Mapping[str, Entry], folder: Path, is_covered: Callable[[str], bool] = lambda _: True
) -> None:
    """Makes the folder hold these objects, and nothing else whose name `is_covered`."""
    prune(folder, lambda name: is_covered(name) and name not in entries)
    in_parallel(lambda name: fetch(bucket, name, entries[name], folder / name), entries)


def prune(folder: Path, is_gone: Callable[[str], bool]) -> None:
    """Deletes such files, and the folders that this empties. Hidden files may be other processes' downloads."""
    for path in [*folder.rglob("[!.]*")]:
        if path.is_file() and is_gone(path.relative_to(folder).as_posix()):
            path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                for parent in path.relative_to(folder).parents[:-1]:
                    (folder / parent).rmdir()
