"""The outputs of sentence-transformers' `mine_hard_negatives` that have a list of numbers in `labels` or `scores`.

A labeled-list has a list of texts beside that. A label of 1 marks a positive and 0 a negative, and with scores each
text makes a scored pair. Beside a triplet or an n-tuple, the scores are only those by which its negatives were chosen.
The other outputs are plain tables.
"""

from collections.abc import Iterator

from tfbert.formats.base import Format, Source
from tfbert.readers.cells import unpacked
from tfbert.readers.records import Record, find_name, name_key

_MARKS = ("labels", "scores", "label", "score")


def _column_of(record: Record, names: list[str], kind: type | tuple[type, ...]) -> str | None:
    """The first of these columns that holds a list of that kind of value."""
    for name in filter(None, (find_name(name, record.fields) for name in names)):
        values = unpacked(record.fields[name])
        if isinstance(values, list) and values and all(isinstance(value, kind) for value in values):
            return name
    return None


def _marks_column(record: Record, source: Source) -> str | None:
    given = source.settings.score_column
    return _column_of(record, [given] if given else list(_MARKS), (int, float))


def _recognises(source: Source) -> bool:
    return not source.settings.ignore_scores and any(_marks_column(record, source) for record in source.sample[:20])


def _read(source: Source) -> Iterator[Record]:
    for records in source.reading.sift(lambda record: _rows(record, source), source.records()):
        yield from records


def _rows(record: Record, source: Source) -> list[Record]:
    column = _marks_column(record, source)
    if not column:
        return [record]
    marks = unpacked(record.fields[column])
    plain = record._replace(fields={name: value for name, value in record.fields.items() if name != column})
    others = [name for name in plain.fields if "neg" not in name_key(name)]
    listed = _column_of(plain, [source.settings.positive_column or "", *others], str)
    if not listed:
        if others == list(plain.fields):
            raise record.line.error(f"{column!r} has a list of numbers, and no list of texts is beside it.")
        return [plain]
    texts = unpacked(record.fields[listed])
    if len(marks) != len(texts):
        raise record.line.error(f"{column!r} has {len(marks)} numbers for the {len(texts)} texts of {listed!r}.")
    marked = [(text, mark) for text, mark in zip(texts, marks, strict=True) if text.strip()]
    if "score" in name_key(column) or not set(marks) <= {0, 1}:
        score = source.settings.score_column or "score"
        return [plain.changed(**{listed: text, score: mark}) for text, mark in marked]
    positives = [text for text, mark in marked if mark]
    if not positives:
        raise record.line.error(f"no text of {listed!r} has a 1 in {column!r}.")
    return [plain.changed(**{listed: positives}, hard_negatives=[text for text, mark in marked if not mark])]


MINED = Format("sentence-transformers", ("embed",), _recognises, _read)
