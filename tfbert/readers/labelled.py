"""Reads labelled texts from tables, finding the columns by flag or by their usual names."""

import collections
import functools
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from more_itertools import take

from tfbert.config import ClassifySettings
from tfbert.errors import suggestion
from tfbert.readers import containers
from tfbert.readers.json_files import is_json
from tfbert.readers.label_layouts import class_folders, fasttext_records, folder_records, is_fasttext
from tfbert.readers.label_values import Numbers, class_name, label_of
from tfbert.readers.lines import Line, first_piece, whole_lines
from tfbert.readers.reading import Reading
from tfbert.readers.records import SAMPLE_RECORDS, Record, find_name, name_key, prose_columns, tell_columns
from tfbert.readers.tables import Header, read_table, text_table
from tfbert.streams import look_ahead

_TEXTS = (  # Pairs first.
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
    *((name,) for name in ("text", "sentence", "review", "content", "comment", "tweet", "message")),
)
_SECOND = ("pair", "b", "2")  # After the text's own name, as in text_b.
_LABELS = (
    *("gold_label", "label", "labels", "is_duplicate", "quality"),
    *("class", "category", "sentiment", "target", "score"),
)
_TOTAL = re.compile(r"((grand )?total|sum):?|", re.IGNORECASE)  # Or no text at all.
_TEXT_KEYS, _LABEL_KEYS = {name_key(name) for names in _TEXTS for name in names}, {*map(name_key, _LABELS)}
Source = Callable[[Reading], Iterator[Record]]


class Columns(NamedTuple):
    text: str
    text_pair: str | None
    label: str


class LabelledText(NamedTuple):
    line: Line
    text: str
    text_pair: str | None
    label: str | None = None
    columns: tuple[str | None, ...] = ()  # Where the three came from.


def read_labelled(
    paths: Iterable[Path], settings: ClassifySettings, reading: Reading | None = None
) -> Iterator[LabelledText]:
    reading, paths = reading or Reading(settings), list(paths)
    sources = [functools.partial(_records, path, settings) for path in paths]
    if in_class_folders(paths, settings):
        sources = [functools.partial(folder_records, paths)]
    for records in sources:
        yield from (_scored if settings.regression else _classed)(records, settings, reading)


def in_class_folders(paths: Sequence[Path], settings: ClassifySettings) -> bool:
    """Whether each file is one text, whose folder is its label, and not a table."""
    if _given(settings) or not (in_folders := class_folders(paths)):
        return False
    if containers.is_parquet(path := in_folders[0]) or containers.is_workbook(path):
        return False
    first, pieces = first_piece(path, Reading(settings, quiet=True))
    if first and (is_json(path, first) or is_fasttext(path, first)):
        return False
    rows = [re.split("[\t;,|]", line.text) for line in take(SAMPLE_RECORDS, pieces) if line.text.strip()]
    is_grid = len(rows) > 2 and len({*map(len, rows)}) == 1 and len(rows[0]) > 1
    return not (is_grid or any(map(_header(settings).is_known, rows)))


def _records(path: Path, settings: ClassifySettings, reading: Reading) -> Iterator[Record]:
    if containers.is_parquet(path) or containers.is_workbook(path) or _given(settings):
        return read_table(path, settings, reading, _header(settings))
    first, pieces = first_piece(path, reading)
    if first and is_fasttext(path, first):
        return fasttext_records(whole_lines(pieces), reading)
    return text_table(path, first, pieces, settings, reading, _header(settings)) if first else iter(())


def _scored(records: Source, settings: ClassifySettings, reading: Reading) -> Iterator[LabelledText]:
    again = reading.aside()
    number = Numbers(settings.decimal_comma, lambda: (item.label or "" for item in _items(records, settings, again)))
    total, count = 0.0, 0

    def scored(item: LabelledText) -> LabelledText:
        nonlocal total, count
        value = number(item.line, item.label or "")
        texts = (text.strip() for text in (item.text, item.text_pair) if text is not None)
        if count > 1 and total and math.isclose(value, total, rel_tol=1e-4) and any(map(_TOTAL.fullmatch, texts)):
            raise item.line.error("this row holds the total of the scores above it. Take it out.")
        total, count = total + value, count + 1
        return item._replace(label=repr(value))

    return reading.sift(scored, _items(records, settings, reading))


def _classed(records: Source, settings: ClassifySettings, reading: Reading) -> Iterator[LabelledText]:
    first, footer, counts = None, None, collections.Counter[str | None]()
    for item in _items(records, settings, reading):
        if footer:
            yield footer  # It was not the last row after all.
        item = item._replace(label=(label := class_name(item.label or "")))
        if settings.header is None and str(item.columns[2]).isdecimal():  # Guessed to have no header.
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


