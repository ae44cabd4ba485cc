"""SQuAD's JSON, whole or from any of its levels down, and MRQA's JSON Lines.

SQuAD nests `data`, `paragraphs` and `qas`. An answer's `answer_start` counts characters, and the `plausible_answers` of
a question that `is_impossible` are wrong ones. MRQA has a `header` line, and then a context with its `qas` on each. Its
`detected_answers` are in the context, at their `char_spans`, and its other `answers` need not be.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from tfbert.errors import BadRecord
from tfbert.formats.base import Format, Source
from tfbert.readers.json_files import json_values
from tfbert.readers.lines import Line, suffix
from tfbert.readers.records import Record, show

Complaint = Callable[[str], BadRecord]  # Words a problem with a question's file and line.
_LEVELS = ("data", "paragraphs", "qas", "questions")
_LOCATED = 100  # So many questions of a nested file get their own line, each for a search through the file.


class Entry(NamedTuple):
    """A question's record, with its context among its fields."""

    record: Record
    error: Complaint


def _is_one_document(source: Source) -> bool:
    """Whether the file is one JSON value, and not a record on each line or row."""
    if not source.start:
        return False
    first = source.start[0]
    if re.search(r'"(data|paragraphs)"\s*:\s*\[', first.text):
        return True
    is_record = re.match(r'\s*\{\s*"', first.text) and (first.goes_on or first.text.rstrip().endswith("}"))
    return source.is_json and not is_record and suffix(source.path) not in (".jsonl", ".ndjson")


def _is_mrqa(source: Source) -> bool:
    return any(re.match(r'\s*\{\s*"header"|.*"detected_answers"\s*:\s*\[', line.text) for line in source.start[:1])


def _is_squad(source: Source) -> bool:
    is_label_studios = any(re.search(r'"(from_name|lead_time)"\s*:', line.text) for line in source.start)
    return not (_is_mrqa(source) or is_label_studios) and (_is_one_document(source) or any(map(source.has, _LEVELS)))


def _read(source: Source) -> Iterator[Entry]:
    if _is_one_document(source):
        return _nested(source.start[0], source.text())
    records = source.records()
    return (Entry(found, found.line.error) for record in records for found in _questions(record.fields, record.line))


def _nested(first: Line, text: str) -> Iterator[Entry]:
    """The questions of one JSON document, each with a way to name its own line in a message."""
    complaints = itertools.count()

    def error(line: Line, name: Any, problem: str) -> BadRecord:
        if isinstance(name, str | int) and next(complaints) < _LOCATED:
            spellings = "|".join(re.escape(json.dumps(name, ensure_ascii=escaped)) for escaped in (True, False))
            if found := re.search(rf'"(id|question)"\s*:\s*({spellings})\s*[,}}]', text):
                line = first._replace(number=first.number + text.count("\n", 0, found.start()))
        return line.error(f"question {str(name)[:80]}: {problem}")

    for line, value in json_values(first, text):
        for record in _questions(value, line):
            yield Entry(record, functools.partial(error, line, record.fields.get("id", record.fields.get("question"))))


def _questions(entry: Any, line: Line, context: Any = None) -> list[Record]:
    """The questions of a whole data set, an article, a paragraph or a question, each with its context."""
    if not isinstance(entry, dict):
        raise line.refusal(f"not SQuAD's layout of data, paragraphs, context and qas, at {show(entry)}.")
    level = next((key for key in _LEVELS if key in entry), None)
    if level and "question" not in entry:
        inner = entry[level] if isinstance(entry[level], list) else [entry[level]]
        return [found for part in inner for found in _questions(part, line, entry.get("context"))]
    fields = entry if context is None else entry | {"context": context}
    detected = fields.get("detected_answers")
    if isinstance(detected, list) and isinstance(fields.get("answers"), list):
        fields["answers"] = [_placed(answer, str(fields.get("context"))) for answer in detected] + fields["answers"]
    return [] if fields.keys() == {"header"} else [Record(line, fields)]


def _placed(answer: Any, context: str) -> Any:
    """A detected answer with its start. It was found whatever its case, so it takes that of the context."""
    match answer:
        case {"char_spans": [[int(start), int(last)], *_], "text": str(text)} if (
            context[start : last + 1].lower() == text.lower()
        ):
            return answer | {"answer_start": start, "text": context[start : last + 1]}
        case {"char_spans": [[start, _], *_]}:
            return answer | {"answer_start": start}
    return answer


SQUAD = Format("squad", ("qa",), _is_squad, _read)
MRQA = Format("mrqa", ("qa",), _is_mrqa, _read)
