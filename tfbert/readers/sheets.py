"""The rows of an xlsx workbook, as the text that a CSV export of it would hold."""

import datetime
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from more_itertools import take

from tfbert.errors import UserError, reading_errors
from tfbert.readers import limits
from tfbert.readers.delimited import SAMPLE_ROWS, IsHeader, Row
from tfbert.readers.lines import Line
from tfbert.readers.records import find_name


class CellText(str):
    """The text of a cell that holds a number, a date or a truth value, which another workbook gets as that `value`."""

    value: Any


def sheet_rows(path: Path, name: str | None, is_header: IsHeader) -> Iterator[Row]:
    """Without a `name`, the one visible sheet that holds a table is read. Rows end at their last cell."""
    import openpyxl

    with reading_errors(f"{path} as an xlsx workbook"), path.open("rb") as file:  # A path would need the extension.
        parts = zipfile.ZipFile(file).infolist()
        limits.check_unpacking(str(path), sum(part.file_size for part in parts), path.stat().st_size)
        with warnings.catch_warnings(action="ignore"):  # Of styles that it does not know.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        for sheet in _choose(path, list(book.worksheets), name, is_header):
            yield from _rows(path, sheet)


def _choose(path: Path, sheets: list[Any], name: str | None, is_header: IsHeader) -> list[Any]:
    titles = {sheet.title: sheet for sheet in sheets}
    if name is not None:
        if (title := find_name(name, titles)) is None:
            raise UserError(f"{path} has no sheet {name!r}. Its sheets are {', '.join(map(repr, titles))}.")
        return [titles[title]]
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    starts = {sheet: take(SAMPLE_ROWS, (row for row in _rows(path, sheet) if row.filled)) for sheet in visible}
    headed = [sheet for sheet, rows in starts.items() if any(is_header(row.cells) for row in rows)]
    if len(tables := headed or [sheet for sheet, rows in starts.items() if rows]) > 1:
        raise UserError(f"{path} has the sheets {', '.join(repr(sheet.title) for sheet in tables)}. Give --sheet.")
    return tables


def _rows(path: Path, sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs state a wrong size, at which reading would stop.
    rows = iter(sheet.iter_rows(values_only=True))
    for number in itertools.count(1):
        with warnings.catch_warnings(action="ignore"):
            values = next(rows, None)
        if values is None:
            return
        line = Line(f"{path}, sheet {sheet.title!r}", number, "", unit="row")
        if number > limits.SHEET_ROWS:
            raise line.refusal(f"beyond the limit of {limits.SHEET_ROWS:,} rows.")
        yield Row(line, [*map(_as_text, values)])


def _as_text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, str):
        return unescape(value)
    if value is None:
        return ""
    text = CellText(_shown(value))
    text.value = value
    return text


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # As many digits as a spreadsheet shows.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)
