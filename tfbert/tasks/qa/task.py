"""The question-answering task."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfbert.config import QASettings
from tfbert.config.tasks import QA_DEFAULTS, USUAL_ANSWER_LENGTH
from tfbert.console import log
from tfbert.data.examples import Features
from tfbert.errors import UserError
from tfbert.modeling.architecture import EncoderConfig
from tfbert.readers.records import Record
from tfbert.readers.squad import Question, read_questions
from tfbert.scoring.answers import as_scored, best_threshold, cross_fitted_thresholds, score_answer, score_answers
from tfbert.scoring.intervals import of_ratio
from tfbert.streams import in_groups
from tfbert.tasks.base import Evaluation
from tfbert.tasks.finetuning.pipeline_task import PipelineTask
from tfbert.tasks.finetuning.rows import Counts, Row
from tfbert.tasks.qa.answers import add_answer, with_findable_answer
from tfbert.tasks.qa.model import THRESHOLD, QuestionAnsweringModel
from tfbert.tasks.qa.pipeline import AnswerPipeline
from tfbert.text import Tokenizer, Vocabulary


class QuestionAnswering(PipelineTask[Question]):
    name = "qa"
    settings_type = QASettings
    settings: QASettings
    defaults = QA_DEFAULTS
    head_kind = "span"

    @property
    def score_names(self) -> Sequence[str]:
        return ("f1", "exact")

    @property
    def threshold(self) -> float:
        """A question is left unanswered if its doubt is above this."""
        given = self.settings.no_answer_threshold
        return self.head.get(THRESHOLD, math.inf) if given is None else given

    @property
    def _longest_answer(self) -> int:
        trained = self.head.get("tfbert_settings", {}).get("max_answer_length", USUAL_ANSWER_LENGTH)
        return self.settings.max_answer_length or trained

    def read(self, paths: Sequence[Path], unique_ids: bool = False) -> Iterator[Question]:
        return self.reading.sift(with_findable_answer, read_questions(paths, unique_ids, self.reading))

    def check_held_out(self, paths: Sequence[Path]) -> None:
        list(self.read(paths, unique_ids=True))

    def _read_held_out(self, paths: Sequence[Path]) -> Iterable[Question]:
        return super()._read_held_out(paths) if self._is_extended else self.read(paths, unique_ids=True)

    def parse(self, record: Record) -> Question:
        return Question("", record.text("question"), record.text("context"), (), record.line.error)

    def _as_trained(self, items: Iterator[Question], vocabulary: Vocabulary) -> Iterator[Question]:
        for group in in_groups(items, 512):
            texts = (" " * vocabulary.keeps_spaces + found.answers[0].text if found.answers else "" for found in group)
            answers = Tokenizer(vocabulary).ids(texts)
            yield from (found._replace(answer_tokens=len(ids)) for found, ids in zip(group, answers, strict=True))

    def describe_head(self, items: Iterable[Question], start: Mapping[str, Any]) -> dict[str, Any]:
        lengths = np.array([question.answer_tokens if question.answers else -1 for question in items])
        if (lengths < 0).all():
            raise UserError("No training question has an answer, so there is nothing to learn.")
        settings = self.settings
        needed = int(np.quantile(lengths[lengths >= 0], 0.99, method="higher"))
        longest = settings.max_answer_length or max(needed, USUAL_ANSWER_LENGTH)
        if not settings.max_answer_length and longest > USUAL_ANSWER_LENGTH:
            log.info(f"--max-answer-length is {longest}, which 99% of the training answers fit.")
        kept = {"overlap": settings.overlap, "max_question_length": settings.max_question_length}
        abstaining = {THRESHOLD: settings.no_answer_threshold or 0.0} if (lengths < 0).any() else {}
        return {"tfbert_settings": kept | {"max_answer_length": longest}} | abstaining

    def _labelled(self, row: Features, tokens: list[str]) -> tuple[list[str], str]:
        answer = tokens[row["answer_first"] : row["answer_last"] + 1] if row["answer_first"] else ["no answer here"]
        return tokens, " ".join(answer)

    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> QuestionAnsweringModel:
        config.check_pairs(" A question and its context are one.")
        return QuestionAnsweringModel(config, seed, dtype, self.head)

    def pipeline(self) -> AnswerPipeline:
        return AnswerPipeline(
            dataclasses.replace(self.settings, max_answer_length=self._longest_answer), self.threshold
        )

    def texts_of(self, item: Question) -> Sequence[str]:
        return [item.question, item.context]

    def _likeness(self, item: Question) -> tuple[Sequence[str], None]:
        return [item.context], None

    def encode(
        self, items: Sequence[Question], tokenizer: Tokenizer, max_length: int, counts: Counts
    ) -> list[list[Row]]:
        encoded = super().encode(items, tokenizer, max_length, counts)
        for question, rows in zip(items, encoded, strict=True):
            add_answer(question, rows, self._longest_answer, counts)
        return encoded

    def measure(self, results: Iterable[tuple[Question, Sequence[Any]]], tune: bool) -> Evaluation:
        ids, accepted, best, scored, doubts = [], [], [], [], []
        for question, _, found in self.decoded(results):
            ids.append(question.id)
            accepted.append([as_scored(answer.text, question.context) for answer in question.answers])
            best.append(question.context[found["best_start"][0] : found["best_end"][0]])
            scored.append(as_scored(best[-1], question.context))
            doubts.append(found["doubt"])

        def kept(answers: Sequence[str], thresholds: Iterable[float]) -> list[str]:
            return [one if doubt <= most else "" for one, doubt, most in zip(answers, doubts, thresholds, strict=True)]

        threshold, tuned = self.threshold, {}
        thresholds = [threshold] * len(ids)
        # Held-out data without unanswerable questions would teach the model never to abstain.
        if tune and THRESHOLD in self.head and self.settings.no_answer_threshold is None and not all(accepted):
            tuned[THRESHOLD] = threshold = best_threshold(doubts, scored, accepted)
            thresholds = cross_fitted_thresholds(doubts, scored, accepted)
        scores = score_answers(given := kept(scored, thresholds), accepted)
        if math.isfinite(threshold):
            untuned = score_answers(kept(scored, [0.0] * len(ids)), accepted)
            scores |= {"untuned_exact": untuned["exact"], "untuned_f1": untuned["f1"], "no_answer_threshold": threshold}
        predictions = dict(zip(ids, kept(best, thresholds), strict=True))
        guessing = dict.fromkeys(self.score_names, score_answers([""] * len(ids), accepted)["f1"])
        exact, f1 = map(of_ratio, zip(*map(score_answer, given, accepted), strict=True))
        return Evaluation(scores, tuned, predictions, intervals={"f1": f1, "exact": exact}, guessing=guessing)
