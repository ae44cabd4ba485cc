"""Rows that wait on disk until all their columns are known."""

import contextlib
import csv
import datetime
import errno
import glob
import io
import itertools
import json
import math
import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO, TypeVar

import numpy as np

from tfbert import files, limits
from tfbert.console import log
from tfbert.errors import UserError
from tfbert.readers.delimited import escaped
from tfbert.readers.lines import suffix
from tfbert.readers.tables import CellText
from tfbert.storage import destination
from tfbert.streams import Spool, in_groups

Row = Mapping[str, Any]


class Table:
    """Iterating gives each row's cells, with None for those that it lacks."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._spool, names = Spool(), dict[str, None]()
        for row in rows:
            names |= dict.fromkeys(self._spool.keep(row))
        self.names = list(names)

    def __iter__(self) -> Iterator[list[Any]]:
        return ([row.get(name) for name in self.names] for row in self._spool)


def as_text(value: Any) -> str:
    """A list or an object becomes JSON. Half a surrogate pair, which only JSON can hold, is spelt out."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value).encode(errors="backslashreplace").decode()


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


_QUOTED_IN_TSV = re.compile(r'["\t\r\n]')


def write_delimited(file: TextIO, table: Table, delimiter: str) -> None:
    marked, is_doubtful = 0, False
    for cell in map(as_text, itertools.chain(table.names, itertools.chain.from_iterable(table))):
        marked += escaped(cell) != cell
        is_doubtful = is_doubtful or (delimiter == "\t" and bool(_QUOTED_IN_TSV.search(cell)))
    writer, names = csv.writer(file, delimiter=delimiter), [escaped(as_text(name)) for name in table.names]
    if (marked or is_doubtful) and names[1:]:
        file.write(_our_header(names, delimiter))
    else:
        writer.writerow(names)
    writer.writerows([escaped(as_text(value)) for value in row] for row in table)
    if marked:
        log.info(
            f"{marked:,} cell(s) could be taken for a formula, and got an apostrophe. tfbert reads them back without "
            "it. For other programs, write .xlsx, .parquet or .jsonl."
        )


def _our_header(names: Sequence[str], delimiter: str) -> str:
    """With the last name in quotes, by which a reader knows how the cells were written."""
    csv.writer(line := io.StringIO(), delimiter=delimiter).writerow(names[:-1])
    line.seek(line.tell() - len(csv.excel.lineterminator))
    line.write(delimiter)
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(names[-1:])
    return line.getvalue()


_GROUP_ROWS = 8192


def write_parquet(path: Path, table: Table, types: Mapping[str, Any]) -> None:
    """A column that is not among the `types` gets that of its values, or is text if they have none in common."""
    import pyarrow
    import pyarrow.parquet

    found = {name: types.get(name, pyarrow.null()) for name in table.names}
    for group in in_groups(table, _GROUP_ROWS):
        for name, values in zip(table.names, zip(*group, strict=True), strict=True):
            found[name] = found[name] if name in types else _widened(found[name], values)
    schema = pyarrow.schema({name: pyarrow.string() if kind is None else kind for name, kind in found.items()})
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for group in in_groups(table, _GROUP_ROWS):
            columns = [
                [value if value is None else as_text(value) for value in values] if kind is None else values
                for kind, values in zip(found.values(), zip(*group, strict=True), strict=True)
            ]
            writer.write_table(pyarrow.table(columns, schema=schema))


def _widened(kind: Any, values: Sequence[Any]) -> Any:
    """The type that holds those of `kind` and the values too, or None."""
    import pyarrow

    if kind is None:
        return None
    try:
        schemas = [pyarrow.schema({"column": one}) for one in (kind, pyarrow.array(values).type)]
        widened = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        return None
    return None if "struct<>" in str(widened) else widened  # Parquet has no empty objects.


def write_embeddings(path: Path, rows: Iterable[Row]) -> None:
    vectors, width = Spool(), 0
    for row in rows:
        width = len(vectors.keep(np.array(row["embedding"], "<f4")))
    header = {"descr": "<f4", "fortran_order": False, "shape": (len(vectors), width)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(vector.tobytes() for vector in vectors)


_CELL_CHARACTERS, _COLUMNS = 2**15 - 1, 2**14
_EXACT_BELOW = 10**15  # A spreadsheet rounds longer numbers, such as ids.
_NOT_IN_XML = re.compile(r"[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def check_fits_sheet(number: int, row: Row) -> None:
    """Rows count from 1, below the header. openpyxl would cut a long cell without a word."""
    is_too_long = any(len(_escaped(value)) > _CELL_CHARACTERS for value in row.values())
    if is_too_long or number >= limits.SHEET_ROWS or len(row) > _COLUMNS:
        raise UserError(
            f"Row {number + 1:,} does not fit an xlsx sheet, which holds {limits.SHEET_ROWS:,} rows, {_COLUMNS:,} "
            f"columns and {_CELL_CHARACTERS:,} characters in a cell. Write .csv or .parquet."
        )


def write_sheet(path: Path, table: Table) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell
    from openpyxl.writer.excel import ExcelWriter

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.freeze_panes = "A2"

    def cell(value: Any) -> Any:
        value = value.value if isinstance(value, CellText) else value
        if _is_native(value):
            return value
        text = WriteOnlyCell(sheet, _escaped(value))
        text.data_type = "s"  # Else "=1+1" would be a formula, and "#N/A" an error.
        return text

    with _clearing_away(sheet):
        with files.naming(Path(tempfile.gettempdir())), _as_os_errors():
            for row in itertools.chain([table.names], table):
                sheet.append([*map(cell, row)])
            sheet.close()
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:  # `book.save` leaves it open if it fails.
            ExcelWriter(book, archive).write_data()


@contextlib.contextmanager
def _clearing_away(sheet: Any) -> Iterator[None]:
    """After a failure, openpyxl keeps a sheet's temporary file, and prints a traceback for each stream left open."""
    try:
        yield
    except BaseException:
        for part, method in ((sheet._rows, "close"), (sheet._writer, "close"), (sheet._writer, "cleanup")):
            with contextlib.suppress(Exception):
                getattr(part, method)()
        raise


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Where lxml is installed, openpyxl writes through it, and a full disk is an error that only says IO_ENOSPC."""
    try:
        yield
    except Exception as error:
        if not re.fullmatch(r"IO_\w+", str(error)):
            raise
        number = getattr(errno, str(error).removeprefix("IO_"), errno.EIO)
        raise OSError(number, os.strerror(number)) from error


def _is_native(value: Any) -> bool:
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return getattr(value, "tzinfo", None) is None
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, str):
        return not value
    return value is None or (isinstance(value, int) and abs(value) < _EXACT_BELOW)


def _escaped(value: Any) -> str:
    return _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", as_text(value))
