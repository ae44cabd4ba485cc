"""Texts with a class, several labels or a score."""

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tfbert.config import ClassifySettings
from tfbert.console import log
from tfbert.formats import with_formats
from tfbert.formats.base import SAMPLE, Chosen, Format, ListedLabels, Source
from tfbert.formats.folders import FOLDERS
from tfbert.formats.parquet import PARQUET, class_names
from tfbert.formats.table import TABLE, TEXT
from tfbert.items.checks import UnreadFields, with_prose
from tfbert.items.labelled_columns import (
    Columns,
    find_columns,
    given_columns,
    labelled_header,
    other_labels,
    tell_found,
)
from tfbert.items.labels import (
    MAX_LABELS,
    LabelLists,
    are_lists,
    checked_classes,
    class_name,
    count_labels,
    doubt_score,
    in_order,
    label_of,
    marked_columns,
)
from tfbert.items.scores import TOTAL, Scores
from tfbert.readers.lines import Line, new_tuple
from tfbert.readers.reading import Reading
from tfbert.readers.records import (
    SAMPLE_RECORDS,
    Record,
    named_column,
)
from tfbert.readers.skimming import Block, Wanted
from tfbert.streams import look_ahead

Result = TypeVar("Result")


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
    def answer(self) -> str | frozenset[str]:
        """The label or the labels, as a key."""
        return self.label or frozenset(self.labels or ())

    @property
    def texts(self) -> dict[str, str]:
        return {"text": self.text} | ({} if self.text_pair is None else {"text_pair": self.text_pair})


def read_labelled(
    paths: Iterable[Path],
    settings: ClassifySettings,
    reading: Reading | None = None,
    known_labels: Sequence[str] = (),
    numbers_are_ids: bool = False,
) -> Iterator[LabelledText]:
    """The labelled texts of these files. With a `teacher` in the settings, a text needs no label.

    `known_labels` are a trained model's. With `numbers_are_ids`, a label that is a number stands for one of those.
    """
    first = _source(list(paths), settings, reading or Reading(settings), known_labels)
    names = [name.strip() for name in settings.label_names.split(",")] if settings.label_names else []
    for source, format in with_formats(first):
        if format is TEXT:
            yield from (LabelledText(record.line, record.text("text"), None) for record in format.read(source))
            continue
        if settings.regression:
            items = _scored(source, format)
        elif settings.multi_label:
            items = _items(source, format)
        else:
            items = _classed(_items(source, format), source)
        if names or numbers_are_ids:
            items = _named(items, names or known_labels, source)
        yield from _checked_as_a_whole(with_prose(items, lambda item: list(item.texts.values()), source), source)


def as_labels_show(read: Callable[[ClassifySettings], Result], settings: ClassifySettings) -> Result:
    """What `read` makes of the files with one label for a text, or else with several, if the files have lists."""
    try:
        return read(settings)
    except ListedLabels:
        if settings.regression or settings.multi_label is not None:
            raise
    log.info("The labels are lists, so a text may have any number of them, as with --multi-label.")
    return read(dataclasses.replace(settings, multi_label=True))


def count_classes(items: Iterable[LabelledText], reading: Reading, before: Sequence[str] = ()) -> dict[str, int]:
    """How many texts each class has, in the order of a head that follows one with the labels `before`."""
    return in_order(checked_classes(map(operator.attrgetter("line", "label"), items), reading), before)


def count_label_sets(items: Iterable[LabelledText], before: Sequence[str] = ()) -> tuple[dict[str, int], int]:
    """The same for texts with any number of labels, and the number of texts."""
    texts = 0

    def labels() -> Iterator[tuple[Line, str]]:
        nonlocal texts
        for item in items:
            texts += 1
            yield from ((item.line, label) for label in item.labels or ())

    counts = in_order(count_labels(labels()), before)
    return counts, texts


def in_class_folders(paths: Sequence[Path], settings: ClassifySettings) -> bool:
    """Whether each file is one text, whose folder is its label, and not a table."""
    if settings.format or not paths:
        return bool(paths) and settings.format == FOLDERS.name
    return FOLDERS.recognises(_source(paths, settings, Reading(settings)))


def _source(paths: Sequence[Path], settings: ClassifySettings, reading: Reading, known: Sequence[str] = ()) -> Source:
    return Source(
        "classify",
        paths,
        settings,
        reading,
        labelled_header(settings),
        given_columns(settings),
        known,
        bool(settings.teacher),
    )


