"""Scores for classification and regression, and where a classifier goes wrong."""

import collections
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfbert.scoring import intervals

_RESAMPLES = 200
_LISTED = 20


def score_classes(predicted: Sequence[int], gold: Sequence[int], positive: int | None = None) -> dict[str, float]:
    """Scores of classes, which are numbers from 0. `f1` is that of the `positive` one, or else the mean of all."""
    ours = np.asarray(predicted)
    theirs = np.asarray(gold)
    scores = {
        "accuracy": np.mean(ours == theirs),
        "f1": f1_of_classes(ours, theirs, positive),
        "macro_f1": _macro_f1(ours, theirs),
        "matthews": _matthews(predicted, gold),
    }
    return {name: 100 * float(value) for name, value in scores.items()}


def f1_of_classes(predicted: np.ndarray, gold: np.ndarray, positive: int | None) -> float:
    """From 0 to 1: that of the `positive` class, or else the mean of all."""
    if positive is None and len(gold):
        return _macro_f1(predicted, gold)
    earned, possible = _f1_terms(predicted, gold, positive)
    return float(earned.sum() / max(possible.sum(), 1))


def class_intervals(
    predicted: Sequence[int], gold: Sequence[int], positive: int | None = None
) -> dict[str, intervals.Interval]:
    """The intervals of `score_classes`. That of the mean F1 comes from resampling the rows."""
    ours = np.asarray(predicted)
    theirs = np.asarray(gold)
    random = np.random.default_rng(0)
    samples = (random.integers(len(gold), size=len(gold)) for _ in range(_RESAMPLES))
    variance = float(np.var([_macro_f1(ours[rows], theirs[rows]) for rows in samples]))
    macro = intervals.of_share(_macro_f1(ours, theirs), variance, len(gold))
    f1 = macro if positive is None else intervals.of_ratio(*_f1_terms(ours, theirs, positive))
    return {"accuracy": intervals.of_ratio(ours == theirs), "f1": f1, "macro_f1": macro}


def guessing_scores(gold: Sequence[int], positive: int | None = None) -> dict[str, float]:
    """For each score, the best that one label for every text gets."""
    guesses = {collections.Counter(gold).most_common(1)[0][0], positive or 0}
    scored = [score_classes([guess] * len(gold), gold, positive) for guess in guesses]
    return {name: max(scores[name] for scores in scored) for name in scored[0]}


def _f1_terms(predicted: np.ndarray, gold: np.ndarray, label: int | None) -> tuple[np.ndarray, np.ndarray]:
    """What each row adds to the numerator and to the denominator of a class's F1."""
    ours = (predicted == label).astype(int)
    theirs = (gold == label).astype(int)
    return 2 * ours * theirs, ours + theirs


def _macro_f1(predicted: np.ndarray, gold: np.ndarray) -> float:
    """The mean F1 of the classes that were wanted or predicted."""
    named = np.bincount(np.concatenate([predicted, gold]))
    right = np.bincount(gold[predicted == gold], minlength=len(named))
    return float(np.mean(2 * right[named > 0] / named[named > 0]))


def _matthews(predicted: Sequence[Hashable], gold: Sequence[Hashable]) -> float:
    """Matthews' correlation. scikit-learn's needs memory for every pair of labels."""
    ours = collections.Counter(predicted)
    theirs = collections.Counter(gold)
    count = len(gold)
    right = sum(found == wanted for found, wanted in zip(predicted, gold, strict=True))
    covariance = right * count - sum(ours[label] * theirs[label] for label in ours)
    variances = [count**2 - sum(number**2 for number in side.values()) for side in (ours, theirs)]
    return covariance / math.sqrt(math.prod(variances)) if all(variances) else 0.0


def score_values(predicted: Sequence[float], gold: Sequence[float]) -> dict[str, float]:
    """The correlations of a regression. One with something constant counts as 0."""
    from scipy import stats

    measures = {"pearson": stats.pearsonr, "spearman": stats.spearmanr}
    varies = len(set(predicted)) > 1 and len(set(gold)) > 1
    return {name: 100 * float(measure(predicted, gold)[0]) if varies else 0.0 for name, measure in measures.items()}


def value_intervals(scores: dict[str, float], rows: int) -> dict[str, intervals.Interval]:
    return {name: intervals.of_correlation(scores[name], rows) for name in ("pearson", "spearman")}


class Judged(NamedTuple):
    """A held-out text, with the labels that it should have got and those that it got."""

    where: str
    texts: Mapping[str, str]
    wanted: Collection[str]
    predicted: Collection[str]
    confidence: float  # Of a wrong answer, the probability that the model gave to what is most wrong in it.

    def described(self) -> dict[str, Any]:
        labels = {"label": ", ".join(self.wanted), "predicted_label": ", ".join(self.predicted)}
        return {**self.texts, **labels, "score": self.confidence}


def mistakes_of(judged: Sequence[Judged]) -> list[Judged]:
    """The texts that got wrong labels, the most confident first."""
    wrong = (found for found in judged if set(found.wanted) != set(found.predicted))
    return sorted(wrong, key=lambda found: -found.confidence)


def analyse(judged: Sequence[Judged], labels: Sequence[str]) -> dict[str, Any]:
    """The scores of each class that was wanted or predicted, the commonest confusions, and the worst mistakes."""
    wanted = collections.Counter(label for found in judged for label in found.wanted)
    predicted = collections.Counter(label for found in judged for label in found.predicted)
    right = collections.Counter(label for found in judged for label in found.wanted if label in found.predicted)
    per_class = {
        label: {
            "precision": 100 * right[label] / max(predicted[label], 1),
            "recall": 100 * right[label] / max(wanted[label], 1),
            "f1": 200 * right[label] / (wanted[label] + predicted[label]),
            "support": wanted[label],
        }
        for label in labels
        if wanted[label] or predicted[label]
    }
    mistakes = mistakes_of(judged)
    pairs = collections.Counter(
        (missed, added)
        for found in mistakes
        for missed in set(found.wanted).difference(found.predicted)
        for added in set(found.predicted).difference(found.wanted)
    )
    commonest = sorted(pairs, key=lambda pair: (-pairs[pair], pair))[:_LISTED]
    return {
        "per_class": per_class,
        "confusions": [{"label": a, "predicted_label": b, "count": pairs[a, b]} for a, b in commonest],
        "mistakes": [found.described() for found in mistakes[:_LISTED]],
    }
