"""Scores for classification and regression."""

import collections
import math
import warnings
from collections.abc import Hashable, Sequence


def score_classes(
    predicted: Sequence[Hashable], gold: Sequence[Hashable], labels: Sequence[Hashable]
) -> dict[str, float]:
    """`f1` is that of the second label where there are two, as in GLUE, and otherwise the mean over labels."""
    from sklearn import metrics

    with warnings.catch_warnings(action="ignore"):  # They tell of labels that were never predicted, which score 0.
        macro = metrics.f1_score(gold, predicted, average="macro")
        scores = {
            "accuracy": metrics.accuracy_score(gold, predicted),
            "f1": metrics.f1_score(gold, predicted, labels=[labels[1]], average="macro") if len(labels) == 2 else macro,
            "macro_f1": macro,
            "matthews": _matthews(predicted, gold),
        }
    return {name: 100 * float(value) for name, value in scores.items()}


def _matthews(predicted: Sequence[Hashable], gold: Sequence[Hashable]) -> float:
    """scikit-learn's needs memory for every pair of labels."""
    ours, theirs, count = collections.Counter(predicted), collections.Counter(gold), len(gold)
    right = sum(found == wanted for found, wanted in zip(predicted, gold, strict=True))
    covariance = right * count - sum(ours[label] * theirs[label] for label in ours)
    variances = [count**2 - sum(number**2 for number in side.values()) for side in (ours, theirs)]
    return covariance / math.sqrt(math.prod(variances)) if all(variances) else 0.0


def score_values(predicted: Sequence[float], gold: Sequence[float]) -> dict[str, float]:
    """A correlation with something constant counts as 0."""
    from scipy import stats

    measures = {"pearson": stats.pearsonr, "spearman": stats.spearmanr}
    varies = len(set(predicted)) > 1 and len(set(gold)) > 1
    return {name: 100 * float(measure(predicted, gold)[0]) if varies else 0.0 for name, measure in measures.items()}