def _named(items: Iterable[LabelledText], names: Sequence[str], source: Source) -> Iterator[LabelledText]:
    """The items with names in place of the labels that are numbers."""
    skimmer = source.skimmer
    answers: dict[Any, Any] = {}  # What each has become so far.

    def name(label: str, line: Line) -> str:
        if not label.isdecimal():
            return label
        if len(label) > 9 or int(label) >= len(names):
            raise line.error(f"the label {label[:40]} has no name. Give all from 0 on, as in --label-names bad,good.")
        if not source.settings.label_names:
            shown = ", ".join(f"{number} as {name!r}" for number, name in enumerate(names[:3]))
            source.reading.warn(
                "ids", f"Labels are read as the model's ids: {shown}. --label-names gives another order."
            )
        return names[int(label)]

    def named(item: LabelledText) -> LabelledText:
        labels = item.labels and tuple(name(label, item.line) for label in item.labels)
        renamed = item._replace(label=item.label and name(item.label, item.line), labels=labels)
        if skimmer and skimmer.wanted:
            if not answers:
                skimmer.wanted = skimmer.wanted._replace(answers_in=functools.partial(names_in, skimmer.wanted))
            answers[item.answer] = renamed.answer
        return renamed

    def names_in(wanted: Wanted, block: Block) -> list[Any]:
        return list(map(answers.get, wanted.answers_in(block)))

    return source.reading.sift(named, items)


def _checked_as_a_whole(items: Iterable[LabelledText], source: Source) -> Iterator[LabelledText]:
    """A file's items, unless the first have no text, or most of them have a sentence of their own for a label."""
    sample, items = look_ahead(items, SAMPLE)
    if sample[1:] and not any(item.text.strip() for item in sample) and source.reading.rules.stops_at_doubts:
        source.reading.doubt(f"The first texts of {source.path} are all empty. --text-column names their column.")
    labels = (label for item in sample for label in item.labels or [item.label or ""])
    sentences = [label for label, count in collections.Counter(labels).items() if count == 1 and label.count(" ") > 2]
    if len(sentences) > max(len(sample) / 2, 2):
        source.reading.doubt(
            f"The labels of {source.path} look like sentences, such as {sentences[0][:60]!r}. "
            "Name the columns with --text-column and --label-column."
        )
    return items


def _scored(source: Source, format: Format) -> Iterator[LabelledText]:
    """A file's items with their labels as scores."""

    def all_labels() -> Iterator[str]:
        return (item.label or "" for item in _items(source.aside(source.index), format))

    scores = Scores(source, all_labels)

    def scored(item: LabelledText) -> LabelledText:
        if not item.has_label:
            return item
        return item._replace(label=repr(scores.read(item.line, item.label or "", item.texts.values())))

    return scores.without_a_total(source.reading.sift(scored, _items(source, format, scores)))


def _classed(items: Iterable[LabelledText], source: Source) -> Iterator[LabelledText]:
    """The items of a table of classes. The counts show up a row of totals, or a header that was read as data."""
    first = None  # The first item, if it may be a header.
    footer = None  # An item that looks like a row of totals. It is held back, in case it is the last.
    counts: dict[str | None, int] = {}
    for item in items:
        if footer:
            yield footer  # It was not the last row after all.
            footer = None
        if item.label in counts:
            counts[item.label] += 1
        elif item.label is not None:
            if not source.known_labels:
                doubt_score(item.label, item.line, source.reading)
            if not counts and source.settings.header is None and str(item.columns[2]).isdecimal():
                first = item
            counts[item.label] = 1
            if item.label.isdecimal() and len(counts) > 2 and TOTAL.fullmatch(item.text.strip()):
                footer = item
        if first and counts[first.label] > 1:
            first = None
        if source.skimmer:
            source.skimmer.waits = bool(first or footer)
        if not footer:
            yield item
    if footer:
        problem = f"this last row looks like a total, not the class {footer.label}. Take it out."
        source.reading.skip(footer.line.error(problem))
    if first and sum(counts.values()) > 2 * len(counts):
        raise first.line.refusal(f"no other row has the label {first.label!r}. Give --header or --no-header.")


def _items(source: Source, format: Format, scores: Scores | None = None) -> Iterator[LabelledText]:
    sample, records = look_ahead(format.read(source), SAMPLE_RECORDS)
    return filter(None, source.reading.sift(_Table(source, format, sample, scores).item, records))


