"""CSV and TSV that a spreadsheet can open without running any of it."""

import csv
import itertools
import operator
import re
from typing import TextIO

from tfbert.console import log
from tfbert.writers.table import Table, as_text

_FORMULA = re.compile(r"\s*[-+=@]|[\t\r]")
# A spreadsheet that parts cells by semicolons, as many locales do, would begin one here.
_INNER_FORMULA = re.compile(r"(?<=[;\t\n])(?==|[-+@]\w+[(|!])")
_HARMLESS = re.compile(r"\s*[-+]?[\d.,]*([eE][-+]?\d+)?%?\s*")  # A number with its sign, or a dash alone.


def write_delimited(file: TextIO, table: Table, delimiter: str) -> None:
    writer, marked = csv.writer(file, delimiter=delimiter), 0
    for row in itertools.chain([table.names], table):
        cells = [*map(as_text, row)]
        writer.writerow(written := [*map(_without_formulas, cells)])
        marked += sum(map(operator.ne, cells, written))
    if marked:
        log.info(
            f"{marked:,} cell(s) could be taken for a formula, and got an apostrophe so that they stay text. "
            "In .xlsx, .parquet and .jsonl they need none."
        )


def _without_formulas(cell: str) -> str:
    mark = "'" if _FORMULA.match(cell) and not _HARMLESS.fullmatch(cell) else ""
    return mark + _INNER_FORMULA.sub("'", cell)
