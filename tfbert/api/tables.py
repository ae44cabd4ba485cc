"""Data in memory. It becomes JSON Lines, and so meets the same readers and checks as a file."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tfbert import files
from tfbert.errors import UserError
from tfbert.storage.scratch import private_folder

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
                folder = stack.enter_context(private_folder(keywords.get("cache_dir"), "tables"))
                written[name] = _write(data, name, folder)
                paths[name] = [written[name]]
        try:
            yield {**keywords, **paths}
        except UserError as error:
            message = str(error)
            for name, path in written.items():
                message = message.replace(f"{path}, line", f"{name}, row").replace(str(path), name)
            error.args = (message,)
            raise


def _write(data: Any, name: str, folder: Path) -> Path:
    path = folder / f"{name}.jsonl"
    path.touch(0o600)
    with files.naming(path), path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in json_lines(data, name))
    if not path.stat().st_size:
        raise UserError(f"{name} has no rows.")
    return path
