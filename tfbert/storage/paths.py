"""From the paths, folders, globs and URLs that a user gives to files on the local disk."""

import contextlib
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from more_itertools import always_iterable, unique_everseen

from tfbert import urls
from tfbert.config import MODEL_CHOICES, PRESETS
from tfbert.errors import UserError, suggestion
from tfbert.storage import copies
from tfbert.storage.bucket import Bucket

Files = str | Path | Sequence[str | Path]
# Hidden files, and what Windows, macOS and an open spreadsheet leave in a folder.
_LITTER = re.compile(r"\.|~\$|(__MACOSX|Thumbs\.db|desktop\.ini)$", re.IGNORECASE)


def find_files(patterns: Files, fetch: bool = True) -> list[Path]:
    """The files that paths, folders, globs and URLs name, each once, in an order that is the same on every machine.

    Those in a bucket are given as their local copies. Without `fetch`, the caller fetches those that it reads.
    """
    found = (path for pattern in always_iterable(patterns) for path in _expand(os.path.expanduser(pattern)))
    paths = list(unique_everseen(found, key=Path.resolve))
    if fetch:
        copies.fetch_all(paths)
    return paths


def _expand(pattern: str) -> list[Path]:
    if copies.is_listed(Path(pattern)):
        return [Path(pattern)]
    matches = []
    if urls.is_url(pattern):
        paths = copies.list_files(pattern, lambda name: not _LITTER.match(name))
    else:
        matches = [Path(pattern)] if os.path.exists(pattern) else _glob(pattern)
        paths = [path for match in matches for path in _files_under(match)]
    if not paths:
        raise UserError(f"There are no files in {pattern}." if matches else f"No file matches {pattern!r}.")
    return paths


def _glob(pattern: str) -> list[Path]:
    # Not fsspec's glob, which passes over linked folders. This one gives hidden files only when asked.
    matches = map(Path, sorted(glob.glob(pattern, recursive=True)))
    return [match for match in matches if not _LITTER.match(match.name.lstrip("."))]


def _files_under(path: Path) -> list[Path]:
    if path.is_dir():
        children = (child for child in sorted(path.iterdir()) if not _LITTER.match(child.name))
        return [file for child in children for file in _files_under(child)]
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Data is read more than once, so save it to a file first.")
    return [path]


def fetch_folder_with(subfolder: str, pattern: str | Path) -> str | Path:
    """Fetches a whole folder that has this subfolder, if a URL names it or a file in there, and gives the local path.

    Any other pattern comes back as it is. This is for a data set whose files are found by their places.
    """
    if not urls.is_url(pattern):
        return pattern
    folder = re.sub(rf"/{subfolder}/[^/]+$", "", urls.join(pattern))
    if subfolder not in Bucket(folder).children():
        return pattern
    copies.on_disk(folder)
    return urls.fetched_copy(pattern)


def find_model_config(model: str) -> Path | None:
    """The file that --model names, or None for a preset."""
    if model in PRESETS:
        return None
    path = copies.on_disk(model)
    if not path.is_file():
        raise UserError(
            f"--model must be one of {MODEL_CHOICES}, and {model!r} is none of these."
            + (suggestion(model, PRESETS) or " To start from a model's weights, use --init-from.")
        )
    return path


def find_local_model(name: str | Path) -> Path | None:
    """The folder or the checkpoint that is meant, or None if nothing on disk has that name."""
    path = Path(name).expanduser()
    if path.is_dir() or named_checkpoint(path):
        return path
    if path.exists():
        raise UserError(f"{name} is a file. Give the model's folder.")
    return None


def lasting_name(name: str) -> str:
    """A model's name that still holds after the program has changed its working folder."""
    if urls.is_url(name):
        return urls.join(name)
    path = Path(name).expanduser()
    return os.path.abspath(path) if path.exists() else name


def named_checkpoint(path: Path) -> Path | None:
    """The checkpoint's prefix, if `path` is that prefix (as Google's --init_checkpoint takes) or one of its files."""
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", str(path))
    return Path(prefix) if Path(f"{prefix}.index").is_file() else None


def name_files(paths: Sequence[Path]) -> str:
    """The first of some files and how many follow, for a message."""
    return str(paths[0]) + (f" and {len(paths) - 1} more" if paths[1:] else "")


@contextlib.contextmanager
def watching(paths: Iterable[Path]) -> Iterator[Callable[[], None]]:
    """Notices a file that is rewritten while it is read.

    It gives a check that the files are as they were, which also runs at the end and before any other fault is told.
    """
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
