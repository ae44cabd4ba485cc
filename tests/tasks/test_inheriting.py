"""What a starting model's head knows is kept, and a run's length follows its texts."""

import json
import shutil

import numpy as np
import pytest

import tfbert
from tests.labelled import write_lines
from tests.support import CONFIG, VOCABULARY, assert_same_weights, read_weights
from tfbert.modeling import save_model
from tfbert.tasks.classify.head import ClassifyHead
from tfbert.tasks.classify.model import ClassifyModel

pytestmark = pytest.mark.usefixtures("eagerly")


@pytest.fixture
def go_on(cli, tmp_path):
    """Trains a head with the labels `before` on texts with those of `now`. Gives its labels, and both heads' rows."""

    def run(before, now, *flags):
        if before:
            head = ClassifyHead(architectures=["BertForSequenceClassification"], labels=tuple(before))
            save_model(tmp_path / "model", ClassifyModel(CONFIG, 5, "float32", head), CONFIG, VOCABULARY)
            vars(run)["old"] = read_weights(tmp_path)["classifier.weight"]
        key = "labels" if isinstance(now[0], list) else "label"
        train = write_lines(tmp_path / "a.jsonl", [{"text": "ba " * n, key: label} for n, label in enumerate(now, 1)])
        usual = ["--train", train, "--steps", 2, "--num-buckets", 1, "--weight-decay", 0, "--learning-rate", 0]
        outcome = cli(
            "finetune", "classify", "--init-from", tmp_path / "model", *usual, *flags, "--output", tmp_path / "run"
        )
        assert outcome.code == 0, outcome.err
        config = json.loads((tmp_path / "run/model/config.json").read_text())
        return list(config["label2id"]), run.old, read_weights(tmp_path / "run")["classifier.weight"]

    return run


@pytest.mark.parametrize(
    ("before", "now", "flags", "labels", "rows"),
    [
        ("dcba", "ac", [], "dcba", [0, 1, 2, 3]),
        ("dcba", "ac", ["--drop-labels"], "ca", [1, 3]),
        ("cb", "abc", [], "cba", [0, 1]),
        ("CBA", "ab", [], "Cba", [0, 1, 2]),
        (["LABEL_0", "LABEL_1", "LABEL_2"], "20", [], "012", [0, 1, 2]),
        ("xy", "ab", [], "ab", []),
    ],
)
def test_rows_follow_their_labels(go_on, before, now, flags, labels, rows):
    found, old, new = go_on(list(before), list(now), *flags)
    assert found == list(labels)
    np.testing.assert_array_equal(new[: len(rows)], old[rows])
    assert not np.isin(new[len(rows) :], old).any()


@pytest.mark.parametrize("now", [["a", "b"], [["a"], ["a", "b"]]], ids=["one", "several"])
def test_a_label_that_the_data_lacks_is_not_trained_away_also_without_the_starting_model(go_on, tmp_path, now):
    flags = ["--learning-rate", 0.01, "--checkpoint-every", 1, "--warmup-steps", 0]
    _, old, new = go_on(list("abc"), now, *flags)
    assert (new != old).any(1).tolist() == [True, True, False]
    expected = read_weights(tmp_path / "run")
    for lost in ("model", "run/model", "run/checkpoints/step-00000002"):
        shutil.rmtree(tmp_path / lost)
    go_on(None, now, *flags)
    assert_same_weights(read_weights(tmp_path / "run"), expected, 0)


def test_two_classes_are_scored_as_two_beside_those_that_the_head_keeps(go_on, tmp_path):
    assert go_on(["angry", "other"], ["spam", "other", "other"])[0] == ["angry", "other", "spam"]
    assert tfbert.load(tmp_path / "run").evaluate(tmp_path / "a.jsonl")["positive_label"] == "spam"


def test_a_reranker_must_be_told_which_of_two_other_labels_is_yes(go_on):
    with pytest.raises(AssertionError, match="Say which with --positive-label"):
        go_on(["LABEL_0"], ["apt", "off"])
    _, [old], new = go_on(None, ["apt", "off"], "--positive-label", "apt")
    np.testing.assert_allclose(new[0] - new[1], old)


def test_a_rerankers_logit_becomes_the_odds_of_yes(go_on, tmp_path):
    assert go_on(["LABEL_0"], [1, 0])[0] == ["0", "1"]
    [old], [new] = (tfbert.load(tmp_path / name).predict(["be bi"]) for name in ("model", "run"))
    assert new["probabilities"]["1"] == pytest.approx(1 / (1 + np.exp(-old["value"])), 1e-5)


@pytest.mark.parametrize(("flags", "length"), [([], 48), (["--max-length", 20], 20)])
def test_a_text_is_read_up_to_the_models_limit_and_the_folder_says_so(cli, shallow_model, tmp_path, flags, length):
    rows = [{"text": "bi " * 40 + word, "label": word} for word in ("ba", "be")]
    flags = [*flags, "--train", write_lines(tmp_path / "a.jsonl", rows), "--steps", 1, "--micro-batch-tokens", 400]
    outcome = cli("finetune", "classify", "--init-from", shallow_model, *flags, "--output", tmp_path / "run")
    assert ("clipped" in outcome.err, f"x {4 if length == 48 else 2} micro" in outcome.err) == (length < 48, True)
    assert json.loads((tmp_path / "run/model/tokenizer_config.json").read_text())["model_max_length"] == length
    answers = tfbert.load(tmp_path / "run").predict([*(row["text"] for row in rows), "bi " * 50])
    assert [answer["truncated"] for answer in answers] == [length < 48, length < 48, True]
    assert (answers[0]["probabilities"] == answers[1]["probabilities"]) == (length < 48)
