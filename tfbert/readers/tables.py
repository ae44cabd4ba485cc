"""Any table as records: CSV, TSV, xlsx, JSON and Parquet."""

import collections
import datetime
import itertools
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from more_itertools import rstrip, take

from tfbert import limits
from tfbert.config import TableSettings
from tfbert.errors import UserError, reading_errors
from tfbert.readers.delimited import SAMPLE_ROWS, IsHeader, Row, delimited_rows
from tfbert.readers.json_files import is_json, json_records
from tfbert.readers.lines import Line, first_piece, is_parquet, is_workbook, new_tuple, whole_lines
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record, find_name, name_key, name_keys
from tfbert.readers.skimming import Skimmer

_TITLE_ROWS = 30


class Header(NamedTuple):
    """How to tell the row that names the columns."""

    is_known: IsHeader  # It has the names that are wanted. It is looked for, also below a title.
    is_assumed: IsHeader = lambda _: True  # Asked of the first row, where none is known.
    is_sure: bool = False  # No row of data could be known as the header, so whatever stands above it is a title.


NO_HEADER = Header(lambda _: False, lambda _: False)


def header_with(*usual: Sequence[str], given: Sequence[str] = (), has_header: bool | None = None) -> Header:
    """The header that has all names of one of the `usual` groups, or else all that flags have `given`.

    Columns that are given by number alone suggest a file without one. `has_header` is what the user says of that.
    """
    if has_header is False:
        return NO_HEADER
    named = [name for name in given if not name.isdecimal()]
    groups = [name_keys(named)] if named else [name_keys(names) for names in usual if names]

    def is_known(cells: Sequence[str]) -> bool:
        keys = name_keys(cells)
        return any(keys >= group for group in groups)

    return Header(is_known, lambda _: bool(has_header or named or not given))


def read_table(
    path: Path, settings: TableSettings, reading: Reading, header: Header, skimmer: Skimmer | None = None
) -> Iterator[Record]:
    """A record for each row. The columns of a file without a header are named "1", "2" and so on."""
    if is_parquet(path):
        return _parquet_records(path, skimmer)
    if is_workbook(path):
        return _below_header(sheet_rows(path, settings.sheet, header.is_known), reading, header, is_grid=True)
    first, pieces = first_piece(path, reading)
    return text_table(path, first, pieces, settings, reading, header) if first else iter(())


def text_table(
    path: Path,
    first: Line,
    pieces: Iterator[Line],
    settings: TableSettings,
    reading: Reading,
    header: Header,
    skimmer: Skimmer | None = None,
) -> Iterator[Record]:
    """`read_table` for a text file that has been opened."""
    if is_json(path, first):
        return json_records(first, pieces, reading)
    rows = delimited_rows(path, whole_lines(pieces), reading, header.is_known, settings.quoted_tsv, skimmer)
    above = (Row(first._replace(number=number, text="", flaw=""), []) for number in range(1, first.number))
    return _below_header(itertools.chain(above, rows), reading, header, is_grid=False, skimmer=skimmer)


def _without_double_breaks(rows: Iterable[Row]) -> Iterator[Row]:
    """Drops the empty rows of CR CR LF, with which Python's csv module ends rows on Windows by default."""
    before = ""
    for row in rows:
        if row.cells or (before, row.line.ending) != ("\r", "\r\n"):
            yield row
        before = row.line.ending


