"""Classifiers that give a text any number of labels."""

import json
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from scipy.sparse import csr_array
from sklearn import metrics

import tfbert
from tests.labelled import write_lines
from tests.support import assert_same_weights, read_lines, read_weights
from tfbert.items.labelled import LabelledText
from tfbert.readers.lines import Line
from tfbert.scoring.label_sets import best_thresholds, cross_fitted, reaching, score_label_sets
from tfbert.tasks.classify.head import ClassifyHead
from tfbert.tasks.classify.kinds import SeveralClasses, Tuning
from tfbert.tasks.evaluation import Result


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
    [scores] = cli("evaluate", run / "model", "--eval", labelled["several"].held_out).json_lines()
    config = json.loads((run / "model/config.json").read_text())
    names = list(config["label2id"])
    gold, predicted = (np.array([np.isin(names, row["labels"]) for row in rows]) for rows in (records, answers))
    probabilities = np.array([[*answer["probabilities"].values()] for answer in answers])
    np.testing.assert_array_equal(predicted, probabilities >= 0.5)
    assert scores["micro_f1"] == pytest.approx(100 * metrics.f1_score(gold, predicted, average="micro"))
    assert scores["micro_f1"] > 80
    assert scores["loss"] == pytest.approx(-np.log(np.where(gold, probabilities, 1 - probabilities)).mean(), 1e-4)
    assert config["tfbert_thresholds"] == [0.5] * 10
    for answer in answers:
        assert answer["labels"] == sorted(answer["labels"], key=answer["probabilities"].get, reverse=True)
    # The last checkpoint's model is the same but for the tuning.
    tuned, last = (read_weights(run), safetensors.numpy.load_file(max(run.glob("checkpoints/*/model.safetensors"))))
    assert (tuned["classifier.bias"] != last["classifier.bias"]).all()


@pytest.mark.slow
@pytest.mark.usefixtures("replaying_here")
def test_the_saved_model_serves_the_tuned_thresholds(run, records, answers, tmp_path):
    serve = tf.saved_model.load(str(tfbert.load(run).export(tmp_path))).signatures["serving_default"]
    found = serve(text=tf.constant([record["text"] for record in records]))
    padded = [answer["labels"] + [""] * (10 - len(answer["labels"])) for answer in answers]
    assert found["labels"].numpy().astype(str).tolist() == padded
    assert found["count"].numpy().tolist() == [len(answer["labels"]) for answer in answers]
    assert found["all_labels"][0].numpy().astype(str).tolist() == list(answers[0]["probabilities"])


@pytest.mark.peer
def test_transformers_gives_the_same_probabilities_and_at_one_half_the_same_labels(run, records, answers):
    from transformers import pipeline

    found = pipeline("text-classification", str(run / "model"), top_k=None)([record["text"] for record in records])
    for theirs, ours in zip(found, answers, strict=True):
        assert {one["label"]: one["score"] for one in theirs} == pytest.approx(ours["probabilities"], abs=1e-5)
        assert {one["label"] for one in theirs if one["score"] >= 0.5} == set(ours["labels"])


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
    found = best_thresholds(csr_array(probabilities), csr_array(gold))
    for columns, threshold in zip([[0], [1], [0, 1, 2, 3], [0, 1, 2, 3]], found, strict=True):
        wanted, given = gold[:, columns].ravel(), probabilities[:, columns].ravel()
        precision, recall, _ = metrics.precision_recall_curve(wanted, given)
        best = (2 * precision * recall / np.maximum(precision + recall, 1e-9)).max()
        assert metrics.f1_score(wanted, given >= threshold) == pytest.approx(best)
    scores = score_label_sets(csr_array(predicted := probabilities >= found), csr_array(gold))
    for average in ("micro", "macro"):
        assert scores[f"{average}_f1"] == pytest.approx(100 * metrics.f1_score(gold, predicted, average=average))


def test_a_cross_fitted_score_is_that_of_fresh_texts_where_a_tuned_one_flatters():
    draw = np.random.default_rng(0)

    def texts(count):
        gold = draw.random((count, 60)) < 0.15
        return csr_array(1 / (1 + np.exp(1 - gold / 2 - draw.normal(size=gold.shape)))), csr_array(gold)

    def scores(held_out, fresh):
        thresholds = best_thresholds(*held_out)
        answers = [(reaching(found, thresholds), gold) for found, gold in (held_out, fresh)]
        return [score_label_sets(*pair)["macro_f1"] for pair in [*answers, (cross_fitted(*held_out), held_out[1])]]

    tuned, fresh, crossed = np.mean([scores(texts(300), texts(3000)) for _ in range(10)], 0)
    assert abs(crossed - fresh) < 1 < 3 < tuned - fresh


def test_scoring_thousands_of_labels_is_exact_and_keeps_no_logit_for_each():
    draw, names = np.random.default_rng(0), [*map(str, range(10_000))]
    kind, results, right, given = SeveralClasses(ClassifyHead(labels=tuple(names))), [], 0, 0
    tracemalloc.start()
    for _ in range(50):
        logits, gold = draw.normal(-8, 2, (20, len(names))).astype(np.float32), draw.integers(len(names), size=20)
        logits[np.arange(20), gold] += 8
        right, given = right + (logits[np.arange(20), gold] >= 0).sum(), given + (logits >= 0).sum()
        items = [LabelledText(Line("a", 1, ""), "", None, labels=(names[label],)) for label in gold]
        results += [Result(item, answer, ()) for item, answer in zip(items, kind.summarise(logits, {}), strict=True)]
    scores = kind.measure(results, Tuning()).scores
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert scores["untuned_micro_f1"] == pytest.approx(200 * right / (given + len(results)))
    assert peak < len(results) * len(names) * 4 / 2  # Half of the logits alone.
