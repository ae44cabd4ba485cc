import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from tests.support import python
from tfbert.scoring.answers import best_threshold, cross_fitted_thresholds, score_answer, score_answers
from tfbert.scoring.classes import score_classes, score_values
from tfbert.scoring.entities import find_entities, score_entities, tags_of_parts


@pytest.mark.parametrize(
    ("data", "predictions", "expected"),
    [
        ("dev-v1.1", "v1.1-bert-ensemble", {"exact": 86.206, "f1": 92.196}),
        (
            "dev-v2.0-rebuilt",
            "v2.0-bert-single",
            {"exact": 78.742, "f1": 81.775, "HasAns_exact": 74.106, "HasAns_f1": 80.182, "NoAns_exact": 83.364},
        ),
    ],
)
def test_published_predictions_get_their_official_scores_without_tensorflow(real_data, data, predictions, expected):
    code = "import sys; sys.modules['tensorflow'] = None; from tfbert.cli.main import main; main()"
    flags = [
        "--data",
        real_data / f"squad/{data}.json",
        "--predictions",
        real_data / f"squad/predictions/{predictions}.json",
    ]
    [scores] = python("-c", code, "score", "qa", *flags).json_lines()
    assert {name: round(scores[name], 3) for name in expected} == expected


def test_answers():
    assert score_answer("The  Cat!", ["a dog", "cat"]) == (1, 1)
    assert score_answer("black cat", ["cat"]) == (0, pytest.approx(2 / 3))
    assert [score_answer(answer, []) for answer in ("", "cat", None)] == [(1, 1), (0, 0), (0, 0)]


@given(st.lists(st.tuples(st.integers(-3, 3), st.sampled_from([[], ["x"], ["x y"], ["z"]])), min_size=1, max_size=12))
def test_no_threshold_beats_the_tuned_one(questions):
    doubts, accepted = zip(*questions, strict=True)

    def f1(threshold):
        return score_answers(["x" if doubt <= threshold else "" for doubt in doubts], accepted)["f1"]

    assert f1(best_threshold(doubts, ["x"] * len(doubts), accepted)) == pytest.approx(max(map(f1, range(-4, 4))))


def test_no_question_is_scored_by_a_threshold_that_it_helped_choose():
    doubts, predicted = [0, 1, 2, 3, 4], ["x"] * 5
    accepted = [["x"], ["x"], ["x"], [], []]
    assert cross_fitted_thresholds(doubts, predicted, accepted) == [2.5, 2.5, 2, 3, 2.5]
    assert cross_fitted_thresholds([7], ["x"], [[]]) == [0]


def score_tags(predicted, gold):
    return score_entities(*([set(find_entities(tags)) for tags in side] for side in (predicted, gold)))


@given(
    st.lists(st.tuples(st.sampled_from(["O", "NN", *(f"{p}-{x}" for p in "BIMESLU" for x in "xy")]), st.integers(1, 3)))
)
def test_splitting_words_keeps_every_entity_whole(words):
    owners = [number for number, (_, parts) in enumerate(words) for _ in range(parts)]
    split = find_entities([part for tag, parts in words for part in tags_of_parts(tag, parts)])
    assert [(label, owners[first], owners[last]) for label, first, last in split] == find_entities(
        [t for t, _ in words]
    )


def test_entities_in_every_scheme():
    expected = [("A", 0, 1), ("A", 2, 2), ("B", 4, 4)]
    for tags in ("B-A I-A B-A O B-B", "I-A I-A B-A O I-B", "B-A E-A S-A O S-B", "B-A L-A U-A O U-B"):
        assert find_entities(tags.split()) == expected


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.lists(st.tuples(*[st.sampled_from(["O", "B-A", "I-A", "B-B", "I-B"])] * 2), min_size=1), min_size=1))
def test_entity_scores_are_seqevals(sentences):
    from seqeval import metrics

    predicted, gold = ([[pair[side] for pair in sentence] for sentence in sentences] for side in (0, 1))
    for name, value in score_tags(predicted, gold).items():
        assert value == pytest.approx(100 * getattr(metrics, f"{name}_score")(gold, predicted))


def test_classes_and_values():
    scores = score_classes([1, 1, 0, 0, 0], [1, 0, 1, 1, 0], 1)
    assert scores == pytest.approx({"accuracy": 40, "f1": 40, "macro_f1": 40, "matthews": -100 / 6})
    assert [score_classes([1, 0, 0, 0], [1, 1, 0, 0], label)["f1"] for label in (0, 1)] == pytest.approx([80, 200 / 3])
    assert score_values([1, 2, 4], [1, 2, 3]) == pytest.approx({"pearson": 98.198, "spearman": 100}, abs=1e-3)
    assert score_values([1, 1], [1, 2]) == {"pearson": 0, "spearman": 0}


def test_tags_without_a_kind_still_make_whole_entities():
    assert score_tags([["B", "I", "O", "B"]], [["B", "I", "I", "B"]])["f1"] == 50


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1))
def test_matthews_and_macro_f1_are_scikit_learn_s(pairs):
    predicted, gold = zip(*pairs, strict=True)
    with warnings.catch_warnings(action="ignore"):
        expected = 100 * metrics.matthews_corrcoef(gold, predicted)
    scores = score_classes(predicted, gold)
    assert scores["matthews"] == pytest.approx(expected)
    assert scores["macro_f1"] == pytest.approx(100 * metrics.f1_score(gold, predicted, average="macro"))
