"""Scores and thresholds where a text has any number of labels.

Matrices are sparse and of the shape [texts, labels], so that memory does not grow with the product of the two.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tfbert.scoring import intervals

if TYPE_CHECKING:
    from scipy.sparse import csr_array

USUAL_THRESHOLD = 0.5
_FEWEST_FOR_OWN = 30  # Held-out texts that a label needs for a threshold of its own.


def as_matrix(labels: Sequence[Any], width: int, values: Sequence[np.ndarray] | None = None) -> "csr_array":
    """The matrix that has each text's `values` at its labels, or without values, True."""
    from scipy.sparse import csr_array

    columns = np.concatenate([np.asarray(own, np.int32) for own in labels])
    data = np.ones(len(columns), bool) if values is None else np.concatenate(values)
    return csr_array((data, columns, np.cumsum([0, *map(len, labels)])), shape=(len(labels), width))


def reaching(probabilities: "csr_array", thresholds: Sequence[float]) -> "csr_array":
    """The labels whose probabilities reach their thresholds."""
    given = probabilities.astype(bool)
    given.data = probabilities.data >= np.asarray(thresholds)[probabilities.indices]
    given.eliminate_zeros()
    return given


def score_label_sets(predicted: "csr_array", gold: "csr_array") -> dict[str, float]:
    """Scores over all texts' labels. `macro_f1` is the mean over the labels that were wanted or predicted."""
    right = (predicted * gold).sum(0)
    named = predicted.sum(0) + gold.sum(0)
    each = 200 * right[named > 0] / named[named > 0]
    return {
        "micro_f1": float(200 * right.sum() / max(named.sum(), 1)),
        "macro_f1": float(each.sum() / max(len(each), 1)),
        "precision": float(100 * right.sum() / max(predicted.sum(), 1)),
        "recall": float(100 * right.sum() / max(gold.sum(), 1)),
    }


def micro_f1_interval(predicted: "csr_array", gold: "csr_array") -> intervals.Interval:
    return intervals.of_ratio(2 * (predicted * gold).sum(1), predicted.sum(1) + gold.sum(1))


def guessing_micro_f1(gold: "csr_array") -> float:
    """The micro F1 of the best set of labels to give to every text."""
    counts = np.sort(gold.sum(0))[::-1]
    return float(np.max(200 * np.cumsum(counts) / (np.arange(1, len(counts) + 1) * gold.shape[0] + counts.sum())))


def cross_fitted(probabilities: "csr_array", gold: "csr_array", lowest: float = 0) -> "csr_array":
    """Each text's labels by the `best_thresholds` of other texts."""
    from scipy.sparse import vstack

    rows = []
    given = []
    for others, own in intervals.folds(gold.shape[0]):
        rows.append(own)
        given.append(reaching(probabilities[own], best_thresholds(probabilities[others], gold[others], lowest)))
    return vstack(given, "csr")[np.argsort(np.concatenate(rows))]


def best_thresholds(probabilities: "csr_array", gold: "csr_array", lowest: float = 0) -> list[float]:
    """For each label, the threshold of its best F1.

    Rare labels share that of the best micro F1, as their own would be noise. All are above `lowest`, which must be as
    high as any probability that the matrix lacks.
    """
    found = probabilities.tocsc()
    wanted = gold.sum(0)
    labels = np.repeat(np.arange(len(wanted)), np.diff(found.indptr))
    is_right = gold[found.indices, labels] if len(labels) else np.zeros(0, bool)
    thresholds = [_best_threshold(found.data, is_right, wanted.sum(), lowest)] * len(wanted)
    for label in np.flatnonzero(wanted >= _FEWEST_FOR_OWN):
        own = slice(*found.indptr[label : label + 2])
        thresholds[label] = _best_threshold(found.data[own], is_right[own], wanted[label], lowest)
    return thresholds


def _best_threshold(probabilities: np.ndarray, is_right: np.ndarray, wanted: int, lowest: float) -> float:
    """The threshold of the best F1. It lies midway between two probabilities, so that rounding changes no answer."""
    is_right = is_right[probabilities > lowest]
    probabilities = probabilities[probabilities > lowest]
    if not is_right.any():
        return USUAL_THRESHOLD
    order = np.argsort(-probabilities, kind="stable")
    lowest_taken = probabilities[order]
    highest_left = np.append(lowest_taken[1:], lowest)
    f1 = np.cumsum(is_right[order]) / (np.arange(1, len(order) + 1) + wanted)
    best = np.where(lowest_taken > highest_left, f1, -1).argmax()
    return float(lowest_taken[best] + highest_left[best]) / 2
