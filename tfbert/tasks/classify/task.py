"""The classification task."""

import collections
import contextlib
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

import numpy as np

from tfbert.config import ClassifySettings, ExportSettings, TrainSettings
from tfbert.config.finetuning_defaults import size_defaults
from tfbert.config.tasks import CLASSIFY_DEFAULTS
from tfbert.console import log, printable
from tfbert.data.examples import Features, StoredExamples
from tfbert.errors import UserError, suggestion
from tfbert.modeling import ModelFolder
from tfbert.modeling.architecture import EncoderConfig
from tfbert.modeling.starting_point import StartingPoint
from tfbert.readers.labelled import LabelledText, in_class_folders, read_labelled
from tfbert.readers.labels import ListedLabels
from tfbert.readers.records import Record
from tfbert.scoring.label_sets import USUAL_THRESHOLD
from tfbert.serving import Served
from tfbert.tasks.base import Evaluation
from tfbert.tasks.classify.kinds import LabelKind, OneClass, Score, SeveralClasses, kind_of
from tfbert.tasks.classify.labels import (
    LABEL_SCALE,
    LABEL_SHARES,
    THRESHOLDS,
    affirming,
    is_skewed,
    suits_unscaled_head,
)
from tfbert.tasks.classify.model import ClassifyModel
from tfbert.tasks.classify.pipeline import ClassifyPipeline
from tfbert.tasks.finetuning.inheriting import OldRow
from tfbert.tasks.finetuning.labels import LABEL_COUNTS, POSITIVE_LABEL, Labels
from tfbert.tasks.finetuning.pipeline_task import PipelineTask
from tfbert.tasks.finetuning.rows import Counts, Row, RowExamples
from tfbert.text import Tokenizer
from tfbert.training import Objective

_RERANKS = "reranks"  # Kept among a run's defaults, although it is no setting.


