"""Records with named fields, and how a column is found by a flag or by its usual names."""

import functools
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from more_itertools import take

from tfbert.errors import UserError, suggestion
from tfbert.readers.lines import Line
from tfbert.readers.reading import Reading

SAMPLE_RECORDS = 20
_PROSE = re.compile(r"[^\W\d]\S*( +\S+){2}|[\u0e00-\u0e7f\u3040-\u9fff]{8}")  # Three words, or a script without spaces.


@functools.lru_cache(1024)
def name_key(name: str) -> str:
    """What is left of a column's name without its case and its spacing."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def plain_text(text: str) -> str:
    """A form of the text that is equal for texts that differ only in case or spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def name_keys(cells: Iterable[str]) -> set[str]:
    """The keys of those of a row's cells that are short enough to be names."""
    return {name_key(cell) for cell in cells if len(cell) < 200}


def find_name(wanted: str, names: Iterable[str]) -> str | None:
    """The name that is spelt as `wanted`, or else the only one that differs from it just in case or spacing."""
    key = name_key(wanted)
    alike = [name for name in names if name_key(name) == key]
    if wanted in alike:
        return wanted
    return alike[0] if len(alike) == 1 else None


def first_name(usual: Iterable[str], record: "Record", taken: str | None = None) -> str | None:
    """The record's column with the first of the `usual` names, apart from one that is `taken`."""
    found = (find_name(name, record.fields) for name in usual)
    return next((name for name in found if name and name != taken), None)


class Record(NamedTuple):
    """A JSON object or a table's row, and the line that it came from."""

    line: Line
    fields: dict[str, Any]
    is_row: bool = False

    def changed(self, **fields: Any) -> "Record":
        """The record with these fields, in place of any of the same names."""
        return Record(self.line, self.fields | fields, self.is_row)

    def lacking(self, problem: str) -> UserError:
        """The error for a missing field. A table lacks it in all rows, while the next JSON record may have it."""
        return self.line.refusal(problem) if self.is_row else self.line.error(problem)

    def get(self, name: str, remedy: str = "") -> Any:
        """The field's value, whatever the case and spacing of its name. `remedy` ends the message if there is none."""
        found = name if name in self.fields else find_name(name, self.fields)
        if found is None:
            has = ", ".join(repr(field[:40]) for field in itertools.islice(self.fields, 12)) or "none"
            hint = suggestion(name, (field[:100] for field in itertools.islice(self.fields, 1000)))
            raise self.lacking(f"no field {name!r}; it has {has}.{hint} {remedy}".rstrip())
        return self.fields[found]

    def text(self, name: str, remedy: str = "") -> str:
        value = self.get(name, remedy)
        if not isinstance(value, str):
            raise self.line.error(f"{name!r} must be a string, not {show(value)}.")
        return value


def show(value: Any) -> str:
    """The start of a value, for a message."""
    return json.dumps(value, default=str)[:40]


def title_column(record: Record) -> str | None:
    return "title" if "title" in record.fields else find_name("title", record.fields)


def with_title(title: str, text: str) -> str:
    """What a model reads of a document, as in BEIR."""
    return f"{title} {text}".strip()


def titled_text(record: Record) -> str:
    """A record's text, after its title if it has one."""
    column = title_column(record)
    title = record.text(column) if column and record.fields[column] else ""
    return with_title(title, record.text("text"))


def tell_columns(reading: Reading, used: Mapping[str, str | None], names: Iterable[str]) -> None:
    """Tells which column is `used` in each role, and which of the `names` are left over."""
    roles = ", ".join(f"{role} {name!r}" for role, name in used.items() if name)
    unused = ", ".join(take(20, (repr(name[:40]) for name in names if name not in used.values())))
    reading.tell("columns", f"Columns: {roles}." + (f" Not used: {unused}." if unused else ""))


def tell_unused_prose(reading: Reading, names: Sequence[str], remedy: str) -> None:
    if names:
        reading.warn("prose", f"The text in {', '.join(repr(name[:40]) for name in names)} is not used. {remedy}")


def prose_columns(sample: Sequence[Record]) -> list[str]:
    """The columns that hold sentences in at least a third of these records."""

    def holds_prose(name: str) -> bool:
        cells = [record.fields.get(name) for record in sample]
        return 3 * sum(1 for cell in cells if isinstance(cell, str) and _PROSE.search(cell[:200])) >= len(sample)

    return [name for name in take(1000, sample[0].fields) if holds_prose(name)]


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
LABELS = (
    *("gold_label", "label", "labels", "is_duplicate", "quality"),
    *("class", "category", "sentiment", "target", "score"),
)
TEXT_KEYS = {name_key(name) for names in (*PAIRS, *SINGLES) for name in names}
_SECOND = ("pair", "b", "2")  # After the text's own name, as in text_b.


def list_columns(record: Record) -> str:
    return f"The columns are {', '.join(repr(name[:40]) for name in list(record.fields)[:20])}."


def named_column(record: Record, wanted: str | None) -> str | None:
    """The column that a flag means by a name or a number."""
    if wanted is None:
        return None
    names = list(record.fields)
    if found := find_name(wanted, names):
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
    found = next(filter(all, candidates), None)
    if not found:
        return None, None
    if len(found) > 1:
        return found[0], found[1]
    partners = (find_name(f"{found[0]}_{ending}", record.fields) for ending in _SECOND)
    filled = (name for name in partners if name and any(row.fields.get(name) for row in sample))
    return found[0], next(filled, None)
