"""From what a label's cell holds to a class's name or a number."""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

from tfbert.errors import UserError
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
    """`among_lists` says that the first cells of its column are lists."""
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
    """A whole number is one class, also where a program has written it as 1.0."""
    whole = re.fullmatch(r"(-?\d+)(\.0+|,00?)", label)
    return whole[1] if whole else label


class Numbers:
    """Reads the scores of one file, which has decimal points or decimal commas but not both.

    Args:
        has_commas: What the user says of it.
        all_labels: Reads the file's labels again, to settle what 1,250 means.
    """

    def __init__(self, has_commas: bool | None, all_labels: Callable[[], Iterable[str]]) -> None:
        self._has_commas, self._all_labels = has_commas, all_labels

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
