"""Local copies of objects. A note beside each says which version it is, so that none travels twice.

Input files are listed first, and fetched when they are needed: a host whose prepared store is there needs few of them.
"""

import contextlib
import glob
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tfbert import files, locks, urls
from tfbert.console import log
from tfbert.errors import StorageError, UserError, reading_errors
from tfbert.storage.bucket import Bucket, Entry, in_parallel

_WILDCARD = re.compile(r"[*?[]")
_WORTH_A_LINE = 2**26  # Bytes.
_FINE_TICK = 0.02  # Seconds, of a file system's clock.
_COARSE_TICK = 2


class _Listed(NamedTuple):
    bucket: Bucket
    name: str
    entry: Entry


class Version(NamedTuple):
    """It differs once a file has been written to, and is the same for all hosts that see that very file."""

    place: str
    size: int
    stamp: str


_listed: dict[Path, _Listed] = {}  # The objects that `list_files` has found, by the paths of their copies.


def note_path(path: Path) -> Path:
    return urls.copies_folder() / "notes" / files.digest(str(path))[:32]


def _note(entry: Entry, status: os.stat_result) -> str:
    return f"{entry.version} {entry.size} {status.st_size} {status.st_mtime_ns}"


def is_copy(path: Path, entry: Entry, linked: Path | None = None) -> bool:
    """Whether the file is that version of an object. A hard link to what was there may be judged in its place."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return note_path(path).read_text("utf-8", "replace") == _note(entry, (linked or path).stat())
    return False


def note_copy(path: Path, entry: Entry, status: os.stat_result) -> None:
    note = note_path(path)
    note.parent.mkdir(parents=True, exist_ok=True)
    note.write_text(_note(entry, status), "utf-8")  # One that is cut short matches nothing.


def fetch(bucket: Bucket, name: str, entry: Entry, path: Path) -> None:
    """Downloads an object unless its copy is up to date. Of a host's processes, only one does."""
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
    """Deletes the files that are gone, and the folders that this empties. Hidden ones may be others' downloads."""
    for path in list(folder.rglob("[!.]*")):
        if path.is_file() and is_gone(path.relative_to(folder).as_posix()):
            path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                for parent in path.relative_to(folder).parents[:-1]:
                    (folder / parent).rmdir()


def list_files(pattern: str, is_wanted: Callable[[str], bool] = lambda _: True) -> list[Path]:
    """The paths that the copies of an object, of a folder's objects, or of a glob's will have, in a disk's order.

    `is_wanted` is asked of each part of a name that the pattern has not spelt out.
    """
    bucket = Bucket(pattern)
    copy = urls.fetched_copy(pattern)
    if entry := bucket.entry():
        return [_keep(copy, _Listed(bucket, "", entry))]
    entries = bucket.listing()
    if not entries and _WILDCARD.search(pattern):
        return _list_matches(pattern, is_wanted)
    prune(copy, lambda name: name not in entries)
    names = sorted((name for name in entries if all(map(is_wanted, name.split("/")))), key=lambda name: name.split("/"))
    return [_keep(copy / name, _Listed(bucket, name, entries[name])) for name in names]


def _list_matches(pattern: str, is_wanted: Callable[[str], bool]) -> list[Path]:
    from fsspec.utils import glob_translate

    scheme, key = urls.split(pattern)
    fixed = _WILDCARD.split(key)[0].rpartition("/")[0]
    bucket = Bucket(f"{scheme}://{fixed}")
    regex = re.compile(glob_translate(key.removeprefix(f"{fixed}/")))
    found = []
    for name, entry in bucket.listing().items():
        parts = name.split("/")
        starts = ("/".join(parts[:count]) for count in range(1, len(parts) + 1))  # A folder may match.
        match = next(filter(regex.match, starts), None)
        if match and all(map(is_wanted, parts)):
            found.append(((match, parts), _keep(urls.fetched_copy(bucket.url) / name, _Listed(bucket, name, entry))))
    return [path for _, path in sorted(found)]


def _keep(path: Path, listed: _Listed) -> Path:
    _listed[path] = listed
    return path


def is_listed(path: Path) -> bool:
    return path in _listed


def size_of(path: Path) -> int:
    """A file's size in bytes, also if it has only been listed so far."""
    return _listed[path].entry.size if path in _listed else path.stat().st_size


