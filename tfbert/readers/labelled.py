"""Reads labelled texts from tables, finding the columns by flag or by their usual names."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from more_itertools import take

from tfbert.config import ClassifySettings
from tfbert.readers.json_files import is_json
from tfbert.readers.labels import LabelLists, Numbers, are_lists, class_name, label_of, marked_columns
from tfbert.readers.lines import Line, first_piece, is_binary_table, whole_lines
from tfbert.readers.reading import Reading
from tfbert.readers.records import (
    SAMPLE_RECORDS,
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
    usual_columns,
)
from tfbert.readers.tables import NO_HEADER, Header, read_table, text_table
from tfbert.readers.texts import (
    class_folders,
    fasttext_records,
    folder_records,
    is_fasttext,
    is_plain_text,
    plain_records,
    prodigy_answers,
    prodigy_label,
)
from tfbert.streams import look_ahead

_LABELS = (
    *("gold_label", "label", "labels", "is_duplicate", "quality"),
    *("class", "category", "sentiment", "target", "score"),
)
_TOTAL = re.compile(r"((grand )?total|sum):?|", re.IGNORECASE)  # Or no text at all.
_LABEL_KEYS = name_keys(_LABELS)
_Source = Callable[[Reading], Iterator[Record]]  # It reads a file's records anew at each call.


class _Columns(NamedTuple):
    text: str
    text_pair: str | None
    label: str | None

    @property
    def present(self) -> list[str]:
        return [name for name in self if name]


class LabelledText(NamedTuple):
    """A text or a pair with its class or score, or with a list of labels."""

    line: Line
    text: str
    text_pair: str | None
    label: str | None = None
    columns: tuple[str | None, ...] = ()  # Where the three came from.
    labels: tuple[str, ...] | None = None  # In place of `label`, where a text has any number.

    @property
    def has_label(self) -> bool:
        return self.label is not None or self.labels is not None

    @property
    def texts(self) -> dict[str, str]:
        return {"text": self.text} | ({} if self.text_pair is None else {"text_pair": self.text_pair})


def read_labelled(
    paths: Iterable[Path], settings: ClassifySettings, reading: Reading | None = None
) -> Iterator[LabelledText]:
    """The labelled texts of these files. With a `teacher` in the settings, a text needs no label."""
    reading = reading or Reading(settings)
    paths = list(paths)
    sources: list[_Source] = [functools.partial(_records, path, settings) for path in paths]
    if in_class_folders(paths, settings):
        sources = [functools.partial(folder_records, paths)]
    elif settings.teacher:
        plain = [path for path in paths if is_plain_text(path, reading, _header(settings).is_known)]
        for path in plain:
            yield from (LabelledText(found.line, found.text("text"), None) for found in plain_records(path, reading))
        sources = [source for source, path in zip(sources, paths, strict=True) if path not in plain]
    if not any(name_key(name) == "answer" for name in _given(settings)):
        sources = _as_annotated(sources, settings, reading)
    for source in sources:
        if settings.multi_label:
            yield from _items(source, settings, reading)
        elif settings.regression:
            yield from _scored(source, settings, reading)
        else:
            yield from _classed(source, settings, reading)


def _as_annotated(sources: Sequence[_Source], settings: ClassifySettings, reading: Reading) -> list[_Source]:
    """The sources, without the labels that an annotator has turned down in Prodigy."""

    @functools.cache
    def only_label() -> str | None:
        if settings.multi_label or settings.regression:
            return None
        return prodigy_label(record for source in sources for record in source(reading.aside()))

    def answered(source: _Source, reading: Reading) -> Iterator[Record]:
        return prodigy_answers(source(reading), only_label, reading)

    return [functools.partial(answered, source) for source in sources]


def in_class_folders(paths: Sequence[Path], settings: ClassifySettings) -> bool:
    """Whether each file is one text, whose folder is its label, and not a table."""
    in_folders = [] if _given(settings) else class_folders(paths)
    if not in_folders or is_binary_table(in_folders[0]):
        return False
    path = in_folders[0]
    first, pieces = first_piece(path, Reading(settings, quiet=True))
    if first and (is_json(path, first) or is_fasttext(path, first)):
        return False
    rows = [re.split("[\t;,|]", line.text) for line in take(SAMPLE_RECORDS, pieces) if line.text.strip()]
    is_grid = len(rows) > 2 and len({len(row) for row in rows}) == 1 and len(rows[0]) > 1
    return not (is_grid or any(map(_header(settings).is_known, rows)))


def _records(path: Path, settings: ClassifySettings, reading: Reading) -> Iterator[Record]:
    if is_binary_table(path) or _given(settings):
        return read_table(path, settings, reading, _header(settings))
    first, pieces = first_piece(path, reading)
    if first and is_fasttext(path, first):
        return fasttext_records(whole_lines(pieces), reading)
    return text_table(path, first, pieces, settings, reading, _header(settings)) if first else iter(())


def _scored(records: _Source, settings: ClassifySettings, reading: Reading) -> Iterator[LabelledText]:
    """The items with their labels as scores. A spreadsheet's row of totals is a bad record."""
    again = reading.aside()
    number = Numbers(settings.decimal_comma, lambda: (item.label or "" for item in _items(records, settings, again)))
    total = 0.0
    count = 0

    def scored(item: LabelledText) -> LabelledText:
        nonlocal total, count
        if not item.has_label:
            return item
        value = number(item.line, item.label or "")
        texts = (text.strip() for text in (item.text, item.text_pair) if text is not None)
        if count > 1 and total and math.isclose(value, total, rel_tol=1e-4) and any(map(_TOTAL.fullmatch, texts)):
            raise item.line.error("this row holds the total of the scores above it. Take it out.")
        total += value
        count += 1
        return item._replace(label=repr(value))

    return reading.sift(scored, _items(records, settings, reading))


