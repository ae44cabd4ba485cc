"""Reads what an embedding model learns from: pairs that belong together, perhaps with negatives, or scored pairs."""

import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tfbert.config import EmbedSettings
from tfbert.readers.labels import Numbers, as_list, one_label, quoted_items
from tfbert.readers.lines import Line
from tfbert.readers.reading import Reading
from tfbert.readers.records import (
    PAIRS,
    SAMPLE_RECORDS,
    SINGLES,
    Record,
    find_name,
    first_name,
    list_columns,
    name_key,
    named_column,
    prose_columns,
    show,
    tell_columns,
    usual_columns,
)
from tfbert.readers.tables import header_with, read_table
from tfbert.readers.texts import is_plain_text, plain_records
from tfbert.streams import look_ahead

_ANCHORS = ("anchor", "query", "question")
_POSITIVES = ("positive", "positives", "pos", "document", "passage", "context", "answer", "text")
_USUAL = (*itertools.product(_ANCHORS, _POSITIVES), *PAIRS, ("sent0", "sent1"), ("title", "text"), ("title", "body"))
_NEGATIVE = re.compile(r"(hard)?neg(atives?)?\d*")  # For a name's key.
_LIST_OF_TEXTS = re.compile(r"""\[\s*(["'].*["']\s*)?\]""", re.DOTALL)
_LIST_OF_NUMBERS = re.compile(r"\[[-+\d.eE,\s]+\]")
_IDS = re.compile(r"""\d+|\[[\d\s,'"]+\]""")
_SCORES = ("score", "similarity", "similarity_score", "relatedness_score")
_LABELS = ("label", "gold_label", "is_duplicate", "quality")  # They may hold scores, or classes.


class Pair(NamedTuple):
    """An anchor with a text that belongs to it, and either texts that do not or a score of their likeness."""

    line: Line
    anchor: str
    positive: str | None = None  # None for a text alone, which only a teacher can make use of.
    negatives: tuple[str, ...] = ()
    score: float | None = None

    @property
    def texts(self) -> list[str]:
        return [self.anchor] if self.positive is None else [self.anchor, self.positive, *self.negatives]


class _Columns(NamedTuple):
    anchor: str
    positive: str | None
    score: str | None
    takes_only_0_or_1: bool = False


def read_pairs(path: Path, settings: EmbedSettings, reading: Reading, allow_alone: bool = False) -> Iterator[Pair]:
    """The pairs of a file. With `allow_alone`, a text needs no partner."""
    return (pair for _, pairs in rows_of_pairs(path, settings, reading, allow_alone) for pair in pairs)


def rows_of_pairs(
    path: Path, settings: EmbedSettings, reading: Reading, allow_alone: bool = False
) -> Iterator[tuple[Record, list[Pair]]]:
    """Each record of a file with its pairs, of which it has one for each of its positives."""
    usual = [*_USUAL, *SINGLES] if allow_alone else _USUAL
    header = header_with(*usual, given=_given(settings), has_header=settings.header)
    if allow_alone and is_plain_text(path, reading, header.is_known):
        return ((record, [Pair(record.line, record.text("text"))]) for record in plain_records(path, reading))
    sample, records = look_ahead(read_table(path, settings, reading, header), SAMPLE_RECORDS)
    columns: _Columns | None = None
    names: Collection[str] = ()

    def all_scores() -> Iterable[str]:
        assert columns
        again = read_table(path, settings, reading.aside(), header)
        return (str(record.fields.get(columns.score or "")) for record in again)

    number = Numbers(settings.decimal_comma, all_scores)

    def with_pairs(record: Record) -> tuple[Record, list[Pair]]:
        nonlocal columns, names
        if not columns or record.fields.keys() != names:  # JSON records may differ.
            names = record.fields.keys()
            columns = _find_columns(record, [record, *sample], settings, allow_alone)
            _refuse_ids(columns, [record, *sample])
            _tell_columns(columns, [record, *sample], settings, reading)
        pairs = _pairs_in(record, columns, number, settings)
        negatives = pairs[0].negatives[: settings.max_negatives]
        if negatives != pairs[0].negatives:
            message = f"Of some pairs in {path}, only the first {len(negatives)} negatives are read (--max-negatives)."
            reading.warn("negatives", message)
        if negatives and pairs[0].score is not None:
            remedy = "Give --ignore-scores, or --max-negatives 0."
            raise record.line.refusal(f"a pair has either negatives or a score. {remedy}")
        return record, [pair._replace(negatives=negatives) for pair in pairs]

    return reading.sift(with_pairs, records)


