"""Writes rows as the kind of file that its name asks for: CSV, TSV, xlsx, Parquet, NumPy's or JSON Lines."""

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

T = TypeVar("T")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_QUOTED_IN_TSV = re.compile(r'["\t\r\n]')
_PARQUET_GROUP_ROWS = 8192
_SHEET_COLUMNS = 2**14
_CELL_CHARACTERS = 2**15 - 1
_EXACT_BELOW = 10**15  # A spreadsheet rounds longer numbers, such as ids.
_NOT_IN_XML = re.compile(r"[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def is_table(path: Path) -> bool:
    return suffix(path) in _DELIMITERS or path.suffix.lower() in (".xlsx", ".parquet")


def is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]], types: Mapping[str, Any] = {}) -> None:
    """Writes the file whole or not at all. `types` are Arrow's, for Parquet's columns."""
    with destination(path) as local, files.replacing(local) as target:
        files.remove_abandoned(target.parent, glob.escape(local.name))
        if is_array(path):
            _write_embeddings(target, rows)
        elif path.suffix.lower() == ".xlsx":
            _write_sheet(target, _Table(fitting(path, rows)))
        elif path.suffix.lower() == ".parquet":
            _write_parquet(target, _Table(rows), types)
        elif delimiter := _DELIMITERS.get(suffix(path)):
            with _text_file(target, path.name) as file:
                _write_delimited(file, _Table(rows), delimiter)
        else:
            with _text_file(target, path.name) as file:
                file.writelines(json.dumps(files.json_safe(row), default=str) + "\n" for row in rows)


def fitting(path: Path, rows: Iterable[T], cells: Callable[[T], Any] = lambda row: row) -> Iterator[T]:
    """Passes the rows on, and refuses one that an xlsx file of this name could not hold as soon as it comes."""
    is_sheet = path.suffix.lower() == ".xlsx"
    for number, row in enumerate(rows, 2):  # The header is the first.
        if is_sheet and not _fits_sheet(number, cells(row)):
            raise UserError(
                f"Row {number:,} does not fit an xlsx sheet, which holds {limits.SHEET_ROWS:,} rows, "
                f"{_SHEET_COLUMNS:,} columns and {_CELL_CHARACTERS:,} characters in a cell. Write .csv or .parquet."
            )
        yield row


