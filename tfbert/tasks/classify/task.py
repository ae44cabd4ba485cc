"""The classification task."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfbert.config import ClassifySettings, ExportSettings
from tfbert.config.tasks import CLASSIFY_DEFAULTS
from tfbert.console import log, printable
from tfbert.data.examples import Features
from tfbert.errors import UserError
from tfbert.modeling import ModelFolder
from tfbert.modeling.architecture import EncoderConfig
from tfbert.readers.labelled import LabelledText, in_class_folders, read_labelled
from tfbert.readers.records import Record
from tfbert.scoring.classes import score_classes, score_values
from tfbert.serving import Served
from tfbert.tasks.base import Evaluation
from tfbert.tasks.classify.labels import LABEL_SCALE, classes_of, scale_of, suits_unscaled_head
from tfbert.tasks.classify.model import ClassifyModel
from tfbert.tasks.classify.pipeline import ClassifyPipeline
from tfbert.tasks.finetuning.labels import Labels, collect_labels
from tfbert.tasks.finetuning.pipeline_task import PipelineTask
from tfbert.tasks.finetuning.rows import Counts, Row
from tfbert.text.protocols import AnyTokenizer


class Classify(PipelineTask[LabelledText]):
    name = "classify"
    settings_type = ClassifySettings
    settings: ClassifySettings
    defaults = CLASSIFY_DEFAULTS
    head_kind = "sequence"

    @property
    def regression(self) -> bool:
        return len(self.head["id2label"]) == 1

    @property
    def score_names(self) -> Sequence[str]:
        return ("pearson", "spearman") if self.regression else ("accuracy", "f1", "macro_f1", "matthews")

    def read(self, paths: Sequence[Path]) -> Iterator[LabelledText]:
        if self.settings.text_pair_column and not self.settings.text_column:
            raise UserError("Give --text-column beside --text-pair-column.")
        if "id2label" not in self.head:  # The head is being worked out.
            return read_labelled(paths, self.settings, self.reading)
        items = read_labelled(paths, dataclasses.replace(self.settings, regression=self.regression), self.reading)
        labels = Labels(self.head)

        def known(item: LabelledText) -> LabelledText:
            labels.id(item.label or "", item.line)
            return item

        return items if self.regression else self.reading.sift(known, items)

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
        if not self.settings.regression:
            return head | {"problem_type": "single_label_classification"} | collect_labels(classes_of(items), start)
        scale = scale_of(items, start.get(LABEL_SCALE)) if self.settings.scale_labels else None
        regression = {"problem_type": "regression", "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        return head | regression | ({LABEL_SCALE: scale} if scale else {})

    def _fits(self, before: Mapping[str, Any]) -> bool:
        theirs, ours = before.get(LABEL_SCALE), self.head.get(LABEL_SCALE)
        return super()._fits(before) and (theirs == ours or (theirs is None and suits_unscaled_head(ours or ())))

    def _named_labels(self, paths: Sequence[Path]) -> list[str]:
        return [path.absolute().parent.name for path in paths] if in_class_folders(paths, self.settings) else []

    def _labelled(self, row: Features, tokens: list[str]) -> tuple[list[str], str]:
        return tokens, f"{row['label']:g}" if self.regression else printable(self.head["id2label"][str(row["label"])])

    def model(self, config: EncoderConfig, seed: int = 0, dtype: str = "float32") -> ClassifyModel:
        if self.head.get("problem_type") == "multi_label_classification":
            raise UserError("The model gives several labels for each text, and tfbert's classifier gives one.")
        if self.head.get("tfbert_text_pair"):
            config.check_pairs()
        return ClassifyModel(config, seed, dtype, self.head)

    def pipeline(self) -> ClassifyPipeline:
        return ClassifyPipeline(list(self.head["id2label"].values()), bool(self.head.get("tfbert_text_pair")))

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
        self, items: Sequence[LabelledText], tokenizer: AnyTokenizer, max_length: int, counts: Counts
    ) -> list[list[Row]]:
        labels, encoded = Labels(self.head), super().encode(items, tokenizer, max_length, counts)
        for item, [row] in zip(items, encoded, strict=True):
            if item.label is not None:
                row["label"] = float(item.label) if self.regression else labels.id(item.label, item.line)
        return encoded

    def _condense_to_score(self, batch: Features, logits: np.ndarray) -> list[Any]:
        """Only the answer, as the logits of thousands of labels for every row would fill the memory."""
        if self._is_extended or self.regression:
            return self.condense_batch(batch, logits)
        return self.pipeline().best(logits).numpy().tolist()

    def measure(self, results: Iterable[tuple[LabelledText, Sequence[Any]]], tune: bool) -> Evaluation:
        if self.regression:
            values = [(answer["value"], float(item.label or "")) for item, _, answer in self.decoded(results)]
            return Evaluation(score_values(*zip(*values, strict=True)))
        labels, best = Labels(self.head), self.pipeline().best
        classes = [
            (found if isinstance(found, int) else int(best([found])[0]), labels.id(item.label or "", item.line))
            for item, [found] in results
        ]
        predicted, gold = zip(*classes, strict=True)
        return Evaluation(score_classes(predicted, gold, range(len(labels.names))))
