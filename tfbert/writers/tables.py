"""Chooses the writer by the file's name."""

import contextlib
import glob
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO, TypeVar

from tfbert import files
from tfbert.readers.containers import suffix
from tfbert.storage import destination
from tfbert.writers.arrays import write_embeddings, write_parquet
from tfbert.writers.delimited import write_delimited
from tfbert.writers.sheets import check_fits_sheet, write_sheet
from tfbert.writers.table import Row, Table

Item = TypeVar("Item")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def is_table(path: Path) -> bool:
    return suffix(path) in _DELIMITERS or path.suffix.lower() in (".xlsx", ".parquet")


def is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def fitting(path: Path, rows: Iterable[Item], cells: Callable[[Item], Any] = lambda row: row) -> Iterator[Item]:
    """The rows, of which one that the file cannot hold is refused as soon as it comes."""
    for number, row in enumerate(rows, 1):
        if path.suffix.lower() == ".xlsx":
            check_fits_sheet(number, cells(row))
        yield row


def write_rows(path: Path, rows: Iterable[Row], types: Mapping[str, Any] = {}) -> None:
    """Any other name than a table's or an array's gets JSON Lines. `types` are Arrow's, for Parquet's columns."""
    with destination(path) as local, files.replacing(local) as target:
        files.remove_abandoned(target.parent, glob.escape(local.name))
        if is_array(path):
            write_embeddings(target, rows)
        elif path.suffix.lower() == ".xlsx":
            write_sheet(target, Table(fitting(path, rows)))
        elif path.suffix.lower() == ".parquet":
            write_parquet(target, Table(rows), types)
        elif delimiter := _DELIMITERS.get(suffix(path)):
            with _text_file(target, path.name) as file:
                write_delimited(file, Table(rows), delimiter)
        else:
            with _text_file(target, path.name) as file:
                file.writelines(json.dumps(files.json_safe(row), default=str) + "\n" for row in rows)


@contextlib.contextmanager
def _text_file(path: Path, name: str) -> Iterator[TextIO]:
    """It is compressed if `name` says so."""
    import fsspec

    compression = fsspec.utils.infer_compression(name)
    with fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), "wt", compression, "utf-8", newline="") as file:
        yield file