def fetch_all(paths: Iterable[Path]) -> None:
    """Fetches those of the paths that are copies of listed objects, and are not up to date."""
    missing = [path for path in paths if path in _listed and not is_copy(path, _listed[path].entry)]
    size = sum(map(size_of, missing))
    if size > _WORTH_A_LINE:
        log.info(f"Fetching {size / 1e6:,.0f} MB in {len(missing):,} file(s), such as {missing[0]}")
    in_parallel(fetched, missing)


def fetched(path: Path) -> Path:
    """The same path, once it has been fetched if it is the copy of a listed object."""
    if path in _listed:
        try:
            fetch(*_listed[path], path)
        except FileNotFoundError:
            raise StorageError(f"{path} changed while it was being fetched. Run the command again.") from None
    return path


@contextlib.contextmanager
def borrowed(path: Path) -> Iterator[None]:
    """Has the file on the disk for the length of a block. A copy that was fetched for it is deleted afterwards."""
    if path not in _listed:
        yield
        return
    with locks.lock(f"{note_path(path)}.borrowed"):
        is_kept = is_copy(path, _listed[path].entry)
        try:
            fetched(path)
            yield
        finally:
            if not is_kept:
                path.unlink(missing_ok=True)


def has_ranges(path: Path) -> bool:
    """Whether `read_range` can read the file."""
    return path not in _listed or not _listed[path].bucket.is_encoded(_listed[path].name)


def read_range(path: Path, start: int, stop: int) -> bytes:
    """Bytes that a file or a listed object is known to have. Nothing else is read or fetched."""
    if start >= stop:
        return b""
    if path in _listed:
        content = _listed[path].bucket.read(_listed[path].name, start, stop)
    else:
        with reading_errors(str(path)), path.open("rb") as file:
            file.seek(start)
            content = file.read(stop - start)
    if content is None or len(content) != stop - start:
        raise UserError(f"{path} changed while it was being read. Run the command again.")
    return content


def versions(paths: Sequence[Path]) -> list[Version]:
    """Those of files and of listed objects. It returns once the file clock has moved on, so that any write shows."""
    found = []
    settled = 0.0
    for path in paths:
        if path in _listed:
            found.append(Version(urls.as_urls(str(path)), *_listed[path].entry))
        else:
            status = path.stat()
            found.append(Version(str(path.resolve()), status.st_size, _stamp(status)))
            settled = max(settled, status.st_ctime + (_FINE_TICK if status.st_ctime_ns % 10**9 else _COARSE_TICK))
    time.sleep(min(max(settled - time.time(), 0), _COARSE_TICK))
    return found


def is_current(path: Path, version: Version) -> bool:
    if path in _listed:
        return _listed[path].bucket.entry(_listed[path].name) == (version.size, version.stamp)
    status = path.stat()
    return (status.st_size, _stamp(status)) == (version.size, version.stamp)


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_mtime_ns} {status.st_ctime_ns}"


def on_disk(name: str | Path) -> Path:
    """The local path of a file or a folder, which is fetched if it is named by URL."""
    if not urls.is_url(name):
        return Path(name).expanduser()
    paths = list_files(str(name))
    if not paths:
        raise UserError(f"There is nothing at {urls.join(name)}.")
    fetch_all(paths)
    return urls.fetched_copy(name)


def known_digests(paths: Sequence[Path], cache: Path) -> list[str] | None:
    """The digests that a cache in a bucket remembers of these very versions, so that no host has to fetch them."""
    place = _place_of_digests(paths, cache)
    if not place:
        return None
    found = re.findall(r"\b[0-9a-f]{64}\b", (place.read("") or b"").decode("utf-8", "replace"))
    return found if len(found) == len(paths) else None


def digests(paths: Sequence[Path], cache: Path) -> list[str]:
    """SHA-256 of each file's content, wherever it is."""
    if known := known_digests(paths, cache):
        return known
    fetch_all(paths)
    found = [files.remembered_digest(path, cache) for path in paths]
    if place := _place_of_digests(paths, cache):
        try:
            place.create("", json.dumps(found).encode())  # All ranks come here, and GCS takes one write a second.
        except UserError as error:  # A cache of finished stores may be read-only.
            log.debug(error)
    return found


def _place_of_digests(paths: Sequence[Path], cache: Path) -> Bucket | None:
    url = urls.url_of(cache)
    if not (url and paths and all(map(is_listed, paths))):
        return None
    key = files.digest([(urls.url_of(path), *_listed[path].entry) for path in paths])
    return Bucket(urls.join(url, "digests", f"{key[:32]}.json"))
