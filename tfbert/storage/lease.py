"""One job's sole right to write, which ends by itself when that job is killed.

A lease is a series of numbered records, each written only if it does not exist. Whoever wrote the highest holds it, and
renews it by writing the next. Another job takes it by writing that number first, once it has watched the highest stand
still for the lease's length. So no two clocks are compared, and a store needs no more than create-only writes.
"""

import contextlib
import json
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Protocol

from tfbert import files
from tfbert.console import log
from tfbert.errors import StorageError, TfbertError
from tfbert.storage.bucket import seconds_from, storage_seconds

_RENEWALS = 6  # Within the lease's length.
_TRUSTED = 0.8  # Of its length. The rest is for a write that is on its way.


class Records(Protocol):
    """Where a lease's records are kept: a `Bucket`, or `RecordsOnDisk`."""

    def children(self) -> list[str]: ...

    def read(self, name: str) -> bytes | None: ...

    def create(self, name: str, content: bytes) -> bytes: ...

    def delete(self, name: str) -> None: ...


class RecordsOnDisk:
    """A lease's records in a folder, for a file system that has no locks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def children(self) -> list[str]:
        return [path.name for path in self._folder.iterdir()]

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / name).read_bytes()
        return None

    def create(self, name: str, content: bytes) -> bytes:
        with contextlib.suppress(FileExistsError), (self._folder / name).open("xb") as file:
            file.write(content)
        return self.read(name) or b""

    def delete(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)


class Lineage:
    """The holders, now dead, that have worked on one local copy in turn, with no other between them.

    While there are any, that copy has all that the bucket has, and perhaps more.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def __contains__(self, holder: object) -> bool:
        return holder in self._holders()

    @property
    def is_unbroken(self) -> bool:
        return bool(self._holders())

    def _holders(self) -> list[str]:
        return self._path.read_text().split() if self._path.exists() else []

    def follow(self, previous: str | None, holder: str) -> None:
        """Adds `holder` if `previous` is of this lineage, and otherwise ends it.

        It comes before `holder` tries for the lease, since that job may be killed the moment that it has it.
        """
        if previous and previous in self:
            files.write_text(self._path, f"{previous} {holder}")
        else:
            self.end()

    def begin(self, holder: str) -> None:
        files.write_text(self._path, holder)

    def end(self) -> None:
        self._path.unlink(missing_ok=True)


class Lease:
    """One job's hold on the thing that messages call `name`, which a thread renews until it is released.

    Attributes:
        holder: Tells this job from any other.
        is_lost: Whether another job has taken it.
    """

    def __init__(self, records: Records, name: str) -> None:
        self.holder = uuid.uuid4().hex
        self.is_lost = False
        self._records = records
        self._name = name
        self._seconds = seconds_from("TFBERT_LEASE_SECONDS", 30)
        self._number = 0
        self._valid_until = 0.0
        self._first_asked: float | None = None  # For the next number, which may stand although no answer came.
        self._writing = threading.Lock()
        self._released = threading.Event()

    def acquire(self, wait_seconds: float = 0, lineage: Lineage | None = None) -> bool:
        """Takes the lease, or gives False if another job is still renewing it after `wait_seconds`.

        From a holder of the `lineage`, which is known to be dead, it is taken at once.
        """
        deadline = time.monotonic() + wait_seconds
        watched = None  # The highest number, which has stood still `since` that time.
        since = 0.0
        while True:
            self._number, record = self._highest()
            seconds = 0 if lineage and record.get("holder") in lineage else record.get("seconds", self._seconds)
            if self._number != watched:
                if seconds and watched is not None and time.monotonic() > deadline:
                    return False
                if seconds and watched is None:
                    log.info(f"Waiting up to {seconds:g} s, to see whether the last job in {self._name} has ended.")
                watched = self._number
                since = time.monotonic()
            if time.monotonic() - since < seconds:
                time.sleep(min(seconds / 10, 1))
                continue
            if lineage:
                lineage.follow(record.get("holder"), self.holder)
            if self._advance(self._seconds) and self._has_won():
                break
        threading.Thread(target=self._keep_renewing, name="lease", daemon=True).start()
        return True

    def _has_won(self) -> bool:
        """Whether this job's record stands. A store that ignores the condition lets the last write win."""
        name = _name_of(self._number)
        again = self._content(self._seconds) + b" "
        if self._records.create(name, again) != again:
            return True
        time.sleep(self._seconds / _RENEWALS)  # For the writes that are on their way.
        return self._records.read(name) == again

    def is_valid(self) -> bool:
        return not self.is_lost and time.monotonic() < self._valid_until

    def require(self) -> None:
        """Returns once this job may write. A lease that has run out is first renewed, or found to be lost."""
        deadline = time.monotonic() + storage_seconds()
        while not self.is_valid():
            self.require_not_lost()
            if time.monotonic() > deadline:
                raise StorageError(f"{self._name} answers too slowly to hold its lease. Raise TFBERT_LEASE_SECONDS.")
            self._renew(unless_valid=True)

    def require_not_lost(self) -> None:
        if self.is_lost:
            raise TfbertError(f"Another job has taken over {self._name}, or it was deleted. This one writes no more.")

    def release(self) -> None:
        """Gives the lease up, which spares the next job the wait. It does not wait long for a store that fails."""

        def write() -> None:
            with self._writing, contextlib.suppress(TfbertError, OSError):
                if not self.is_lost:
                    self._advance(0)

        self._released.set()
        thread = threading.Thread(target=write, daemon=True)
        thread.start()
        thread.join(self._seconds / 3)
        self._valid_until = 0

    def _keep_renewing(self) -> None:
        while not (self._released.wait(self._seconds / _RENEWALS) or self.is_lost):
            with contextlib.suppress(TfbertError, OSError):  # Until it succeeds, `require` lets nothing be written.
                self._renew()

    def _renew(self, unless_valid: bool = False) -> None:
        with self._writing:
            if self._released.is_set():
                raise TfbertError(f"This job has left {self._name}.")
            if not (self.is_lost or (unless_valid and self.is_valid())):
                self.is_lost = not self._advance(self._seconds, renews=True)

    def _advance(self, seconds: float, renews: bool = False) -> bool:
        """Writes the next record, good for so many seconds, and tells whether this job now holds the highest."""
        asked = self._first_asked or time.monotonic()
        self._first_asked = asked
        number = self._number + 1
        content = self._content(seconds)
        is_written = self._records.create(_name_of(number), content) == content
        numbers = self._numbers()  # A number can be free because it is long past.
        self._first_asked = None
        if not is_written or max(numbers, default=0) != number or (renews and self._number not in numbers):
            return False
        self._number = number
        self._valid_until = asked + _TRUSTED * seconds
        for old in sorted(numbers)[:-1]:
            self._records.delete(_name_of(old))
        return True

    def _content(self, seconds: float) -> bytes:
        return json.dumps({"holder": self.holder, "seconds": seconds}).encode()

    def _numbers(self) -> list[int]:
        return [int(name) for name in self._records.children() if name.isdecimal()]

    def _highest(self) -> tuple[int, dict[str, Any]]:
        """The highest number and its record. One that cannot be read counts as held."""
        number = max(self._numbers(), default=0)
        if not number:
            return 0, {"seconds": 0}
        with contextlib.suppress(ValueError):
            return number, json.loads(self._records.read(_name_of(number)) or "")
        return number, {}


def _name_of(number: int) -> str:
    return f"{number:012d}"