class _Table:
    """Rows that wait on disk until all columns are known. Iterating gives their cells, with None for missing ones."""

    def __init__(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self._spool = Spool()
        names: dict[str, None] = {}
        for row in rows:
            self._spool.keep(row)
            names |= dict.fromkeys(row)
        self.names = list(names)

    def __iter__(self) -> Iterator[list[Any]]:
        return ([row.get(name) for name in self.names] for row in self._spool)


def _as_text(value: Any) -> str:
    """A cell's text. A list or an object becomes JSON, and half a surrogate pair is spelt out."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | dict):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value).encode(errors="backslashreplace").decode()


def _text_file(path: Path, name: str) -> contextlib.AbstractContextManager[TextIO]:
    """Opens a file to write, which is compressed if `name` says so."""
    import fsspec

    compression = fsspec.utils.infer_compression(name)
    return fsspec.core.OpenFile(fsspec.filesystem("file"), str(path), "wt", compression, "utf-8", newline="")


def _write_delimited(file: TextIO, table: _Table, delimiter: str) -> None:
    """Writes CSV or TSV that a spreadsheet can open without running any of it, and that tfbert reads back unchanged."""
    formulas = 0
    has_quoted_tsv = False
    for cell in map(_as_text, itertools.chain(table.names, itertools.chain.from_iterable(table))):
        formulas += escaped(cell) != cell
        has_quoted_tsv |= delimiter == "\t" and bool(_QUOTED_IN_TSV.search(cell))
    writer = csv.writer(file, delimiter=delimiter)
    names = [escaped(_as_text(name)) for name in table.names]
    if (formulas or has_quoted_tsv) and len(names) > 1:
        # The last name gets quotes, by which our reader knows how the cells were written.
        others = io.StringIO()
        csv.writer(others, delimiter=delimiter).writerow(names[:-1])
        file.write(others.getvalue().removesuffix(csv.excel.lineterminator) + delimiter)
        csv.writer(file, quoting=csv.QUOTE_ALL).writerow(names[-1:])
    else:
        writer.writerow(names)
    writer.writerows([escaped(_as_text(value)) for value in row] for row in table)
    if formulas:
        log.info(
            f"{formulas:,} cell(s) could be taken for a formula, and got an apostrophe. tfbert reads them back without "
            "it. For other programs, write .xlsx, .parquet or .jsonl."
        )


def _write_parquet(path: Path, table: _Table, types: Mapping[str, Any]) -> None:
    """A column that is not among the `types` gets that of its values, or is text if they have none in common."""
    import pyarrow
    import pyarrow.parquet

    found = {name: types.get(name, pyarrow.null()) for name in table.names}
    for group in in_groups(table, _PARQUET_GROUP_ROWS):
        for name, values in zip(table.names, zip(*group, strict=True), strict=True):
            if name not in types and found[name] is not None:
                found[name] = _widened(found[name], values)
    schema = pyarrow.schema({name: pyarrow.string() if kind is None else kind for name, kind in found.items()})
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for group in in_groups(table, _PARQUET_GROUP_ROWS):
            columns: list[Sequence[Any]] = list(zip(*group, strict=True))
            for index, kind in enumerate(found.values()):
                if kind is None:
                    columns[index] = [None if value is None else _as_text(value) for value in columns[index]]
            writer.write_table(pyarrow.table(columns, schema=schema))


def _widened(kind: Any, values: Sequence[Any]) -> Any:
    """The Arrow type that holds those of `kind` and the values too, or None."""
    import pyarrow

    try:
        schemas = [pyarrow.schema({"column": one}) for one in (kind, pyarrow.array(values).type)]
        widened = pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        return None
    return None if "struct<>" in str(widened) else widened  # Parquet has no empty objects.


def _write_embeddings(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    vectors = Spool()
    width = 0
    for row in rows:
        vectors.keep(np.array(row["embedding"], "<f4"))
        width = len(row["embedding"])
    header = {"descr": "<f4", "fortran_order": False, "shape": (len(vectors), width)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(vector.tobytes() for vector in vectors)


def _fits_sheet(number: int, row: Mapping[str, Any]) -> bool:
    has_long_cell = any(len(_as_xml(value)) > _CELL_CHARACTERS for value in row.values())  # openpyxl would cut it.
    return not has_long_cell and number <= limits.SHEET_ROWS and len(row) <= _SHEET_COLUMNS


def _write_sheet(path: Path, table: _Table) -> None:
    """Writes an xlsx workbook in which every text is a text."""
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
        text = WriteOnlyCell(sheet, _as_xml(value))
        text.data_type = "s"  # Else "=1+1" would be a formula, and "#N/A" an error.
        return text

    with _clearing_away(sheet):
        with files.naming(Path(tempfile.gettempdir())), _as_os_errors():
            for row in itertools.chain([table.names], table):
                sheet.append([cell(value) for value in row])
            sheet.close()
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:  # `book.save` leaves it open if it fails.
            ExcelWriter(book, archive).write_data()


@contextlib.contextmanager
def _clearing_away(sheet: Any) -> Iterator[None]:
    """Closes a sheet after a failure. openpyxl would keep its temporary file, and print a traceback for each stream."""
    try:
        yield
    except BaseException:
        for part, method in ((sheet._rows, "close"), (sheet._writer, "close"), (sheet._writer, "cleanup")):
            with contextlib.suppress(Exception):
                getattr(part, method)()
        raise


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Turns the errors of lxml, through which openpyxl may write, into OSErrors: a full disk only says IO_ENOSPC."""
    try:
        yield
    except Exception as error:
        if not re.fullmatch(r"IO_\w+", str(error)):
            raise
        number = getattr(errno, str(error).removeprefix("IO_"), errno.EIO)
        raise OSError(number, os.strerror(number)) from error


def _is_native(value: Any) -> bool:
    """Whether a sheet holds the value exactly as it is, and needs no text for it."""
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return getattr(value, "tzinfo", None) is None
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, str):
        return not value
    return value is None or (isinstance(value, int) and abs(value) < _EXACT_BELOW)


def _as_xml(value: Any) -> str:
    return _NOT_IN_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", _as_text(value))