def _classed(records: _Source, settings: ClassifySettings, reading: Reading) -> Iterator[LabelledText]:
    """The items with their labels as classes. The counts show up a row of totals, or a header that was read as data."""
    first = None  # The first item, if the file was guessed to have no header.
    footer = None  # An item that looks like a row of totals. It is held back, in case it is the last.
    counts = collections.Counter[str | None]()
    for item in _items(records, settings, reading):
        if footer:
            yield footer  # It was not the last row after all.
        if not item.has_label:
            footer = None
            yield item
            continue
        label = class_name(item.label or "")
        item = item._replace(label=label)
        if settings.header is None and str(item.columns[2]).isdecimal():
            first = first or item
        counts[label] += 1
        is_new_number = counts[label] == 1 and label.isdecimal() and len(counts) > 2
        footer = item if is_new_number and _TOTAL.fullmatch(item.text.strip()) else None
        if not footer:
            yield item
    if footer:
        reading.skip(footer.line.error(f"this last row looks like a total, not the class {footer.label}. Take it out."))
    if first and counts[first.label] == 1 and counts.total() > 2 * len(counts):
        raise first.line.refusal(f"no other row has the label {first.label!r}. Give --header or --no-header.")


def _items(source: _Source, settings: ClassifySettings, reading: Reading) -> Iterator[LabelledText]:
    """The items with their labels as written. The first sound record decides the columns for all."""
    sample, records = look_ahead(source(reading), SAMPLE_RECORDS)
    columns: _Columns | None = None
    names: Collection[str] = ()
    among_lists = False
    labels_of: Callable[[Record], tuple[str, ...]] | None = None

    def item(record: Record) -> LabelledText:
        nonlocal columns, names, labels_of, among_lists
        if not columns:
            columns = _find_columns(record, [record, *sample], settings)
            _tell_columns(columns, [record, *sample], reading)
            among_lists = are_lists(found.fields.get(columns.label or "") for found in sample)
        if not record.is_row and record.fields.keys() != names and record.fields.keys() >= set(columns.present):
            found = _find_columns(record, [record, *sample], settings)
            columns = columns._replace(label=columns.label or found.label)  # The first records may have had none.
            if found != columns:
                raise record.line.refusal(
                    f"this record has {found.present}, and an earlier one only {columns.present}. "
                    "Name the columns with --text-column, --text-pair-column and --label-column."
                )
            names = record.fields.keys()
        text, pair, label = columns
        if not record.text(text).strip():
            reading.warn("blank", f"{record.line.where}: {text!r} is empty.")
        texts = LabelledText(record.line, record.text(text), pair and record.text(pair), columns=columns)
        if label is None or (settings.teacher and _is_unlabelled(record, label, settings)):
            return texts
        if not settings.multi_label:
            return texts._replace(label=label_of(record, label, among_lists))
        labels_of = labels_of or _labels_reader(label, [record, *sample])
        return texts._replace(labels=labels_of(record))

    return reading.sift(item, records)


