"""Writes files so that a kill at any moment leaves either the old content or the new, reads JSON, and digests."""

import contextlib
import errno
import functools
import hashlib
import io
import json
import math
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TextIO

from tfbert import urls
from tfbert.errors import UserError

PARTIAL_SUFFIX = ".partial"
_NOT_OFFERED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EACCES, errno.EBADF)
_ABANDONED_AFTER = 3600  # Seconds.
_LARGE_BYTES = 2**24
_digest_locks: dict[str, threading.Lock] = {}  # By a file's version.


def cache_folder(chosen: str | Path | None = None) -> Path:
    """Where prepared stores and Horovod wheels are kept. For a cache in a bucket, its local copy."""
    chosen = chosen or os.environ.get("TFBERT_CACHE")
    if not chosen:
        return urls.local_cache()
    return urls.working_copy(chosen) if urls.is_url(chosen) else Path(chosen).expanduser()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # CIFS and some FUSE file systems cannot sync a folder.
        if not (path.is_dir() and error.errno in _NOT_OFFERED):
            raise
    finally:
        os.close(descriptor)


def open_to_others(path: Path) -> None:
    """Gives a file its folder's rights, where the file system has any."""
    try:
        os.chmod(path, path.parent.stat().st_mode & 0o666)
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise


def reserve(path: Path, size: int) -> None:
    """Takes the room for a file of that size, and fails as writing it would, where the file system can tell."""
    with naming(path), path.open("ab") as file:
        try:
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            if error.errno not in _NOT_OFFERED:
                raise


def stream_path(stream: TextIO) -> Path:
    """A name for whatever a standard stream is connected to, such as the file of `< FILE`."""
    try:
        return Path(f"/dev/fd/{stream.fileno()}")
    except io.UnsupportedOperation:  # It is in memory.
        return Path(os.devnull)


def _on_a_disk(path: Path) -> Path:
    """Refuses a URL that a program has passed as a path, where it would become a folder named `s3:`."""
    if urls.is_url(path):
        raise UserError(f"This can only be written on a disk, not to {urls.split(path)[0]}://.")
    return path


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds `path` to an OSError that names no file, such as one from `write`."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def write_text(path: Path, text: str) -> None:
    write_pieces(path, [text])


