"""What an embedding model learns from: pairs that belong together, perhaps with negatives, or scored pairs."""

import itertools
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tfbert.config import PairSettings
from tfbert.formats import with_formats
from tfbert.formats.base import Format, Source
from tfbert.formats.beir import BEIR, TREC
from tfbert.formats.documents import DOCUMENTS
from tfbert.formats.parquet import PARQUET
from tfbert.formats.table import TABLE, TEXT
from tfbert.items.checks import Sign, UnreadFields, says_no, with_prose
from tfbert.items.labels import FRACTION
from tfbert.items.scores import Scores
from tfbert.readers.cells import as_list, one_label, unpacked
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
    tell_unused_prose,
    usual_columns,
)
from tfbert.readers.skimming import Block, Wanted
from tfbert.readers.tables import header_with
from tfbert.streams import look_ahead

_ANCHORS = ("anchor", "query", "question")
_POSITIVES = ("positive", "positives", "pos", "document", "passage", "context", "answer", "text")
_USUAL = (*itertools.product(_ANCHORS, _POSITIVES), *PAIRS, ("sent0", "sent1"), ("title", "text"), ("title", "body"))
_USUAL += tuple(itertools.product(_ANCHORS, ["paragraph"]))
_NEGATIVE = re.compile(r"(hard)?neg(atives?)?\d*")  # For a name's key.
_SCORES = ("score", "similarity", "similarity_score", "relatedness_score")
_LABELS = ("label", "gold_label", "is_duplicate", "quality")  # They may hold scores, or classes.
_RELEVANCE = Sign(
    "labels?|scores|rel|relevance|grade|gold|target|(is)?(relevant|selected|similar|match|paraphrase)|ispositive",
    says_no,
    "a sign that the pair does not belong together",
    "Give it as --score-column",
)


class Pair(NamedTuple):
    """An anchor with a text that belongs to it, and either texts that do not or a score of their likeness."""

    line: Line
    anchor: str
    positive: str | None = None  # None for a text alone, which only a teacher can make use of.
    negatives: tuple[str, ...] = ()
    score: float | None = None
    document: str | None = None  # Tells the document of which it was made, if it was.
    source: int = 0  # Its place in --mix.

    @property
    def texts(self) -> list[str]:
        return [self.anchor] if self.positive is None else [self.anchor, self.positive, *self.negatives]


class _Columns(NamedTuple):
    anchor: str
    positive: str | None
    score: str | None
    negatives: Sequence[str] = ()
    takes_only_0_or_1: bool = False


def read_pairs(
    paths: Sequence[Path],
    settings: PairSettings,
    reading: Reading,
    allow_alone: bool = False,
    makes_pairs: bool = False,
) -> Iterator[Pair]:
    """The pairs of these files, which all have scores or all have none.

    With `allow_alone`, a text needs no partner. With `makes_pairs`, documents without queries give their own.
    """
    rows = rows_of_pairs(paths, settings, reading, allow_alone, makes_pairs)
    return alike_in_scores(pair for _, pairs in rows for pair in pairs)


def alike_in_scores(pairs: Iterable[Pair]) -> Iterator[Pair]:
    first: Pair | None = None  # The first that is no text alone.
    for pair in pairs:
        if pair.positive:
            first = first or pair
            if (pair.score is None) != (first.score is None):
                raise pair.line.refusal(f"only one of this pair and that of {first.line.where} has a score.")
        yield pair


def rows_of_pairs(
    paths: Sequence[Path],
    settings: PairSettings,
    reading: Reading,
    allow_alone: bool = False,
    makes_pairs: bool = False,
) -> Iterator[tuple[Record, list[Pair]]]:
    """Each record of these files with its pairs, of which it has one for each of its positives."""
    for source, format in with_formats(_first_source(paths, settings, reading, allow_alone, makes_pairs)):
        if format in (BEIR, TREC, DOCUMENTS):  # They have no columns to choose.
            yield from ((record, [Pair(record.line, **record.fields)]) for record in format.read(source))
        elif format is TEXT:
            yield from ((record, [Pair(record.line, record.text("text"))]) for record in format.read(source))
        else:
            yield from with_prose(_rows(source, format), lambda row: row[1][0].texts, source)


