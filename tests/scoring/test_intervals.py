"""Intervals against SciPy's, and against how often they hold the truth."""

import numpy as np
import pytest
from scipy import stats

from tfbert.scoring import intervals
from tfbert.scoring.classes import class_intervals, score_classes


@pytest.mark.parametrize("right", [0, 7, 40])
def test_an_accuracys_is_wilsons(right):
    expected = stats.binomtest(right, 40).proportion_ci(method="wilson")
    assert intervals.of_ratio(np.arange(40) < right) == pytest.approx(100 * np.array(expected), abs=0.01)


def test_a_correlations_is_fishers():
    x, noise = np.random.default_rng(0).normal(size=(2, 50))
    found = stats.pearsonr(x, x + noise)
    assert intervals.of_correlation(100 * found[0], 50) == pytest.approx(
        100 * np.array(found.confidence_interval()), abs=0.01
    )


def test_those_of_f1_hold_the_true_score_19_times_in_20():
    draw = np.random.default_rng(0)
    gold = (draw.random((200, 300)) < 0.1).astype(int)
    predicted = gold ^ (draw.random(gold.shape) < 0.08)
    truth = score_classes(predicted.ravel(), gold.ravel(), 1)
    found = [class_intervals(ours, theirs, 1) for ours, theirs in zip(predicted, gold, strict=True)]
    for name in ("f1", "macro_f1"):
        assert 0.91 <= np.mean([one[name][0] <= truth[name] <= one[name][1] for one in found]) <= 0.99
