"""Documents to search among: a line each, or a table's rows."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from tfbert.config import TableSettings
from tfbert.readers.beir import titled_text
from tfbert.readers.label_layouts import is_plain_text, plain_records
from tfbert.readers.reading import Reading
from tfbert.readers.records import name_key
from tfbert.readers.tables import Header, read_table


def read_documents(path: Path, settings: TableSettings, reading: Reading) -> Iterator[str]:
    """A table has `text`, and perhaps a `title` that goes before it."""

    def is_header(cells: Sequence[str]) -> bool:
        return any(name_key(cell[:200]) == "text" for cell in cells)

    if is_plain_text(path, reading, is_header):
        records = plain_records(path, reading)
    else:
        records = read_table(path, settings, reading, Header(is_header))
    return filter(None, reading.sift(titled_text, records))
