"""Tries what a folder's file system can do, since shared ones often lack what a local disk has."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tfbert import files, locks, urls
from tfbert.console import log
from tfbert.distributed import Communicator
from tfbert.errors import TfbertError, UserError
from tfbert.storage import Bucket
from tfbert.storage.lease import Lease
from tfbert.storage.uploads import delete_folder

RUN = "Run folder"
CACHE = "Cache"
_WITHOUT_FLOCK = {
    RUN: "A lease keeps a second job out instead, so a start after a kill first waits for that to end.",
    CACHE: "Workers may prepare the same data twice.",
}
_WITH_LOCAL_LOCKS = {
    RUN: "Nothing keeps a job on another host from writing to the same run.",
    CACHE: "Hosts may prepare the same data twice.",
}


class Finding(NamedTuple):
    """A line of `tfbert doctor`."""

    status: str  # "ok"; "missing", which tfbert can do without; or "broken"
    subject: str
    detail: str


def check_folders(ranks: Communicator, run: Path, cache: Path) -> None:
    """Refuses a file system on which a run cannot work. Every rank must call it. A URL is given as its copy."""
    for subject, folder in ((RUN, run), (CACHE, cache)):
        finding = probe(ranks, subject, folder)
        if finding.status == "broken":
            raise UserError(finding.detail, on_all_ranks=True)
        if finding.status == "missing":
            log.warning(finding.detail)


def probe(ranks: Communicator, subject: str, folder: Path) -> Finding:
    """Tries out a folder's file system.

    Rank 0 writes in the folder, and the others try its lock. Every rank must call it, and gets the same.
    """
    with contextlib.ExitStack() as stack:
        name, finding = ranks.on_rank_zero(lambda: _probe_alone(subject, folder, stack))
        takers = ranks.gather(bool(name and ranks.rank and _can_take(folder / name)))
    if not any(takers):
        return finding
    problem = f"Locks in {folder} hold only on their own host: rank {takers.index(True)} took that of rank 0."
    remedy = "Mount it without nolock, local_lock or localflock, or give a bucket's URL."
    return Finding("missing", subject, f"{problem} {_WITH_LOCAL_LOCKS[subject]} {remedy}")


def _probe_alone(subject: str, folder: Path, stack: contextlib.ExitStack) -> tuple[str | None, Finding]:
    """The name of a lock that is held until the stack is closed, and what one rank can find."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        files.remove_abandoned(folder, "probe")
        place = stack.enter_context(files.hidden_folder(folder / "probe"))
    except OSError as error:
        if subject == RUN:
            raise
        return None, Finding("ok", subject, f"{folder} can only be read ({error.strerror})")
    if lacking := next(_lacking(place), None):
        remedy = "If it is a mounted bucket, give the bucket's URL instead, such as s3://bucket/folder."
        return None, Finding("broken", subject, f"The file system of {folder} cannot {lacking}. {remedy}")
    if not locks.has_flock(place):
        remedy = "On Lustre, mount it with -o flock."
        return None, Finding("missing", subject, f"{folder} has no file locks. {_WITHOUT_FLOCK[subject]} {remedy}")
    stack.enter_context(locks.lock(place / "lock"))
    return f"{place.name}/lock", Finding("ok", subject, f"{folder} renames, appends and locks")


def _lacking(place: Path) -> Iterator[str]:
    def append() -> None:
        with (place / "folder/file").open("a+b") as file:
            file.truncate(1)
            file.write(b"c")

    (place / "new").mkdir()
    (place / "new/file").write_bytes(b"ab")
    (place / "other").write_bytes(b"ab")
    trials = {
        "rename a folder": lambda: (place / "new").rename(place / "folder"),
        "replace a file": lambda: (place / "other").replace(place / "folder/file"),
        "append to a file": append,
    }
    for name, trial in trials.items():
        try:
            trial()
        except OSError as error:
            yield f"{name} ({error.strerror})"


def _can_take(path: Path) -> bool:
    if not path.exists():
        return False
    with contextlib.suppress(locks.Taken, OSError), locks.lock(path, timeout=0):
        return True
    return False


def probe_bucket(ranks: Communicator, subject: str, url: str) -> Finding:
    """Tries out a bucket. Every rank must call it, and each tries the bucket for itself."""
    try:
        place = Bucket(urls.join(url, f".probe-{uuid.uuid4().hex}"))
        lease = Lease(place, url)
        lease.acquire()
        lease.release()
        delete_folder(place)
        own = Finding("ok", subject, f"{url} takes writes, lists and deletes, and holds a lease")
    except TfbertError as error:
        own = Finding("broken", subject, f"On rank {ranks.rank}: {error}")
    return min(ranks.gather(own), key=lambda finding: finding.status)  # broken, ok