def _below_header(
    rows: Iterable[Row], reading: Reading, header: Header, is_grid: bool, skimmer: Skimmer | None = None
) -> Iterator[Record]:
    """The rows as records. In a workbook's grid no cell can have slipped into another column, so any width will do."""
    rows = _up_to_the_last(_without_double_breaks(rows), is_grid) if reading.keeps_places else iter(rows)
    start = _start(rows, reading.keeps_places)
    sample = [row for row in start if row.filled]
    if not sample:
        return iter(())
    place = _find_header(sample, header)
    if place is None:
        widths = collections.Counter(len(row.cells) for row in sample)
        width = max(widths) if is_grid else widths.most_common(1)[0][0]
        names = [str(number + 1) for number in range(width)]
        keys = []
        initial = ""
    else:
        names = _names(sample[place])
        keys = [name_key(cell) for cell in sample[place].cells]
        initial = sample[place].cells[-1].lstrip()[:1].lower()
        if place:
            reading.tell("title", f"{sample[place].line.where} is the header. What stands above it is passed over.")
        start = start[start.index(sample[place]) + 1 :]
        sample = sample[place + 1 :]
        if not is_grid and _has_row_names(sample, len(names)):
            names.insert(0, "(row name)")
            width = len(names)
        else:
            width = _usual_width(sample, keys)
        if width > len(names) and not is_grid:
            message = f"{sample[0].line.source} has rows with more cells than its header. The last are empty"
            reading.warn("wide", f"{message}; check that no cell holds the delimiter without quotes.")

    full = width if width == len(names) else -1
    doubtful = {"", " ", "\t", initial, initial.upper()}  # How the last cell of an empty row or a header may begin.

    def record(row: Row) -> Record | None:
        line, cells, line_count = row
        if skimmer and full > 0 and not line.flaw:
            skimmer.names = names
            skimmer.next_row = line.number + line_count
        if len(cells) == full and cells[-1][:1] not in doubtful and not line.flaw:
            return new_tuple(Record, (line, dict(zip(names, cells)), True))  # noqa: B905
        if not reading.keeps_places and (not row.filled or is_header_again(row)):
            return None
        row.line.sound_text()
        if not is_grid and row.filled and (len(row.cells) != width or "".join(row.cells[len(names) :]).strip()):
            remedy = " Put quotes around a cell that holds the delimiter." if len(row.cells) > width else ""
            raise row.line.error(f"{len(row.cells)} columns, where the table has {len(names)}.{remedy}")
        padded = itertools.chain(cells, itertools.repeat(""))
        return Record(line, dict(zip(names, padded, strict=False)), is_row=True)

    def is_header_again(row: Row) -> bool:
        """Files that were joined have their header more than once."""
        pairs = zip(row.cells, keys, strict=False)
        return len(row.cells) == len(keys) > 1 and all(name_key(cell[:200]) == key for cell, key in pairs)

    return filter(None, reading.sift(record, itertools.chain(start, rows)))


def _up_to_the_last(rows: Iterable[Row], is_grid: bool) -> Iterator[Row]:
    """Drops the blank lines at the end. `,` and `""` are rows, though in a grid nothing tells them from blanks."""

    def is_blank(row: Row) -> bool:
        return not row.filled and (is_grid or (len(row.cells) < 2 and row.cells != [""]))

    return rstrip(rows, is_blank)


def _start(rows: Iterator[Row], keeps_places: bool) -> list[Row]:
    """The first rows, up to `SAMPLE_ROWS` that are not empty."""
    start: list[Row] = []
    filled = 0
    while filled < SAMPLE_ROWS and (row := next(rows, None)):
        if row.filled or keeps_places:
            start.append(row)
        filled += bool(row.filled)
    return start


def _find_header(sample: Sequence[Row], header: Header) -> int | None:
    """The header's place among the first rows, or None if the table has none."""
    start = sample[:_TITLE_ROWS]
    for place, row in enumerate(start):
        titles = (above.filled < max(row.filled, 2) or above.cells[0].strip().endswith(":") for above in start[:place])
        if header.is_known(row.cells) and (header.is_sure or all(titles)):
            return place
    place = next((place for place, row in enumerate(start) if row.filled > 1), 0)
    return place if header.is_assumed(start[place].cells) else None


def _names(row: Row) -> list[str]:
    """The columns' names in a header. A column without a name gets one that no flag can mean."""
    if row.line.flaw:
        raise row.line.refusal(row.line.flaw)
    names = [" ".join(cell.split()) or f"(column {number})" for number, cell in enumerate(row.cells, 1)]
    name, count = collections.Counter(names).most_common(1)[0]
    if count > 1:
        raise row.line.refusal(f"two columns are named {name[:40]!r}.")
    return names


