"""From what a label's cell holds to a class's name, a score, or a list of labels."""

import ast
import collections
import contextlib
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tfbert.errors import BadRecord, UserError
from tfbert.readers.lines import Line
from tfbert.readers.records import Record, show

_FORMULA_ERROR = re.compile(r"#(N/A|VALUE!|REF!|DIV/0!|NUM!|NAME\?|NULL!|SPILL!|CALC!)")
_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
_LIST = re.compile(
    r"""\[.*(,|\d\.?\s+\d|['"]\s+['"]).*\]  # As JSON, Python or NumPy write one.
    | \{.*,.*\} | \((.*['"].*,.*|[\d\s]+,[\d\s,]*)\)  # A set, or a tuple.
    | \d+(,\ ?\d+){2,}""",
    re.DOTALL | re.VERBOSE,
)
SEVERAL_LABELS = "train with --multi-label."
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class ListedLabels(UserError):
    """A column holds lists, where one label is read."""


def label_of(record: Record, column: str, among_lists: bool = False) -> str:
    """The one label in a record's column. `among_lists` says that the first cells of that column are lists."""
    value = record.get(column)
    text = value.strip() if isinstance(value, str) else ""
    is_spelt_list = _LIST.fullmatch(text[:200] + text[200:][-1:]) and not GROUPED_DIGITS.fullmatch(text)
    if among_lists and (value is None or (isinstance(value, str) and not text)):
        raise ListedLabels(f"{record.line.where}: {column!r} is empty, among lists of several labels.")
    if isinstance(value, list) or is_spelt_list:
        problem = f"{record.line.where}: {column!r} holds a list of several labels, {show(value)}, where one is read."
        # A list in a row is Parquet's, whose whole column has them, or one of fastText's.
        if among_lists or (record.is_row and isinstance(value, list)):
            raise ListedLabels(problem)
        raise UserError(f"{problem} Keep one, or {SEVERAL_LABELS}")
    return one_label(value, record.line, column)


def one_label(value: Any, line: Line, column: str) -> str:
    """A cell's value as a label's text. An empty cell, or a formula's error, makes a bad record."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    label = unicodedata.normalize("NFC", str(value).strip())
    if (
        not isinstance(value, str | int | float)
        or (isinstance(value, float) and not math.isfinite(value))
        or not label
        or _FORMULA_ERROR.fullmatch(label)
    ):
        raise line.error(f"{column!r} must hold one label, not {show(value)}.")
    return label


def class_name(label: str) -> str:
    """The class that a label names. A whole number is one class, also where a program has written it as 1.0."""
    whole = re.fullmatch(r"(-?\d+)(\.0+|,00?)", label)
    return whole[1] if whole else label


class Numbers:
    """Reads the scores of one file, which has decimal points or decimal commas but not both.

    Args:
        has_commas: What the user says of it.
        all_labels: Reads the file's labels again, to settle what 1,250 means.
    """

    def __init__(self, has_commas: bool | None, all_labels: Callable[[], Iterable[str]] = list) -> None:
        self._has_commas = has_commas
        self._all_labels = all_labels

    def __call__(self, line: Line, label: str) -> float:
        text = label.replace("−", "-")
        has_comma = bool(_COMMA.fullmatch(text))
        try:
            value = float(text.replace(",", ".") if has_comma else text)
        except ValueError:
            value = math.nan
        if not abs(value) < 1e38 or "_" in text:  # It must fit float32.
            raise line.error(f"expected a number such as 3.5, not {label[:40]!r}.")
        if self._has_commas is None and _THOUSANDS.fullmatch(text):
            others = (other.replace("−", "-") for other in self._all_labels())
            if not any(_COMMA.fullmatch(other) and not _THOUSANDS.fullmatch(other) for other in others):
                raise line.refusal(
                    f"the comma in {label!r} may mark decimals or thousands. Give --decimal-comma, or take it out."
                )
        if has_comma or "." in text:
            if self._has_commas == (not has_comma):
                marks = "points" if has_comma else "commas"
                raise line.refusal(f"the score {label[:40]!r} is among scores with decimal {marks}. Use one mark.")
            self._has_commas = has_comma
        return value


_BRACKETED = re.compile(r"\[.*\]|\{.*\}|\(.*\)", re.DOTALL)
_PLAINLY_A_LIST = re.compile(r"""\s*[\[{(]\s*(['"\d\]]|[^\]})]*,)""")
_CHOICES = re.compile(r'\{\s*"choices"\s*:\s*(\[.*\])\s*\}', re.DOTALL)  # Label Studio's.
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")
_SEPARATOR = re.compile(r"[,;|\r\n]|(?<=\w)#(?=[^\W\d])")  # doccano joins by #, which also ends C# and begins #1.
_MARKS = {"0": False, "1": True, "false": False, "true": True}
_LONGEST = 2**18  # Characters in a cell.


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
            if len(cell) > _LONGEST:
                raise record.line.error(f"{self._column!r} is longer than the limit of {_LONGEST:,} characters.")
            values = _split(cell.strip())
            if values is None:
                raise record.line.error(f"{self._column!r} must hold a list of labels, not {show(cell)}.")
        return [class_name(one_label(value, record.line, self._column)) for value in as_list(values)]


def as_list(cell: Any) -> list[Any]:
    """The values of a cell that holds a list of them, one, or none."""
    if cell is None:
        return []
    return cell if isinstance(cell, list) else [cell]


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
    if choices := _CHOICES.fullmatch(cell):
        cell = choices[1]
    if _BRACKETED.fullmatch(cell):
        cell = cell[1:-1].strip()
        if re.search(r"""(^|,\s*)['"]""", cell):
            return quoted_items(cell)
    if re.fullmatch(r"[\d.\s]+", cell):
        return [number.rstrip(".") for number in cell.split()]
    return [part for part in _SEPARATOR.split(cell) if part.strip()]


def quoted_items(inside: str) -> list[str] | None:
    """The strings between a list's brackets, which NumPy parts by spaces alone. None if anything else is there."""
    with contextlib.suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        if not _QUOTED.sub("", inside).strip(", \r\n"):
            return [_unquoted(item) for item in _QUOTED.findall(inside)]
    return None


def _unquoted(text: str) -> str:
    """A string literal's text. JSON writes a character beyond 16 bits as two halves, which are joined."""
    return ast.literal_eval(text).encode("utf-16", "surrogatepass").decode("utf-16")
