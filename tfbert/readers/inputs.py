"""What `predict` and `tokenize` read: JSON Lines from anywhere, or any table in a file."""

import collections
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tfbert.config import InputSettings
from tfbert.errors import BadRecord
from tfbert.readers.json_files import is_json, parse_record
from tfbert.readers.lines import Line, first_piece, is_binary_table, read_lines
from tfbert.readers.reading import Reading
from tfbert.readers.records import (
    PAIRS,
    SINGLES,
    Record,
    list_columns,
    named_column,
    prose_columns,
    tell_columns,
    title_column,
    usual_columns,
)
from tfbert.readers.tables import Header, header_with, read_table

Source = Path | list[Line] | None  # None is standard input.
_ASKED = [*itertools.product(("query", "question", "anchor"), ("document", "passage", "paragraph", "positive"))]


class InputColumns:
    """Finds a model's texts in records. The first record that has them decides for all.

    Args:
        inputs: The names under which the model takes its texts.
        settings: The user's flags.
        trained: The columns that the model was trained on, where those were given by name.
        reads_titles: Whether the model also reads a record's title.
    """

    def __init__(
        self,
        inputs: Sequence[str],
        settings: InputSettings | None = None,
        trained: Sequence[str] = (),
        reads_titles: bool = False,
    ) -> None:
        self.settings = settings or InputSettings()
        self._inputs = tuple(inputs)
        self._is_pair = len(inputs) > 1
        self._reads_titles = reads_titles
        self._usual = [tuple(names) for names in (trained, inputs) if names]  # Groups of names, the likeliest first.
        if "text_pair" in inputs:
            self._usual += [*PAIRS, *_ASKED]
        if "text" in inputs:
            self._usual += SINGLES
        self._found: dict[str, str] | None = None

    def header(self) -> Header:
        return header_with(*self._usual, given=self.settings.columns, has_header=self.settings.header)

    def of(self, record: Record, reading: Reading) -> Mapping[str, str]:
        """The record's column for each of the model's inputs."""
        if not (record.is_row or self.settings.columns) and record.fields.keys() >= set(self._inputs):
            self._found = self._found or {name: name for name in self._inputs}
            return {name: name for name in self._inputs}  # Whatever an earlier record had.
        if self._found is None:
            self._found = self._find(record)
            if self._found and (record.is_row or any(name != column for name, column in self._found.items())):
                self._tell(self._found, record, reading)
        return self._found

    def _find(self, record: Record) -> dict[str, str]:
        if not self._inputs:
            return {}
        if given := self.settings.columns:
            names = self._inputs if self._is_pair else (*self._inputs, "text_pair")
            return {name: str(named_column(record, column)) for name, column in zip(names, given, strict=False)}
        columns = usual_columns(record, [record], self._usual)[: len(self._inputs)]
        if all(columns):
            return dict(zip(self._inputs, map(str, columns), strict=True))
        if not record.is_row and "text_pair" in self._inputs and "text" in record.fields:
            raise record.lacking("no field 'text_pair'. The model takes a pair, such as a query and a document.")
        if not record.is_row:
            for name in self._inputs:
                record.get(name, "--text-column names another.")
        flags = "--text-column and --text-pair-column" if self._is_pair else "--text-column"
        wanted = " and the ".join(self._inputs)
        raise record.lacking(
            f"no column has a usual name for the {wanted}. {list_columns(record)} Give {flags}, "
            "with a name or, for a file without a header, a number from 1."
        )

    def _tell(self, found: Mapping[str, str], record: Record, reading: Reading) -> None:
        if self._reads_titles and (title := title_column(record)):
            found = {"title": title, **found}
        tell_columns(reading, found, record.fields)
        unread = [name for name in prose_columns([record]) if name not in (*found.values(), "text_pair")]
        if unread and not self.settings.columns:
            reading.warn("prose", f"The model does not read {unread[0][:40]!r}. --text-column chooses its text.")


def read_inputs(source: Source, columns: InputColumns, reading: Reading) -> Iterator[Record]:
    """The records to answer. A bad one that is skipped keeps its place, with its message as its line's flaw."""
    if isinstance(source, Path) and source.is_file() and _is_table(source, reading):
        return _table_records(source, columns, reading)
    lines = source if isinstance(source, list) else read_lines(source, reading)
    return (_json_record(line, reading) for line in lines if line.text.strip())


def skipped(record: Record, error: BadRecord) -> Record:
    """The record, marked as one that gets this error in place of an answer."""
    return record._replace(line=record.line._replace(flaw=str(error)))


def _is_table(path: Path, reading: Reading) -> bool:
    """Whether the file is anything but JSON Lines."""
    if is_binary_table(path):
        return True
    first, _ = first_piece(path, reading.quiet())
    if first is None:
        return False
    is_one_document = re.match(r"\s*(\[\s*(\{|$)|\{\s*$)", first.text)
    return bool(is_one_document) or not (is_json(path, first) or first.text.lstrip().startswith("{"))


def _json_record(line: Line, reading: Reading) -> Record:
    try:
        return parse_record(line)
    except BadRecord as error:
        reading.skip(error)
        return skipped(Record(line, {}), error)


class _PlaceKeeper(Reading):
    """A reading that passes bad records on to another, and keeps their errors until their places are filled."""

    keeps_places = True

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading.settings)
        self._reading = reading
        self.errors = collections.deque[BadRecord]()

    def skip(self, error: BadRecord) -> None:
        self._reading.skip(error)
        self.errors.append(error)


def _table_records(path: Path, columns: InputColumns, reading: Reading) -> Iterator[Record]:
    keeper = _PlaceKeeper(reading)

    def gaps() -> Iterator[Record]:
        while keeper.errors:
            yield skipped(Record(Line(str(path), 0, ""), {}), keeper.errors.popleft())

    for record in read_table(path, columns.settings, keeper, columns.header()):
        yield from gaps()
        yield record
    yield from gaps()
