"""Counts a table's plain rows in bulk, for a command that needs no record of them.

A skimmer judges nothing. The readers tell it how the file is laid out, and what they have made of its first rows. Any
row that is not just like those stays in the stream, and is read as a record in its turn.
"""

import io
import itertools
import operator
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

Block = Mapping[str, list[Any]]  # The cells of consecutive rows, by column.
Count = Callable[[list[list[str]], list[Any]], None]  # It takes a list for each text of some rows, and their answers.
_CHARACTERS = 2**16  # Of a block.
_MOST_COLUMNS = 200
_LONE_CR = re.compile(r"\r(?!\n)")
_PIECE = re.compile(r"[^\r\n]*(?:\r\n?|\n)?")


class Wanted(NamedTuple):
    """What a task reads of a plain row."""

    texts: Sequence[str]  # Their columns.
    others: Sequence[str]  # The columns on which its answer depends.
    answers_in: Callable[[Block], list[Any]]  # Each row's, or None where its record must be read.

    @property
    def columns(self) -> list[str]:
        return [*self.texts, *self.others]


class Run(NamedTuple):
    """Consecutive plain rows of a block."""

    rows: slice
    texts: list[list[str]]
    answers: list[Any]


class Skimmer:
    """Takes the plain rows out of one file, once the readers have set all its attributes."""

    def __init__(self, count: Count) -> None:
        self.count = count
        self.wanted: Wanted | None = None
        self.waits = False  # The next rows must be read as records, whatever they hold.
        self.delimiter = ""
        self.is_quoted: bool | None = None  # None while the file has had no quote.
        self.is_spaced = False  # Spaces before a cell are no part of it.
        self.mark: re.Pattern[str] | None = None  # What the reader would take out of a cell, if anything.
        self.names: Sequence[str] = ()
        self.next_row = 0  # The line on which it begins.
        self._text = ""  # It has been read ahead.
        self._place = 0
        self._parsed = 0  # Up to here, the text's runs are known.
        self._runs: dict[int, tuple[int, Run]] = {}  # By their starts in the text, with their ends.

    def runs(self, block: Block) -> Iterator[Run]:
        """The rows whose answer is known, and whose texts are neither blank nor perhaps lists."""
        assert self.wanted
        texts = [block[name] for name in self.wanted.texts]
        answers = self.wanted.answers_in(block)
        odd = {row for row, answer in enumerate(answers) if answer is None} if None in answers else set()
        for cells in texts:
            odd.update(_odd_texts(cells))
        for before, after in itertools.pairwise([-1, *sorted(odd), len(answers)]):
            if after > before + 1:
                rows = slice(before + 1, after)
                yield Run(rows, [cells[rows] for cells in texts], answers[rows])

    def take(self, run: Run) -> bool:
        """Counts the rows, unless they must be read as records."""
        if not self.waits:
            self.count(run.texts, run.answers)
        return not self.waits

    def pass_rows(self, file: io.TextIOWrapper, number: int) -> int:
        """Takes the plain rows that begin on the file's next line, which has this number. Returns their lines."""
        if not (number == self.next_row and self.wanted and self.delimiter and 1 < len(self.names) <= _MOST_COLUMNS):
            return 0
        if self._place >= self._parsed:
            self._parse(file)
        end, run = self._runs.pop(self._place, (0, None))
        if not (run and self.take(run)):
            return 0
        text = self._text[self._place : end]
        self._place = end
        return text.count("\n") + (len(_LONE_CR.findall(text)) if "\r" in text else 0)

    def readline(self, file: io.TextIOWrapper, limit: int) -> str:
        """The file's `readline`, but first of the text that has been read ahead."""
        found = _PIECE.match(self._text, self._place, self._place + limit)
        assert found
        self._place = found.end()
        return found[0] if found[0].endswith(("\r", "\n")) else found[0] + file.readline(limit - len(found[0]))

    def _parse(self, file: io.TextIOWrapper) -> None:
        """Finds the runs among the next rows, up to one that is not well formed."""
        assert self.wanted
        if len(self._text) - self._place < _CHARACTERS // 2:
            self._text = self._text[self._place :] + file.read(_CHARACTERS) + file.readline(_CHARACTERS)
            self._place = self._parsed = 0
        self._runs = {}
        columns = [name for name in self.names if name in self.wanted.columns]
        row = self._row_pattern(columns)
        if not re.compile(row).match(self._text, self._place):
            return
        text = self._text[self._place :].partition("\0")[0].partition("\ufeff")[0]
        if self.mark:
            text = self.mark.split(text, maxsplit=1)[0]
        rows = re.compile(f"{row}|((?s:.+))")  # The last match is the text's rest.
        parts = rows.split(text)  # For each match: "", the cells, and that rest.
        step = len(columns) + 2
        cells = [parts[group:-step:step] for group in range(1, step - 1)]
        if not cells[0]:
            return
        if self.is_quoted and '""' in text:
            cells = list(map(_unquoted, cells))
        self._parsed = self._place + len(text) - len(parts[-2])
        runs = list(self.runs(dict(zip(columns, cells, strict=True))))
        if runs and len(runs[0].answers) == len(cells[0]):
            self._runs[self._place] = self._parsed, runs[0]
        elif runs:
            starts = [self._place + found.start() for found in rows.finditer(text)]
            self._runs = {starts[run.rows.start]: (starts[run.rows.stop], run) for run in runs}

    def _row_pattern(self, columns: Sequence[str]) -> str:
        """A row as wide as the header, but not the header again, with a group for each of these columns."""
        delimiter = re.escape(self.delimiter)
        bare = _any_but("\r\n" + self.delimiter + ("" if self.is_quoted is False else '"'))
        cell = rf'"?+({{}}(?<=")[^"]*+(?:""[^"]*+)*+(?=")|(?<!"){bare}(?!"))"?+' if self.is_quoted else f"({{}}{bare})"
        cells = {name: cell.format("" if name in columns else "?:") for name in self.names}
        spelt = "".join(rf'[\s"_-]*+{re.escape(letter)}' for letter in re.sub(r'[\s"_-]', "", columns[0]))
        cells[columns[0]] = rf'(?!(?i:{spelt})[\s"_-]*{delimiter}){cells[columns[0]]}'
        spaces = " *+" if self.is_spaced else ""
        return rf"(?![\r\n]){spaces}{(delimiter + spaces).join(cells.values())}[\r\n]++(?!\Z)"


def _any_but(characters: str) -> str:
    """A pattern for a text without these. As ranges, with the letters first, it is twice as fast as with [^...]."""
    edges = itertools.pairwise([sys.maxunicode + 1, *sorted(map(ord, characters), reverse=True), -1])
    return "[" + "".join(rf"\U{low + 1:08x}-\U{high - 1:08x}" for high, low in edges if high > low + 1) + "]*+"


def _unquoted(cells: list[str]) -> list[str]:
    return [cell.replace('""', '"') if '"' in cell else cell for cell in cells] if '"' in "".join(cells) else cells


def _odd_texts(cells: list[Any]) -> list[int]:
    """The places of the cells that hold no text, or perhaps a list."""
    rows: Iterable[int] = range(len(cells))
    if cells and all(cells) and type(cells[0]) is str:  # A column has one type.
        initials = "".join(map(operator.itemgetter(0), cells))
        rows = (found.start() for found in re.finditer(r"[\s\[{]", initials))
    return [row for row in rows if type(cells[row]) is not str or cells[row].lstrip()[:1] in "[{"]
