"""From what a label's cell holds to a class's name or a list of labels, and the labels of all texts together."""

import collections
import contextlib
import re
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

from tfbert.console import log, printable
from tfbert.errors import BadRecord, UserError
from tfbert.formats.base import Chosen, ListedLabels
from tfbert.readers.cells import LONGEST_LIST, as_list, one_label, quoted_items, unpacked
from tfbert.readers.lines import Line
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record, plain_text, show

MAX_LABELS = 50_000
_SHOWN = 20
_EARLY_CHECK = 1000  # Rows after which the classes are first checked.
FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_LIST = re.compile(
    r"""\[.*(,|\d\.?\s+\d|['"]\s+['"]).*\]  # As JSON, Python or NumPy write one.
    | \{.*,.*\} | \((.*['"].*,.*|[\d\s]+,[\d\s,]*)\)  # A set, or a tuple.
    | \d+(,\ ?\d+){2,}""",
    re.DOTALL | re.VERBOSE,
)
SEVERAL_LABELS = "train with --multi-label."


def label_of(record: Record, column: str, among_lists: bool = False, unwraps: bool = False) -> str:
    """The one label in a record's column.

    `among_lists` says that the first cells of that column are lists, and `unwraps` that a list of one will do.
    """
    value = record.get(column)
    if unwraps or isinstance(value, Chosen):
        match unpacked(value):
            case [str() | int() | float() as only]:
                return one_label(only, record.line, column)
    text = value.strip() if isinstance(value, str) else ""
    is_spelt_list = _LIST.fullmatch(text[:200] + text[200:][-1:]) and not GROUPED_DIGITS.fullmatch(text)
    if among_lists and (value is None or (isinstance(value, str) and not text)):
        raise ListedLabels(f"{record.line.where}: {column!r} is empty, among lists of several labels.")
    if isinstance(value, list | Chosen) or is_spelt_list:
        problem = f"{record.line.where}: {column!r} holds a list of several labels, {show(value)}, where one is read."
        # A list in a row is Parquet's, whose whole column has them.
        if among_lists or isinstance(value, Chosen) or (record.is_row and isinstance(value, list)):
            raise ListedLabels(f"{problem} Keep one, or {SEVERAL_LABELS}")
        raise UserError(f"{problem} Keep one, or {SEVERAL_LABELS}")
    return one_label(value, record.line, column)


def class_name(label: str) -> str:
    """The class that a label names. A whole number is one class, also where a program has written it as 1.0."""
    whole = re.fullmatch(r"(-?\d+)(\.0+|,00?)", label)
    return whole[1] if whole else label


def doubt_score(label: str, line: Line, reading: Reading) -> None:
    """Stops at a class that looks like a score, unless the user vouches for it as a code such as 1.1."""
    if FRACTION.fullmatch(label):
        several = f" If it lists several labels, {SEVERAL_LABELS}" if "," in label else ""
        problem = f"the label {label!r} looks like a score, not a class. Give --regression for scores.{several}"
        reading.doubt(f"{line.where}: {problem}")


_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\(.*\)", re.DOTALL)
_PLAINLY_A_LIST = re.compile(r"""\s*[\[{(]\s*(['"\d\]]|[^\]})]*,)""")
_SEPARATOR = re.compile(r"[,;|\r\n]|(?<=\w)#(?=[^\W\d])")  # doccano joins by #, which also ends C# and begins #1.
_MARKS = {"0": False, "1": True, "false": False, "true": True}


class LabelLists:
    """Reads a column of lists: of labels, or with a 0 or a 1 for every label, as the `sample` of its file shows."""

    def __init__(self, column: str, sample: Sequence[Record]) -> None:
        self._column = column
        lists = []
        for record in sample:
            with contextlib.suppress(BadRecord):
                lists.append(self._parts(record))
        filled = [parts for parts in lists if parts]
        widths = collections.Counter(map(len, filled))
        is_even = len(widths) == 1 and 1 not in widths
        has_marks = all(map(_are_marks, filled)) and (is_even or any(map(_repeats, filled)))
        self._width = widths.most_common(1)[0][0] if has_marks else 0  # How many marks a cell has; 0 if it has names.

    def __call__(self, record: Record) -> tuple[str, ...]:
        parts = self._parts(record)
        if fractions := [part for part in parts if re.fullmatch(r"-?\d*\.\d+", part)]:
            raise record.line.refusal(f"{self._column!r} holds {fractions[0]}, which looks like a score, not a label.")
        if not (self._width and parts):
            if _are_marks(parts) and _repeats(parts):
                raise record.line.refusal(
                    f"{self._column!r} has a 0 or 1 for each label here, and not in the first rows."
                )
            return tuple(dict.fromkeys(parts))
        if len(parts) != self._width or not _are_marks(parts):
            raise record.line.error(f"{self._column!r} must hold {self._width} times 0 or 1, as in the first rows.")
        return tuple(str(number) for number, part in enumerate(parts) if _MARKS[part.lower()])

    def _parts(self, record: Record) -> list[str]:
        cell = values = record.get(self._column)
        if isinstance(cell, str):
            if len(cell) > LONGEST_LIST:
                raise record.line.error(f"{self._column!r} is longer than the limit of {LONGEST_LIST:,} characters.")
            values = _split(cell.strip())
            if values is None:
                raise record.line.error(f"{self._column!r} must hold a list of labels, not {show(cell)}.")
        return [class_name(one_label(value, record.line, self._column)) for value in as_list(values)]


