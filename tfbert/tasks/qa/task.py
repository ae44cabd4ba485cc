"""The question-answering task, which finds each answer's tokens in the windows over its context."""

import dataclasses
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tfbert.config import QASettings
from tfbert.config.tasks import USUAL_ANSWER_LENGTH
from tfbert.console import log
from tfbert.data.examples import Features, StoredExamples
from tfbert.errors import UserError
from tfbert.items.questions import Question, answerable_questions, however_spaced, with_findable_answer
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.starting_point import StartingPoint
from tfbert.scoring.answers import as_scored, best_threshold, cross_fitted_thresholds, score_answer, score_answers
from tfbert.scoring.comparison import Outcomes
from tfbert.scoring.intervals import of_ratio
from tfbert.streams import in_groups
from tfbert.tasks.base import Task
from tfbert.tasks.evaluation import Evaluation, Result
from tfbert.tasks.qa.model import QuestionAnsweringModel, SpanHead
from tfbert.tasks.qa.pipeline import AnswerPipeline
from tfbert.tasks.rows import Counts, Row
from tfbert.tasks.stores import ITEMS_AT_ONCE
from tfbert.text import Tokenizer


class QuestionAnswering(Task):
    name = "qa"
    settings_type = QASettings
    defaults = QASettings.run_defaults
    head_type = SpanHead
    head_kind = "span"
    settings: QASettings
    head: SpanHead

    @property
    def threshold(self) -> float:
        """A question is left unanswered if its doubt is above this."""
        for threshold in (self.settings.no_answer_threshold, self.head.no_answer_threshold):
            if threshold is not None:
                return threshold
        return math.inf

    @property
    def longest_answer(self) -> int:
        trained = (self.head.settings or {}).get("max_answer_length", USUAL_ANSWER_LENGTH)
        return self.settings.max_answer_length or trained

    def read(self, paths: Sequence[Path]) -> Iterator[Question]:
        return answerable_questions(paths, self.reading)

    def read_held_out(self, paths: Sequence[Path]) -> Iterator[Question]:
        """Here ids must be unique, as the predictions go by them."""
        return answerable_questions(paths, self.reading, unique_ids=True)

    def texts_of(self, item: Question) -> Sequence[str]:
        return [item.question, item.context]

    def add_labels(self, item: Question, rows: Sequence[Row], counts: Counts) -> None:
        add_answer(item, rows, self.longest_answer, counts)

    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> QuestionAnsweringModel:
        config.check_pairs(" A question and its context are one.")
        return QuestionAnsweringModel(config, seed, dtype, self.head)

    def pipeline(self) -> AnswerPipeline:
        return AnswerPipeline(dataclasses.replace(self.settings, max_answer_length=self.longest_answer), self.threshold)

    def measure(self, results: Iterable[Result], tune: bool) -> Evaluation:
        ids = []
        shown = []
        accepted = []
        best = []
        scored = []
        doubts = []
        for question, answer, _ in results:
            ids.append(question.id)
            label = next((gold.text for gold in question.answers), "")
            shown.append({"id": question.id, "question": question.question, "label": label})
            accepted.append([as_scored(gold.text, question.context) for gold in question.answers])
            best.append(question.context[answer["best_start"][0] : answer["best_end"][0]])
            scored.append(as_scored(best[-1], question.context))
            doubts.append(answer["doubt"])

        def unless_doubted(answers: Sequence[str], thresholds: Iterable[float]) -> list[str]:
            return [one if doubt <= most else "" for one, doubt, most in zip(answers, doubts, thresholds, strict=True)]

        threshold = self.threshold
        thresholds = [threshold] * len(ids)
        tuned = {}
        is_open = self.head.no_answer_threshold is not None and self.settings.no_answer_threshold is None
        # Held-out data without unanswerable questions would teach the model never to abstain.
        if tune and is_open and not all(accepted):
            threshold = best_threshold(doubts, scored, accepted)
            thresholds = cross_fitted_thresholds(doubts, scored, accepted)
            tuned["no_answer_threshold"] = threshold
        given = unless_doubted(scored, thresholds)
        scores = score_answers(given, accepted)
        if math.isfinite(threshold):
            untuned = score_answers(unless_doubted(scored, [0.0] * len(ids)), accepted)
            scores |= {"untuned_exact": untuned["exact"], "untuned_f1": untuned["f1"], "no_answer_threshold": threshold}
        exact, f1 = zip(*map(score_answer, given, accepted), strict=True)
        never_answering = score_answers([""] * len(ids), accepted)["f1"]
        return Evaluation(
            scores,
            tuned,
            predictions=dict(zip(ids, unless_doubted(best, thresholds), strict=True)),
            intervals={"f1": of_ratio(f1), "exact": of_ratio(exact)},
            guessing={"f1": never_answering, "exact": never_answering},
            outcomes=Outcomes(shown, unless_doubted(best, thresholds), np.array(f1), np.ones(len(f1))),
        )

    def describe_head(self, items: Iterator[Question], start: StartingPoint) -> SpanHead:
        tokenizer = Tokenizer(start.vocabulary)
        space = " " if start.vocabulary.keeps_spaces else ""
        lengths: list[int] = []
        may_abstain = False
        for group in in_groups(items, ITEMS_AT_ONCE):
            answers = [space + question.answers[0].text for question in group if question.answers]
            lengths += map(len, tokenizer.ids(answers))
            may_abstain |= len(answers) < len(group)
        if not lengths:
            raise UserError("No training question has an answer, so there is nothing to learn.")
        settings = self.settings
        longest = settings.max_answer_length
        if not longest:
            longest = max(int(np.quantile(lengths, 0.99, method="higher")), USUAL_ANSWER_LENGTH)
            if longest > USUAL_ANSWER_LENGTH:
                log.info(f"--max-answer-length is {longest}, which 99% of the training answers fit.")
        kept = {"overlap": settings.overlap, "max_question_length": settings.max_question_length}
        threshold = (settings.no_answer_threshold or 0.0) if may_abstain else None
        return SpanHead(settings=kept | {"max_answer_length": longest}, no_answer_threshold=threshold)

    def score_names(self, held_out: StoredExamples) -> Sequence[str]:
        return ("f1", "exact")

    def hold_out_key(self, item: Question) -> tuple[Sequence[str], Hashable]:
        return [item.context], None

    def show_labels(self, row: Features, tokens: list[str]) -> tuple[list[str], str]:
        if not row["answer_first"]:
            return tokens, "no answer here"
        return tokens, " ".join(tokens[row["answer_first"] : row["answer_last"] + 1])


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
    here = however_spaced(text).match(context, stated) if is_placed else None
    if here and here[0] != text:
        matches = [here]
    else:
        matches = list(re.finditer(re.escape(text), context)) or list(however_spaced(text).finditer(context))
    found = min(matches, key=lambda match: abs(match.start() - stated))
    if found[0] == text:
        counts["answers found at another place than their answer_start"] += 1
    else:
        counts["answers mended, whose spaces differed from their context's"] += 1
    return found[0], found.start()
