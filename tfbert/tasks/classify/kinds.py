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
from tfbert.scoring import classes, label_sets
from tfbert.scoring.mistakes import Judged, analyse, mistakes_of
from tfbert.tasks.base import Evaluation
from tfbert.tasks.classify.labels import LABEL_SCALE, LABEL_SHARES, MULTI_LABEL, THRESHOLDS, classes_of, scale_of
from tfbert.tasks.classify.pipeline import ClassifyPipeline, MultiLabelPipeline
from tfbert.tasks.finetuning.labels import LABEL_COUNTS, POSITIVE_LABEL, Labels, collect_labels
from tfbert.tasks.finetuning.rows import PerRow, Row

Results = Sequence[tuple[LabelledText, Any]]  # Held-out items, each with what `condense` has kept of its logits.
_CANDIDATES = 100  # A text's likeliest labels, among which thresholds are tuned.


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
        """The item's label as features. One that the head lacks adds nothing to the loss."""

    def labels_of(self, item: LabelledText) -> Sequence[str]:
        return ()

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

    def _numbered(self, results: Results) -> tuple[list[str], list[list[int]]]:
        """The head's labels and then those that only the items have; and the numbers of each item's."""
        ids, names = dict(self._labels.ids), list(self._labels.names)
        for label in sorted({label for item, _ in results for label in self.labels_of(item)} - ids.keys()):
            ids[label] = len(names)
            names.append(label)
        return names, [sorted({ids[label] for label in self.labels_of(item)}) for item, _ in results]


def _with_details(found: Evaluation, judged: Sequence[Judged], names: Sequence[str]) -> Evaluation:
    mistakes = [wrong.described() | {"where": wrong.where} for wrong in mistakes_of(judged)]
    return found._replace(details=analyse(judged, names), mistakes=mistakes)


