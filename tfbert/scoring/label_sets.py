"""Scores and thresholds where a text has any number of labels. Arrays have the shape [texts, labels]."""

import numpy as np

USUAL_THRESHOLD = 0.5
_FEWEST_FOR_OWN = 30  # Held-out texts that a label needs for a threshold of its own.


def score_label_sets(predicted: np.ndarray, gold: np.ndarray) -> dict[str, float]:
    """`macro_f1` is the mean over the labels that were wanted or predicted."""
    right, named = (predicted & gold).sum(0), predicted.sum(0) + gold.sum(0)
    each = 200 * right[named > 0] / named[named > 0]
    return {
        "micro_f1": float(200 * right.sum() / max(named.sum(), 1)),
        "macro_f1": float(each.sum() / max(len(each), 1)),
        "precision": float(100 * right.sum() / max(predicted.sum(), 1)),
        "recall": float(100 * right.sum() / max(gold.sum(), 1)),
    }


def best_thresholds(probabilities: np.ndarray, gold: np.ndarray) -> list[float]:
    """For each label, that of its best F1. Rare labels share that of the best micro F1, as their own would be noise."""
    shared = _best_threshold(probabilities.ravel(), gold.ravel())
    return [
        _best_threshold(found, wanted) if wanted.sum() >= _FEWEST_FOR_OWN else shared
        for found, wanted in zip(probabilities.T, gold.T, strict=True)
    ]


def _best_threshold(probabilities: np.ndarray, gold: np.ndarray) -> float:
    """It lies midway between two probabilities, so that rounding elsewhere does not change an answer."""
    if not gold.any():
        return USUAL_THRESHOLD
    order = np.argsort(-probabilities, kind="stable")
    lowest_taken = probabilities[order]
    highest_left = np.append(lowest_taken[1:], 0)
    f1 = np.cumsum(gold[order]) / (np.arange(1, len(order) + 1) + gold.sum())
    best = np.where(lowest_taken > highest_left, f1, -1).argmax()
    return float(lowest_taken[best] + highest_left[best]) / 2
