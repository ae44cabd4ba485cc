"""A classifier that learns from a teacher's probabilities, also where a text has no label."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from tfbert.config import ClassifySettings, ExportSettings
from tfbert.data.examples import Features
from tfbert.data.hold_out import UNSCORED
from tfbert.data.shared_work import SharedWork
from tfbert.errors import UserError
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.starting_point import StartingPoint
from tfbert.readers.labelled import LabelledText, in_class_folders
from tfbert.serving.predictor import outputs_of_texts
from tfbert.tasks.classify.labels import LABEL_SCALE, LABEL_SHARES, MULTI_LABEL, THRESHOLDS
from tfbert.tasks.classify.model import ClassifyModel, StudentModel
from tfbert.tasks.classify.task import Classify
from tfbert.tasks.finetuning.labels import DISTILLED, LABEL_COUNTS, POSITIVE_LABEL
from tfbert.tasks.finetuning.rows import Counts, PerRow, Row
from tfbert.tasks.teaching import Teacher
from tfbert.text import Tokenizer

_OF_A_HEAD = (
    "problem_type",
    "id2label",
    "tfbert_text_pair",
    LABEL_SCALE,
    LABEL_SHARES,
    THRESHOLDS,
    LABEL_COUNTS,
    POSITIVE_LABEL,
)


class Student(Classify):
    """Its head is the teacher's: the same labels, in the same order."""

    prepares_together = True

    def __init__(self, settings: ClassifySettings) -> None:
        super().__init__(settings)
        self.teacher = Teacher(settings)
        if not Classify.has_head(folder := self.teacher.folder):
            raise UserError(f"The teacher, {folder.name}, is no classifier. `tfbert finetune classify` trains one.")
        self._teaching = Classify().adopt(folder)
        is_multi_label = self._teaching.head.get("problem_type") == MULTI_LABEL
        if settings.regression > self._teaching.regression or settings.multi_label not in (None, is_multi_label):
            raise UserError(f"{folder.name} has another kind of label. Leave out --regression and --multi-label.")

    def own_identity(self, cache: str | None) -> dict[str, Any]:
        return self.teacher.identity(cache)

    def surveyed(self, paths: Sequence[Path], start: StartingPoint, max_length: int, cache: str | None) -> Self:
        taught, family = self._teaching.head, start.family
        head = self._blank_head(family, max_length) | {key: taught[key] for key in _OF_A_HEAD if key in taught}
        head[DISTILLED] = True
        head["label2id"] = {name: int(index) for index, name in head["id2label"].items()}
        head.setdefault("problem_type", "regression" if self._teaching.regression else "single_label_classification")
        task = self.with_head(head)
        if "tfbert_text_pair" not in head:  # A teacher from elsewhere does not say.
            first = next(task.read(paths), None)
            task.head["tfbert_text_pair"] = bool(first and first.text_pair is not None)
        task.fresh_weights = task._fresh_weights(family, start.folder)
        return task._with_positive_label()

    def read(self, paths: Sequence[Path]) -> Iterator[LabelledText]:
        """Files are texts in class folders only where those have the names of the teacher's labels."""
        in_folders = [path for path in paths if path.absolute().parent.name in self.head["label2id"]]
        in_folders = in_folders if in_class_folders(in_folders, self.settings) else []
        taken, has_labels = set(in_folders), False
        for together in (in_folders, *([path] for path in paths if path not in taken)):
            for item in self._read(together, needs_labels=False):
                has_labels |= item.has_label
                yield item
        if self.settings.label_column and not has_labels:
            raise UserError(f"No training file has labels in the column {self.settings.label_column!r}.")

    def _read_labelled(self, paths: Sequence[Path]) -> Iterable[LabelledText]:
        return self._read(paths, needs_labels=True)

    def _likeness(self, item: LabelledText) -> tuple[Sequence[str], Hashable]:
        if not item.has_label:
            return self.texts_of(item), UNSCORED
        return self.texts_of(item), None if self.regression else item.label

    def _can_be_scored(self, item: LabelledText) -> bool:
        return item.has_label

    def _more_recipe(self, cache: Path, to_train_on: bool) -> list[Any]:
        return [self.teacher.digest(str(cache))] if to_train_on else []

    def _encode_to_train_on(
        self,
        groups: Iterable[list[LabelledText]],
        tokenizer: Tokenizer,
        max_length: int,
        counts: Counts,
        work: SharedWork,
    ) -> Iterator[list[Row]]:
        def texts(group: list[LabelledText]) -> list[Sequence[str]]:
            return [*map(self.texts_of, group)]

        def load() -> Callable[[list[LabelledText]], np.ndarray]:
            settings = ExportSettings(pair=self.head["tfbert_text_pair"])
            logits_of = outputs_of_texts(self._teaching.served(self.teacher.folder, None, settings))
            return lambda group: logits_of(texts(group))

        for group, logits in self.teacher.answering(groups, load, texts, work):
            counts["without a label"] += sum(not item.has_label for item in group)
            rows = itertools.chain.from_iterable(self.encode(group, tokenizer, max_length, counts))
            blank = self.kind.blank()
            for item, row, own in zip(group, rows, logits, strict=True):
                yield [blank | row | {"has_label": int(item.has_label), "teacher_logits": PerRow(own)}]

    def _labelled(self, row: Features, tokens: list[str]) -> tuple[list[str], str]:
        return super()._labelled(row, tokens) if row["has_label"] else (tokens, "what the teacher says")

    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> ClassifyModel:
        if self.head.get("tfbert_text_pair"):
            config.check_pairs()
        return StudentModel(config, seed, dtype, self.head, self.settings.teacher_weight, self.settings.temperature)
