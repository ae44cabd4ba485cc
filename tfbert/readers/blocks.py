"""A regular CSV or TSV file in blocks of columns, which cost far less than its records. No line is numbered."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfbert.errors import UserError
from tfbert.readers.delimited import DELIMITERS, our_delimiter
from tfbert.readers.lines import PIECE_CHARACTERS, opened
from tfbert.readers.reading import Reading

_CHARACTERS = 2**18  # Of a block.
_MORE_LINES = 500  # In which its last row must end.


class Irregular(UserError):
    """A file has something that only a reading record by record can judge."""


def column_blocks(path: Path, names: list[str], wanted: list[str], reading: Reading) -> Iterator[dict[str, list[str]]]:
    """The `wanted` cells as `read_table` gives them, if the first line has the `names` and all rows are sound."""
    import pyarrow.csv

    with opened(path, reading) as file:
        header = file.readline(PIECE_CHARACTERS).rstrip("\r\n")
        delimiter = next((one for one in DELIMITERS if next(csv.reader([header], delimiter=one)) == names), None)
        if not delimiter or our_delimiter(header) or (delimiter == "\t" and '"' in header):
            raise Irregular("The header is not plain.")
        options = (
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, "string"), include_columns=wanted),
        )
        while text := _whole_rows(file):
            if "\0" in text or "\ufeff" in text or (delimiter == "\t" and '"' in text):  # In TSV, it may be text.
                raise Irregular("A row is not plain.")
            rows = text.encode()
            _refuse_stray_quotes(rows, delimiter)
            yield pyarrow.csv.read_csv(pyarrow.py_buffer(rows), *options).to_pydict()


def _whole_rows(file: io.TextIOWrapper) -> str:
    """Some more text, up to a line break outside quotes."""
    parts = [file.read(_CHARACTERS)]
    quotes = parts[0].count('"')
    while len(parts) < _MORE_LINES:
        parts.append(line := file.readline(PIECE_CHARACTERS))
        quotes += line.count('"')
        if len(line) < PIECE_CHARACTERS and quotes % 2 == 0:
            return "".join(parts)
    raise Irregular("A row is very long.")


def _refuse_stray_quotes(rows: bytes, delimiter: str) -> None:
    """Each quote must begin a cell, end one, or be doubled. Arrow would pass over another, where `csv` does not."""
    codes = np.frombuffer(b"\n" + rows + b"\n", np.uint8)
    quotes = np.flatnonzero(codes == ord('"'))
    outside = np.concatenate([codes[quotes[::2] - 1], codes[quotes[1::2] + 1]])
    if outside.tobytes().strip(f'"\r\n{delimiter}'.encode()):
        raise Irregular("A quote encloses nothing.")
