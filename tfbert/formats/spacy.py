"""spaCy's JSON: records as `Doc.to_json` writes them, or pairs of a text and its annotations, as in its demos.

`cats` gives each class a 1 or a 0. Spans are in `entities`, in `ents`, or in the groups of `spans`, and count
characters. Annotation tools for spaCy list the pairs in `annotations`.
"""

import re
from collections.abc import Iterator
from typing import Any

from tfbert.formats.base import Chosen, Format, Source
from tfbert.readers.json_files import json_values
from tfbert.readers.lines import Line
from tfbert.readers.records import Record, show

_PAIR = r'\s*\[\s*"(?:[^"\\]|\\.)*+"\s*,\s*\{'
_PAIR_ON_A_LINE = re.compile(_PAIR)
_LIST_OF_PAIRS = re.compile(rf'\s*(\[|\{{\s*"classes".*?"annotations"\s*:\s*\[)(\s*null\s*,)*{_PAIR}', re.DOTALL)


def _opening(source: Source) -> str:
    return "".join(line.text for line in source.start[:100])


def _recognises(source: Source) -> bool:
    if _PAIR_ON_A_LINE.match(_opening(source)) or _LIST_OF_PAIRS.match(_opening(source)):
        return True
    if not source.is_json:
        return False
    grouped = "cats" if source.task == "classify" else "spans"
    is_grouped = any(isinstance(record.fields.get(grouped), dict) for record in source.sample)
    return is_grouped or (source.task == "tag" and source.has("text", "ents"))


def _read(source: Source) -> Iterator[Record]:
    reading = source.reading
    if _PAIR_ON_A_LINE.match(_opening(source)):
        pairs = ((line, pair) for line in source.lines() for _, pair in json_values(line, f"[{line.text}]"))
        documents = reading.sift(_of_pair, pairs)
    elif _LIST_OF_PAIRS.match(_opening(source)):
        documents = reading.sift(_of_pair, _listed_pairs(source))
    else:
        documents = source.records()
    if source.task == "tag":
        return (_with_spans(record, source.settings.tag_column) for record in documents)
    return reading.sift(lambda record: _with_classes(record, source), documents)


def _listed_pairs(source: Source) -> Iterator[tuple[Line, Any]]:
    for line, value in json_values(source.start[0], source.text()):
        listed = value.get("annotations") if isinstance(value, dict) else None
        for number, pair in enumerate(listed if isinstance(listed, list) else [value], 1):
            place = line.record(number) if listed else line
            if pair is None:
                source.left_out.add(place, "not annotated")
            else:
                yield place, pair


def _of_pair(found: tuple[Line, Any]) -> Record:
    line, pair = found
    match pair:
        case [str(text), dict(annotations)]:
            return Record(line, annotations | {"text": text})
    raise line.error(f'not a pair such as ["...", {{"entities": []}}], but {show(pair)}.')


def _with_spans(record: Record, column: str | None) -> Record:
    """The record with its one group of spans in `spans`. Of several, each becomes a field for --tag-column to name."""
    groups = record.fields.get("spans")
    if not isinstance(groups, dict):
        return record
    if len(groups) == 1 and not column:
        return record.changed(spans=next(iter(groups.values())))
    return record._replace(fields=record.fields | {"spans": None} | groups)


def _with_classes(record: Record, source: Source) -> Record:
    cats = record.get("cats")
    if not isinstance(cats, dict) or not all(value in (0, 1) for value in cats.values()):
        raise record.line.error(f"'cats' must give each class a 0 or a 1, not {show(cats)}.")
    labels: Any = Chosen(name for name, value in cats.items() if value)
    if cats and not labels and not source.settings.multi_label:
        labels = f"not {next(iter(cats))}" if len(cats) == 1 else []  # A list asks for --multi-label.
    return Record(record.line, record.fields | {"cats": labels, "label": labels}, is_row=True)


SPACY = Format("spacy", ("classify", "tag"), _recognises, _read, explains=("cats",))
