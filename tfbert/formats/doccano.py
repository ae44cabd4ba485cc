"""doccano's JSON Lines, JSON and CSV: `id`, `text` (once `data`), `Comments`, and whatever was imported with a text.

`label` holds classes, as a list or joined by `#`, or spans as [start, end, name]. With relations or intents the spans
are in `entities`, and the intents in `cats`. The browser counts the offsets, in UTF-16 units. An export also has the
texts that nobody has opened, and nothing tells them from those in which there was nothing to mark.
"""

from collections.abc import Iterator

from tfbert.formats.base import UTF_16, Chosen, Format, Source
from tfbert.readers.records import Record, show


def _recognises(source: Source) -> bool:
    if not source.reading.rules.reads_by_format:
        return False
    has_triples = any(show(record.fields.get("label")).startswith("[[") for record in source.sample)
    has_entities = any(isinstance(record.fields.get("relations"), list) for record in source.sample)
    has_intents = source.has("cats", "entities")
    has_usual_fields = source.has("Comments") or source.has("data", "label")
    return source.has("id") and (has_usual_fields or has_triples or has_entities or has_intents)


def _read(source: Source) -> Iterator[Record]:
    unmarked = 0
    keeps_unmarked = source.task == "tag" or source.settings.multi_label
    for record in source.records():
        fields = record.fields
        if "text" not in fields and "data" in fields:
            record = record.changed(text=fields["data"], data=None)
        labels = fields.get("cats", fields.get("label"))
        if source.task == "classify" and (isinstance(labels, list) or labels == ""):
            record = record.changed(label=Chosen(labels))
        unmarked += not (labels or fields.get("entities"))
        yield record
    if unmarked and keeps_unmarked:
        source.reading.warn(
            "unmarked",
            f"{unmarked:,} text(s) in {source.path} are read as having nothing to mark. doccano also exports those "
            "that nobody has opened, unless you export only the approved ones.",
        )


DOCCANO = Format(
    "doccano",
    ("classify", "tag"),
    _recognises,
    _read,
    explains=("cats", "relations"),
    offsets=UTF_16,
    signature=("Comments",),
)