def _has_row_names(sample: Sequence[Row], width: int) -> bool:
    """Whether the rows are numbered in a first column for which the header has no cell, as R writes them."""
    numbered = (len(row.cells) == width + 1 and row.cells[0].isdecimal() and row.cells[-1] for row in sample)
    return len(sample) > 1 and all(numbered) and len({row.cells[0] for row in sample}) == len(sample)


def _usual_width(sample: Sequence[Row], keys: Sequence[str]) -> int:
    """The rows' width: the header's, unless it alone or most rows alone end in delimiters that part nothing."""
    width = len(keys)
    widths = collections.Counter(len(row.cells) for row in sample if not "".join(row.cells[width:]).strip())
    usual = max(widths, key=lambda found: (widths[found], found == width), default=width)
    return width if any(keys[usual:]) else usual


def _parquet_records(path: Path, skimmer: Skimmer | None) -> Iterator[Record]:
    def records(rows: Any, before: int) -> Iterator[Record]:
        for number, fields in enumerate(rows.to_pylist(), before + 1):
            yield new_tuple(Record, (new_tuple(Line, (source, number, "", "row", "", False, "\n")), fields, True))

    source = str(path)
    before = 0
    with reading_errors(f"{path} as Parquet"):
        for batch in _parquet_batches(path):
            done = 0
            if skimmer and skimmer.wanted:
                for run in skimmer.runs({name: batch[name].to_pylist() for name in skimmer.wanted.columns}):
                    yield from records(batch[done : run.rows.start], before + done)
                    done = run.rows.stop if skimmer.take(run) else run.rows.start
            yield from records(batch[done:], before + done)
            before += len(batch)


def _parquet_batches(path: Path) -> Iterator[Any]:
    """Arrow's batches of a few rows each, so that a file that swells too much is refused in time."""
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False) as file:  # Not a group at once.
        packed = path.stat().st_size
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        limits.check_unpacking(str(path), sum(group.total_byte_size for group in groups), packed)
        unpacked = 0
        for batch in file.iter_batches(256, use_threads=False):
            unpacked += batch.nbytes  # A repeated value is stored once, and swells only here.
            limits.check_unpacking(str(path), unpacked, packed)
            yield batch


class CellText(str):
    """The text of a cell that holds a number, a date or a truth value, which another workbook gets as that `value`."""

    value: Any


def sheet_rows(path: Path, name: str | None, is_header: IsHeader) -> Iterator[Row]:
    """The rows of an xlsx sheet, as a CSV export would hold them. Each ends at its last cell.

    Without a `name`, the one visible sheet that holds a table is read.
    """
    import openpyxl

    with reading_errors(f"{path} as an xlsx workbook"), path.open("rb") as file:  # A path would need the extension.
        parts = zipfile.ZipFile(file).infolist()
        limits.check_unpacking(str(path), sum(part.file_size for part in parts), path.stat().st_size)
        with warnings.catch_warnings(action="ignore"):  # Of styles that it does not know.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        for sheet in _choose_sheet(path, list(book.worksheets), name, is_header):
            yield from _rows_of_sheet(path, sheet)


def _choose_sheet(path: Path, sheets: list[Any], name: str | None, is_header: IsHeader) -> list[Any]:
    titles = {sheet.title: sheet for sheet in sheets}
    if name is not None:
        title = find_name(name, titles)
        if title is None:
            raise UserError(f"{path} has no sheet {name!r}. Its sheets are {', '.join(map(repr, titles))}.")
        return [titles[title]]
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    starts = {sheet: take(SAMPLE_ROWS, (row for row in _rows_of_sheet(path, sheet) if row.filled)) for sheet in visible}
    headed = [sheet for sheet, rows in starts.items() if any(is_header(row.cells) for row in rows)]
    tables = headed or [sheet for sheet, rows in starts.items() if rows]
    if len(tables) > 1:
        raise UserError(f"{path} has the sheets {', '.join(repr(sheet.title) for sheet in tables)}. Give --sheet.")
    return tables


def _rows_of_sheet(path: Path, sheet: Any) -> Iterator[Row]:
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
        yield Row(line, [_as_text(value) for value in values])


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
