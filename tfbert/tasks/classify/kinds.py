"""The kinds of label: one class, a score, or several classes. Each knows its head, its rows and its scores."""

import abc
import collections
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from tfbert.config import ClassifySettings
from tfbert.data.examples import Features
from tfbert.readers.labelled import LabelledText
from tfbert.readers.lines import Line
from tfbert.scoring.classes import score_classes, score_values
from tfbert.scoring.label_sets import USUAL_THRESHOLD, best_thresholds, score_label_sets
from tfbert.scoring.mistakes import Verdict, analyse, mistakes_of
from tfbert.tasks.base import Evaluation
from tfbert.tasks.classify.labels import LABEL_SCALE, LABEL_SHARES, MULTI_LABEL, THRESHOLDS, classes_of, scale_of
from tfbert.tasks.classify.pipeline import ClassifyPipeline, MultiLabelPipeline
from tfbert.tasks.finetuning.labels import Labels, collect_labels
from tfbert.tasks.finetuning.rows import PerRow, Row

Results = Sequence[tuple[LabelledText, Any]]  # Held-out items, each with what `condense` has kept of its logits.


class LabelKind(abc.ABC):
    score_names: ClassVar[Sequence[str]]

    def __init__(self, head: Mapping[str, Any]) -> None:
        self._head, self._pair = head, bool(head.get("tfbert_text_pair"))

    @functools.cached_property
    def _labels(self) -> Labels:
        return Labels(self._head)

    @staticmethod
    @abc.abstractmethod
    def describe(items: Iterable[LabelledText], start: Mapping[str, Any], settings: ClassifySettings) -> dict[str, Any]:
        """What config.json says of the head that the training items call for."""

    @abc.abstractmethod
    def encode(self, item: LabelledText) -> Row:
        """The item's label as features. It raises BadRecord for one that the head lacks."""

    @abc.abstractmethod
    def blank(self) -> Row:
        """Such features for an item that has no label."""

    @abc.abstractmethod
    def show(self, row: Features) -> str: ...

    def pipeline(self) -> ClassifyPipeline:
        return ClassifyPipeline(self._labels.names, self._pair)

    def condense(self, logits: np.ndarray) -> list[Any]:
        return list(logits)

    @abc.abstractmethod
    def measure(self, results: Results, tune: bool) -> Evaluation: ...

    def _with_details(self, found: Evaluation, verdicts: Sequence[Verdict]) -> Evaluation:
        mistakes = [wrong.described() | {"where": wrong.where} for wrong in mistakes_of(verdicts)]
        return found._replace(details=analyse(verdicts, self._labels.names), mistakes=mistakes)


class OneClass(LabelKind):
    score_names = ("accuracy", "f1", "macro_f1", "matthews")

    @staticmethod
    def describe(items: Iterable[LabelledText], start: Mapping[str, Any], settings: ClassifySettings) -> dict[str, Any]:
        return {"problem_type": "single_label_classification"} | collect_labels(classes_of(items), start)

    def encode(self, item: LabelledText) -> Row:
        return {"label": self._labels.id(item.label or "", item.line)}

    def blank(self) -> Row:
        return {"label": 0}

    def show(self, row: Features) -> str:
        return self._labels.names[row["label"]]

    def condense(self, logits: np.ndarray) -> list[Any]:
        """Only the answer and its probability, as the logits of thousands of labels for every row would fill memory."""
        probabilities = tf.nn.softmax(logits.astype(np.float64)).numpy()
        return list(zip(logits.argmax(1).tolist(), probabilities.max(1).tolist(), strict=True))

    def measure(self, results: Results, tune: bool) -> Evaluation:
        names, gold = self._labels.names, [self.encode(item)["label"] for item, _ in results]
        predicted = [best for _, (best, _) in results]
        scores = score_classes(predicted, gold, range(len(names)))
        scores["majority_accuracy"] = 100 * max(collections.Counter(gold).values()) / len(gold)
        doubt = ""
        if len(set(gold)) > 1 and len(set(predicted)) == 1:
            doubt = f"The model gives every held-out text the label {names[predicted[0]]!r}."
        elif len(set(gold)) > 1 and scores["accuracy"] <= scores["majority_accuracy"]:
            doubt = f"The model is no more accurate than always guessing one label ({scores['majority_accuracy']:.1f})."
        verdicts = [
            Verdict(item.line.where, item.texts, [names[wanted]], [names[best]], probability)
            for (item, (best, probability)), wanted in zip(results, gold, strict=True)
        ]
        return self._with_details(Evaluation(scores, doubt=doubt), verdicts)


