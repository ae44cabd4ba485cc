"""Questions about contexts, with their answers."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tfbert.config import FormatSettings
from tfbert.errors import BadRecord
from tfbert.formats import with_formats
from tfbert.formats.base import Source
from tfbert.formats.squad import Complaint, Entry
from tfbert.items.checks import UnreadFields, with_prose
from tfbert.readers.cells import unpacked
from tfbert.readers.reading import Reading
from tfbert.readers.records import Record, show
from tfbert.readers.tables import header_with

_HEADER = header_with(("question", "context"))
_ANSWERS = ("answers", "answer", "answer_text")
_SPACE = r"[\s\u00ad\u200b-\u200f\ufeff]"  # Also those that have no width.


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

    def question(found: Entry | Record) -> Question:
        record, error = found if isinstance(found, Entry) else Entry(found, found.line.error)
        unread.check(record)
        fields = {key.lower(): value for key, value in record.fields.items()}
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

    settings = FormatSettings.pick(reading.settings.values())
    for source, format in with_formats(Source("qa", list(paths), settings, reading, _HEADER)):
        unread = UnreadFields(source, format, used=_ANSWERS)
        questions = reading.sift(question, format.read(source))
        yield from with_prose(questions, lambda item: [item.question, item.context], source)


def answerable_questions(paths: Iterable[Path], reading: Reading, unique_ids: bool = False) -> Iterator[Question]:
    """The questions as a run takes them. One whose context lacks its answer is a bad record."""
    return reading.sift(with_findable_answer, read_questions(paths, unique_ids, reading))


def with_findable_answer(question: Question) -> Question:
    """Passes a question on, unless its context lacks its first answer."""
    text = question.answers[0].text.strip() if question.answers else ""
    if text not in question.context and not however_spaced(text).search(question.context):
        raise question.error(f"the answer {text[:80]!r} is not in its context.")
    return question._replace(error=BadRecord)  # Its own holds on to the whole file.


def however_spaced(text: str) -> re.Pattern[str]:
    return re.compile(f"{_SPACE}*+".join(map(re.escape, re.sub(_SPACE, "", text) or text)))


def _answers(fields: dict[str, Any], error: Complaint) -> list[Answer]:
    impossible = fields.get("is_impossible")
    if impossible not in (None, True, False):
        raise error(f"is_impossible must be true or false, not {show(impossible)}.")
    if impossible:
        return []
    try:
        given = next(fields[key] for key in _ANSWERS if key in fields)
        if isinstance(given, str) and "answer_start" in given:  # A cell of CSV may spell out the whole object.
            given = unpacked(given)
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
