"""Prodigy's `db-out`: a task on each line, with the annotator's `answer` to it.

`label` is only the question, and `accept` holds the options that were ticked. `spans` count characters, and may have
answers of their own. Tasks with one `_task_hash` are the same task, and those with one `_input_hash` are about the same
text. Among annotators, Prodigy's `review` proposes the commonest answer, and saves its verdict with their `versions`.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from more_itertools import map_reduce, unique_everseen

from tfbert.formats.base import Chosen, Format, ListedLabels, Source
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
    has_several = source.task == "classify" and source.settings.multi_label
    by_format = source.reading.rules.reads_by_format
    only_label = functools.cache(lambda: _only_label(source) if has_classes else None)
    tasks = _answered_tasks(source)
    negatives = _rejected_for_all(tasks) if has_several and by_format else ()
    kept = []
    for record in tasks:
        answer = record.fields.get("answer") or None
        if answer == "accept" or (answer is None and "_task_hash" not in record.fields):
            kept.append(_accepted(record, source))
        elif answer == "reject" and only_label():  # Among several labels, a rejection does not say which is right.
            kept.append(record.changed(label=f"not {only_label()}"))
        elif answer == "reject" and _input_of(record) in negatives:
            kept.append(record.changed(label=Chosen()))
        elif answer in (None, "reject", "ignore"):
            source.left_out.add(record.line, _REASONS[answer])
        else:
            source.reading.skip(record.line.error(f"'answer' must be accept, reject or ignore, not {show(answer)}."))
    if by_format and has_classes and source.settings.multi_label is None:
        _require_one_class(kept)
    if has_several:
        yield from map(_with_all_labels, _by_text(kept))
    elif source.task == "tag" and by_format:
        yield from map(_with_all_spans, _by_text(kept))
    else:
        yield from kept


def _input_of(record: Record) -> str | int:
    """What the tasks about one text have in common."""
    fields = record.fields
    return str([fields["_input_hash"], fields.get("text")]) if "_input_hash" in fields else id(fields)


def _answered_tasks(source: Source) -> list[Record]:
    """Each task once, with the answer that counts."""
    records = [_slimmed(record) for record in source.records()]
    if not source.reading.rules.reads_by_format:
        return records
    reviewed = {_question_of(record) for record in records if "versions" in record.fields}

    def task_of(record: Record) -> str:
        if _question_of(record) in reviewed:  # A review gives its task another hash.
            return _question_of(record)
        fields = record.fields
        return str([fields.get("_task_hash", id(fields)), fields.get("text"), fields.get("label")])

    votes = (_votes(answers, source) for answers in map_reduce(records, task_of).values())
    return list(filter(None, (source.agreed(own, _answer) for own in votes)))


def _slimmed(record: Record) -> Record:
    if "_task_hash" in record.fields:
        record.fields.pop("tokens", None)  # They are most of a task's size.
    return record._replace(line=record.line._replace(text=""))


def _question_of(record: Record) -> str:
    return str([_input_of(record), record.fields.get("label")])


def _votes(answers: list[Record], source: Source) -> list[Record]:
    """Of the answers to one task, the last review, or else each annotator's last. To ignore a task is no vote."""
    last = {(one.line.source, str(one.fields.get("_session_id"))): one for one in answers}
    votes = [one for one in last.values() if one.fields.get("answer") in ("accept", "reject")]
    votes = [one for one in votes if "versions" in one.fields][-1:] or votes or answers[-1:]
    for one in answers:
        if not any(one is vote for vote in votes):
            source.left_out.add(one.line, "ignored" if one.fields.get("answer") == "ignore" else "annotated again")
    return votes


def _answer(record: Record) -> str:
    """All that an annotator has decided in a task."""
    fields = record.fields
    spans = (span for span in as_list(fields.get("spans")) if isinstance(span, dict) and not _is_turned_down(span))
    places = [[span.get(key) for key in ("start", "end", "label")] for span in spans]
    return str([fields.get("answer"), *sorted(map(str, places + as_list(fields.get("accept"))))])


def _rejected_for_all(tasks: list[Record]) -> set[str | int]:
    """The texts for which every label of the file has been rejected."""
    questions = [task for task in tasks if isinstance(task.fields.get("label"), str)]
    labels = {task.fields["label"] for task in questions}
    rejections = (task for task in questions if task.fields.get("answer") == "reject")
    rejected = map_reduce(rejections, _input_of, lambda task: task.fields["label"], set)
    return {text for text, own in rejected.items() if own == labels}


def _require_one_class(records: list[Record]) -> None:
    """Raises ListedLabels if the form allowed several labels, or if two were accepted for one text."""
    first: dict[str | int, Any] = {}
    for record in records:
        label = record.fields.get("label")
        config = record.fields.get("config")
        has_two = isinstance(label, str) and first.setdefault(_input_of(record), label) != label
        if has_two or (isinstance(config, dict) and config.get("choice_style") == "multiple"):
            raise ListedLabels(f"{record.line.where}: this text may have several labels, and the model gives one.")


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
        return record.changed(label=_ticked(record, source)) if has_options else record
    if fields.get("_view_id") in ("ner", "spans"):
        source.reading.doubt(f"{record.line.where}: this task asks about one span, and leaves the others unmarked.")
    spans = fields.get("spans")
    if not isinstance(spans, list):
        return record
    return record.changed(spans=[span for span in spans if not _is_turned_down(span)])


def _ticked(record: Record, source: Source) -> Chosen:
    """The ids of the options that were ticked. An option whose id is a number goes by its text."""
    options = as_list(record.fields.get("options")) if source.reading.rules.reads_by_format else []
    numbered = (one for one in options if isinstance(one, dict) and isinstance(one.get("id"), int))
    names = {option["id"]: option.get("text", option["id"]) for option in numbered}
    ticked = as_list(unpacked(record.fields["accept"]))
    return Chosen(names.get(one, one) if isinstance(one, int) else one for one in ticked)


def _is_turned_down(span: Any) -> bool:
    return isinstance(span, dict) and span.get("answer") in ("reject", "ignore")


def _by_text(records: list[Record]) -> Iterable[list[Record]]:
    """The tasks about each text. Prodigy may ask about each label or span in a task of its own."""
    return map_reduce(records, _input_of).values()


def _with_all_labels(tasks: list[Record]) -> Record:
    first = tasks[0]
    is_question = "_input_hash" in first.fields and isinstance(first.fields.get("label"), str)
    return first.changed(label=Chosen(_gathered(tasks, "label"))) if tasks[1:] or is_question else first


def _with_all_spans(tasks: list[Record]) -> Record:
    return tasks[0].changed(spans=_gathered(tasks, "spans")) if tasks[1:] else tasks[0]


def _gathered(tasks: list[Record], field: str) -> list[Any]:
    """The values that the tasks have in a field, each once."""
    cells = (task.fields.get(field) or () for task in tasks)
    values = (one for cell in cells for one in (cell if isinstance(cell, list | tuple) else [cell]))
    return list(unique_everseen(values, repr))


PRODIGY = Format(
    "prodigy", ("classify", "tag"), _recognises, _read, explains=("answer", "accept", "versions"), joins_files=True
)
