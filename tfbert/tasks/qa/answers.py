"""Finds each answer's tokens in the windows over its context."""

import re
from collections.abc import Sequence

import numpy as np

from tfbert.errors import BadRecord
from tfbert.readers.squad import Question
from tfbert.tasks.rows import Counts, Row

_SPACE = r"[\s\u00ad\u200b-\u200f\ufeff]"  # Also those that have no width.


def add_answer(question: Question, rows: Sequence[Row], longest: int, counts: Counts) -> None:
    """Gives the rows `answer_first` and `answer_last`, which are 0 where the answer is not whole, and `has_span`."""
    shifts = [row.pop("shift") for row in rows]
    places = [np.flatnonzero(row["token_ends"]) for row in rows]  # Of the context's tokens, in each row.
    tokens = [in_row - shift for in_row, shift in zip(places, shifts, strict=True)]  # Their numbers in the context.
    numbers, once = np.unique(np.concatenate(tokens), return_index=True)

    def by_token(name: str) -> np.ndarray:
        return np.concatenate([row[name][in_row] for row, in_row in zip(rows, places, strict=True)])[once]

    first, last = _answer_tokens(question, by_token("token_starts"), by_token("token_ends"), counts)
    if 0 <= first <= last:  # Tokens that are only spaces have no offsets, and were not counted.
        first = int(numbers[first])
        last = int(numbers[last])
    holds_answer = [first <= last and first in own and last in own for own in tokens]
    for row, shift, holds in zip(rows, shifts, holds_answer, strict=True):
        row["answer_first"] = first + shift if holds else 0
        row["answer_last"] = last + shift if holds else 0
        row["has_span"] = any(holds_answer)
    counts[f"answers of more than --max-answer-length {longest}, which cannot be given"] += last - first >= longest
    counts["unanswerable"] += not question.answers
    if question.answers and not any(holds_answer):
        counts["answers that fit no window and are left out of the span loss"] += 1


def with_findable_answer(question: Question) -> Question:
    """Passes a question on, unless its context lacks its first answer."""
    text = question.answers[0].text.strip() if question.answers else ""
    if text not in question.context and not _however_spaced(text).search(question.context):
        raise question.error(f"the answer {text[:80]!r} is not in its context.")
    return question._replace(error=BadRecord)  # Its own holds on to the whole file.


def _answer_tokens(question: Question, starts: np.ndarray, ends: np.ndarray, counts: Counts) -> tuple[int, int]:
    """The first and last token of the first answer, which is checked against the context; (-1, -1) without one."""
    if not question.answers:
        return -1, -1
    text, start = _locate(with_findable_answer(question), counts)
    first = int(np.searchsorted(ends, start, side="right"))
    last = int(np.searchsorted(starts, start + len(text))) - 1
    if first > last or question.context[starts[first] : ends[last]] != text.strip():
        counts["answers that do not fall on token boundaries"] += 1
    return first, last


def _locate(question: Question, counts: Counts) -> tuple[str, int]:
    """The first answer as its context spells it, and where."""
    context = question.context
    text, start = question.answers[0]
    is_placed = start is not None and start >= 0
    stated = start or 0
    if is_placed and context.startswith(text, stated):
        return text, stated
    text = text.strip()
    here = _however_spaced(text).match(context, stated) if is_placed else None
    if here and here[0] != text:
        matches = [here]
    else:
        matches = list(re.finditer(re.escape(text), context)) or list(_however_spaced(text).finditer(context))
    found = min(matches, key=lambda match: abs(match.start() - stated))
    if found[0] == text:
        counts["answers found at another place than their answer_start"] += 1
    else:
        counts["answers mended, whose spaces differed from their context's"] += 1
    return found[0], found.start()


def _however_spaced(text: str) -> re.Pattern[str]:
    return re.compile(f"{_SPACE}*+".join(map(re.escape, re.sub(_SPACE, "", text) or text)))
