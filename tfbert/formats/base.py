"""What a format is, and the file that it reads."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from more_itertools import map_reduce

from tfbert import limits
from tfbert.errors import UserError
from tfbert.readers.json_files import is_json
from tfbert.readers.lines import Line, first_piece, is_binary_table, whole_lines, whole_text
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record
from tfbert.readers.skimming import Skimmer
from tfbert.readers.tables import Header, read_table, text_table
from tfbert.streams import look_ahead

SAMPLE = 1000  # A format is told from so many of a file's first lines or records.


class Offsets(NamedTuple):
    """A way to count a span's offsets: how far two things move them."""

    emoji: int  # Or any other character beyond 16 bits.
    crlf: int


CHARACTERS = Offsets(emoji=1, crlf=2)
UTF_16 = Offsets(emoji=2, crlf=2)


class Chosen(tuple[Any, ...]):
    """The labels that an annotator has chosen. Unlike a list of one, a choice of one is a plain class."""


class ListedLabels(UserError):
    """A column holds lists, where one label is read."""


class LeftOut:
    """Counts the records that their tools' rules keep from training."""

    def __init__(self) -> None:
        self._counts = collections.Counter[str]()
        self._first: Line | None = None

    def add(self, line: Line, reason: str) -> None:
        """The `reason` is a word such as "rejected"."""
        self._counts[reason] += 1
        self._first = self._first or line

    def tell(self, reading: Reading) -> None:
        if self._first:
            reading.left_out += self._counts
            counts = ", ".join(f"{count:,} {reason}" for reason, count in self._counts.items())
            first = f"The first is at {self._first.where}."
            reading.tell("left out", f"{self._counts.total():,} record(s) are left out: {counts}. {first}")


@dataclasses.dataclass
class Source:
    """One of the files that a task reads. A look at its `start` or its `sample` takes nothing from what is read."""

    task: str
    paths: Sequence[Path]
    settings: Any  # The task's.
    reading: Reading
    header: Header
    given: Sequence[str] = ()  # The columns that flags name.
    known_labels: Sequence[str] = ()  # Those of a trained model.
    may_lack_labels: bool = False  # A teacher stands in for them.
    makes_pairs: bool = False  # Whether documents may be made into pairs.
    index: int = 0
    left_out: LeftOut = dataclasses.field(default_factory=LeftOut)  # Of all the files.

    def __post_init__(self) -> None:
        self.joined: list[int] = []  # The other files whose records follow this one's.
        self.skimmer = Skimmer(self.reading.count_plain) if self.reading.count_plain else None

    @property
    def path(self) -> Path:
        return self.paths[self.index]

    @property
    def label_column(self) -> str | None:
        """The column of classes, tags or spans that a flag names."""
        return getattr(self.settings, "tag_column" if self.task == "tag" else "label_column", None)

    @property
    def start(self) -> list[Line]:
        """The first lines, from the first that is not blank. Parquet and workbooks have none."""
        return [] if is_binary_table(self.path) else self._pieces[0]

    @property
    def is_json(self) -> bool:
        return bool(self.start) and is_json(self.path, self.start[0])

    @property
    def sample(self) -> list[Record]:
        """The first records. Only they and the others can be read after this, and the lines no more."""
        return self._records[0]

    def has(self, *names: str) -> bool:
        """Whether one of the first records has all these fields."""
        return any(record.fields.keys() >= set(names) for record in self.sample)

    def lines(self) -> Iterator[Line]:
        return whole_lines(self._pieces[1])

    def text(self) -> str:
        """The whole of a file that is one JSON value."""
        return whole_text(self._pieces[1], limits.JSON_CHARACTERS)

    def records(self) -> Iterator[Record]:
        others = (dataclasses.replace(self, index=index).records() for index in self.joined)
        return itertools.chain(self._records[1], itertools.chain.from_iterable(others))

    def aside(self, index: int) -> "Source":
        """One of the files, opened anew for a pass that adds to no count."""
        return dataclasses.replace(self, index=index, reading=self.reading.aside(), left_out=LeftOut())

    def agreed(self, versions: Sequence[Record], answer_of: Callable[[Record], str]) -> Record | None:
        """Of several annotators' versions of a text, one with the commonest answer, or None if two are as common."""
        *others, most = sorted(map_reduce(versions, answer_of).values(), key=len)
        chosen = None if others and len(others[-1]) == len(most) else most[-1]
        for version in versions:
            if version is not chosen:
                self.left_out.add(version.line, "annotated again" if chosen else "disputed without a majority")
        return chosen

    @functools.cached_property
    def _pieces(self) -> tuple[list[Line], Iterator[Line]]:
        return look_ahead(first_piece(self.path, self.reading, self.skimmer)[1], SAMPLE)

    @functools.cached_property
    def _records(self) -> tuple[list[Record], Iterator[Record]]:
        records: Iterable[Record] = ()
        how = (self.settings, self.reading, self.header, self.skimmer)
        if is_binary_table(self.path):
            records = read_table(self.path, *how)
        elif self.start:
            records = text_table(self.path, self.start[0], self._pieces[1], *how)
        return look_ahead(records, SAMPLE)


class Format(NamedTuple):
    """A tool's way to write its files."""

    name: str
    tasks: Collection[str]
    recognises: Callable[[Source], bool]
    read: Callable[[Source], Iterator[Any]]  # It gives records, or finished items where there is no column to choose.
    explains: Collection[str] = ()  # Fields that look like a verdict, a label or spans, and that `read` has dealt with.
    offsets: Offsets = CHARACTERS  # Unless the file's spans show that they count otherwise.
    joins_files: bool = False  # Whether its files are read as one, since each may be one annotator's.
    takes_all_files: bool = False  # Whether `read` goes through all of the source's `paths`.
