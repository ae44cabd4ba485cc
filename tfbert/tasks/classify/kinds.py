"""What a kind of label must know of its rows and its scores, and two kinds: a score, and several classes."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from tfbert.data.examples import Features
from tfbert.items.labelled import LabelledText
from tfbert.scoring import classes, label_sets
from tfbert.scoring.classes import Judged, analyse, mistakes_of
from tfbert.scoring.comparison import Outcomes
from tfbert.tasks.classify.head import ClassifyHead
from tfbert.tasks.evaluation import Evaluation, Result
from tfbert.tasks.labels import Labels
from tfbert.tasks.rows import PerRow, Row

_CANDIDATES = 100  # A text's likeliest labels, among which thresholds are tuned.


class Tuning(NamedTuple):
    """What may be fitted to held-out texts of one class each. Several labels always have their thresholds tuned."""

    calibrates: bool = False
    favours_rare: bool = False  # Whether the decision is tuned for f1.
    max_error: float | None = None


class LabelKind(abc.ABC):
    score_names: ClassVar[Sequence[str]]

    def __init__(self, head: ClassifyHead) -> None:
        self.head = head
        self.labels = Labels(head.labels, are_teachers=bool(head.distilled))

    def labels_of(self, item: LabelledText) -> Sequence[str]:
        return ()

    @abc.abstractmethod
    def features(self, item: LabelledText) -> Row:
        """The item's label as features of its row. One that the head lacks adds nothing to the loss."""

    @abc.abstractmethod
    def show(self, row: Features) -> str:
        """A row's label, for the log."""

    @abc.abstractmethod
    def summarise(self, logits: np.ndarray, batch: Features, distances: np.ndarray | None = None) -> list[Any]:
        """What the scores need of each row's answer. Thousands of probabilities for every row would fill memory."""

    @abc.abstractmethod
    def measure(self, results: Sequence[Result], tuning: Tuning | None) -> Evaluation:
        """The scores, where each result's answer is what `summarise` has made."""

    def _numbered(self, results: Sequence[Result]) -> tuple[list[str], list[list[int]]]:
        """The head's labels followed by those that only the items have, and the numbers of each item's labels."""
        found = [self.labels_of(result.item) for result in results]
        unseen = sorted({label for own in found for label in own} - self.labels.ids.keys())
        ids = self.labels.ids | {label: number for number, label in enumerate(unseen, len(self.head.labels))}
        return [*self.head.labels, *unseen], [sorted({ids[label] for label in own}) for own in found]


def with_details(found: Evaluation, judged: Sequence[Judged], names: Sequence[str]) -> Evaluation:
    mistakes = [wrong.described() | {"where": wrong.where} for wrong in mistakes_of(judged)]
    outcomes = Outcomes(
        [{**row.texts, "label": ", ".join(row.wanted), "where": row.where} for row in judged],
        [", ".join(row.predicted) for row in judged],
        np.array([2 * len({*row.wanted} & {*row.predicted}) for row in judged]),
        np.array([len(row.wanted) + len(row.predicted) for row in judged]),
    )
    return found._replace(details=analyse(judged, names), mistakes=mistakes, outcomes=outcomes)


class Score(LabelKind):
    score_names = ("pearson", "spearman")

    def features(self, item: LabelledText) -> Row:
        return {"label": float(item.label or 0)}

    def show(self, row: Features) -> str:
        return f"{row['label']:g}"

    def summarise(self, logits: np.ndarray, batch: Features, distances: np.ndarray | None = None) -> list[Any]:
        return logits[:, 0].tolist()

    def measure(self, results: Sequence[Result], tuning: Tuning | None) -> Evaluation:
        rows = [{**item.texts, "label": float(item.label), "where": item.line.where} for item, _, _ in results]
        values = [result.answer for result in results]
        scores = classes.score_values(values, [row["label"] for row in rows])
        intervals = classes.value_intervals(scores, len(rows))
        return Evaluation(scores, intervals=intervals, outcomes=Outcomes.of_values(rows, values))