def _is_unlabelled(record: Record, label: str, settings: ClassifySettings) -> bool:
    """Whether a record lacks its label. Among lists of labels, an empty cell says that none of them applies."""
    if settings.multi_label:
        return not record.is_row and "," not in label and record.fields.get(label) is None
    cell = record.fields.get(label)
    return cell is None or not str(cell).strip()


def _labels_reader(label: str, sample: Sequence[Record]) -> Callable[[Record], tuple[str, ...]]:
    if label in sample[0].fields:
        return LabelLists(label, sample)
    columns = [str(named_column(sample[0], name.strip())) for name in label.split(",")]
    return functools.partial(marked_columns, columns=columns)


def _tell_columns(columns: _Columns, sample: Sequence[Record], reading: Reading) -> None:
    others = [name for name in sample[0].fields if name not in map(str.strip, (columns.label or "").split(","))]
    tell_columns(reading, dict(zip(("text", "second text", "label"), columns, strict=True)), others)
    if columns.label is None and others and sample[0].is_row:
        message = f"{sample[0].line.source} has no column for the label, so its texts learn from the teacher alone."
        reading.warn("unlabelled", f"{message} --label-column names one.")
    if prose := ", ".join(repr(name[:40]) for name in prose_columns(sample) if name not in columns):
        remedy = "--text-column and --text-pair-column choose the two texts that the model reads."
        reading.warn("prose", f"The text in {prose} is not used. {remedy}")


def _given(settings: ClassifySettings) -> list[str]:
    """The columns that flags name."""
    labels = (settings.label_column or "").split(",") if settings.multi_label else [settings.label_column]
    return [name for name in (settings.text_column, settings.text_pair_column, *labels) if name]


def _header(settings: ClassifySettings) -> Header:
    given = _given(settings)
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


def _find_columns(record: Record, sample: Sequence[Record], settings: ClassifySettings) -> _Columns:
    names = list(record.fields)
    text = named_column(record, settings.text_column)
    pair = named_column(record, settings.text_pair_column)
    label = settings.label_column
    wanted = [label, *label.split(",")] if label else []
    if settings.teacher and wanted and not any(name.isdecimal() or find_name(name.strip(), names) for name in wanted):
        unlabelled = dataclasses.replace(settings, label_column=None)  # The flag is for other files.
        return _find_columns(record, sample, unlabelled)._replace(label=None)
    if not (label and settings.multi_label and "," in label and not find_name(label, names)):
        label = named_column(record, label)
    if names == ["1", "2", "3", "4"] and _is_cola(list(record.fields.values())):
        text = text or "4"
        label = label or "2"
    if text is None:
        text, second = usual_columns(record, sample)
        pair = pair or second
    label = label or first_name(_LABELS, record)
    if text is None or (label is None and not settings.teacher):
        kind = "text" if text is None else "label"
        raise record.lacking(
            f"no column has a usual name for the {kind}. {list_columns(record)} Give --{kind}-column, "
            "with a name or, for a file without a header, a number from 1."
        )
    return _Columns(text, pair, label)
