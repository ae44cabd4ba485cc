"""Results that are to go to a URL."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tfbert import urls
from tfbert.errors import UserError
from tfbert.storage.bucket import Bucket, in_parallel


@contextlib.contextmanager
def destination(target: Path) -> Iterator[Path]:
    """Gives the local file to write. For a URL, that is uploaded once the block has ended well."""
    if not urls.is_url(target):
        yield target
        return
    with scratch_folder() as folder:
        yield folder / target.name
        Bucket(target).upload(folder / target.name, "")


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder for what is to be uploaded, on the disk that has room for the copies."""
    urls.copies_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=urls.copies_folder(), prefix="outgoing-") as folder:
        yield Path(folder)


def check_target(target: str | Path | None, is_folder: bool = False) -> None:
    """Tries a write beside a URL, since a refusal should not come to light only after the work."""
    if not (target and urls.is_url(target)):
        return
    bucket = Bucket(target)
    if not is_folder and ("/" not in urls.split(target)[1] or bucket.children()):
        raise UserError(f"{bucket.url} is a folder. Name a file in it.")
    probe = Bucket(f"{bucket.url if is_folder else bucket.url.rpartition('/')[0]}/.tfbert-probe")
    probe.write("", b"")
    with contextlib.suppress(UserError):  # Writing results needs no right to delete.
        probe.delete("")


def send_folder(folder: Path, bucket: Bucket, manifest: str) -> None:
    """Uploads a folder. Readers count it as absent until its `manifest` is there, which goes last."""
    names = [name for name in names_in(folder) if name != manifest]
    in_parallel(lambda name: bucket.upload(folder / name, name), names)
    bucket.upload(folder / manifest, manifest)


def delete_folder(bucket: Bucket) -> None:
    in_parallel(bucket.delete, bucket.listing())


def names_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
