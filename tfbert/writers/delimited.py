"""CSV and TSV that a spreadsheet can open without running any of it, and that tfbert reads back unchanged."""

import csv
import io
import itertools
import re
from collections.abc import Sequence
from typing import TextIO

from tfbert.console import log
from tfbert.readers.formulas import escaped
from tfbert.writers.table import Table, as_text

_QUOTED_IN_TSV = re.compile(r'["\t\r\n]')


def write_delimited(file: TextIO, table: Table, delimiter: str) -> None:
    marked, is_doubtful = 0, False
    for cell in map(as_text, itertools.chain(table.names, itertools.chain.from_iterable(table))):
        marked += escaped(cell) != cell
        is_doubtful = is_doubtful or (delimiter == "\t" and bool(_QUOTED_IN_TSV.search(cell)))
    writer, names = csv.writer(file, delimiter=delimiter), [escaped(as_text(name)) for name in table.names]
    if (marked or is_doubtful) and names[1:]:
        file.write(_our_header(names, delimiter))
    else:
        writer.writerow(names)
    writer.writerows([escaped(as_text(value)) for value in row] for row in table)
    if marked:
        log.info(
            f"{marked:,} cell(s) could be taken for a formula, and got an apostrophe. tfbert reads them back without "
            "it. For other programs, write .xlsx, .parquet or .jsonl."
        )


def _our_header(names: Sequence[str], delimiter: str) -> str:
    """With the last name in quotes, by which a reader knows how the cells were written."""
    csv.writer(line := io.StringIO(), delimiter=delimiter).writerow(names[:-1])
    line.seek(line.tell() - len(csv.excel.lineterminator))
    line.write(delimiter)
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(names[-1:])
    return line.getvalue()