class Score(LabelKind):
    score_names = ("pearson", "spearman")

    @staticmethod
    def describe(items: Iterable[LabelledText], start: Mapping[str, Any], settings: ClassifySettings) -> dict[str, Any]:
        scale = scale_of(items, start.get(LABEL_SCALE)) if settings.scale_labels else None
        head = {"problem_type": "regression", "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        return head | ({LABEL_SCALE: scale} if scale else {})

    def encode(self, item: LabelledText) -> Row:
        return {"label": float(item.label or "")}

    def blank(self) -> Row:
        return {"label": 0.0}

    def show(self, row: Features) -> str:
        return f"{row['label']:g}"

    def measure(self, results: Results, tune: bool) -> Evaluation:
        values = [(float(logits[0]), self.encode(item)["label"]) for item, logits in results]
        return Evaluation(score_values(*zip(*values, strict=True)))


class SeveralClasses(LabelKind):
    score_names = ("micro_f1", "macro_f1", "precision", "recall")

    @staticmethod
    def describe(items: Iterable[LabelledText], start: Mapping[str, Any], settings: ClassifySettings) -> dict[str, Any]:
        counts, texts = collections.Counter[str](), 0

        def counted() -> Iterator[tuple[Line, str]]:
            nonlocal texts
            for item in items:
                texts += 1
                counts.update(item.labels or ())
                yield from ((item.line, label) for label in item.labels or ())

        head = {"problem_type": MULTI_LABEL} | collect_labels(counted(), start)
        return head | {LABEL_SHARES: [counts[label] / (texts + 1) for label in head["label2id"]]}

    @property
    def _thresholds(self) -> list[float]:
        return self._head.get(THRESHOLDS, [USUAL_THRESHOLD] * len(self._labels.names))

    def _marks(self, item: LabelledText) -> np.ndarray:
        marks = np.zeros(len(self._labels.names), bool)
        marks[[self._labels.id(label, item.line) for label in item.labels or ()]] = True
        return marks

    def _named(self, marks: np.ndarray) -> list[str]:
        return [self._labels.names[index] for index in np.flatnonzero(marks)]

    def encode(self, item: LabelledText) -> Row:
        return {"label_bytes": PerRow(np.packbits(self._marks(item)))}

    def blank(self) -> Row:
        return {"label_bytes": PerRow(np.packbits(np.zeros(len(self._labels.names), bool)))}

    def show(self, row: Features) -> str:
        return ", ".join(self._named(np.unpackbits(row["label_bytes"].astype(np.uint8)))) or "no label"

    def pipeline(self) -> MultiLabelPipeline:
        return MultiLabelPipeline(self._labels.names, self._pair, self._thresholds)

    def measure(self, results: Results, tune: bool) -> Evaluation:
        gold = np.stack([self._marks(item) for item, _ in results])
        probabilities = tf.sigmoid(np.stack([logits for _, logits in results]).astype(np.float64)).numpy()
        thresholds = best_thresholds(probabilities, gold) if tune else self._thresholds
        predicted = probabilities >= thresholds
        untuned = score_label_sets(probabilities >= USUAL_THRESHOLD, gold)
        scores = score_label_sets(predicted, gold)
        scores |= {f"untuned_{name}": untuned[name] for name in ("micro_f1", "macro_f1")}
        is_constant = len(np.unique(predicted, axis=0)) == 1 < len(np.unique(gold, axis=0))
        doubt = "The model gives every held-out text the same labels." if is_constant else ""
        confidences = np.where(predicted != gold, np.abs(probabilities - gold), 0).max(1).tolist()
        verdicts = [
            Verdict(item.line.where, item.texts, self._named(wanted), self._named(found), confidence)
            for (item, _), wanted, found, confidence in zip(results, gold, predicted, confidences, strict=True)
        ]
        return self._with_details(Evaluation(scores, {THRESHOLDS: thresholds} if tune else {}, doubt=doubt), verdicts)


def kind_of(head: Mapping[str, Any]) -> LabelKind:
    if head.get("problem_type") == MULTI_LABEL:
        return SeveralClasses(head)
    return Score(head) if len(head["id2label"]) == 1 else OneClass(head)
