"""The question-answering task."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from tfbert.config import QASettings
from tfbert.config.tasks import USUAL_ANSWER_LENGTH
from tfbert.console import log
from tfbert.data.examples import Features, StoredExamples
from tfbert.errors import UserError
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.starting_point import StartingPoint
from tfbert.readers.squad import Question, read_questions
from tfbert.scoring.answers import as_scored, best_threshold, cross_fitted_thresholds, score_answer, score_answers
from tfbert.scoring.intervals import of_ratio
from tfbert.streams import in_groups
from tfbert.tasks.base import Task
from tfbert.tasks.evaluation import Evaluation, Result
from tfbert.tasks.qa.answers import add_answer, with_findable_answer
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
        return self.reading.sift(with_findable_answer, read_questions(paths, False, self.reading))

    def read_held_out(self, paths: Sequence[Path]) -> Iterator[Question]:
        """Here ids must be unique, as the predictions go by them."""
        return self.reading.sift(with_findable_answer, read_questions(paths, True, self.reading))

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
        accepted = []
        best = []
        scored = []
        doubts = []
        for question, answer, _ in results:
            ids.append(question.id)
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
