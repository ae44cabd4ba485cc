"""Records with named fields, and Parquet's."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tfbert import limits
from tfbert.errors import UserError, reading_errors, suggestion
from tfbert.readers.lines import Line
from tfbert.readers.reading import Reading

SAMPLE_RECORDS = 20
_PROSE = re.compile(r"[^\W\d]\S*( +\S+){2}|[\u0e00-\u0e7f\u3040-\u9fff]{8}")  # Three words, or a script without spaces.


def name_key(name: str) -> str:
    """What is left of a column's name without its case and its spacing."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def find_name(wanted: str, names: Iterable[str]) -> str | None:
    """The one that is spelt as `wanted`, or else the only one that differs from it just in case or spacing."""
    alike = [name for name in names if name_key(name) == name_key(wanted)]
    return wanted if wanted in alike else alike[0] if len(alike) == 1 else None


class Record(NamedTuple):
    """A JSON object or a table's row, and the line that it came from."""

    line: Line
    fields: dict[str, Any]
    is_row: bool = False

    def lacking(self, problem: str) -> UserError:
        """For a missing field. The next JSON record may have it, while a table's columns are those of all its rows."""
        return self.line.refusal(problem) if self.is_row else self.line.error(problem)

    def get(self, name: str, remedy: str = "") -> Any:
        if (found := name if name in self.fields else find_name(name, self.fields)) is None:
            has = ", ".join(repr(field[:40]) for field in itertools.islice(self.fields, 12)) or "none"
            hint = suggestion(name, (field[:100] for field in itertools.islice(self.fields, 1000)))
            raise self.lacking(f"no field {name!r}; it has {has}.{hint} {remedy}".rstrip())
        return self.fields[found]

    def text(self, name: str, remedy: str = "") -> str:
        if not isinstance(value := self.get(name, remedy), str):
            raise self.line.error(f"{name!r} must be a string, not {show(value)}.")
        return value


def show(value: Any) -> str:
    return json.dumps(value, default=str)[:40]


def tell_columns(reading: Reading, used: Mapping[str, str | None], names: Iterable[str]) -> None:
    """`used` goes by role."""
    unused = ", ".join(repr(name[:40]) for name in itertools.islice((n for n in names if n not in used.values()), 20))
    roles = ", ".join(f"{role} {name!r}" for role, name in used.items() if name)
    reading.tell("columns", f"Columns: {roles}." + (f" Not used: {unused}." if unused else ""))


def prose_columns(sample: Sequence[Record]) -> list[str]:
    """Those that hold sentences in a third of these records."""
    names = itertools.islice(sample[0].fields, 1000)
    cells = {name: [record.fields.get(name) for record in sample] for name in names}
    texts = {name: [cell[:200] for cell in found if isinstance(cell, str)] for name, found in cells.items()}
    return [name for name in texts if 3 * sum(bool(_PROSE.search(text)) for text in texts[name]) >= len(sample)]


def parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow.parquet

    with reading_errors(f"{path} as Parquet"), pyarrow.parquet.ParquetFile(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        packed, unpacked, numbers = path.stat().st_size, 0, itertools.count(1)
        limits.check_unpacking(str(path), sum(group.total_byte_size for group in groups), packed)
        for batch in file.iter_batches(64):  # A repeated value is stored once, and swells only here.
            limits.check_unpacking(str(path), unpacked := unpacked + batch.nbytes, packed)
            for fields in batch.to_pylist():
                yield Record(Line(str(path), next(numbers), "", unit="row"), fields, is_row=True)


PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("#1 string", "#2 string"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("query", "passage"),
    ("sentence_a", "sentence_b"),
)
SINGLES = tuple((name,) for name in ("text", "sentence", "review", "content", "comment", "tweet", "message"))
TEXT_KEYS = {name_key(name) for names in (*PAIRS, *SINGLES) for name in names}
_SECOND = ("pair", "b", "2")  # After the text's own name, as in text_b.


def list_columns(record: Record) -> str:
    return f"The columns are {', '.join(repr(name[:40]) for name in list(record.fields)[:20])}."


def named_column(record: Record, wanted: str | None) -> str | None:
    """The column that a flag means by a name or a number."""
    if wanted is None:
        return None
    if found := find_name(wanted, names := list(record.fields)):
        return found
    # Where the names count from 0, as pandas gives them, a number is a name and never a place.
    if wanted.isdecimal() and 1 <= int(wanted) <= len(names) and names[:2] != ["0", "1"]:
        return names[int(wanted) - 1]
    hint = suggestion(wanted, (name[:100] for name in names))
    raise record.lacking(f"no column {wanted!r}. {list_columns(record)}{hint}")


def usual_columns(
    record: Record, sample: Sequence[Record], usual: Iterable[Sequence[str]] = (*PAIRS, *SINGLES)
) -> tuple[str | None, str | None]:
    """The text's column and its partner's, by the first of the `usual` names that the record has all of."""
    candidates = ([find_name(name, record.fields) for name in together] for together in usual)
    text, second, *_ = [*next(filter(all, candidates), []), None, None]
    seconds = filter(None, (find_name(f"{text}_{ending}", record.fields) for ending in _SECOND))
    return text, second or next((name for name in seconds if any(row.fields.get(name) for row in sample)), None)
