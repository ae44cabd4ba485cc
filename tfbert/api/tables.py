"""Data in memory. It becomes JSON Lines, and so meets the same readers and checks as a file."""

import contextlib
import json
import os
import shutil
import socket
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tfbert import files, locks, urls
from tfbert.errors import UserError

_LOCK = ".lock"
_IN_USE = ".in-use"
_KINDS = "a path, a list of dicts, a pandas DataFrame or a Hugging Face dataset"


def json_lines(data: Any, name: str) -> Iterator[str]:
    """A line for each row. A string stands for a row with only a text."""
    for number, row in enumerate(_rows(data, name), 1):
        if not isinstance(row, Mapping | str):
            raise UserError(f"{name}, row {number}: a row must be a dict or a string, not {type(row).__name__}.")
        fields = {"text": row} if isinstance(row, str) else {str(key): value for key, value in row.items()}
        yield json.dumps(files.json_safe(fields), default=_plain)


def _rows(data: Any, name: str) -> Iterable[Any]:
    """A table's rows. pandas and datasets are known by their methods, since neither need be installed."""
    if hasattr(data, "columns") and hasattr(data, "notna"):
        if not data.columns.is_unique:
            raise UserError(f"{name} has two columns named {data.columns[data.columns.duplicated()][0]!r}.")
        return data.astype(object).where(data.notna(), None).to_dict("records")
    if hasattr(data, "features") and hasattr(data, "with_format"):
        features = data.features or {}
        return ({key: _named(row[key], features.get(key)) for key in row} for row in data.with_format(None))
    if isinstance(data, Mapping):
        raise UserError(f"{name} is a {type(data).__name__}. Give one split of a dataset, or a list with a dict a row.")
    if isinstance(data, bytes | set) or not isinstance(data, Iterable):
        raise UserError(f"{name} must be {_KINDS}, not {type(data).__name__}.")
    return data


def _named(value: Any, feature: Any) -> Any:
    """A dataset's rows, with the names of its classes in place of their numbers. -1 means that there is no label."""
    if isinstance(value, list) and hasattr(getattr(feature, "feature", None), "names"):
        return [_named(item, feature.feature) for item in value]
    if isinstance(value, int) and hasattr(feature, "names"):
        return feature.names[value] if value >= 0 else None
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values.
        return None
    return value.tolist() if hasattr(value, "tolist") else str(value)


@contextlib.contextmanager
def as_files(keywords: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The keywords, with their data as lists of paths. Errors name the rows of a table, not its file.

    A table's file lasts as long as the block. Stores and runs know their data by its content, so the same table finds
    its prepared store, and resumes its run.
    """
    paths = {}
    written = {}
    with contextlib.ExitStack() as stack:
        for name in ("train", "eval", "corpus", "unlabelled"):
            data = keywords.get(name)
            data = list(data) if isinstance(data, Iterator) else data
            listed = data if isinstance(data, list | tuple) and data else [data]
            if all(isinstance(item, str | os.PathLike) for item in listed):
                paths[name] = listed
            elif data is not None:
                cache = files.cache_folder(keywords.get("cache_dir"))
                tables = (urls.local_cache() if urls.url_of(cache) else cache) / "tables"
                written[name] = _write(data, name, stack.enter_context(_private_folder(tables)))
                paths[name] = [written[name]]
        try:
            yield {**keywords, **paths}
        except UserError as error:
            message = str(error)
            for name, path in written.items():
                message = message.replace(f"{path}, line", f"{name}, row").replace(str(path), name)
            error.args = (message,)
            raise


@contextlib.contextmanager
def _private_folder(parent: Path) -> Iterator[Path]:
    """A temporary folder that only this user can enter.

    If this process is killed, the next one that comes here deletes it.
    """
    parent.mkdir(parents=True, exist_ok=True)
    prefix = f"{files.digest(socket.gethostname())[:8]}-"  # A shared disk's locks may hold on one host only.
    if locks.has_flock(parent):
        for mark in parent.glob(f"{prefix}*/{_IN_USE}"):
            with contextlib.suppress(OSError, locks.Taken), locks.lock(mark.with_name(_LOCK), timeout=0):
                shutil.rmtree(mark.parent)
    with (
        tempfile.TemporaryDirectory(dir=parent, prefix=prefix, ignore_cleanup_errors=True) as folder,
        locks.lock(Path(folder, _LOCK)),
    ):
        Path(folder, _IN_USE).touch()  # Only now that the lock is held may another process try it.
        yield Path(folder)


def _write(data: Any, name: str, folder: Path) -> Path:
    path = folder / f"{name}.jsonl"
    path.touch(0o600)
    with files.naming(path), path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in json_lines(data, name))
    if not path.stat().st_size:
        raise UserError(f"{name} has no rows.")
    return path
