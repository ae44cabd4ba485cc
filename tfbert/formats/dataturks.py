"""DataTurks' JSON Lines: a text in `content`, with its `annotation`, which is null if nobody has made one.

For classes that holds `labels`. Otherwise it lists spans, each with its `label` in a list and its place in `points`,
where `end` is the span's last character. The browser counts the offsets, in UTF-16 units.
"""

from collections.abc import Iterator
from typing import Any

from tfbert.formats.base import UTF_16, Chosen, Format, Source
from tfbert.readers.cells import as_list
from tfbert.readers.records import Record, show


def _recognises(source: Source) -> bool:
    is_nested = any(isinstance(record.fields.get("annotation"), list | dict) for record in source.sample)
    return is_nested and source.has("content", "annotation")


def _read(source: Source) -> Iterator[Record]:
    def annotated(record: Record) -> Record | None:
        match record.get("annotation"):
            case None:
                source.left_out.add(record.line, "not annotated")
                return None
            case {"labels": labels}:
                return record.changed(annotation=None, label=Chosen(as_list(labels)))
            case entries:
                spans = [span for entry in as_list(entries) for span in _spans(entry, record)]
                return record.changed(annotation=None, spans=spans)

    return filter(None, source.reading.sift(annotated, source.records()))


def _spans(entry: Any, record: Record) -> list[dict[str, Any]]:
    match entry:
        case {"label": labels, "points": [{"end": int(last)} as point]}:
            return [point | {"end": last + 1, "label": label} for label in as_list(labels)]
    raise record.line.error(f"a span needs a label and one entry in points, and {show(entry)} is not such.")


DATATURKS = Format("dataturks", ("classify", "tag"), _recognises, _read, offsets=UTF_16)
