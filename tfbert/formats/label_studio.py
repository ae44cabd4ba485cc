"""Label Studio's JSON, JSON-MIN and CSV.

In JSON, a task has its texts in `data`, and any number of `annotations` (once `completions`), of which the ground truth
counts, or else the newest. Each `result` is what one control of the form, its `from_name`, was given. `predictions` and
`drafts` are nobody's answer. JSON-MIN and CSV have a row for each annotation, with a field for each control, and no
`annotation_id` where there is none. A span quotes its text, which settles how its version has counted the offsets.
"""

from collections.abc import Iterator
from typing import Any

from more_itertools import map_reduce

from tfbert.errors import UserError
from tfbert.formats.base import Chosen, Format, Source
from tfbert.readers.cells import as_list, unpacked
from tfbert.readers.records import LABELS, TEXT_KEYS, Record, find_name, first_name, name_key, name_keys, show

_ANNOTATIONS = ("annotations", "completions", "predictions")


def _is_task(record: Record) -> bool:
    return isinstance(record.fields.get("data"), dict) and any(name in record.fields for name in _ANNOTATIONS)


def _recognises(source: Source) -> bool:
    is_minimal = any(
        find_name("annotator", record.fields) and find_name("annotation_id" if record.is_row else "id", record.fields)
        for record in source.sample[:1]
    )
    if source.task == "qa":  # A plain table of questions may well name its annotators.
        is_minimal = is_minimal and any(any(map(_holds_spans, record.fields.values())) for record in source.sample)
    return any(map(_is_task, source.sample)) or (is_minimal and source.reading.rules.reads_by_format)


def _read(source: Source) -> Iterator[Record]:
    records = _tasks(source) if any(map(_is_task, source.sample)) else _rows(source)
    return map(_with_answers, records) if source.task == "qa" else records


def _with_answers(record: Record) -> Record:
    """A question's record. Its answers are the spans that were marked in its text."""
    spans = (span for cell in record.fields.values() if _holds_spans(cell) for span in unpacked(cell))
    answers = [
        {"text": span.get("text"), "answer_start": span.get("start")} for span in spans if isinstance(span, dict)
    ]
    return record.changed(context=_cell(record, "context", "text"), answers=answers)


def _tasks(source: Source) -> Iterator[Record]:
    column = source.label_column
    controls: dict[str, None] = {}  # The names that the column could have.

    def annotated(record: Record) -> Record | None:
        if not _is_task(record):
            raise record.line.error("a task of Label Studio's needs `data` and `annotations`.")
        results = _results(record, source)
        if results is None:
            return None
        data = {name: value for name, value in record.fields["data"].items() if not isinstance(value, list | dict)}
        texts = [value for value in data.values() if isinstance(value, str)]
        if len(texts) == 1 and not any(find_name(name, data) for name in source.given):
            data = {"text": texts[0]}
        if source.task != "classify":
            found = [(name, value) for name, value in results if any(key.endswith("labels") for key in value)]
        else:
            found = [(name, label) for name, value in results if "start" not in value for label in _labels(value)]
        controls.update((name, None) for name, _ in found)
        chosen = [value for name, value in found if column in (None, "annotations", name)]
        if source.task != "classify":
            return Record(record.line, data | {column or "spans": chosen})
        if len(controls) > 1 and not column:
            raise record.line.refusal(f"the form has classes in {', '.join(controls)}. Give --label-column with one.")
        return Record(record.line, data | {column or "label": Chosen(chosen)})

    yield from filter(None, source.reading.sift(annotated, source.records()))
    if column not in (None, "annotations", *controls):
        raise UserError(f"No annotation in {source.path} has {column!r}. They have {', '.join(controls) or 'nothing'}.")