class OneClass(LabelKind):
    score_names = ("accuracy", "f1", "macro_f1", "matthews")

    @staticmethod
    def describe(items: Iterable[LabelledText], start: Mapping[str, Any], settings: ClassifySettings) -> dict[str, Any]:
        counts = collections.Counter[str]()

        def counted() -> Iterator[tuple[Line, str]]:
            for line, label in classes_of(items):
                counts[label] += 1
                yield line, label

        head = {"problem_type": "single_label_classification"} | collect_labels(counted(), start)
        return head | {LABEL_COUNTS: dict(sorted(counts.items()))}

    def labels_of(self, item: LabelledText) -> Sequence[str]:
        return [] if item.label is None else [item.label]

    def encode(self, item: LabelledText) -> Row:
        return {"label": self._labels.ids.get(item.label or "", -1)}

    def blank(self) -> Row:
        return {"label": 0}

    def show(self, row: Features) -> str:
        return self._labels.names[row["label"]]

    def condense(self, logits: np.ndarray) -> list[Any]:
        """Only the answer and its probability, as the logits of thousands of labels for every row would fill memory."""
        probabilities = tf.nn.softmax(logits.astype(np.float64)).numpy()
        return list(zip(logits.argmax(1).tolist(), probabilities.max(1).tolist(), strict=True))

    @property
    def two_classes(self) -> list[str]:
        """Those of the training texts, if they have just two. The head may keep more from its starting model."""
        names = [name for name in self._labels.names if name in self._head.get(LABEL_COUNTS, self._labels.ids)]
        return names if len(names) == 2 else []

    def _positive(self, gold: Sequence[int]) -> int | None:
        """Of two classes, that which was named, or the rarer in training, or for a model from elsewhere in `gold`."""
        if not (names := self.two_classes):
            return None
        ids = self._labels.ids
        counts = self._head.get(LABEL_COUNTS) or {name: gold.count(ids[name]) for name in names}
        return ids[self._head.get(POSITIVE_LABEL, names[0] if 0 < counts[names[0]] < counts[names[1]] else names[1])]

    def measure(self, results: Results, tune: bool) -> Evaluation:
        names, numbers = self._numbered(results)
        gold, predicted = [number for [number] in numbers], [best for _, (best, _) in results]
        positive = self._positive(gold)
        guessing = classes.guessing_scores(gold, positive)
        scores: dict[str, Any] = classes.score_classes(predicted, gold, positive)
        scores |= {"majority_accuracy": guessing["accuracy"]}
        scores |= {} if positive is None else {"positive_label": names[positive]}
        is_constant = len(set(gold)) > 1 and len(set(predicted)) == 1
        doubt = f"The model gives every held-out text the label {names[predicted[0]]!r}." if is_constant else ""
        judged = [
            Judged(item.line.where, item.texts, [names[wanted]], [names[best]], probability)
            for (item, (best, probability)), wanted in zip(results, gold, strict=True)
        ]
        intervals = classes.class_intervals(predicted, gold, positive)
        return _with_details(Evaluation(scores, doubt=doubt, intervals=intervals, guessing=guessing), judged, names)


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
        scores = classes.score_values(*zip(*values, strict=True))
        return Evaluation(scores, intervals=classes.value_intervals(scores, len(values)))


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
        shares = [counts[label] / (texts + 1) for label in head["label2id"]]
        return head | {LABEL_SHARES: shares, LABEL_COUNTS: dict(sorted(counts.items()))}

    @property
    def _thresholds(self) -> list[float]:
        return self._head.get(THRESHOLDS, [label_sets.USUAL_THRESHOLD] * len(self._labels.names))

    def labels_of(self, item: LabelledText) -> Sequence[str]:
        return item.labels or ()

    def encode(self, item: LabelledText) -> Row:
        marks, ids = np.zeros(len(self._labels.names), bool), self._labels.ids
        marks[[ids[label] for label in self.labels_of(item) if label in ids]] = True
        return {"label_bytes": PerRow(np.packbits(marks))}

    def blank(self) -> Row:
        return {"label_bytes": PerRow(np.packbits(np.zeros(len(self._labels.names), bool)))}

    def show(self, row: Features) -> str:
        marks = np.unpackbits(row["label_bytes"].astype(np.uint8))
        return ", ".join(self._labels.names[index] for index in np.flatnonzero(marks)) or "no label"

    def pipeline(self) -> MultiLabelPipeline:
        return MultiLabelPipeline(self._labels.names, self._pair, self._thresholds)

    def condense(self, logits: np.ndarray) -> list[Any]:
        """For each row: the labels that may be given, their probabilities, and the highest of the others'."""
        probabilities = tf.sigmoid(logits.astype(np.float64)).numpy()
        is_kept = probabilities >= np.minimum(self._thresholds, label_sets.USUAL_THRESHOLD)
        likeliest = np.argpartition(-probabilities, min(_CANDIDATES, logits.shape[1]) - 1)[:, :_CANDIDATES]
        np.put_along_axis(is_kept, likeliest, True, 1)
        return [
            (np.flatnonzero(kept).astype(np.int32), row[kept], float(row[~kept].max(initial=0)))
            for row, kept in zip(probabilities, is_kept, strict=True)
        ]

    def measure(self, results: Results, tune: bool) -> Evaluation:
        names, numbers = self._numbered(results)
        candidates, values, left_out = zip(*(found for _, found in results), strict=True)
        gold, probabilities = (
            label_sets.as_matrix(numbers, len(names)),
            label_sets.as_matrix(candidates, len(names), values),
        )
        predicted, tuned = label_sets.reaching(probabilities, self._thresholds), {}
        if tune:
            predicted = label_sets.cross_fitted(probabilities, gold, max(left_out))
            tuned[THRESHOLDS] = label_sets.best_thresholds(probabilities, gold, max(left_out))[: len(self._thresholds)]
        at_half = label_sets.reaching(probabilities, [label_sets.USUAL_THRESHOLD] * len(names))
        scores, untuned = label_sets.score_label_sets(predicted, gold), label_sets.score_label_sets(at_half, gold)
        scores |= {f"untuned_{name}": untuned[name] for name in ("micro_f1", "macro_f1")}
        given = [sorted(own.tolist()) for own in np.split(predicted.indices, predicted.indptr[1:-1])]
        is_constant = all(own == given[0] for own in given) and any(own != numbers[0] for own in numbers)
        judged = []
        for (item, (labels, own, _)), wanted, found in zip(results, numbers, given, strict=True):
            probability = dict(zip(labels.tolist(), own.tolist(), strict=True))
            errors = [abs(probability.get(label, 0.0) - (label in wanted)) for label in {*wanted} ^ {*found}]
            wanted_names, found_names = ([names[label] for label in side] for side in (wanted, found))
            judged.append(Judged(item.line.where, item.texts, wanted_names, found_names, max(errors, default=0.0)))
        evaluation = Evaluation(
            scores,
            tuned,
            doubt="The model gives every held-out text the same labels." if is_constant else "",
            intervals={"micro_f1": label_sets.micro_f1_interval(predicted, gold)},
            guessing={"micro_f1": label_sets.guessing_micro_f1(gold)},
        )
        return _with_details(evaluation, judged, names)


def kind_of(head: Mapping[str, Any]) -> LabelKind:
    if head.get("problem_type") == MULTI_LABEL:
        return SeveralClasses(head)
    return Score(head) if len(head["id2label"]) == 1 else OneClass(head)