class Classify(PipelineTask[LabelledText]):
    name = "classify"
    settings_type = ClassifySettings
    settings: ClassifySettings
    defaults = CLASSIFY_DEFAULTS
    head_kind = "sequence"
    _is_held_out = False  # What is being read. There a label that the head lacks is a mistake of the model's.

    @property
    def kind(self) -> LabelKind:
        return kind_of(self.head)

    @property
    def regression(self) -> bool:
        return isinstance(kind_of(self.head), Score)

    @property
    def score_names(self) -> Sequence[str]:
        return kind_of(self.head).score_names

    def judged_by(self, held_out: StoredExamples) -> str | None:
        if not (isinstance(self.kind, OneClass) and isinstance(held_out, RowExamples) and self.rules > 1):
            return None
        # A student's teacher may not say how common its labels are.
        counts = self.head.get(LABEL_COUNTS) or collections.Counter(item.label for item in held_out.items())
        return "f1" if POSITIVE_LABEL in self.head or is_skewed(counts.values()) else None

    def suited_to(self, start: StartingPoint, defaults: Mapping[str, Any]) -> Self:
        from tfbert.tasks.classify.distilling import Student  # It is a subclass.

        task = super().suited_to(start, defaults)
        if task.settings.teacher and type(self) not in (Classify, Student):
            raise UserError(f"{type(self).__name__} is a task of your own, and takes no --teacher.")
        return cast(Self, Student(task.settings)) if task.settings.teacher else task

    def defaults_from(self, start: StartingPoint, settings: TrainSettings) -> dict[str, Any]:
        defaults, own = super().defaults_from(start, settings), self.settings
        is_other_job = own.regression or own.multi_label or own.teacher or own.drop_labels
        if defaults and not is_other_job and _is_reranker(self._starting_head(start.folder) or {}):
            defaults |= size_defaults(start.config.hidden_size, settings.optimizer, only_adapts=True) | {_RERANKS: True}
        return defaults

    def epochs_for(self, defaults: Mapping[str, Any], steps_per_epoch: int) -> int:
        """Few for a reranker, and for labels that the training texts lack, which fade with every step."""
        epochs = super().epochs_for(defaults, steps_per_epoch)
        if self.scores_its_start and (
            _RERANKS in defaults or len(self.head[LABEL_COUNTS]) < len(self.head["label2id"])
        ):
            return min(self.default_epochs, epochs)
        return epochs

    def own_identity(self, cache: str | None) -> dict[str, Any]:
        return {"teacher": None}

    def read(self, paths: Sequence[Path]) -> Iterator[LabelledText]:
        return self._read(paths, needs_labels=True)

    def _read(self, paths: Sequence[Path], needs_labels: bool) -> Iterator[LabelledText]:
        if self.settings.text_pair_column and not self.settings.text_column:
            raise UserError("Give --text-column beside --text-pair-column.")
        settings = self.settings
        if needs_labels and settings.teacher:
            settings = settings.without_teacher()
        if "id2label" not in self.head:  # The head is being worked out.
            return read_labelled(paths, settings, self.reading)
        kind = kind_of(self.head)
        settings = settings.with_values(regression=self.regression, multi_label=isinstance(kind, SeveralClasses))

        labels = Labels(self.head)

        def known(item: LabelledText) -> LabelledText:
            for label in kind.labels_of(item):
                (labels.refuse_misspelt if self._is_held_out else labels.id)(label, item.line)
            return item

        return self.reading.sift(known, read_labelled(paths, settings, self.reading))

    def _read_held_out(self, paths: Sequence[Path]) -> Iterable[LabelledText]:
        (task := self.with_head(self.head))._is_held_out = True
        items, kind = list(task._read_labelled(paths)), self.kind
        Labels(self.head).tell_unseen((item.line, label) for item in items for label in kind.labels_of(item))
        return items

    def _read_labelled(self, paths: Sequence[Path]) -> Iterable[LabelledText]:
        return super()._read_held_out(paths)

    def glance_at(self, paths: Sequence[Path]) -> None:
        with contextlib.suppress(ListedLabels):  # The training files will say whether lists are wanted.
            super().glance_at(paths)

    def surveyed(self, paths: Sequence[Path], start: StartingPoint, max_length: int, cache: str | None) -> Self:
        try:
            return super().surveyed(paths, start, max_length, cache)._with_positive_label()
        except ListedLabels:
            if self.settings.regression or self.settings.multi_label is not None:
                raise
        log.info("The labels are lists, so a text may have any number of them, as with --multi-label.")
        (several := self.with_head(self.head)).settings = self.settings.with_values(multi_label=True)
        return several.surveyed(paths, start, max_length, cache)

    def adopt(self, folder: ModelFolder) -> Self:
        return super().adopt(folder)._with_positive_label()

    def _with_positive_label(self) -> Self:
        if (name := self.settings.positive_label) is not None:
            labels, kind = Labels(self.head), self.kind
            if not (isinstance(kind, OneClass) and (pair := kind.two_classes)):
                raise UserError("--positive-label is for a model with two classes, of which a text has one.")
            if name not in labels.ids or labels.names[labels.ids[name]] not in pair:
                raise UserError(
                    f"--positive-label must be {pair[0]!r} or {pair[1]!r}, not {name!r}.{suggestion(name, pair)}"
                )
            self.head[POSITIVE_LABEL] = labels.names[labels.ids[name]]
        return self

    def _rename(self, names: Sequence[str]) -> None:
        if LABEL_SHARES in self.head:
            shares = dict(zip(self.head["label2id"], self.head[LABEL_SHARES], strict=True))
            self.head[LABEL_SHARES] = [shares.get(name, min(self.head[LABEL_SHARES])) for name in names]
        super()._rename(names)

    def _old_rows(self, before: Mapping[str, Any]) -> dict[int, OldRow]:
        """A reranker's one logit becomes the difference between those of yes and no."""
        names = list(self.head["label2id"])
        if len(before["id2label"]) > 1 or LABEL_SCALE in before or len(names) != 2:
            return super()._old_rows(before)
        if self.settings.multi_label or self.settings.drop_labels:
            return {}
        if not (yes := affirming(names) or self.settings.positive_label) and _is_reranker(before):
            raise UserError(
                f"The starting model's one score can become the odds of {names[0]!r} or of {names[1]!r}. "
                "Say which with --positive-label, or give --drop-labels for a new head."
            )
        return {index: OldRow(0, 0.5 if name == yes else -0.5) for index, name in enumerate(names) if yes in names}

    def finish(self, model: Objective, tuned: Mapping[str, Any]) -> Mapping[str, Any]:
        thresholds = {**self.head, **tuned}.get(THRESHOLDS)
        if not (thresholds and isinstance(model, ClassifyModel) and self.rules > 1):
            return tuned
        model.move_thresholds_to_half(thresholds)
        return {**tuned, THRESHOLDS: [USUAL_THRESHOLD] * len(thresholds)}

    def parse(self, record: Record) -> LabelledText:
        pair = record.fields.get("text_pair") is not None or self.head.get("tfbert_text_pair")
        item = LabelledText(record.line, record.text("text"), record.text("text_pair") if pair else None)
        self.texts_of(item)  # Refuses what the model does not take.
        return item

    def texts_of(self, item: LabelledText) -> Sequence[str]:
        is_pair = item.text_pair is not None
        if is_pair != self.head.get("tfbert_text_pair", is_pair):
            raise item.line.error("a pair, where the model takes one text." if is_pair else "the model takes a pair.")
        return [item.text] if item.text_pair is None else [item.text, item.text_pair]

    def describe_head(self, items: Iterable[LabelledText], start: Mapping[str, Any]) -> dict[str, Any]:
        first = next(items := iter(items))
        items, head = itertools.chain([first], items), {"tfbert_text_pair": first.text_pair is not None}
        kind = SeveralClasses if self.settings.multi_label else Score if self.settings.regression else OneClass
        return head | kind.describe(items, start, self.settings)

    def _likeness(self, item: LabelledText) -> tuple[Sequence[str], Hashable]:
        return self.texts_of(item), None if self.settings.regression else item.label

    def _labels_of(self, item: LabelledText) -> Collection[str]:
        return self.kind.labels_of(item)

    def _fits(self, before: Mapping[str, Any]) -> bool:
        theirs, ours = before.get(LABEL_SCALE), self.head.get(LABEL_SCALE)
        return super()._fits(before) and (theirs == ours or (theirs is None and suits_unscaled_head(ours or ())))

    def _named_labels(self, paths: Sequence[Path]) -> list[str]:
        return [path.absolute().parent.name for path in paths] if in_class_folders(paths, self.settings) else []

    def _labelled(self, row: Features, tokens: list[str]) -> tuple[list[str], str]:
        return tokens, printable(kind_of(self.head).show(row))

    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> ClassifyModel:
        if self.head.get("tfbert_text_pair"):
            config.check_pairs()
        return ClassifyModel(config, seed, dtype, self.head)

    def pipeline(self) -> ClassifyPipeline:
        return kind_of(self.head).pipeline()

    def served(self, folder: ModelFolder, max_length: int | None, settings: ExportSettings) -> Served:
        trained = self.head.get("tfbert_text_pair")
        if trained is not None and settings.pair not in (None, trained):
            raise UserError(
                f"{folder.name} was trained on {'pairs' if trained else 'single texts'}, and takes no other."
            )
        if trained is None and settings.pair is None and settings.tokenizer:
            log.warning(
                f"{folder.name} does not say whether it takes pairs. The export takes one text; --pair takes two."
            )
        task = self.with_head(self.head | {"tfbert_text_pair": bool(trained or settings.pair)})
        return PipelineTask.served(task, folder, max_length, settings)

    def encode(
        self, items: Sequence[LabelledText], tokenizer: Tokenizer, max_length: int, counts: Counts
    ) -> list[list[Row]]:
        kind, encoded = kind_of(self.head), super().encode(items, tokenizer, max_length, counts)
        for item, [row] in zip(items, encoded, strict=True):
            if item.has_label:
                row |= kind.encode(item)
        return encoded

    def _condense_to_score(self, batch: Features, logits: np.ndarray) -> list[Any]:
        return self.condense_batch(batch, logits) if self._is_extended else kind_of(self.head).condense(logits)

    def measure(self, results: Iterable[tuple[LabelledText, Sequence[Any]]], tune: bool) -> Evaluation:
        kind = kind_of(self.head)
        condensed = [
            (item, found if isinstance(found, tuple) else kind.condense(np.asarray(found)[None])[0])
            for item, [found] in results
        ]
        return kind.measure(condensed, tune)


def _is_reranker(head: Mapping[str, Any]) -> bool:
    return len(head.get("id2label", ())) == 1 and head.get("problem_type") != "regression"