def starts_with_documents(paths: Sequence[Path], settings: PairSettings, reading: Reading) -> bool:
    """Whether the first of these training files has no pairs but those that are made of its documents."""
    _, format = next(with_formats(_first_source(paths, settings, reading, allow_alone=False, makes_pairs=True)))
    return format is DOCUMENTS


def _first_source(
    paths: Sequence[Path], settings: PairSettings, reading: Reading, allow_alone: bool, makes_pairs: bool
) -> Source:
    usual = [*_USUAL, *SINGLES] if allow_alone else _USUAL
    header = header_with(*usual, given=_given(settings), has_header=settings.header)
    first = Source("embed", paths, settings, reading, header, _given(settings), may_lack_labels=allow_alone)
    first.makes_pairs = makes_pairs and reading.rules.makes_pairs
    return first


def _rows(source: Source, format: Format) -> Iterator[tuple[Record, list[Pair]]]:
    settings = source.settings
    reading = source.reading
    sample, records = look_ahead(format.read(source), SAMPLE_RECORDS)
    columns: _Columns | None = None
    names: Collection[str] = ()
    unread = UnreadFields(source, format, ())

    def all_scores() -> Iterable[str]:
        assert columns
        return (str(record.fields.get(columns.score or "")) for record in format.read(source.aside(source.index)))

    scores = Scores(source, all_scores)

    def with_pairs(record: Record) -> tuple[Record, list[Pair]]:
        nonlocal columns, names, unread
        if not columns or record.fields.keys() != names:  # JSON records may differ.
            columns = _find_columns(record, [record, *sample], settings, source.may_lack_labels)
            names = record.fields.keys()
            _tell_columns(columns, [record, *sample], reading)
            signs = [] if settings.ignore_scores or settings.score_column else [_RELEVANCE]
            unread = UnreadFields(source, format, [*columns[:3], *columns.negatives], signs)
        unread.check(record)
        pairs = _pairs_in(record, columns, scores)
        negatives = pairs[0].negatives[: settings.max_negatives]
        if negatives != pairs[0].negatives:
            message = f"Of some pairs in {source.path}, only the first {len(negatives)} negatives are read"
            pairs = [pair._replace(negatives=negatives) for pair in pairs]
            reading.warn("negatives", f"{message} (--max-negatives).")
        if negatives and pairs[0].score is not None:
            remedy = "Give --ignore-scores, or --max-negatives 0."
            raise record.line.refusal(f"a pair has either negatives or a score. {remedy}")
        if source.skimmer and not source.skimmer.wanted and columns.positive:
            most_negatives = 0 if columns.score else settings.max_negatives
            if format in (TABLE, PARQUET) and len(columns.negatives) <= most_negatives:
                texts = [columns.anchor, columns.positive, *columns.negatives]
                others = [columns.score] if columns.score else []
                source.skimmer.wanted = unread.guarding(Wanted(texts, others, scores_in))
        return record, pairs

    def scores_in(block: Block) -> list[float | None]:
        assert columns
        if not columns.score:
            return [math.nan] * len(block[columns.anchor])
        if columns.takes_only_0_or_1:
            return [{"0": 0.0, "1": 1.0}.get(str(cell)) for cell in block[columns.score]]
        return scores.plain(block, columns.score, filter(None, columns[:2]))

    return scores.without_a_total(reading.sift(with_pairs, records))


