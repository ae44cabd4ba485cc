"""Scores for classification and regression."""

import collections
import math
from collections.abc import Hashable, Sequence

import numpy as np

from tfbert.scoring import intervals

_RESAMPLES = 200


def score_classes(predicted: Sequence[int], gold: Sequence[int], positive: int | None = None) -> dict[str, float]:
    """Scores of classes, which are numbers from 0. `f1` is that of the `positive` one, or else the mean of all."""
    ours = np.asarray(predicted)
    theirs = np.asarray(gold)
    macro = _macro_f1(ours, theirs)
    earned, possible = _f1_terms(ours, theirs, positive)
    scores = {
        "accuracy": np.mean(ours == theirs),
        "f1": macro if positive is None else earned.sum() / max(possible.sum(), 1),
        "macro_f1": macro,
        "matthews": _matthews(predicted, gold),
    }
    return {name: 100 * float(value) for name, value in scores.items()}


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
