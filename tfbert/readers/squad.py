"""Reads questions: SQuAD 1.1 and 2.0 JSON, any level of it alone, MRQA's lines, and tables."""

import collections
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tfbert import limits
from tfbert.config import TableSettings
from tfbert.errors import BadRecord
from tfbert.readers.json_files import is_json, json_values
from tfbert.readers.lines import Line, first_piece, is_binary_table, suffix, whole_text
from tfbert.readers.reading import Reading
from tfbert.readers.records import find_name, show
from tfbert.readers.tables import Header, read_table, text_table

Complaint = Callable[[str], BadRecord]  # Words a problem with a question's file and line.
_HEADER = Header(lambda cells: all(find_name(name, cells) for name in ("question", "context")))
_ANSWERS = ("answers", "answer", "answer_text")
_LOCATED = 100  # So many questions of a nested file get their own line, each for a search through the file.


class Answer(NamedTuple):
    """An answer's text, and the character of the context at which it starts, if the file says so."""

    text: str
    start: int | None


class Question(NamedTuple):
    """A question about a context, with its right answers."""

    id: str
    question: str
    context: str  # Exactly as given: stripping it would shift the answers.
    answers: Sequence[Answer]  # Empty for an unanswerable question.
    error: Complaint


def read_questions(
    paths: Iterable[Path], unique_ids: bool = False, reading: Reading | None = None
) -> Iterator[Question]:
    """The questions of these files. One without an id gets its number.

    With `unique_ids`, the second that has the id 7 gets 7#2.
    """
    reading = reading or Reading()
    seen = collections.Counter[str]()
    numbers = itertools.count()

    def question(found: tuple[dict[str, Any], Complaint]) -> Question:
        fields, error = found
        number = next(numbers)
        name = str(next((fields[key] for key in ("id", "qid") if fields.get(key) is not None), number))
        if missing := [key for key in ("question", "context") if not isinstance(fields.get(key), str)]:
            raise error(f"{missing[0]!r} is missing, or is not a string.")
        answers = _answers(fields, error)
        if unique_ids:
            seen[name] += 1
        if seen[name] > 1:
            reading.warn("ids", f"Several questions have the id {name!r}. Each is scored, and the second is {name}#2.")
            name = f"{name}#{seen[name]}"
        return Question(name, fields["question"], fields["context"], answers, error)

    return reading.sift(question, (found for path in paths for found in _entries(path, reading)))


def _entries(path: Path, reading: Reading) -> Iterator[tuple[dict[str, Any], Complaint]]:
    if is_binary_table(path):
        records = read_table(path, TableSettings(), reading, _HEADER)
    else:
        first, pieces = first_piece(path, reading)
        if first is None:
            return iter(())
        if _is_one_document(path, first):
            return _nested(first, whole_text(pieces, limits.JSON_CHARACTERS))
        records = text_table(path, first, pieces, TableSettings(), reading, _HEADER)
    return ((fields, record.line.error) for record in records for fields in _questions_in(record.fields, record.line))


def _is_one_document(path: Path, first: Line) -> bool:
    """Whether the file is one JSON value, and not a record on each line or row."""
    if re.search(r'"(data|paragraphs)"\s*:\s*\[', first.text):
        return True
    is_record = re.match(r'\s*\{\s*"', first.text) and (first.goes_on or first.text.rstrip().endswith("}"))
    return is_json(path, first) and not is_record and suffix(path) not in (".jsonl", ".ndjson")


def _nested(first: Line, text: str) -> Iterator[tuple[dict[str, Any], Complaint]]:
    """The questions of one JSON document, each with a way to name its own line in a message."""
    complaints = itertools.count()

    def error(line: Line, name: Any, problem: str) -> BadRecord:
        if isinstance(name, str | int) and next(complaints) < _LOCATED:
            spellings = "|".join(re.escape(json.dumps(name, ensure_ascii=escaped)) for escaped in (True, False))
            if found := re.search(rf'"(id|question)"\s*:\s*({spellings})\s*[,}}]', text):
                line = line._replace(number=first.number + text.count("\n", 0, found.start()))
        return line.error(f"question {str(name)[:80]}: {problem}")

    for line, value in json_values(first, text):
        for fields in _questions_in(value, line):
            yield fields, functools.partial(error, line, fields.get("id", fields.get("question")))


def _questions_in(entry: Any, line: Line, context: Any = None) -> list[dict[str, Any]]:
    """The questions of a whole data set, an article, a paragraph or a question, each with its context."""
    if not isinstance(entry, dict):
        raise line.refusal(f"not SQuAD's layout of data, paragraphs, context and qas, at {show(entry)}.")
    level = next((key for key in ("data", "paragraphs", "qas", "questions") if key in entry), None)
    if level and "question" not in entry:
        inner = entry[level] if isinstance(entry[level], list) else [entry[level]]
        return [found for part in inner for found in _questions_in(part, line, entry.get("context"))]
    fields = {key.lower(): value for key, value in entry.items()}
    if context is not None:
        fields["context"] = context
    detected = fields.get("detected_answers")
    if isinstance(detected, list) and isinstance(fields.get("answers"), list):
        fields["answers"] = detected + fields["answers"]  # MRQA's others need not be in the context.
    return [] if fields.keys() == {"header"} else [fields]  # MRQA's files begin so.


def _answers(fields: dict[str, Any], error: Complaint) -> list[Answer]:
    impossible = fields.get("is_impossible")
    if impossible not in (None, True, False):
        raise error(f"is_impossible must be true or false, not {show(impossible)}.")
    if impossible:
        return []
    try:
        given = next(fields[key] for key in _ANSWERS if key in fields)
        if isinstance(given, str):
            given = {"text": given, "answer_start": fields.get("answer_start")}
        if isinstance(given, dict) and isinstance(given["text"], list):
            starts = given.get("answer_start") or [None] * len(given["text"])
            answers = [Answer(*pair) for pair in zip(given["text"], starts, strict=True)]
        else:
            listed = [given] if isinstance(given, dict) else given
            entries: Iterable[Any] = ({"text": entry} if isinstance(entry, str) else entry for entry in listed)
            answers = [Answer(entry["text"], entry.get("answer_start")) for entry in entries]
        answers = [Answer(text, None if start in (None, "") else int(start)) for text, start in answers if text.strip()]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, StopIteration) as cause:
        forms = '[{"text": "...", "answer_start": 0}] or {"text": ["..."], "answer_start": [0]}'
        raise error(f'"answers" must be {forms}.') from cause
    if not answers and impossible is False:
        raise error("is_impossible is false, but there is no answer.")
    return answers
