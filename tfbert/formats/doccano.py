"""doccano's JSON Lines, JSON and CSV: `id`, `text` (once `data`), `Comments`, and whatever was imported with a text.

`label` holds classes, as a list or joined by `#`, or spans as [start, end, name]. With relations or intents the spans
are in `entities`, and the intents in `cats`. Offsets count UTF-16 units, unless a script has imported them or the
project counts graphemes. An export has a file for each user, each with all the texts, and nothing tells those that the
user never opened from those with nothing to mark. The oldest list every user's `annotations`, with numbers for labels.
"""

from collections.abc import Iterator

from more_itertools import map_reduce

from tfbert.formats.base import UTF_16, Chosen, Format, Source
from tfbert.readers.cells import as_list
from tfbert.readers.records import Record, show

_MARKS = ("label", "labels", "cats", "entities", "annotations")
_OF_A_USER = (*_MARKS, "relations", "Comments")


def _recognises(source: Source) -> bool:
    if not (source.reading.rules.reads_by_format and (source.has("id", "text") or source.has("id", "data"))):
        return False
    labels = [show(record.fields.get("label")) for record in source.sample]
    has_triples = any(label.startswith("[[") for label in labels) or set(labels) == {"[]"}
    has_entities = any(isinstance(record.fields.get("relations"), list) for record in source.sample)
    is_oldest = source.is_json and source.has("annotation_approver")
    usual = (("Comments", "label"), ("Comments", "entities"), ("data", "label"), ("cats", "entities"))
    return has_triples or has_entities or is_oldest or any(source.has(*names) for names in usual)


def _read(source: Source) -> Iterator[Record]:
    may_have_none = source.task == "tag" or source.settings.multi_label
    keeps_unmarked = source.settings.keep_unmarked if may_have_none else False
    versions = (version for record in source.records() for version in _versions(record, source))
    for of_one_text in map_reduce(versions, _as_imported).values():
        opened = []
        for version in of_one_text:
            if keeps_unmarked or _is_marked(version, source):
                opened.append(version)
            else:
                source.left_out.add(version.line, "not annotated")
        if not opened and keeps_unmarked is None:
            raise of_one_text[0].line.refusal(
                "this text has no mark, and doccano does not say whether anybody has opened it. Give --keep-unmarked "
                "if all texts were looked at, as in an export of the approved ones, or else --no-keep-unmarked."
            )
        if opened and (agreed := source.agreed(opened, lambda version: _answer(version, source))):
            yield agreed


def _versions(record: Record, source: Source) -> Iterator[Record]:
    """The record as a plain table's, once for each user whose annotations it has."""
    fields = record.fields
    if "text" not in fields and "data" in fields:
        fields |= {"text": fields["data"], "data": None}
    is_oldest = "annotations" in fields and "annotation_approver" in fields
    entries = (entry for entry in as_list(fields.get("annotations")) if is_oldest and isinstance(entry, dict))
    by_user = map_reduce(entries, lambda entry: str(entry.get("user")))
    for own in by_user.values() or [[]]:
        version = fields | {"annotations": own} if own else fields
        labels = [entry.get("label") for entry in own] if is_oldest else fields.get("cats", fields.get("label"))
        if source.task == "classify" and (isinstance(labels, list) or labels == ""):
            version["label"] = Chosen(labels)
        yield Record(record.line._replace(text=""), version, record.is_row)


def _as_imported(record: Record) -> str:
    """What all users' versions of a text have in common."""
    return str([value for name, value in record.fields.items() if name not in _OF_A_USER])


def _is_marked(record: Record, source: Source) -> bool:
    """Whether the record shows that somebody has opened it. A flag may name marks that were imported."""
    cells = map(record.fields.get, (*_MARKS, "annotation_approver"))
    return source.label_column not in (None, *_MARKS) or any(cell not in (None, "", [], ()) for cell in cells)


def _answer(record: Record, source: Source) -> str:
    """A user's classes or spans, without their order and their ids."""
    names = ["label"] if source.task == "classify" else ["label", "labels", "entities", "annotations"]
    marks = [mark for name in names for mark in as_list(record.fields.get(name))]
    keys = ("start_offset", "end_offset", "label")
    return str(sorted(str([mark.get(key) for key in keys] if isinstance(mark, dict) else mark) for mark in marks))


DOCCANO = Format(
    "doccano", ("classify", "tag"), _recognises, _read, explains=("cats", "relations"), offsets=UTF_16, joins_files=True
)