def write_pieces(path: Path, pieces: Iterable[str]) -> None:
    """Replaces a file's content in one step, once all of it has been written."""
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(pieces)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a hidden file to write, which becomes `path` only once all of it is on disk."""
    if path.exists() and not path.is_file():  # A pipe or a device, which must not be replaced.
        yield path
        return
    path = _on_a_disk(path).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _partial(path)
    try:
        with naming(path):
            yield partial
            _sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def json_safe(value: Any) -> Any:
    """The value with None in place of NaN and infinity, which JSON lacks."""
    if isinstance(value, Mapping):
        return {name: json_safe(item) for name, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2) + "\n")


@contextlib.contextmanager
def publishing(folder: Path) -> Iterator[Path]:
    """Gives a hidden folder to fill, which becomes `folder` only once all of it is on disk."""
    with hidden_folder(folder) as partial:
        yield partial
        publish(partial, folder, replace=True)


@contextlib.contextmanager
def hidden_folder(beside: Path) -> Iterator[Path]:
    """A new folder, which is deleted afterwards unless it has been published."""
    partial = _partial(_on_a_disk(beside))
    partial.mkdir(parents=True)
    try:
        with naming(beside):
            yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def publish(partial: Path, folder: Path, replace: bool = False) -> None:
    """Syncs a hidden folder, and renames it to `folder`."""
    for path in [*partial.rglob("*"), partial]:
        _sync(path)
    old = folder.rename(_partial(folder)) if replace and folder.exists() else None
    partial.rename(folder)
    _sync(folder.parent)
    if old:
        shutil.rmtree(old)


def publish_once(partial: Path, folder: Path) -> bool:
    """Publishes a folder, or gives False if another writer was first.

    The rename decides that, since NFS may remember that the folder did not exist.
    """
    try:
        publish(partial, folder)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY) and not (is_listed(folder) and partial.exists()):
            raise
        return False
    return True


def is_listed(path: Path) -> bool:
    """Whether a path exists. Unlike `Path.exists`, this makes NFS ask its server."""
    return path.parent.is_dir() and path.name in os.listdir(path.parent)


def discard(folder: Path) -> None:
    """Deletes a folder, hiding it first so that half of it is never seen under its name."""
    shutil.rmtree(folder.rename(_partial(folder)))


def partials(parent: Path, name: str) -> Iterable[Path]:
    """The hidden files and folders in which `name` is being written, or was when its writer was killed."""
    return parent.glob(f".{name}.{'[0-9a-f]' * 8}{PARTIAL_SUFFIX}")


def remove_partials(parent: Path, name: str) -> None:
    """Clears what killed writers of `name` left. The caller must hold the lock that keeps live writers out."""
    for path in partials(parent, name):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


def remove_abandoned(parent: Path, name: str) -> None:
    """Clears what killed writers of `name` left, where no lock keeps live ones out and only age tells them apart."""
    for path in partials(parent, name):
        with contextlib.suppress(OSError):  # It is gone, or another user's.
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER:
                if path.is_file():
                    path.unlink()
                shutil.rmtree(path, ignore_errors=True)


def free_of_wildcards(path: Path) -> Path:
    """Refuses a path that TensorFlow's checkpoint code would take for a pattern."""
    if found := [character for character in "*?[\\" if character in str(path)]:
        raise UserError(f"TensorFlow cannot use a path with {found[0]} in it, such as {path}. Use another folder.")
    return path


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    content = read_json_value(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object.")
    return content


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from error
    except RecursionError as error:
        raise UserError(f"{path} is nested too deeply.") from error


def check_format(path: Path, found: Any, known: int) -> None:
    """Refuses stored data of a format that this version cannot know."""
    if not isinstance(found, int):
        raise UserError(f"{path} has no format version, so tfbert did not write it.")
    if found > known:
        raise UserError(
            f"{path} has format version {found}, and this tfbert reads up to {known}. "
            "Run `pip install .` in a newer checkout."
        )


def file_digest(path: Path) -> str:
    """SHA-256 of a file's content."""
    # After each chunk a thread waits for the interpreter lock, so in small ones a large file would crawl.
    chunk_bytes = _LARGE_BYTES if path.stat().st_size > _LARGE_BYTES else 2**16
    found = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(chunk_bytes):
            found.update(chunk)
    return found.hexdigest()


def digest(content: Any) -> str:
    """SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def remembered_digest(path: Path, cache: Path | None = None) -> str:
    """`file_digest`, without reading a file again that has not changed. With a `cache`, other processes gain too."""
    status = path.stat()
    # A small file that is new could be rewritten within one tick of the file clock. A tiny one is as quick as its note.
    if status.st_size < (_LARGE_BYTES if time.time() - status.st_ctime < 10 else 2**16):
        return file_digest(path)
    version = digest([str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    with _digest_locks.setdefault(version, threading.Lock()):  # A thread that is at it already is waited for.
        return _digest_of_version(path.resolve(), version, cache)


@functools.cache
def _digest_of_version(path: Path, version: str, cache: Path | None) -> str:
    if cache is None:
        return file_digest(path)
    note = cache / "digests" / version
    noted = note.read_bytes() if note.exists() else b""
    if re.fullmatch(b"[0-9a-f]{64}", noted):
        return noted.decode()
    found = file_digest(path)
    with contextlib.suppress(OSError):  # A cache of finished stores may be read-only.
        write_text(note, found)
    return found


def start_digest(path: Path) -> Future[str]:
    """Works out `remembered_digest` on a thread, while the process does something else."""
    pool = ThreadPoolExecutor(1, "checksum")
    found = pool.submit(remembered_digest, path)
    pool.shutdown(wait=False)
    return found
