"""Notices a file that is rewritten while it is read."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tfbert.errors import UserError


@contextlib.contextmanager
def watching(paths: Iterable[Path]) -> Iterator[Callable[[], None]]:
    """Gives a check that the files are as they were. It also runs at the end, and before any other fault is told."""
    before = {path: _version(path) for path in paths if path.is_file()}

    def check() -> None:
        for path, version in before.items():
            if _version(path) not in (version, None):  # One that is only moved or deleted is read on as it was.
                name = "Standard input" if path.is_relative_to("/dev") else path
                raise UserError(f"{name} changed while it was being read. Run the command again once it is whole.")

    try:
        yield check
    except UserError:
        check()
        raise
    check()


def _version(path: Path) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
