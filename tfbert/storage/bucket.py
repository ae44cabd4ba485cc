"""A folder in object storage, through fsspec. Failed requests are tried again, and no message holds a credential."""

import asyncio
import contextlib
import errno
import functools
import gzip
import importlib.util
import logging
import os
import re
import shutil
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import tenacity
from more_itertools import consume

from tfbert import files, urls
from tfbert.console import log
from tfbert.errors import StorageError, TfbertError, UserError
from tfbert.streams import map_on_threads

T = TypeVar("T")
# The name of an environment variable whose value must not be shown.
CREDENTIAL = re.compile(r"(?i).*(SECRET|_KEY|TOKEN|PASSWORD|CONNECTION_STRING)(_ID)?")
_PACKAGES = {"s3": "s3fs", "gcs": "gcsfs", "azure": "adlfs"}
_THREADS = 8
_BETWEEN_WARNINGS = 60  # Seconds.
_OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENAMETOOLONG)
_warned_at: dict[str, float] = {}
_has_answered: set[str] = set()
logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # Else it prints the traceback of each failed request.


def seconds_from(variable: str, usual: float) -> float:
    """The number of seconds in an environment variable."""
    given = os.environ.get(variable) or str(usual)
    if not (re.fullmatch(r"\d*\.?\d+", given) and float(given)):
        raise UserError(f"{variable} must be a number of seconds above 0, not {given!r}.")
    return float(given)


def storage_seconds() -> float:
    """How long a store may keep failing."""
    return seconds_from("TFBERT_STORAGE_SECONDS", 300)


def request(url: str, action: Callable[[], T], asks_the_store: bool = True) -> T:
    """Runs `action` until it succeeds or time is up, and words its failure. FileNotFoundError is raised as it is.

    A store that has never answered is likely mistyped, and gets less time.
    """
    scheme = url.partition(":")[0]
    patience = storage_seconds()

    def warn(state: tenacity.RetryCallState) -> None:
        assert state.outcome
        if time.monotonic() > _warned_at.get(scheme, -_BETWEEN_WARNINGS) + _BETWEEN_WARNINGS:
            _warned_at[scheme] = time.monotonic()
            log.warning(f"{url} failed, and is tried again: {cause_of(state.outcome.exception())}.")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        wait=tenacity.wait_random_exponential(0.2, max=10),
        stop=tenacity.stop_after_delay(patience if scheme in _has_answered else patience / 5),
        before_sleep=warn,
        reraise=True,
    )
    try:
        result = retrying(action)
    except Exception as error:  # Each SDK has errors of its own. Their tracebacks may quote a signed request.
        if isinstance(error, FileNotFoundError):
            _has_answered.add(scheme)
        if isinstance(error, TfbertError | FileNotFoundError) or getattr(error, "errno", None) in _OF_THE_DISK:
            raise
        if _may_pass(error):
            raise StorageError(f"{url} keeps failing: {cause_of(error)}.") from None
        account = " AZURE_STORAGE_ACCOUNT_NAME names the account." if urls.EXTRAS.get(scheme) == "azure" else ""
        raise UserError(
            f"{url} is refused: {cause_of(error)}. Check the name, the credentials and their rights.{account}"
        ) from None
    if asks_the_store:
        _has_answered.add(scheme)
    return result


def _may_pass(error: BaseException) -> bool:
    """Whether the fault may be gone at the next attempt, unlike a refusal, a mistake or a full disk."""
    if not isinstance(error, Exception) or getattr(error, "errno", None) in (errno.EINVAL, *_OF_THE_DISK):
        return False
    if {getattr(error, "code", 0), getattr(error, "status_code", 0)} & {401, 403} or str(error).startswith("Forbidden"):
        return False
    if getattr(error, "status_code", 0) in (400, 404):  # So Azure answers for a container's name that is wrong.
        return False
    is_mistake = isinstance(error, TfbertError | FileNotFoundError | PermissionError | ValueError | TypeError)
    is_refusal = re.search("NoCredentials|PartialCredentials|Authentication|Validation", type(error).__name__)
    return not (is_mistake or is_refusal)


def cause_of(error: BaseException | None, *hidden: str) -> str:
    """An SDK's error in one line, without credentials, and without the `hidden` texts."""
    text = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
    text = text.partition(" RequestId:")[0]  # After that, Azure says it all again in XML.
    secrets = [value for name, value in os.environ.items() if CREDENTIAL.fullmatch(name) and len(value) > 3]
    for secret in sorted([*secrets, *hidden], key=len, reverse=True):
        text = text.replace(secret, "***")
    return urls.without_secrets(text)[:300].rstrip(".")


