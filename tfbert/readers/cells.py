"""What one cell holds: a label, a number, or a list that a program has spelt out as text."""

import ast
import contextlib
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tfbert.readers.lines import Line
from tfbert.readers.records import show

LONGEST_LIST = 2**18  # Characters in a cell of labels, or in one that Python's parser reads.
_FORMULA_ERROR = re.compile(r"#(N/A|VALUE!|REF!|DIV/0!|NUM!|NAME\?|NULL!|SPILL!|CALC!)")
_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_PLAIN_SCORES = {  # By whether the file has decimal commas.
    None: r"-?[0-9]{1,30}+",
    False: r"-?[0-9]{1,30}+(?:\.[0-9]++)?+",
    True: r"-?[0-9]{1,30}+(?:,[0-9]++)?+",
}
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""")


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

    def plain(self, cells: Sequence[Any]) -> list[float | None]:
        """Each cell's score, or None unless it has only digits and the mark that is known."""
        score = _PLAIN_SCORES[self._has_commas]
        joined = " ".join(map(str, cells))
        if joined.count(" ") == len(cells) - 1 and re.fullmatch(f"(?:{score} )*+", f"{joined} "):
            return list(map(float, joined.replace(",", ".").split()))
        is_plain = re.compile(score).fullmatch
        return [float(text.replace(",", ".")) if is_plain(text) else None for text in map(str, cells)]


def as_list(cell: Any) -> list[Any]:
    """The values of a cell that holds a list of them, one, or none."""
    if cell is None:
        return []
    return list(cell) if isinstance(cell, list | tuple) else [cell]


def unpacked(cell: Any) -> Any:
    """The cell, or the list or object that JSON, Python or NumPy has spelt out in it."""
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if text[:1] + text[-1:] not in ("[]", "{}"):
        return cell
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    if items := quoted_items(text[1:-1]):
        return items
    if re.fullmatch(r"\[[-+\d.eE\s]+\]", text):
        text = f"[{','.join(text[1:-1].split())}]"
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text[:LONGEST_LIST])
        return json.loads(json.dumps(value))  # Tuples become lists.
    return cell


def quoted_items(inside: str) -> list[str] | None:
    """The strings between a list's brackets, which NumPy parts by spaces alone. None if anything else is there."""
    with contextlib.suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        if not _QUOTED.sub("", inside).strip(", \r\n"):
            return [_unquoted(item) for item in _QUOTED.findall(inside)]
    return None


def _unquoted(text: str) -> str:
    """A string literal's text. JSON writes a character beyond 16 bits as two halves, which are joined."""
    return ast.literal_eval(text).encode("utf-16", "surrogatepass").decode("utf-16")
