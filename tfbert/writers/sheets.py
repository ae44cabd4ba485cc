"""An xlsx workbook in which every text is a text."""

import contextlib
import datetime
import errno
import itertools
import math
import os
import re
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfbert import files
from tfbert.errors import UserError
from tfbert.readers import limits
from tfbert.readers.sheets import CellText
from tfbert.writers.table import Row, Table, as_text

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
