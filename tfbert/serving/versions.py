"""The folder that a server watches. It holds a folder for each version, named by its number."""

import contextlib
import itertools
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from tfbert import files, urls
from tfbert.errors import TfbertError, UserError
from tfbert.storage import Bucket, uploads
from tfbert.storage.bucket import in_parallel

UNNUMBERED = "version"
_GRAPH = "saved_model.pb"


def check_base(output: str | Path) -> None:
    """Refuses an --output that cannot hold versions."""
    if urls.is_url(output):
        is_file = Bucket(output).entry() is not None
        is_model = Bucket(output).entry(_GRAPH) is not None
    else:
        folder = files.free_of_wildcards(Path(output).expanduser())
        is_file = folder.is_file()
        is_model = (folder / _GRAPH).exists()
    if is_file:
        raise UserError(f"--output must be a folder, and {output} is a file.")
    if is_model:
        raise UserError(f"{output} is itself a SavedModel. Give --output the folder that holds the versions.")
    uploads.check_target(output, is_folder=True)


@contextlib.contextmanager
def unnumbered(output: str | Path) -> Iterator[Path]:
    """A hidden folder on a disk, for a new version."""
    base = files.free_of_wildcards(urls.copies_folder() if urls.is_url(output) else Path(output).expanduser())
    base.mkdir(parents=True, exist_ok=True)
    files.remove_abandoned(base, UNNUMBERED)
    with files.hidden_folder(base / UNNUMBERED) as folder:
        yield folder


def publish(folder: Path) -> Path:
    """Renames a finished folder to the number after the highest beside it."""
    newest = max((int(path.name) for path in folder.parent.iterdir() if path.name.isdecimal()), default=0)
    versions = (folder.with_name(str(number)) for number in itertools.count(newest + 1))
    return next(version for version in versions if files.publish_once(folder, version))


def upload(folder: Path, output: str | Path) -> str:
    """Gives a finished folder the next number in a bucket, and returns its URL.

    A bucket cannot rename. So the files go to a hidden name, and are copied within the store, the graph last.
    """
    bucket = Bucket(output)
    names = uploads.names_in(folder)
    hidden = f".{UNNUMBERED}.{uuid.uuid4().hex[:8]}{files.PARTIAL_SUFFIX}"

    def place(name: str, target: str) -> None:
        if bucket.can_copy:
            bucket.copy(f"{hidden}/{name}", target)
        else:
            bucket.upload(folder / name, target)

    try:
        in_parallel(lambda name: bucket.upload(folder / name, f"{hidden}/{name}"), names if bucket.can_copy else ())
        newest = max((int(name) for name in bucket.children() if name.isdecimal()), default=0)
        claim = hidden.encode()
        number = next(n for n in itertools.count(newest + 1) if bucket.create(f".claims/{n}", claim) == claim)
        _fill_version(bucket, str(number), names, place)
    finally:
        with contextlib.suppress(TfbertError):
            uploads.delete_folder(Bucket(urls.join(output, hidden)))
    return urls.join(output, str(number))


def _fill_version(bucket: Bucket, version: str, names: list[str], place: Callable[[str, str], None]) -> None:
    """Places a version's files. A server loads it once the graph is there, so that comes last and goes first."""
    try:
        for group in ([name for name in names if name != _GRAPH], [_GRAPH]):
            in_parallel(lambda name: place(name, f"{version}/{name}"), group)
    except BaseException:
        with contextlib.suppress(TfbertError):
            bucket.delete(f"{version}/{_GRAPH}")
            uploads.delete_folder(Bucket(urls.join(bucket.url, version)))
        raise