def in_parallel(action: Callable[[T], object], items: Iterable[T]) -> None:
    """Makes a request for each item, several at a time."""
    items = list(items)
    consume(map_on_threads(action, items, min(len(items), _THREADS)) if len(items) > 1 else map(action, items))


def check_url(url: str | Path, installed: bool = True) -> None:
    """Refuses a URL that cannot work, without asking the network and without repeating what may be a credential."""
    scheme, key = urls.split(url)
    if scheme not in urls.EXTRAS:
        raise UserError(f"A URL must begin with s3://, gs:// or az://, not {scheme}://. Download the files first.")
    if re.match(r"[^/@]*:[^@]*@", key) or re.search(r"\?[\w-]+=", key):
        raise UserError(
            f"A URL that begins with {scheme}:// holds a password or a query. Give only the bucket and the key, and "
            "the credentials as the store's SDK takes them, such as in environment variables."
        )
    if not re.match(r"[\w.@-]+(/|$)", key) or {"", ".", ".."} & set(key.split("/")):
        raise UserError(f"{scheme}://{key} must be a bucket's name and a key, with no empty part, . or .. in it.")
    package = _PACKAGES[urls.EXTRAS[scheme]]
    if installed and not importlib.util.find_spec(package):
        raise UserError(f"{scheme}:// needs {package}: pip install {package}")


class Entry(NamedTuple):
    """What a listing says of an object."""

    size: int
    version: str  # Changes with the content.

    @classmethod
    def of(cls, info: dict[str, Any]) -> "Entry":
        return cls(info["size"], str(info.get("ETag") or info.get("etag") or info.get("generation")).strip('"'))


def _unpack(path: Path, url: str) -> None:
    try:
        with gzip.open(path) as packed:
            path.unlink()
            with path.open("wb") as file:
                shutil.copyfileobj(packed, file)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise UserError(f"{url} has Content-Encoding: gzip, but is not sound gzip. Upload it again.") from None


@functools.cache
def _urgent_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="urgent requests", daemon=True).start()
    return loop