class SeveralClasses(LabelKind):
    score_names = ("micro_f1", "macro_f1", "precision", "recall")

    @property
    def thresholds(self) -> Sequence[float]:
        return self.head.thresholds or [label_sets.USUAL_THRESHOLD] * len(self.head.labels)

    def labels_of(self, item: LabelledText) -> Sequence[str]:
        return item.labels or ()

    def features(self, item: LabelledText) -> Row:
        marks = np.zeros(len(self.head.labels), bool)
        marks[[self.labels.ids[label] for label in self.labels_of(item) if label in self.labels.ids]] = True
        return {"label_bytes": PerRow(np.packbits(marks))}

    def show(self, row: Features) -> str:
        marks = np.unpackbits(row["label_bytes"].astype(np.uint8))
        return ", ".join(self.head.labels[index] for index in np.flatnonzero(marks)) or "no label"

    def summarise(self, logits: np.ndarray, batch: Features, distances: np.ndarray | None = None) -> list[Any]:
        """For each row: the labels that may be given, their probabilities, and the highest of the others'."""
        probabilities = tf.sigmoid(logits.astype(np.float64)).numpy()
        is_kept = probabilities >= np.minimum(self.thresholds, label_sets.USUAL_THRESHOLD)
        likeliest = np.argpartition(-probabilities, min(_CANDIDATES, logits.shape[1]) - 1)[:, :_CANDIDATES]
        np.put_along_axis(is_kept, likeliest, True, 1)
        return [
            (np.flatnonzero(kept).astype(np.int32), row[kept], float(row[~kept].max(initial=0)))
            for row, kept in zip(probabilities, is_kept, strict=True)
        ]

    def measure(self, results: Sequence[Result], tuning: Tuning | None) -> Evaluation:
        names, wanted = self._numbered(results)
        candidates, values, highest_others = zip(*(result.answer for result in results), strict=True)
        gold = label_sets.as_matrix(wanted, len(names))
        probabilities = label_sets.as_matrix(candidates, len(names), values)
        tuned = {}
        if tuning:
            predicted = label_sets.cross_fitted(probabilities, gold, max(highest_others))
            best = label_sets.best_thresholds(probabilities, gold, max(highest_others))
            tuned["thresholds"] = best[: len(self.head.labels)]
        else:
            predicted = label_sets.reaching(probabilities, self.thresholds)
        at_half = label_sets.reaching(probabilities, [label_sets.USUAL_THRESHOLD] * len(names))
        untuned = label_sets.score_label_sets(at_half, gold)
        scores = label_sets.score_label_sets(predicted, gold)
        scores |= {f"untuned_{name}": untuned[name] for name in ("micro_f1", "macro_f1")}
        given = [sorted(own.tolist()) for own in np.split(predicted.indices, predicted.indptr[1:-1])]
        is_constant = all(own == given[0] for own in given) and any(own != wanted[0] for own in wanted)
        evaluation = Evaluation(
            scores,
            tuned,
            doubt="The model gives every held-out text the same labels." if is_constant else "",
            intervals={"micro_f1": label_sets.micro_f1_interval(predicted, gold)},
            guessing={"micro_f1": label_sets.guessing_micro_f1(gold)},
        )
        judged = [_judged(*case, names) for case in zip(results, wanted, given, strict=True)]
        return with_details(evaluation, judged, names)


def _judged(result: Result, wanted: list[int], given: list[int], names: Sequence[str]) -> Judged:
    """The result for a text with several labels.

    Its mistake is as confident as the worst of the wrong labels' probabilities.
    """
    labels, values, _ = result.answer
    probability = dict(zip(labels.tolist(), values.tolist(), strict=True))
    errors = [abs(probability.get(label, 0.0) - (label in wanted)) for label in set(wanted) ^ set(given)]
    wanted_names = [names[label] for label in wanted]
    given_names = [names[label] for label in given]
    return Judged(result.item.line.where, result.item.texts, wanted_names, given_names, max(errors, default=0.0))
