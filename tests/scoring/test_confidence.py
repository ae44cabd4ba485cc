"""Temperatures, cut-offs and paired intervals, on simulated answers whose truth is known."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

from tfbert.scoring import abstention
from tfbert.scoring.abstention import Answers, find_cut_off
from tfbert.scoring.calibration import Likeliest, best_temperature, calibration_error
from tfbert.scoring.comparison import Outcomes, Paired


def honest_logits(rows, classes, seed=0):
    """Logits, and classes that are drawn by their probabilities."""
    random = np.random.default_rng(seed)
    logits = 3 * random.normal(size=(rows, classes))
    return logits, (logits + random.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize(("classes", "factor"), [(2, 4), (7, 0.25), (300, 2)])
def test_the_temperature_undoes_a_factor(classes, factor):
    logits, gold = honest_logits(6000, classes)
    answers = Likeliest.of(factor * logits, gold)
    temperature = best_temperature(answers, gold)
    assert temperature == pytest.approx(factor, rel=0.05)
    errors = [calibration_error(own.confidence, own.predicted == gold) for own in (answers, answers.adjusted(factor))]
    assert errors[1] < 0.025 < 0.08 < errors[0]


def test_a_few_rows_that_are_all_right_do_not_make_a_model_certain():
    gold = np.array([0, 1, 0, 1])
    answers = Likeliest.of(np.eye(2)[gold], gold)
    assert 0.73 < answers.adjusted(best_temperature(answers, gold)).confidence.max() < 0.95


def test_leaving_out_unlikely_classes_changes_no_probability():
    logits, gold = honest_logits(50, 400)
    gold[:25] = logits[:25].argmin(1)
    answers = Likeliest.of(logits, gold)
    assert answers.logits.shape == (50, 101)
    np.testing.assert_array_equal(answers.predicted, logits.argmax(1))
    np.testing.assert_allclose(answers.confidence, special.softmax(logits, 1).max(1))
    np.testing.assert_allclose(answers.losses(gold), -special.log_softmax(logits, 1)[np.arange(50), gold])


def test_calibration_error_by_hand():
    confidence, is_right = np.array([0.5, 0.5, 0.95, 1.0]), np.array([True, True, False, True])
    assert calibration_error(confidence, is_right) == pytest.approx((2 * 0.5 + abs(1.95 - 1)) / 4)


def simulated(random, rows, error_at):
    confidence = random.random(rows)
    return Answers(confidence, random.random(rows), random.random(rows) < error_at(confidence))


ERRORS = {
    "falling": lambda confidence: 0.5 * (1 - confidence) ** 3,
    "just too high everywhere": lambda confidence: np.full_like(confidence, 0.0505),
    "worst when surest": lambda confidence: 0.03 + 0.1 * confidence**4,
}


@pytest.mark.parametrize("name", ERRORS)
def test_the_bound_holds_in_95_percent_of_samples(name):
    random = np.random.default_rng(0)
    found = [find_cut_off(*(simulated(random, rows, ERRORS[name]) for rows in (300, 600)), 0.05) for _ in range(400)]
    least = np.array([cut_off.least_probability for cut_off in found])
    broken = sum(ERRORS[name](np.linspace(own, 1, 999)).mean() > 0.05 for own in least if own <= 1)
    assert stats.binomtest(int(broken), 400, 0.05, "greater").pvalue > 0.05
    if name == "falling":  # At best, 74% could be answered.
        assert np.mean(1 - least.clip(max=1)) > 0.55


def test_the_fewest_answers_are_just_enough():
    fewest = abstention.fewest_answers(0.05)
    assert 0.95**fewest <= 0.05 < 0.95 ** (fewest - 1)
    for rows, answers in ((fewest, True), (fewest - 1, False)):
        right = Answers(np.ones(rows), np.ones(rows), np.zeros(rows, bool))
        assert find_cut_off(right, right, 0.05).admits(right).all() == answers


def by_hits(hits):
    return Outcomes([], [], np.asarray(hits, float), np.ones(len(hits)))


@pytest.mark.parametrize(("fixed", "broken"), [(0, 0), (0, 4), (0, 7), (10, 17), (10, 26), (40, 18), (150, 130)])
def test_the_interval_leaves_out_0_when_mcnemars_test_tells_the_models_apart(fixed, broken):
    old, new = np.repeat([[0, 1, 1, 0], [1, 0, 1, 0]], [fixed, broken, 500, 100], 1)
    found = Paired.by_ratio(by_hits(old), by_hits(new)).compare()
    assert found["difference"] == pytest.approx(100 * (new.mean() - old.mean()))
    low, high = found["interval"]
    assert (low > 0 or high < 0) == (bool(fixed + broken) and stats.binomtest(fixed, fixed + broken).pvalue < 0.05)


def test_f1_is_compared_where_the_classes_differ():
    random = np.random.default_rng(0)
    gold = random.choice([*"abc"], 200).tolist()
    rows = [{"label": label} for label in gold]
    old = [label if label != "c" else "gone" for label in gold]
    new = [label if random.random() < 0.9 else "a" for label in gold]
    sides = [Outcomes(rows, answers, np.ones(200), np.ones(200)) for answers in (old, new)]
    found = Paired.by_f1(*sides, None).compare()
    expected = [100 * metrics.f1_score(gold, answers, average="macro") for answers in (old, new)]
    assert [found["old"], found["new"]] == pytest.approx(expected)
    assert found["interval"][0] > 0


@pytest.mark.parametrize("correlation", [stats.pearsonr, stats.spearmanr])
def test_correlations_are_compared_whatever_their_scales(correlation):
    gold, *noises = np.random.default_rng(0).normal(size=(3, 200))
    old, new = 100 * (gold + 0.3 * noises[0]) + 7, gold + noises[1]
    sides = [Outcomes.of_values([{"label": label} for label in gold], values) for values in (old, new)]
    found = Paired.by_correlation(*sides, of_ranks=correlation is stats.spearmanr).compare()
    assert [found["old"], found["new"]] == pytest.approx([100 * correlation(gold, own)[0] for own in (old, new)])
    assert found["interval"][1] < 0