def _pairs_in(record: Record, columns: _Columns, scores: Scores) -> list[Pair]:
    anchor = record.text(columns.anchor)
    if not anchor.strip():
        raise record.line.error(f"{columns.anchor!r} is empty.")
    if columns.positive is None:
        return [Pair(record.line, anchor)]
    positives = _texts(record, columns.positive)
    if not positives:
        raise record.line.error(f"{columns.positive!r} is empty.")
    negatives = tuple(text for name in columns.negatives for text in _texts(record, name))
    score = _score(record, columns, scores, [anchor, *positives]) if columns.score else None
    return [Pair(record.line, anchor, positive, negatives, score) for positive in positives]


def _negative_columns(record: Record, settings: PairSettings) -> list[str]:
    if settings.negative_column:
        return [str(named_column(record, name.strip())) for name in settings.negative_column.split(",")]
    return [name for name in record.fields if _NEGATIVE.fullmatch(name_key(name))]


def _texts(record: Record, column: str) -> list[str]:
    """The texts of a cell, which holds one, a list of them, or none."""
    cell = record.get(column)
    texts = as_list(unpacked(cell))
    if isinstance(cell, str) and not all(isinstance(text, str) for text in texts):
        texts = [cell]  # A text that only looks like a list stays a text.
    if not all(isinstance(text, str) for text in texts):
        raise record.line.error(f"{column!r} must be a string or a list of strings, not {show(cell)}.")
    return [text for text in texts if text.strip()]


def _score(record: Record, columns: _Columns, scores: Scores, texts: Sequence[str]) -> float:
    assert columns.score
    cell = record.get(columns.score)
    label = one_label(int(cell) if isinstance(cell, bool) else cell, record.line, columns.score)
    if columns.takes_only_0_or_1 and label not in ("0", "1", "0.0", "1.0"):
        raise record.line.refusal(
            f"{columns.score!r} holds {label[:40]!r}, which may be a class. If a higher number means more alike, give "
            f"--score-column {columns.score}. Otherwise keep the pairs that belong together, and give --ignore-scores."
        )
    return scores.read(record.line, label, () if columns.takes_only_0_or_1 else texts)


def _given(settings: PairSettings) -> list[str]:
    """The columns that flags name."""
    negatives = (settings.negative_column or "").split(",")
    names = (settings.anchor_column, settings.positive_column, *negatives, settings.score_column)
    return [name.strip() for name in names if name]


def _find_columns(record: Record, sample: Sequence[Record], settings: PairSettings, allow_alone: bool) -> _Columns:
    if allow_alone and not any(find_name(name, record.fields) or name.isdecimal() for name in _given(settings)):
        settings = PairSettings(ignore_scores=settings.ignore_scores)  # The flags are for other files.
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
            "--anchor-column and --positive-column, with names or, for a file without a header, numbers from 1. "
            "For documents without queries, give --format documents."
        )
    negatives = _negative_columns(record, settings) if positive else []
    if not positive or settings.ignore_scores:
        return _Columns(anchor, positive, None, negatives)
    if score := named_column(record, settings.score_column) or first_name(_SCORES, record):
        return _Columns(anchor, positive, score, negatives)
    label = first_name(_LABELS, record)
    has_fractions = any(FRACTION.fullmatch(str(row.fields.get(label or ""))) for row in sample)
    return _Columns(anchor, positive, label, negatives, takes_only_0_or_1=not has_fractions)


def _tell_columns(columns: _Columns, sample: Sequence[Record], reading: Reading) -> None:
    if columns.score:
        used = {"text": columns.anchor, "second text": columns.positive, "score": columns.score}
    else:
        used = {"anchor" if columns.positive else "text": columns.anchor, "positive": columns.positive}
        for number, name in enumerate(columns.negatives, 1):
            used[f"negative {number}" if number > 1 else "negative"] = name
    tell_columns(reading, used, sample[0].fields)
    remedy = "--anchor-column, --positive-column and --negative-column choose the texts."
    tell_unused_prose(reading, [name for name in prose_columns(sample) if name not in used.values()], remedy)
