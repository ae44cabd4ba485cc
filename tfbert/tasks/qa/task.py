"""The question-answering task."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tfbert.config import QASettings
from tfbert.config.tasks import QA_DEFAULTS
from tfbert.errors import UserError
from tfbert.modeling.architecture import EncoderConfig
from tfbert.readers.records import Record
from tfbert.readers.squad import Question, read_questions
from tfbert.scoring.answers import best_threshold, score_answers
from tfbert.tasks.base import Evaluation
from tfbert.tasks.finetuning.pipeline_task import PipelineTask
from tfbert.tasks.finetuning.rows import Counts, Row
from tfbert.tasks.qa.answers import add_answer, with_findable_answer
from tfbert.tasks.qa.model import THRESHOLD, QuestionAnsweringModel
from tfbert.tasks.qa.pipeline import AnswerPipeline
from tfbert.text.protocols import AnyTokenizer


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

    def read(self, paths: Sequence[Path], unique_ids: bool = False) -> Iterator[Question]:
        return self.reading.sift(with_findable_answer, read_questions(paths, unique_ids, self.reading))

    def check_held_out(self, paths: Sequence[Path]) -> None:
        list(self.read(paths, unique_ids=True))

    def _read_held_out(self, paths: Sequence[Path]) -> Iterable[Question]:
        return super()._read_held_out(paths) if self._is_extended else self.read(paths, unique_ids=True)

    def parse(self, record: Record) -> Question:
        return Question("", record.text("question"), record.text("context"), (), record.line.error)

    def describe_head(self, items: Iterable[Question], start: Mapping[str, Any]) -> dict[str, Any]:
        answerable = {bool(question.answers) for question in items}
        if answerable == {False}:
            raise UserError("No training question has an answer, so there is nothing to learn.")
        settings = dataclasses.asdict(self.settings)
        kept = {name: settings[name] for name in ("overlap", "max_question_length", "max_answer_length")}
        return {"tfbert_settings": kept} | (
            {THRESHOLD: settings["no_answer_threshold"] or 0.0} if False in answerable else {}
        )

    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> QuestionAnsweringModel:
        config.check_pairs(" A question and its context are one.")
        return QuestionAnsweringModel(config, seed, dtype, self.head)

    def pipeline(self) -> AnswerPipeline:
        return AnswerPipeline(self.settings, self.threshold)

    def texts_of(self, item: Question) -> Sequence[str]:
        return [item.question, item.context]

    def encode(
        self, items: Sequence[Question], tokenizer: AnyTokenizer, max_length: int, counts: Counts
    ) -> list[list[Row]]:
        encoded = super().encode(items, tokenizer, max_length, counts)
        for question, rows in zip(items, encoded, strict=True):
            add_answer(question, rows, counts)
        return encoded

    def measure(self, results: Iterable[tuple[Question, Sequence[Any]]], tune: bool) -> Evaluation:
        ids, accepted, best, doubts = [], [], [], []
        for question, _, found in self.decoded(results):
            ids.append(question.id)
            accepted.append([answer.text for answer in question.answers])
            best.append(question.context[found["best_start"][0] : found["best_end"][0]])
            doubts.append(found["doubt"])

        def answers_at(threshold: float) -> list[str]:
            return [answer if doubt <= threshold else "" for answer, doubt in zip(best, doubts, strict=True)]

        threshold, tuned = self.threshold, {}
        # Held-out data without unanswerable questions would teach the model never to abstain.
        if tune and THRESHOLD in self.head and self.settings.no_answer_threshold is None and not all(accepted):
            tuned[THRESHOLD] = threshold = best_threshold(doubts, best, accepted)
        answers = answers_at(threshold)
        scores = score_answers(answers, accepted)
        if math.isfinite(threshold):
            untuned = score_answers(answers_at(0.0), accepted)
            scores |= {"untuned_exact": untuned["exact"], "untuned_f1": untuned["f1"], "no_answer_threshold": threshold}
        return Evaluation(scores, tuned, dict(zip(ids, answers, strict=True)))
