"""The rows of CSV and TSV files. Which character parts the cells, and whether quotes count, is read from the file.

When tfbert writes such a file, it puts an apostrophe before each cell that a spreadsheet would run as a formula, and
takes that off again when it reads one. A user's own file keeps every apostrophe. So ours are told by their header,
which quotes its last name without need and leaves others bare, as no other program does.
"""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tfbert import limits
from tfbert.readers.lines import Line, new_tuple, read_lines, suffix
from tfbert.readers.reading import Reading
from tfbert.readers.skimming import Skimmer

SAMPLE_ROWS = 100
DELIMITERS = "\t;,|"
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
IsHeader = Callable[[Sequence[str]], bool]


class Row(NamedTuple):
    """A table's row, as the texts of its cells."""

    line: Line  # Where it begins. It carries the flaw of a row that could not be read.
    cells: list[str]
    line_count: int = 1

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def delimited_rows(
    path: Path,
    lines: Iterator[Line],
    reading: Reading,
    is_header: IsHeader,
    quoted_tsv: bool | None,
    skimmer: Skimmer | None = None,
) -> Iterator[Row]:
    """The rows of a file's lines. Whether a TSV file's quotes enclose cells is found out where `quoted_tsv` is None."""
    csv.field_size_limit(2 * limits.RECORD_CHARACTERS)
    sample = list(itertools.islice(lines, SAMPLE_ROWS))
    ours = our_delimiter(sample[0].text)
    if ours and quoted_tsv is not False:
        if skimmer:
            skimmer.delimiter = ours
            skimmer.is_quoted = True
            skimmer.mark = _POSSIBLE_MARK
        for row in _quoted_rows(itertools.chain(sample, lines), ours):
            yield row._replace(cells=[_unescaped(cell) for cell in row.cells])
        return
    if stated := re.fullmatch(r'"?sep=([^"\w]|\\t)"?[,;\t]*', sample[0].text.strip(" "), re.IGNORECASE):
        del sample[0]
        delimiter = stated[1].replace("\\t", "\t")
        fit = _fit(sample, delimiter, is_header)
    else:
        fits = {delimiter: _fit(sample, delimiter, is_header) for delimiter in DELIMITERS}
        delimiter = max(fits, key=lambda delimiter: fits[delimiter])
        fit = fits[delimiter]
        if fit.width < 2:
            delimiter = "\t" if suffix(path) == ".tsv" else ","
    lines = itertools.chain(sample, lines)
    for line in lines:
        if delimiter == "\t" and quoted_tsv is None and '"' in line.text:  # Up to here, both readings are the same.
            quoted_tsv = _is_quoted_tsv(path, reading, fit.width)
            if quoted_tsv:
                message = f"{path} quotes its cells as a spreadsheet does. --no-quoted-tsv keeps the quotes."
            else:
                message = f"The quotes in {path} are read as text. With --quoted-tsv they enclose cells."
            reading.tell("quotes", message)
        if skimmer:
            skimmer.delimiter = delimiter
            skimmer.is_spaced = fit.is_spaced
            skimmer.is_quoted = delimiter != "\t" or quoted_tsv
        if delimiter != "\t" or quoted_tsv:
            yield from _quoted_rows(itertools.chain([line], lines), delimiter, fit.is_spaced)
        else:
            yield new_tuple(Row, (line, _bounded_text(line, "\t").split("\t") if line.text else [], 1))


def _bounded_text(line: Line, delimiter: str) -> str:
    if len(line.text) > limits.COLUMNS and line.text.count(delimiter) > limits.COLUMNS:
        raise line.refusal(f"more than the limit of {limits.COLUMNS:,} columns.")
    return line.text


class _Fit(NamedTuple):
    """How well a delimiter explains the start of a file. More is better."""

    finds_header: bool
    share: float  # Of the rows, those that have the usual width; 0 if that is one cell.
    is_tab: bool
    width: int
    is_spaced: bool  # The header has a space after each delimiter, so a cell's quotes may follow one.


def _fit(sample: Sequence[Line], delimiter: str, is_header: IsHeader) -> _Fit:
    texts = [line.text[:100_000] for line in sample if line.text.strip()]
    if delimiter == "\t":
        rows = [[cell.strip('"') for cell in text.split("\t")] for text in texts]
    else:
        rows = list(csv.reader(texts, delimiter=delimiter, skipinitialspace=delimiter != " "))
    widths = collections.Counter(map(len, rows))
    header = next(filter(is_header, rows), None)
    width = len(header) if header else max(widths, key=lambda width: (widths[width], width), default=0)
    share = widths[width] / len(rows) if width > 1 else 0
    place = rows.index(header) if header else 0
    is_spaced = delimiter not in "\t " and any(f"{delimiter} " in text for text in texts[place : place + 1])
    return _Fit(header is not None, share, delimiter == "\t", width, is_spaced)


