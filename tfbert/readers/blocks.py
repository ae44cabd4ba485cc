"""A regular table in blocks of columns, which cost far less than its records. No line is numbered."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import chunked

from tfbert.errors import UserError
from tfbert.readers.delimited import DELIMITERS, our_delimiter
from tfbert.readers.lines import PIECE_CHARACTERS, is_parquet, opened
from tfbert.readers.reading import Reading
from tfbert.readers.tables import parquet_batches

_CHARACTERS = 2**18  # Of a block.
_MORE_LINES = 500  # In which its last row must end.
_BATCHES = 8  # Of Parquet, in a block.


class Irregular(UserError):
    """A file has something that only a reading record by record can judge."""


def column_blocks(path: Path, names: list[str], wanted: list[str], reading: Reading) -> Iterator[dict[str, list[Any]]]:
    """The `wanted` cells as `read_table` gives them, if the table begins with its `names` and all rows are sound."""
    tables = _parquet_tables(path, wanted) if is_parquet(path) else _delimited_tables(path, names, wanted, reading)
    return (table.to_pydict() for table in tables)


def _parquet_tables(path: Path, wanted: list[str]) -> Iterator[Any]:
    import pyarrow

    for batches in chunked(parquet_batches(path), _BATCHES):
        table = pyarrow.Table.from_batches(batches).select(wanted)
        if any(column.null_count for column in table.columns):
            raise Irregular("A cell is empty.")
        yield table


def _delimited_tables(path: Path, names: list[str], wanted: list[str], reading: Reading) -> Iterator[Any]:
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
            yield pyarrow.csv.read_csv(pyarrow.py_buffer(rows), *options)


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
