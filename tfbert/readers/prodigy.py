"""Prodigy's exports of classified texts, in which a label is only a question that the annotator has answered."""

from collections.abc import Callable, Iterable, Iterator

from tfbert.readers.lines import Line
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record

_ANSWERS = ("accept", "reject", "ignore")


def only_label(records: Iterable[Record]) -> str | None:
    """The label that every record was asked about, if that is one."""
    only = None
    for record in records:
        label = record.fields.get("label")
        if record.fields.get("answer") not in _ANSWERS or not isinstance(label, str) or only not in (None, label):
            return None
        only = label
    return only


def answered(records: Iterable[Record], only: Callable[[], str | None], reading: Reading) -> Iterator[Record]:
    """To reject the `only` label is to give the other class. Among several labels, it does not say which is right."""
    first: Line | None = None
    left_out = 0
    for record in records:
        answer = record.fields.get("answer")
        if answer == "reject" and (label := only()):
            yield record._replace(fields=record.fields | {"label": f"not {label}"})
        elif answer in ("reject", "ignore"):
            first, left_out = first or record.line, left_out + 1
        else:
            yield record
    if first:
        message = f"{left_out:,} text(s) were rejected or ignored, and are left out. The first is at {first.where}."
        reading.tell("rejected", message)