class _Table:
    """Makes items of one file's records. The first sound record decides the columns for all."""

    def __init__(self, source: Source, format: Format, sample: Sequence[Record], scores: Scores | None) -> None:
        self._source = source
        self._scores = scores
        self._settings: ClassifySettings = source.settings
        self._format = format
        self._sample = sample
        self._columns = Columns("", None, None)
        self._names: Collection[str] = ()
        self._unread = UnreadFields(source, format, ())
        self._classes: dict[Any, str] = {}  # By the cells that have named them, to spare parsing each again.
        self._label_sets: dict[Any, frozenset[str]] = {}  # The same for several labels, and only for a skimmer.
        self._label_columns: list[str] = []  # Several, if each label has its own.
        self._labels_of: Callable[[Record], tuple[str, ...]] | None = None

    def item(self, record: Record) -> LabelledText | None:
        """The record's item, with a score as it is written. None for a text for which nobody has chosen a class."""
        line, fields, is_row = record
        if not self._names or (not is_row and fields.keys() != self._names):
            self._take_columns(record)
            self._unread.check(record)
        elif self._unread.watched:
            self._unread.check(record)
        text_column, pair_column, label_column = columns = self._columns
        text = fields.get(text_column)
        if type(text) is not str or not text or text.isspace():
            text = record.text(text_column)
            if not text.strip():
                self._source.reading.warn("blank", f"{line.where}: {text_column!r} is empty.")
        pair = pair_column and record.text(pair_column)
        cell = fields.get(label_column or "")
        if type(cell) in (str, int) and cell in self._classes:
            return new_tuple(LabelledText, (line, text, pair, self._classes[cell], columns, None))
        settings = self._settings
        if label_column is None or (settings.teacher and _is_unlabelled(record, label_column, settings)):
            return LabelledText(line, text, pair, None, columns)
        if settings.multi_label:
            self._labels_of = self._labels_of or _labels_reader(label_column, [record, *self._sample])
            labels = self._labels_of(record)
            cells = tuple(map(fields.get, self._label_columns))
            if (
                cells
                and len(self._label_sets) < MAX_LABELS
                and all(isinstance(one, str | int | float) for one in cells)
            ):
                self._label_sets[cells if cells[1:] else cell] = frozenset(labels)
            return LabelledText(line, text, pair, None, columns, labels)
        if cell == Chosen():
            self._source.left_out.add(line, "without a label")
            return None
        label = label_of(record, label_column, self._among_lists, unwraps=settings.multi_label is False)
        if not settings.regression:
            label = class_name(label)
            if type(cell) in (str, int):
                self._classes[cell] = label
        return LabelledText(line, text, pair, label, columns)

    @functools.cached_property
    def _among_lists(self) -> bool:
        return are_lists(record.fields.get(self._columns.label or "") for record in self._sample)

    def _take_columns(self, record: Record) -> None:
        """Finds the columns in the first record, and holds any that has other fields to them."""
        if not record.fields.keys() >= set(self._columns.present):
            return
        sample = [record, *self._sample]
        found = find_columns(record, sample, self._settings)
        if not self._names:
            tell_found(found, sample, self._settings, self._source.reading)
        elif found != self._columns._replace(label=self._columns.label or found.label):  # The first may have had none.
            raise record.line.refusal(
                f"this record has {found.present}, and an earlier one only {self._columns.present}. "
                "Name the columns with --text-column, --text-pair-column and --label-column."
            )
        if found != self._columns:
            used = [found.text, found.text_pair, *(found.label or "").split(",")]
            self._unread = UnreadFields(self._source, self._format, used, other_labels(found, self._settings))
        self._columns = found
        self._names = record.fields.keys()
        self._unread.check(record)
        skimmer = self._source.skimmer
        if skimmer and self._format in (TABLE, PARQUET) and found.label and record.is_row:
            self._label_columns = _label_columns(found.label, record)
            skimmer.wanted = self._unread.guarding(Wanted(found.present[:-1], self._label_columns, self._answers_in))

    def _answers_in(self, block: Block) -> list[Any]:
        """Each row's score if it is plain, or else its class or labels if an earlier row has had its cell."""
        if self._scores:
            return self._scores.plain(block, self._label_columns[0], self._columns.present[:-1])
        columns = [block[name] for name in self._label_columns]
        known = self._classes or self._label_sets
        if not known:  # The cells may be lists, which no dictionary takes.
            return [None] * len(columns[0])
        cells: Iterable[Any] = zip(*columns, strict=True) if columns[1:] else columns[0]
        return list(map(known.get, map(self._class_names.get, cells) if self._class_names else cells))

    @functools.cached_property
    def _class_names(self) -> dict[int, str]:
        names = class_names(self._source) if self._format is PARQUET else {}
        return dict(enumerate(names.get(str(self._columns.label), ())))


def _is_unlabelled(record: Record, label: str, settings: ClassifySettings) -> bool:
    """Whether a record lacks its label. Among lists of labels, an empty cell says that none of them applies."""
    if settings.multi_label:
        return not record.is_row and "," not in label and record.fields.get(label) is None
    cell = record.fields.get(label)
    return cell in (None, Chosen()) or not str(cell).strip()


def _labels_reader(label: str, sample: Sequence[Record]) -> Callable[[Record], tuple[str, ...]]:
    if label in sample[0].fields:
        return LabelLists(label, sample)
    return functools.partial(marked_columns, columns=_label_columns(label, sample[0]))


def _label_columns(label: str, record: Record) -> list[str]:
    if label in record.fields:
        return [label]
    return [str(named_column(record, name.strip())) for name in label.split(",")]