class Bucket:
    """A folder of a bucket. Its objects' names are relative to its URL, and "" is the object of the URL itself.

    Args:
        url: Of the folder.
        guard: Returns once writing is allowed, and raises if it is not any more. It is called before each attempt to
            write, and between the parts of a large file. It may ask only an `urgent` bucket.
        urgent: For a few small requests that must not wait behind data. They get connections and a thread of their own.
    """

    def __init__(self, url: str | Path, guard: Callable[[], None] = lambda: None, urgent: bool = False) -> None:
        import fsspec

        check_url(url)
        self.url = urls.join(url)
        self._guard = guard
        scheme, key = urls.split(url)
        bucket, slash, folder = key.partition("/")
        # fsspec shares a client among all who ask with the same arguments, so a loop of its own makes a new one.
        options = {"loop": _urgent_loop()} if urgent else {}
        # It is given the bucket alone, as it would take "::" in a key for a chain of file systems.
        connect = functools.partial(fsspec.url_to_fs, f"{scheme}://{bucket}", use_listings_cache=False, **options)
        self._store, root = request(self.url, connect, asks_the_store=False)
        self._connect = connect
        self._kind = urls.EXTRAS[scheme]
        if self._kind == "azure":  # When an upload fails, each of its other blocks would print a traceback.
            self._store.loop.set_exception_handler(lambda _, context: log.debug(cause_of(context.get("exception"))))
        self._key = root.rstrip("/") + slash + folder

    def _path(self, name: str) -> str:
        return f"{self._key}/{name}" if name else self._key

    def _ask(self, name: str, action: Callable[[str], T]) -> T:
        return request(urls.join(self.url, name), lambda: action(self._path(name)))

    def _write(self, name: str, action: Callable[[str], T]) -> T:
        def guarded(path: str) -> T:
            self._guard()
            return action(path)

        try:
            return self._ask(name, guarded)
        except FileNotFoundError as error:
            raise UserError(f"Cannot write {urls.join(self.url, name)}: {cause_of(error)}.") from None

    def listing(self, folder: str = "") -> dict[str, Entry]:
        """All objects below, by name. Those that a disk could not hold under their names are left out."""
        try:
            found = self._ask(folder, lambda path: self._store.find(path, detail=True))
        except FileNotFoundError:
            return {}
        if not isinstance(found, dict):  # So adlfs answers for a file.
            return {}
        prefix = f"{self._key}/"  # adlfs drops the last ? of a glob, and may answer for another folder.
        below = {path.removeprefix(prefix): info for path, info in found.items() if path.startswith(prefix)}
        return {
            name: Entry.of(info)
            for name, info in sorted(below.items())
            if info["type"] == "file" and not {"", ".", ".."} & set(name.split("/"))
        }

    def entry(self, name: str = "") -> Entry | None:
        with contextlib.suppress(FileNotFoundError):
            info = self._ask(name, self._store.info)
            return Entry.of(info) if (info["type"], info["name"]) == ("file", self._path(name)) else None
        return None

    def children(self) -> list[str]:
        """The names of the objects and folders directly below."""
        with contextlib.suppress(FileNotFoundError):
            paths = self._ask("", lambda path: self._store.ls(path, detail=False))
            return sorted(path.rstrip("/").rpartition("/")[2] for path in paths if path.rstrip("/") != self._key)
        return []

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return self._ask(name, functools.partial(self._store.cat_file, start=start, end=stop))
        return None

    def is_encoded(self, name: str) -> bool:
        """Whether the object has Content-Encoding: gzip, so that its size and its ranges are not its content's."""
        if self._kind == "s3":  # It sends what it has, and the readers know gzip by its first bytes.
            return False
        info = self._ask(name, self._store.info)
        return "gzip" in (info.get("contentEncoding"), getattr(info.get("content_settings"), "content_encoding", None))

    def download(self, name: str, path: Path, size: int) -> None:
        """Fetches an object of that listed size. One that is gzip-encoded is unpacked, and so has another."""
        is_encoded = self.is_encoded(name)
        get_file = self._get_encoded if is_encoded else self._store.get_file

        def attempt(source: str) -> None:
            with files.replacing(path) as partial:
                get_file(source, str(partial))
                if partial.stat().st_size != size and self._store.size(source) == size:
                    raise ConnectionError("the download was cut short")
                if partial.stat().st_size != size:
                    raise FileNotFoundError(source)  # The version that was listed is gone.
                if is_encoded:
                    _unpack(partial, urls.join(self.url, name))

        self._ask(name, attempt)

    def _get_encoded(self, source: str, path: str) -> None:
        """Fetches the bytes as they are stored, in one request. Unpacked on the way, they could not be checked."""
        if self._kind == "azure":
            raise UserError(f"az://{source} has Content-Encoding: gzip, which adlfs cannot fetch. Upload it without.")
        store, _ = self._connect(session_kwargs=self._store.session_kwargs | {"auto_decompress": False})
        store.get_file(source, path, headers={"Accept-Encoding": "gzip"})

    def upload(self, path: Path, name: str) -> None:
        from fsspec.callbacks import Callback

        def attempt(target: str) -> None:
            refusals: list[TfbertError] = []

            def between_parts(*_: object, **__: object) -> None:
                if refusals:  # Parts travel side by side, and each would wait for the same answer.
                    raise refusals[0]
                try:
                    self._guard()
                except TfbertError as error:
                    refusals.append(error)
                    raise

            self._store.put_file(str(path), target, callback=Callback(hooks={"guard": between_parts}))

        self._write(name, attempt)

    def write(self, name: str, content: bytes) -> None:
        self._write(name, lambda path: self._store.pipe_file(path, content))

    def create(self, name: str, content: bytes) -> bytes:
        """Writes the object unless there is one, and gives the content that stands."""

        def attempt(path: str) -> bytes:
            try:
                self._store.pipe_file(path, content, mode="create")
            except Exception as error:  # Stores word a lost race in many ways, and an answer may be lost.
                with contextlib.suppress(FileNotFoundError):
                    return self._store.cat_file(path)
                if isinstance(error, FileExistsError) or re.search("(?i)condition|conflict", str(error)):
                    raise ConnectionError("another writer's object came and went") from None
                raise
            return content

        return self._write(name, attempt)

    @property
    def can_copy(self) -> bool:
        """Whether `copy` can be relied on. On Azure it returns before the copy is whole."""
        return self._kind != "azure"

    def copy(self, name: str, to: str) -> None:
        self._write(to, lambda path: self._store.cp_file(self._path(name), path))

    def delete(self, name: str) -> None:
        def attempt(path: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self._store.rm_file(path)

        self._write(name, attempt)