def _results(record: Record, source: Source) -> list[tuple[str, dict[str, Any]]] | None:
    """The controls' names and values in the annotation that counts, or None if there is none."""
    listed = as_list(record.fields.get("annotations", record.fields.get("completions")))
    done = [one for one in listed if isinstance(one, dict) and not _is_void(one)]
    if not done:
        source.left_out.add(record.line, "skipped or rejected" if listed else "not annotated")
        return None
    for _ in done[1:]:
        source.left_out.add(record.line, "annotated again")
    if source.reading.rules.reads_by_format:
        done.sort(key=lambda annotation: str(annotation.get("created_at", "")))
    results = ([one for one in done if one.get("ground_truth")] or done)[-1].get("result") or []
    if not isinstance(results, list):
        raise record.line.error(f"'result' must be a list, not {show(results)}.")
    valued = (result for result in results if isinstance(result, dict) and isinstance(result.get("value"), dict))
    return [(str(result.get("from_name")), result["value"]) for result in valued]  # A relation has no value.


def _is_void(annotation: dict[str, Any]) -> bool:
    """Whether the annotator has skipped the task, or a reviewer has rejected the annotation."""
    is_skipped = annotation.get("was_cancelled") or annotation.get("skipped")
    return bool(is_skipped) or annotation.get("last_action") == "rejected"


def _labels(value: Any) -> list[Any]:
    """The classes or the score in a control's value. A taxonomy's class is the whole path to it."""
    match value:
        case {"choices": labels} | {"rating": labels} | {"number": labels}:
            return as_list(labels)
        case {"taxonomy": list(paths)}:
            return [" > ".join(map(str, as_list(path))) for path in paths]
        case list():
            return [label for inner in value for label in _labels(inner)]
        case dict() | None | "":
            return []
    return [value]


def _rows(source: Source) -> Iterator[Record]:
    column = _label_column(source) if source.task == "classify" else None
    for rows in map_reduce(source.records(), _task_of).values():
        *earlier, record = sorted(rows, key=_age)
        for other in earlier:
            source.left_out.add(other.line, "annotated again")
        if _cell(record, "annotation_id", "annotator") in (None, ""):
            source.left_out.add(record.line, "not annotated")
        elif column:
            chosen = Chosen(_labels(unpacked(record.fields.get(column))))
            others = {name: cell for name, cell in record.fields.items() if not _holds_spans(cell)}
            yield record._replace(fields=others | {column: chosen})
        else:
            yield record


def _label_column(source: Source) -> str | None:
    """The field that a flag names, or the first with a usual name that holds classes, and not spans."""
    names = {name for record in source.sample for name, cell in record.fields.items() if _labels(unpacked(cell))}
    wanted = [source.settings.label_column] if source.settings.label_column else LABELS
    found = next(filter(None, (find_name(name, names) for name in wanted)), None)
    texts = TEXT_KEYS | name_keys(source.given)
    others = [name for name in _controls(source.sample) if name in names - {found} and name_key(name) not in texts]
    if found and others and not source.settings.label_column:  # One may have been imported with the texts.
        raise UserError(f"{source.path} has classes in {found!r} and in {others[0]!r}. Give --label-column with one.")
    return found


def _controls(sample: list[Record]) -> Iterator[str]:
    """The fields that may be the form's controls, which an export has between `id` and `annotator`, or sorted."""
    for record in sample:
        names = list(record.fields)
        if names == sorted(names):
            yield from (name for name in names if name_key(name) in LABELS)
        elif "id" in names and "annotator" in names:
            yield from names[names.index("id") + 1 : names.index("annotator")]


def _holds_spans(cell: Any) -> bool:
    match unpacked(cell):
        case [{"start": _}, *_]:
            return True
    return False


def _cell(record: Record, *names: str) -> Any:
    """The cell with the first of these names, which a spreadsheet's user may have respelt."""
    return record.fields.get(first_name(names, record) or "")


def _task_of(record: Record) -> Any:
    """What the rows of one task have in common."""
    task = _cell(record, "id")
    return record.line if task is None else (task, _cell(record, "text"))


def _age(record: Record) -> int:
    number = str(_cell(record, "annotation_id")).removesuffix(".0")
    return int(number) if number.isdecimal() else 0


LABEL_STUDIO = Format("label-studio", ("classify", "tag", "qa"), _recognises, _read)
