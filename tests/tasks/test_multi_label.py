"""Classifiers that give a text any number of labels."""

import json

import numpy as np
import pytest
import tensorflow as tf
from sklearn import metrics

import tfbert
from tests.labelled import write_lines
from tests.support import assert_same_weights, read_lines, read_weights
from tfbert.scoring.label_sets import best_thresholds, score_label_sets


@pytest.fixture(scope="module")
def run(trained):
    return trained("several")


@pytest.fixture(scope="module")
def records(labelled):
    return read_lines(labelled["several"].held_out)


@pytest.fixture(scope="module")
def answers(run, records):
    return tfbert.load(run).predict(records)


def test_its_scores_and_its_loss_are_those_of_its_predictions(cli, labelled, run, records, answers):
    scores, config = (json.loads((run / name).read_text()) for name in ("eval.json", "model/config.json"))
    names = list(config["label2id"])
    gold, predicted = (np.array([np.isin(names, row["labels"]) for row in rows]) for rows in (records, answers))
    probabilities = np.array([[*answer["probabilities"].values()] for answer in answers])
    np.testing.assert_array_equal(predicted, probabilities >= config["tfbert_thresholds"])
    assert scores["micro_f1"] == pytest.approx(100 * metrics.f1_score(gold, predicted, average="micro"))
    assert scores["micro_f1"] > 80
    assert scores["loss"] == pytest.approx(-np.log(np.where(gold, probabilities, 1 - probabilities)).mean(), 1e-4)
    assert (len(names), 0.5 in config["tfbert_thresholds"]) == (10, False)
    for answer in answers:
        assert answer["labels"] == sorted(answer["labels"], key=answer["probabilities"].get, reverse=True)
    [again] = cli("evaluate", run / "model", "--eval", labelled["several"].held_out).json_lines()
    assert (again["macro_f1"], again["per_class"]) == (scores["macro_f1"], scores["per_class"])


@pytest.mark.slow
def test_the_saved_model_serves_the_tuned_thresholds(run, records, answers, tmp_path):
    serve = tf.saved_model.load(str(tfbert.load(run).export(tmp_path))).signatures["serving_default"]
    found = serve(text=tf.constant([record["text"] for record in records]))
    padded = [answer["labels"] + [""] * (10 - len(answer["labels"])) for answer in answers]
    assert found["labels"].numpy().astype(str).tolist() == padded
    assert found["count"].numpy().tolist() == [len(answer["labels"]) for answer in answers]
    assert found["all_labels"][0].numpy().astype(str).tolist() == list(answers[0]["probabilities"])


@pytest.mark.peer
def test_transformers_gives_the_same_probabilities(run, records, answers):
    from transformers import pipeline

    [theirs] = pipeline("text-classification", str(run / "model"), top_k=None)([records[0]["text"]])
    assert {one["label"]: one["score"] for one in theirs} == pytest.approx(answers[0]["probabilities"], abs=1e-5)


def test_joined_labels_need_the_flag_and_then_train_as_lists_do_in_any_layout(
    cli, shallow_model, records, tmp_path, eagerly
):
    (joined := tmp_path / "a.tsv").write_text(
        "".join(f"{row['text']}\t{','.join(row['labels'])}\tid\n" for row in records)
    )
    common = [
        "finetune",
        "classify",
        "--init-from",
        shallow_model,
        "--steps",
        2,
        "--max-length",
        32,
        "--batching",
        "pack",
    ]
    by_number = [*common, "--train", joined, "--text-column", 1, "--label-column", 2, "--output", tmp_path / "joined"]
    cli(*by_number, "--skip-bad-records").assert_refused("several labels", "--multi-label")
    assert cli(*by_number, "--multi-label", "--accumulate", 3).code == 0
    listed = [*common, "--train", write_lines(tmp_path / "a.jsonl", records), "--output", tmp_path / "listed"]
    cli(*listed, "--no-multi-label").assert_refused("a list of several labels")
    assert "The labels are lists" in cli(*listed).err
    assert_same_weights(read_weights(tmp_path / "joined"), read_weights(tmp_path / "listed"), 1e-5)
    assert "This run has finished" in cli(*listed).err


def test_thresholds_are_the_best_there_are_and_scores_are_scikit_learns():
    draw = np.random.default_rng(0)
    gold = draw.random((300, 4)) < [0.5, 0.2, 0.03, 0.02]
    probabilities = (draw.random(gold.shape) * 0.6 + gold * [0.4, 0.2, 0.3, 0.3]).round(2)  # With ties.
    found = best_thresholds(probabilities, gold)
    for columns, threshold in zip([[0], [1], [0, 1, 2, 3], [0, 1, 2, 3]], found, strict=True):
        wanted, given = gold[:, columns].ravel(), probabilities[:, columns].ravel()
        precision, recall, _ = metrics.precision_recall_curve(wanted, given)
        best = (2 * precision * recall / np.maximum(precision + recall, 1e-9)).max()
        assert metrics.f1_score(wanted, given >= threshold) == pytest.approx(best)
    scores = score_label_sets(predicted := probabilities >= found, gold)
    for average in ("micro", "macro"):
        assert scores[f"{average}_f1"] == pytest.approx(100 * metrics.f1_score(gold, predicted, average=average))
