"""The numbered versions of an export, in a folder or a bucket."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tfbert import files, urls
from tfbert.storage import Bucket
from tfbert.storage.bucket import Entry, in_parallel

GRAPH = "saved_model.pb"  # An upload writes it last.


class Listed(NamedTuple):
    """A version as it was when it was listed."""

    number: int
    name: str  # Of its folder, within the base.
    entries: dict[str, Entry]  # Its files.

    @property
    def stamp(self) -> str:
        """It changes with any of the files."""
        return files.digest([self.name, self.entries])


class Versions:
    """Those in the `base`, which may also be a single version."""

    def __init__(self, base: str) -> None:
        self.base = base
        self.bucket = Bucket(base) if urls.is_url(base) else None
        self.folder = Path(base).expanduser().absolute()

    def newest_first(self) -> Iterator[Listed]:
        children = self._children()
        if GRAPH in children:
            numbered = [(int(self.folder.name) if self.folder.name.isdecimal() else 1, "")]
        else:
            numbered = sorted(((int(name), name) for name in children if name.isdecimal()), reverse=True)
        for number, name in numbered:
            entries = self._entries(name)
            if GRAPH in entries:
                yield Listed(number, name, entries)

    def download(self, version: Listed, folder: Path) -> None:
        bucket = self.bucket
        assert bucket

        def fetch(name: str) -> None:
            bucket.download(f"{version.name}/{name}".lstrip("/"), folder / name, version.entries[name].size)

        in_parallel(fetch, version.entries)

    def _children(self) -> list[str]:
        if self.bucket:
            return self.bucket.children()
        return [path.name for path in self.folder.iterdir()] if self.folder.is_dir() else []

    def _entries(self, name: str) -> dict[str, Entry]:
        if self.bucket:
            below = self.bucket.listing(name).items()
            return {key.removeprefix(f"{name}/"): entry for key, entry in below if key.startswith(name and f"{name}/")}
        entries = {}
        for path in sorted((self.folder / name).rglob("*")):
            with contextlib.suppress(FileNotFoundError):  # It is being deleted.
                if path.is_file():
                    status = path.stat()
                    entries[path.relative_to(self.folder / name).as_posix()] = Entry(
                        status.st_size, str(status.st_mtime_ns)
                    )
        return entries