def marked_columns(record: Record, columns: Sequence[str]) -> tuple[str, ...]:
    """A record's labels where each has a column of its own: the columns that hold a 1."""
    marks = {column: record.get(column) for column in columns}
    spelt = {column: class_name(str(mark or 0).strip().lower() or "0") for column, mark in marks.items()}
    if wrong := [column for column in columns if spelt[column] not in _MARKS]:
        raise record.line.error(f"{wrong[0]!r} must hold 0 or 1, not {show(marks[wrong[0]])}.")
    return tuple(column for column in columns if _MARKS[spelt[column]])


def are_lists(cells: Iterable[Any]) -> bool:
    """Whether some of the cells are lists, and the others empty."""
    filled = [cell for cell in cells if cell is not None and str(cell).strip()]
    return bool(filled) and all(isinstance(cell, list) or _PLAINLY_A_LIST.match(str(cell)) for cell in filled)


def _are_marks(parts: Sequence[str]) -> bool:
    return all(part.lower() in _MARKS for part in parts)


def _repeats(parts: Sequence[str]) -> bool:
    return len(set(parts)) < len(parts)


def _split(cell: str) -> list[Any] | None:
    """The items of a list as JSON, Python or NumPy write one, or of labels with separators between; else None."""
    if _BRACKETED.fullmatch(cell):
        cell = cell[1:-1].strip()
        if re.search(r"""(^|,\s*)['"]""", cell):
            return quoted_items(cell)
    if re.fullmatch(r"[\d.\s]+", cell):
        return [number.rstrip(".") for number in cell.split()]
    return [part for part in _SEPARATOR.split(cell) if part.strip()]


def listed(names: Sequence[str], most: int = _SHOWN) -> str:
    """The first few, for a message."""
    return printable(", ".join(names[:most])) + (", ..." if len(names) > most else "")


def spelling(label: str) -> str:
    """Equal for labels that differ only in case or spaces."""
    return plain_text(label).replace(" ", "")


def count_labels(
    found: Iterable[tuple[Line, str]], check: Callable[[dict[str, Line]], object] = lambda _: None
) -> dict[str, int]:
    """How often each label occurs. `check` sees the labels with their first lines, early on and again at the end."""
    by_spelling: dict[str, str] = {}
    first_lines: dict[str, Line] = {}
    counts: dict[str, int] = {}
    for number, (line, label) in enumerate(found):
        if number == _EARLY_CHECK:
            check(first_lines)
        if label in counts:
            counts[label] += 1
            continue
        counts[label] = 1
        first_lines[label] = line
        first = by_spelling.setdefault(spelling(label), label)
        if first != label:
            where = first_lines[first].where
            raise line.refusal(f"the label {label!r} differs only in case or spaces from {first!r} ({where}). Use one.")
        if len(counts) > MAX_LABELS:
            raise line.refusal(f"there are more than {MAX_LABELS:,} different labels. Is this the right column?")
    check(first_lines)
    return counts


def in_order(counts: dict[str, int], before: Sequence[str] = ()) -> dict[str, int]:
    """The labels' counts in the order of a head: sorted, or as `before` if that has the same labels."""
    if not counts:
        raise UserError("No training text has a label, so there is nothing to learn.")
    shown = [f"{label} ({count:,})" for label, count in collections.Counter(counts).most_common()]
    rarest = f"; the rarest is {printable(shown[-1])}" if len(shown) > _SHOWN else ""  # It may be a slip.
    log.info(f"{len(counts):,} labels: {listed(shown)}{rarest}")
    names = sorted(counts)
    if len(names) < 2:
        raise UserError(f"Every training label is {names[0]!r}, so there is nothing to learn.")
    if all(name.removeprefix("-").isdecimal() for name in names):
        names.sort(key=int)
    if sorted(before) == sorted(names):
        names = list(before)
    return {name: counts[name] for name in names}


def checked_classes(found: Iterable[tuple[Line, str]], reading: Reading) -> dict[str, int]:
    """`count_labels` for classes, none of which may list several labels, or stand for no label."""
    lines: dict[str, Line] = {}

    def check(so_far: dict[str, Line]) -> None:
        lines.update(so_far)
        for label, line in lines.items():
            parts = _joined_parts(label)
            if parts and (lines.keys() >= set(parts) or all(map(str.isdecimal, parts))):
                raise line.refusal(f"{label[:40]!r} is a list of several labels: {SEVERAL_LABELS}")

    counts = count_labels(found, check)
    for label, line in lines.items():
        _doubt_class(label, line, lines.keys(), reading)
    return counts


def _joined_parts(label: str) -> list[str]:
    """The labels that --multi-label would find in a class, if they are several."""
    parts = re.split(r"\s*[,;|]\s*|(?<=\w)#(?=[^\W\d])|(?<=\d)\s+(?=\d)", label.strip("[]"))
    return parts if len(parts) > 1 and not GROUPED_DIGITS.fullmatch(label) else []


def _doubt_class(label: str, line: Line, classes: Set[str], reading: Reading) -> None:
    stops = reading.rules.stops_at_doubts
    if stops and classes & set(_joined_parts(label)) and getattr(reading.settings, "multi_label", None) is None:
        raise line.refusal(f"{label[:40]!r} may be a class or several labels. Give --no-multi-label or --multi-label.")
    words = re.split(r"[\s/+&]+", label)
    if len(words) > 1 and classes >= set(words):  # Such as North East.
        reading.warn("joined", f"{label!r} is one class. For several labels, put commas between and {SEVERAL_LABELS}")
    if label in ("?", "-", "-1") and len(classes) > 2:
        problem = f"{line.where}: the class {label!r} may mean no label. If so, take those rows out."
        is_a_scale = "+" in classes or classes == set(map(str, range(-(len(classes) // 2), len(classes) // 2 + 1)))
        if stops and not is_a_scale:
            reading.doubt(problem)
        reading.warn("placeholder", problem)