def _pairs_in(record: Record, columns: _Columns, number: Numbers, settings: EmbedSettings) -> list[Pair]:
    anchor = record.text(columns.anchor)
    if not anchor.strip():
        raise record.line.error(f"{columns.anchor!r} is empty.")
    if columns.positive is None:
        return [Pair(record.line, anchor)]
    positives = _texts(record, columns.positive)
    if not positives:
        raise record.line.error(f"{columns.positive!r} is empty.")
    negatives = tuple(text for name in _negative_columns(record, settings) for text in _texts(record, name))
    if marks := _marks_column(record, columns, settings):
        return _marked_pairs(record, Pair(record.line, anchor, None, negatives), columns.positive, marks)
    score = _score(record, columns, number) if columns.score else None
    return [Pair(record.line, anchor, positive, negatives, score) for positive in positives]


def _negative_columns(record: Record, settings: EmbedSettings) -> list[str]:
    if settings.negative_column:
        return [str(named_column(record, name.strip())) for name in settings.negative_column.split(",")]
    return [name for name in record.fields if _NEGATIVE.fullmatch(name_key(name))]


def _texts(record: Record, column: str) -> list[str]:
    """The texts of a cell, which holds one, a list of them, or none."""
    cell = _cell(record, column)
    texts = as_list(cell)
    if not all(isinstance(text, str) for text in texts):
        raise record.line.error(f"{column!r} must be a string or a list of strings, not {show(cell)}.")
    return [text for text in texts if text.strip()]


def _cell(record: Record, column: str) -> Any:
    """A cell's value, or the list of texts that JSON, Python or NumPy has spelt out in it."""
    cell = record.get(column)
    if not (isinstance(cell, str) and _LIST_OF_TEXTS.fullmatch(cell.strip())):
        return cell
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    return quoted_items(cell.strip()[1:-1]) or cell  # A text that only looks like a list stays a text.


def _marks_column(record: Record, columns: _Columns, settings: EmbedSettings) -> str | None:
    """The column with a list of numbers, one for each text in the positives' list, if there is one."""
    if settings.ignore_scores or not columns.positive or not isinstance(_cell(record, columns.positive), list):
        return None
    found = columns.score or first_name(("labels", "scores"), record)
    return found if found and _LIST_OF_NUMBERS.fullmatch(str(record.fields[found])) else None


def _marked_pairs(record: Record, pair: Pair, column: str, marks_column: str) -> list[Pair]:
    """The pairs of a row that sentence-transformers has mined. Marks of 0 and 1 tell negatives from positives.

    Any other marks are scores.
    """
    number = Numbers(has_commas=False)
    marks = [number(record.line, mark) for mark in re.findall(r"[^\[\],\s]+", str(record.fields[marks_column]))]
    texts = _cell(record, column)
    if len(marks) != len(texts):
        raise record.line.error(f"{marks_column!r} has {len(marks)} numbers for the {len(texts)} texts of {column!r}.")
    marked = [(text, mark) for text, mark in zip(texts, marks, strict=True) if text.strip()]
    if "score" in name_key(marks_column) or not set(marks) <= {0, 1}:
        return [pair._replace(positive=text, score=mark) for text, mark in marked]
    if not any(mark for _, mark in marked):
        raise record.line.error(f"no text of {column!r} has a 1 in {marks_column!r}.")
    negatives = (*pair.negatives, *(text for text, mark in marked if not mark))
    return [pair._replace(positive=text, negatives=negatives) for text, mark in marked if mark]


