"""The doubt above which a question is left unanswered."""

import collections
import itertools
from collections.abc import Sequence

import numpy as np

from tfbert.scoring.answers import score_answer
from tfbert.scoring.cross_fitting import folds


def best_threshold(doubts: Sequence[float], predicted: Sequence[str], accepted: Sequence[Sequence[str]]) -> float:
    """The threshold with the highest F1, where a question is left unanswered if its doubt is above it."""
    gains: dict[float, float] = collections.defaultdict(float)  # Of answering over abstaining.
    for doubt, answer, answers in zip(doubts, predicted, accepted, strict=True):
        gains[doubt] += score_answer(answer, answers)[1] - score_answer("", answers)[1]
    levels = sorted(gains)
    # Halfway between two doubts, so that rounding cannot move a question across.
    thresholds = [levels[0] - 1, *((low + high) / 2 for low, high in itertools.pairwise(levels)), levels[-1] + 1]
    totals = itertools.accumulate((gains[level] for level in levels), initial=0.0)
    return max(zip(totals, thresholds, strict=True), key=lambda pair: pair[0])[1]


def cross_fitted_thresholds(
    doubts: Sequence[float], predicted: Sequence[str], accepted: Sequence[Sequence[str]]
) -> list[float]:
    """For each question, the best threshold of the folds that it is not in. One that it helped choose would flatter."""
    rows, thresholds = list(zip(doubts, predicted, accepted, strict=True)), np.zeros(len(doubts))
    for others, own in folds(len(rows)):
        if len(others):
            thresholds[own] = best_threshold(*zip(*(rows[place] for place in others), strict=True))
    return thresholds.tolist()