def _is_quoted_tsv(path: Path, reading: Reading, width: int) -> bool:
    """Whether a TSV file's quotes enclose cells, as spreadsheets and pandas write them. In GLUE they are plain text."""
    rows = 0  # Lines of the right width.
    misfits = 0  # Lines of another.
    bare = 0  # Cells with a quote that encloses nothing.
    doubled = 0  # Quoted cells with "" inside.
    has_quotes = False
    quotes_commas = True  # Just the cells with commas are quoted, as Excel does it.
    enclosed = set(range(width))  # The columns that have quotes around every cell below the first row.
    for line in read_lines(path, reading):
        if not line.text.strip():
            continue
        cells = _bounded_text(line, "\t").split("\t")
        if '"' in line.text or (quotes_commas and "," in line.text):
            quoted = [cell for cell in cells if _QUOTED.fullmatch(cell)]
            if not rows and len(cells) == width > 1 and quoted == cells:
                return True
            has_quotes |= '"' in line.text
            bare += sum('"' in cell for cell in cells) - len(quoted)
            doubled += sum('""' in cell[1:-1] for cell in quoted)
            quotes_commas &= quoted == [cell for cell in cells if "," in cell]
        if len(cells) != width:
            misfits += 1
            continue
        if rows:
            enclosed = {column for column in enclosed if cells[column][:1] == cells[column][1:][-1:] == '"'}
        rows += 1
    if has_quotes and (misfits or (width == 1 and bare)):
        explained = _quotes_explain_misfits(path, reading, width, misfits, has_doubled=doubled > 0)
        if explained is not None:
            return explained
    return doubled > bare or (has_quotes and not bare and (quotes_commas or (rows > 2 and bool(enclosed))))


def _quotes_explain_misfits(path: Path, reading: Reading, width: int, misfits: int, has_doubled: bool) -> bool | None:
    """Whether fewer lines have the wrong width once quotes may enclose tabs and line breaks. None if as many do."""
    remaining = 0
    is_multiline = False
    doubtful = None  # A row that would make two sound rows of plain TSV.
    for row in _quoted_rows(read_lines(path, reading), "\t"):
        if row.line.flaw or (row.filled and len(row.cells) != width):
            remaining += row.line_count
        is_multiline |= row.line_count > 1
        if not doubtful and any("\t" in cell and "\n" in cell for cell in row.cells):
            doubtful = row
    if remaining < misfits and doubtful and not has_doubled:
        raise doubtful.line.refusal(
            "a quote here may enclose several lines, or be a plain character. Give --quoted-tsv or --no-quoted-tsv."
        )
    if remaining != misfits or (is_multiline and not remaining):
        return remaining <= misfits
    return None


def _quoted_rows(lines: Iterable[Line], delimiter: str, is_spaced: bool = False) -> Iterator[Row]:
    """Rows by CSV's rules. The lines that a stray quote has swallowed are read again, as rows of their own."""
    lines = iter(lines)
    again: collections.deque[Line] = collections.deque()
    taken: list[Line] = []
    size = 0
    reread = 0

    def feed() -> Iterator[str]:
        nonlocal size
        while (line := again.popleft() if again else next(lines, None)) is not None:
            taken.append(line)
            size += len(line.text) + 1
            if size > limits.RECORD_CHARACTERS or len(taken) > limits.SHEET_ROWS:
                raise taken[0].refusal("this row is longer than the limit. Is a quote left open?")
            yield _bounded_text(line, delimiter) + line.ending

    def begin() -> Iterator[list[str]]:
        return csv.reader(feed(), delimiter=delimiter, strict=True, skipinitialspace=is_spaced)

    reader = begin()
    while (first := again.popleft() if again else next(lines, None)) is not None:
        if not is_spaced and 0 < len(first.text) <= limits.COLUMNS and '"' not in first.text:
            yield new_tuple(Row, (first, first.text.split(delimiter), 1))
            continue
        again.appendleft(first)
        taken.clear()
        size = 0
        try:
            cells = next(reader)
        except csv.Error as error:
            cells = [taken[0].text]
            flaw = f'not valid CSV ({error}). Inside a quoted cell, write a quote as "".'
            if delimiter == "\t":
                flaw += " --no-quoted-tsv reads all quotes as text."
            reread += len(taken)
            if reread <= 10 * taken[-1].number:  # Else it could take quadratic time.
                again.extendleft(reversed(taken[1:]))
            else:
                flaw += f" It spoils the lines up to {taken[-1].number}."
            reader = begin()
        else:
            flaw = max(line.flaw for line in taken)
        yield Row(taken[0]._replace(text="", flaw=flaw, ending=taken[-1].ending), cells, len(taken))


_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")
_HARMLESS = re.compile(r"\s*[-+]?[\d.,]*([eE][-+]?\d+)?%?\s*")  # A number with its sign, or a dash alone.
# A spreadsheet that parts cells by semicolons, as many locales do, would begin a formula here.
_INNER = r"(?<=[;\t\r\n]){}(?='*(?:=|[-+@]\w+[(|!]))"
_INNER_PLACE = re.compile(_INNER.format(""))
_INNER_MARK = re.compile(_INNER.format("'"))
_POSSIBLE_MARK = re.compile("""'(?<![^;,"\t\r\n]')""")  # In a row's text, whose cells are not yet parted.
_QUOTED_LAST = re.compile(r'([,\t])"[a-z_]+\d*"$')
_BARE_NAME = re.compile(r"[^\W\d]|^1[,\t]2[,\t]")  # Some programs leave numbers bare. Ours count unnamed columns.


def escaped(cell: str) -> str:
    """The cell with an apostrophe before each formula, also where one stands already, so that it can be undone."""
    return _INNER_PLACE.sub("'", f"'{cell}" if _is_formula(cell) else cell)


def _unescaped(cell: str) -> str:
    cell = _INNER_MARK.sub("", cell)
    return cell.removeprefix("'") if _is_formula(cell) else cell


def _is_formula(cell: str) -> bool:
    bare = cell.lstrip("'")
    return bool(_FORMULA.match(bare)) and not _HARMLESS.fullmatch(bare)


def our_delimiter(header: str) -> str | None:
    """The delimiter, if the line is the header of a file whose cells tfbert has `escaped`."""
    last = _QUOTED_LAST.search(header)
    return last[1] if last and _BARE_NAME.search("".join(header.split('"')[::2])) else None