def _refuse_ids(columns: _Columns, sample: Sequence[Record]) -> None:
    cells = (str(record.fields.get(columns.positive or "")) for record in sample)
    if all(_IDS.fullmatch(cell) for cell in cells):
        raise sample[0].line.refusal(
            f"the column {columns.positive!r} holds numbers, which look like ids. Give the texts themselves, "
            "or a folder in BEIR's layout."
        )


def _score(record: Record, columns: _Columns, number: Numbers) -> float:
    assert columns.score
    cell = record.get(columns.score)
    label = one_label(int(cell) if isinstance(cell, bool) else cell, record.line, columns.score)
    if columns.takes_only_0_or_1 and label not in ("0", "1", "0.0", "1.0"):
        raise record.line.refusal(
            f"{columns.score!r} holds {label[:40]!r}, which may be a class. If a higher number means more alike, give "
            f"--score-column {columns.score}. Otherwise keep the pairs that belong together, and give --ignore-scores."
        )
    return number(record.line, label)


def _given(settings: EmbedSettings) -> list[str]:
    """The columns that flags name."""
    negatives = (settings.negative_column or "").split(",")
    names = (settings.anchor_column, settings.positive_column, *negatives, settings.score_column)
    return [name.strip() for name in names if name]


def _find_columns(record: Record, sample: Sequence[Record], settings: EmbedSettings, allow_alone: bool) -> _Columns:
    if allow_alone and not any(find_name(name, record.fields) or name.isdecimal() for name in _given(settings)):
        settings = EmbedSettings(ignore_scores=settings.ignore_scores)  # The flags are for other files.
    anchor = named_column(record, settings.anchor_column)
    positive = named_column(record, settings.positive_column)
    if not (anchor or positive):
        alone = [*SINGLES, *((name,) for name in _ANCHORS)] if allow_alone else []
        anchor, positive = usual_columns(record, sample, [*_USUAL, *alone])
    anchor = anchor or first_name(_ANCHORS, record, positive)
    positive = positive or first_name(_POSITIVES, record, anchor)
    if not anchor or not (positive or allow_alone):
        raise record.lacking(
            f"no two columns have usual names for a pair, such as anchor and positive. {list_columns(record)} Give "
            "--anchor-column and --positive-column, with names or, for a file without a header, numbers from 1."
        )
    if not positive or settings.ignore_scores:
        return _Columns(anchor, positive, None)
    if score := named_column(record, settings.score_column) or first_name(_SCORES, record):
        return _Columns(anchor, positive, score)
    label = first_name(_LABELS, record)
    has_fractions = any(re.fullmatch(r"-?\d*[.,]\d*[1-9]\d*", str(row.fields.get(label or ""))) for row in sample)
    return _Columns(anchor, positive, label, takes_only_0_or_1=not has_fractions)


def _tell_columns(columns: _Columns, sample: Sequence[Record], settings: EmbedSettings, reading: Reading) -> None:
    if columns.score:
        used = {"text": columns.anchor, "second text": columns.positive, "score": columns.score}
    else:
        used = {"anchor" if columns.positive else "text": columns.anchor, "positive": columns.positive}
        negatives = _negative_columns(sample[0], settings) if columns.positive else []
        used |= {f"negative {number}" if number > 1 else "negative": name for number, name in enumerate(negatives, 1)}
    if marks := _marks_column(sample[0], columns, settings):
        used["marks"] = marks
    tell_columns(reading, used, sample[0].fields)
    if prose := ", ".join(repr(name[:40]) for name in prose_columns(sample) if name not in used.values()):
        remedy = "--anchor-column, --positive-column and --negative-column choose the texts."
        reading.warn("prose", f"The text in {prose} is not used. {remedy}")
