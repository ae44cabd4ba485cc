"""DPR's JSON, and Tevatron's after it: a question with lists of passages, each an object with a `title` and a `text`.

DPR's `hard_negative_ctxs` are the negatives. Its `negative_ctxs` were drawn at random, as a batch's other pairs are,
and `answers` are short strings from the passages. DPR leaves out a question that has no positive.
"""

from collections.abc import Iterator
from typing import Any

from tfbert.formats.base import Format, Source
from tfbert.readers.records import Record, titled_text

_ROLES = {
    "positive_ctxs": "positive",
    "hard_negative_ctxs": "negative",
    "positive_passages": "positive",
    "negative_passages": "negative",
}


def _recognises(source: Source) -> bool:
    return source.has("positive_ctxs") or source.has("positive_passages")


def _read(source: Source) -> Iterator[Record]:
    def with_texts(record: Record) -> Record | None:
        if not any(record.fields.get(name) for name, role in _ROLES.items() if role == "positive"):
            source.left_out.add(record.line, "without a positive")
            return None
        fields = {}
        for name, value in record.fields.items():
            if isinstance(value, list) and name.endswith(("_ctxs", "_passages")):
                value = [_text(passage, record) for passage in value]
            fields[name if name in source.given else _ROLES.get(name, name)] = value
        return record._replace(fields=fields)

    return filter(None, source.reading.sift(with_texts, source.records()))


def _text(passage: Any, record: Record) -> Any:
    return titled_text(Record(record.line, passage)) if isinstance(passage, dict) else passage


DPR = Format("dpr", ("embed",), _recognises, _read)
