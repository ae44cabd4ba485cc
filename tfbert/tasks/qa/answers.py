"""Finds each answer's tokens in the windows over its context."""

import re
from collections.abc import Sequence

import numpy as np

from tfbert.errors import BadRecord
from tfbert.readers.squad import Question
from tfbert.tasks.finetuning.rows import Counts, Row


def add_answer(question: Question, rows: Sequence[Row], counts: Counts) -> None:
    """Gives the rows `answer_first` and `answer_last`, which are 0 where the answer is not whole, and `has_span`."""
    shifts, places = [row.pop("shift") for row in rows], [np.flatnonzero(row["token_ends"]) for row in rows]
    tokens = [in_row - shift for in_row, shift in zip(places, shifts, strict=True)]
    _, once = np.unique(np.concatenate(tokens), return_index=True)
    starts, ends = (
        np.concatenate([row[name][in_row] for row, in_row in zip(rows, places, strict=True)])[once]
        for name in ("token_starts", "token_ends")
    )
    first, last = _answer_tokens(question, starts, ends, counts)
    inside = [first <= last and first in held and last in held for held in tokens]
    for row, shift, holds in zip(rows, shifts, inside, strict=True):
        row |= {"answer_first": holds * (first + shift), "answer_last": holds * (last + shift), "has_span": any(inside)}
    counts["unanswerable"] += not question.answers
    counts["answers that fit no window and are left out of the span loss"] += bool(question.answers) and not any(inside)


def with_findable_answer(question: Question) -> Question:
    if question.answers and (text := question.answers[0].text.strip()) not in question.context:
        raise question.error(f"the answer {text[:80]!r} is not in its context.")
    return question._replace(error=BadRecord)  # Its own holds on to the whole file.


def _answer_tokens(question: Question, starts: np.ndarray, ends: np.ndarray, counts: Counts) -> tuple[int, int]:
    """The first and last token of the first answer, which is checked against the context; (-1, -1) without one."""
    if not question.answers:
        return -1, -1
    text, start = with_findable_answer(question).answers[0]
    if start is None or start < 0 or not question.context.startswith(text, start):
        stated, text = start or 0, text.strip()
        places = [match.start() for match in re.finditer(re.escape(text), question.context)]
        start = min(places, key=lambda place: abs(place - stated))
        counts["answers found at another place than their answer_start"] += 1
    first, last = int(np.searchsorted(ends, start, side="right")), int(np.searchsorted(starts, start + len(text))) - 1
    if first > last or question.context[starts[first] : ends[last]] != text.strip():
        counts["answers that do not fall on token boundaries"] += 1
    return first, last