def _items(source: Source, settings: ClassifySettings, reading: Reading) -> Iterator[LabelledText]:
    sample, records = look_ahead(source(reading), SAMPLE_RECORDS)
    columns: Columns | None = None
    names: Collection[str] = ()

    def item(record: Record) -> LabelledText:
        nonlocal columns, names
        if not columns:
            columns = _find_columns(record, [record, *sample], settings)
            _tell_columns(columns, [record, *sample], reading)
        if not record.is_row and record.fields.keys() != names and record.fields.keys() >= {*filter(None, columns)}:
            if (found := _find_columns(record, [record, *sample], settings)) != columns:
                raise record.line.refusal(
                    f"this record has {[*filter(None, found)]}, and an earlier one only {[*filter(None, columns)]}. "
                    "Name the columns with --text-column, --text-pair-column and --label-column."
                )
            names = record.fields.keys()
        text, pair, label = columns
        if not record.text(text).strip():
            reading.warn("blank", f"{record.line.where}: {text!r} is empty.")
        return LabelledText(
            record.line, record.text(text), pair and record.text(pair), label_of(record, label), columns
        )

    return reading.sift(item, records)


def _tell_columns(columns: Columns, sample: Sequence[Record], reading: Reading) -> None:
    tell_columns(reading, dict(zip(("text", "second text", "label"), columns, strict=True)), sample[0].fields)
    if prose := ", ".join(repr(name[:40]) for name in prose_columns(sample) if name not in columns):
        remedy = "--text-column and --text-pair-column choose the two texts that the model reads."
        reading.warn("prose", f"The text in {prose} is not used. {remedy}")


def _given(settings: ClassifySettings) -> list[str]:
    return [name for name in (settings.text_column, settings.text_pair_column, settings.label_column) if name]


def _header(settings: ClassifySettings) -> Header:
    given = _given(settings)
    named = [name for name in given if not name.isdecimal()]

    def is_known(cells: Sequence[str]) -> bool:
        keys = {name_key(cell) for cell in cells if len(cell) < 200}
        if given and not named:
            return len(keys & (_TEXT_KEYS | _LABEL_KEYS)) > 1
        has_text, has_label = settings.text_column or keys & _TEXT_KEYS, settings.label_column or keys & _LABEL_KEYS
        return bool(has_text and has_label) and keys.issuperset(map(name_key, named))

    def is_assumed(cells: Sequence[str]) -> bool:
        return bool(settings.header or named) or not (given or _is_cola(cells))

    if settings.header is False:
        return Header(lambda _: False, lambda _: False)
    return Header(is_known, is_assumed, is_sure=bool(settings.header or named or not given))


def _is_cola(cells: Sequence[object]) -> bool:
    """GLUE's CoLA has no header: source, label, the author's mark, sentence."""
    return bool(re.fullmatch(r"[\w-]+\t[01]\t[*?]*\t[^\t]+", "\t".join(map(str, cells))))


def _find_columns(record: Record, sample: Sequence[Record], settings: ClassifySettings) -> Columns:
    names = list(record.fields)
    has = f"The columns are {', '.join(repr(name[:40]) for name in names[:20])}."

    def named(wanted: str | None) -> str | None:
        if wanted is None:
            return None
        if found := find_name(wanted, names):
            return found
        # Where the names count from 0, as pandas gives them, a number is a name and never a place.
        if wanted.isdecimal() and 1 <= int(wanted) <= len(names) and names[:2] != ["0", "1"]:
            return names[int(wanted) - 1]
        raise record.lacking(f"no column {wanted!r}. {has}{suggestion(wanted, (name[:100] for name in names))}")

    text, pair, label = map(named, (settings.text_column, settings.text_pair_column, settings.label_column))
    if names == ["1", "2", "3", "4"] and _is_cola(list(record.fields.values())):
        text, label = text or "4", label or "2"
    if text is None:
        usual = ([find_name(name, names) for name in together] for together in _TEXTS)
        text, second, *_ = [*next(filter(all, usual), []), None, None]
        seconds = filter(None, (find_name(f"{text}_{ending}", names) for ending in _SECOND))
        pair = pair or second or next((name for name in seconds if any(row.fields.get(name) for row in sample)), None)
    label = label or next(filter(None, (find_name(name, names) for name in _LABELS)), None)
    if text is None or label is None:
        kind = "text" if text is None else "label"
        raise record.lacking(
            f"no column has a usual name for the {kind}. {has} Give --{kind}-column, "
            "with a name or, for a file without a header, a number from 1."
        )
    return Columns(text, pair, label)
