"""Which columns of a table hold a labelled text: those that flags name, or else those with the usual names."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

from tfbert.config import ClassifySettings
from tfbert.items.checks import Sign
from tfbert.readers.reading import Reading
from tfbert.readers.records import (
    LABELS,
    TEXT_KEYS,
    Record,
    find_name,
    first_name,
    list_columns,
    name_key,
    name_keys,
    named_column,
    prose_columns,
    tell_columns,
    tell_unused_prose,
    usual_columns,
)
from tfbert.readers.tables import NO_HEADER, Header

_LABEL_KEYS = name_keys(LABELS)
_OTHER_LABEL = (
    r"(true|correct(ed)?|final|new|human|manual|revised|fixed)(label|class|category)s?|labels?\d?|cats|accept"
)
_LOOSE_NAME = "class|category|sentiment|target"  # Beside a column named label, these only describe a text.


class Columns(NamedTuple):
    text: str
    text_pair: str | None
    label: str | None

    @property
    def present(self) -> list[str]:
        return [name for name in self if name]


def given_columns(settings: ClassifySettings) -> list[str]:
    """The columns that flags name."""
    labels = (settings.label_column or "").split(",") if settings.multi_label else [settings.label_column]
    return [name for name in (settings.text_column, settings.text_pair_column, *labels) if name]


def labelled_header(settings: ClassifySettings) -> Header:
    given = given_columns(settings)
    named = [name for name in given if not name.isdecimal()]
    texts = (settings.text_column, settings.text_pair_column)

    def is_known(cells: Sequence[str]) -> bool:
        keys = name_keys(cells)
        if given and not named:
            return len(keys & (TEXT_KEYS | _LABEL_KEYS)) > 1
        has_text = settings.text_column or keys & TEXT_KEYS
        has_label = settings.label_column or keys & _LABEL_KEYS
        if settings.teacher:
            return bool(has_text) and keys.issuperset(name_key(name) for name in named if name in texts)
        return bool(has_text and has_label) and keys.issuperset(map(name_key, named))

    def is_assumed(cells: Sequence[str]) -> bool:
        return bool(settings.header or named) or not (given or _is_cola(cells))

    if settings.header is False:
        return NO_HEADER
    return Header(is_known, is_assumed, is_sure=bool(settings.header or named or not given))


def _is_cola(cells: Sequence[object]) -> bool:
    """Whether a row is one of GLUE's CoLA, which has no header: source, label, the author's mark, sentence."""
    return bool(re.fullmatch(r"[\w-]+\t[01]\t[*?]*\t[^\t]+", "\t".join(map(str, cells))))


def find_columns(record: Record, sample: Sequence[Record], settings: ClassifySettings) -> Columns:
    names = list(record.fields)
    text = named_column(record, settings.text_column)
    pair = named_column(record, settings.text_pair_column)
    label = settings.label_column
    wanted = [label, *label.split(",")] if label else []
    if settings.teacher and wanted and not any(name.isdecimal() or find_name(name.strip(), names) for name in wanted):
        unlabelled = dataclasses.replace(settings, label_column=None)  # The flag is for other files.
        return find_columns(record, sample, unlabelled)._replace(label=None)
    if not (label and settings.multi_label and "," in label and not find_name(label, names)):
        if label and "," in label and not find_name(label, names):
            raise record.lacking(f"no column {label!r}. If each label has a column of its own, add --multi-label.")
        label = named_column(record, label)
    if names == ["1", "2", "3", "4"] and _is_cola(list(record.fields.values())):
        text = text or "4"
        label = label or "2"
    if text is None:
        text, second = usual_columns(record, sample)
        pair = pair or second
    label = label or first_name(LABELS, record)
    if text is None or (label is None and not settings.teacher):
        kind = "text" if text is None else "label"
        raise record.lacking(
            f"no column has a usual name for the {kind}. {list_columns(record)} Give --{kind}-column, "
            "with a name or, for a file without a header, a number from 1."
        )
    return Columns(text, pair, label)


def tell_found(columns: Columns, sample: Sequence[Record], settings: ClassifySettings, reading: Reading) -> None:
    others = [name for name in sample[0].fields if name not in map(str.strip, (columns.label or "").split(","))]
    tell_columns(reading, dict(zip(("text", "second text", "label"), columns, strict=True)), others)
    if columns.label is None and others and sample[0].is_row:
        message = f"{sample[0].line.source} has no column for the label, so its texts learn from the teacher alone."
        reading.warn("unlabelled", f"{message} --label-column names one.")
    prose = [name for name in prose_columns(sample) if name not in columns]
    remedy = "--text-column and --text-pair-column choose the two texts that the model reads."
    rival = next((name for name in prose if name_key(name) in TEXT_KEYS), None)
    if rival and not (settings.text_column or columns.text_pair) and reading.rules.stops_at_doubts:
        raise sample[0].line.refusal(f"the text may be in {columns.text!r}, in {rival!r}, or in both. {remedy}")
    tell_unused_prose(reading, prose, remedy)


def other_labels(columns: Columns, settings: ClassifySettings) -> list[Sign]:
    """The sign of a second label, unless a flag or the name gold_label has said which counts."""
    key = name_key(columns.label or "")
    if settings.label_column or key == "goldlabel":
        return []
    names = f"{_OTHER_LABEL}|{_LOOSE_NAME}" if re.fullmatch(_LOOSE_NAME, key) else _OTHER_LABEL
    if key == "score" and not settings.regression:  # As a class, it is the last resort.
        names += "|intent|topic|tags?"
    return [Sign(names, lambda cell: cell not in (None, "", []), "a label", "Give --label-column with the right one")]
