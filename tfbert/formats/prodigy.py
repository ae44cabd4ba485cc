"""Prodigy's `db-out`: a task on each line, with the annotator's `answer` to it.

`label` is only the question, and `accept` holds the options that were ticked. `spans` count characters, and may have
answers of their own. Tasks with one `_task_hash` are the same task, of which the last answer counts.
"""

import functools
from collections.abc import Iterator
from typing import Any

from tfbert.formats.base import Chosen, Format, Source
from tfbert.readers.cells import as_list, unpacked
from tfbert.readers.records import Record, name_key, show

_ANSWERS = ("accept", "reject", "ignore")
_REASONS = {None: "not annotated", "reject": "rejected", "ignore": "ignored"}


def _recognises(source: Source) -> bool:
    if "answer" in map(name_key, source.given):  # The answers are the classes.
        return False
    answers = [record.fields["answer"] for record in source.sample if record.fields.get("answer")]
    return source.has("_task_hash") or (bool(answers) and all(answer in _ANSWERS for answer in answers))


def _read(source: Source) -> Iterator[Record]:
    has_classes = source.task == "classify" and not (source.settings.multi_label or source.settings.regression)
    only_label = functools.cache(lambda: _only_label(source) if has_classes else None)
    kept = []
    for record in _last_answers(source):
        answer = record.fields.get("answer") or None
        if answer == "accept" or (answer is None and "_task_hash" not in record.fields):
            kept.append(_accepted(record, source))
        elif answer == "reject" and only_label():  # Among several labels, a rejection does not say which is right.
            kept.append(record.changed(label=f"not {only_label()}"))
        elif answer in (None, "reject", "ignore"):
            source.leave_out(record.line, _REASONS[answer])
        else:
            source.reading.skip(record.line.error(f"'answer' must be accept, reject or ignore, not {show(answer)}."))
    yield from _merged(kept) if source.task == "classify" and source.settings.multi_label else kept


def _last_answers(source: Source) -> list[Record]:
    tasks: dict[Any, Record] = {}
    for record in source.records():
        fields = record.fields
        is_known = "_task_hash" in fields and source.reading.rules.reads_by_format
        key = str([fields.get(name) for name in ("_task_hash", "text", "label")]) if is_known else len(tasks)
        if key in tasks:
            source.leave_out(tasks[key].line, "annotated again")
        if "_task_hash" in fields:
            fields.pop("tokens", None)  # They are most of a task's size.
        tasks[key] = Record(record.line._replace(text=""), fields, record.is_row)
    return list(tasks.values())


def _only_label(source: Source) -> str | None:
    """The one label that every task of every file asks about, or None if there are several."""
    only = None
    for index in range(len(source.paths)):
        for record in source.aside(index).records():
            label = record.fields.get("label")
            if record.fields.get("answer") not in _ANSWERS or not isinstance(label, str) or only not in (None, label):
                return None
            only = label
    return only


def _accepted(record: Record, source: Source) -> Record:
    fields = record.fields
    if source.task == "classify":
        has_options = "accept" in fields and ("options" in fields or "label" not in fields)
        return record.changed(label=Chosen(as_list(unpacked(fields["accept"])))) if has_options else record
    if fields.get("_view_id") in ("ner", "spans"):
        source.reading.doubt(f"{record.line.where}: this task asks about one span, and leaves the others unmarked.")
    spans = fields.get("spans")
    if not isinstance(spans, list):
        return record
    return record.changed(spans=[span for span in spans if not _is_turned_down(span)])


def _is_turned_down(span: Any) -> bool:
    return isinstance(span, dict) and span.get("answer") in ("reject", "ignore")


def _merged(records: list[Record]) -> list[Record]:
    """One record for each text, with all its labels. Prodigy may ask about each in a task of its own."""
    texts: dict[Any, Record] = {}
    for record in records:
        label = record.fields.get("label")
        if "_input_hash" not in record.fields or not isinstance(label, str):
            texts[len(texts)] = record
            continue
        key = str([record.fields["_input_hash"], record.fields.get("text")])
        before = texts[key].fields["label"] if key in texts else ()
        texts[key] = record.changed(label=Chosen([*before, label]))
    return list(texts.values())


PRODIGY = Format("prodigy", ("classify", "tag"), _recognises, _read, explains=("answer", "accept", "versions"))
