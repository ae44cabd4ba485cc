"""Calibration, the decision for skewed classes, --max-error, and the baseline beside them."""

import json
import random
import shutil

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import tfbert
from tests.jobs import EAGERLY, run_job, two_ranks
from tests.labelled import write_lines
from tests.server.clients import metrics, predictions
from tests.serving.client import as_predicted, query
from tests.support import assert_alike, assert_same_weights, read_lines, read_weights
from tests.tasks.classify.test_few_labels import STILL, config_of, scores_of
from tests.tasks.classify.tickets import STRANGE, draw_tickets
from tfbert.modeling import novelty

STRANGE_ROWS = [{"text": " ".join(random.Random(seed).choices(STRANGE, k=9))} for seed in range(100)]


@pytest.mark.usefixtures("eagerly")
def test_probabilities_mean_what_they_say_and_the_run_scores_the_saved_model(cli, tickets, probed, tmp_path):
    timid, run = shutil.copytree(probed / "model", tmp_path / "timid"), tmp_path / "run"
    weights = {name: values / 4 if "classifier" in name else values for name, values in read_weights(probed).items()}
    safetensors.numpy.save_file(weights, timid / "model.safetensors")
    assert cli(*tickets.command, *STILL, "--init-from", timid, "--eval", tickets.dev, "--output", run).code == 0
    rows = read_lines(tickets.test)

    def gap(model):
        answers = tfbert.load(model).predict([row["text"] for row in rows])
        pairs = zip(answers, rows, strict=True)
        return abs(np.mean([answer["score"] - (answer["label"] == row["label"]) for answer, row in pairs]))

    assert gap(run) < 0.03 < 0.2 < gap(timid)
    again = tfbert.load(run).evaluate(tickets.dev)
    for name in ("accuracy", "calibration_error", "loss"):
        assert scores_of(run)[name] == pytest.approx(again[name], abs=1e-5)


@pytest.mark.usefixtures("eagerly")
def test_a_rare_class_gets_a_decision_that_finds_it(tickets, tmp_path):
    train, dev, test = (
        draw_tickets(count, seed, ["card"] * 9 + ["fee"], clarity=0.15) for seed, count in enumerate([900, 900, 1500])
    )
    keywords = {"init_from": tickets.folder / "start", "train": train, "eval": dev, "steps": 1, "learning_rate": 1e-9}
    tuned = tfbert.finetune("classify", **keywords, output=tmp_path / "tuned")
    plain = tfbert.finetune("classify", **keywords, calibrate=False, output=tmp_path / "plain")
    assert tuned.scores["untuned_f1"] == pytest.approx(plain.scores["f1"])
    assert tuned.evaluate(test)["f1"] > plain.evaluate(test)["f1"] + 5


def test_the_baseline_is_as_good_as_scikit_learns_on_the_words(tickets, abstaining):
    from sklearn import feature_extraction, pipeline, svm

    words = feature_extraction.text.TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    few, dev = (
        [[row[name] for row in read_lines(path)] for name in ("text", "label")] for path in (tickets.few, tickets.dev)
    )
    expected = 100 * pipeline.make_pipeline(words, svm.LinearSVC()).fit(*few).score(*dev)
    scores = scores_of(abstaining)
    assert scores["tfidf_accuracy"] == pytest.approx(expected, abs=1.5)
    assert f"TF-IDF with a linear model gets {scores['tfidf_accuracy']:.1f}" in scores["verdict"]


@pytest.mark.parametrize(("task", "score"), [("several", "micro_f1"), ("regress", "pearson")])
def test_other_kinds_of_label_have_a_baseline_too(trained, task, score):
    scores = scores_of(trained(task))
    assert scores[f"tfidf_{score}"] > 50
    assert "TF-IDF" in scores["verdict"]


def test_the_answers_keep_to_the_bound_and_strange_texts_get_none(tickets, abstaining):
    model = tfbert.load(abstaining)
    rows = draw_tickets(1000, 7)
    answers = model.predict([row["text"] for row in rows])
    wrong = [
        answer["label"] != row["label"] for answer, row in zip(answers, rows, strict=True) if not answer["abstain"]
    ]
    assert len(wrong) > 800
    assert np.mean(wrong) < 0.1
    scores = model.evaluate(rows)
    assert (scores["coverage"], scores["answered_error"]) == pytest.approx((len(wrong) / 10, 100 * np.mean(wrong)))
    assert model.evaluate(tickets.dev)["coverage"] == pytest.approx(model.scores["coverage"], abs=0.2)

    strange = model.predict(STRANGE_ROWS)
    least = config_of(abstaining)["tfbert_abstention"]["least_probability"]
    assert sum(not answer["abstain"] for answer in strange) < 10 < sum(answer["score"] >= least for answer in strange)


@pytest.mark.usefixtures("eagerly")
def test_the_reserved_rows_choose_nothing_but_the_cut_off(cli, tickets, tmp_path):
    from tfbert.tasks.classify.one_class import _RESERVING

    rows = read_lines(tickets.dev)
    spoilt = [row | {"label": "card"} if _RESERVING.draws(row["text"]) else row for row in rows]
    for name, own in (("sound", rows), ("spoilt", spoilt)):
        flags = ["--eval", write_lines(tmp_path / f"{name}.jsonl", own), "--max-error", 0.1, "--steps", 2]
        assert cli(*tickets.command, *flags, "--unlabelled", tickets.pool, "--output", tmp_path / name).code == 0
    assert_same_weights(read_weights(tmp_path / "spoilt"), read_weights(tmp_path / "sound"), 0)
    assert scores_of(tmp_path / "spoilt")["coverage"] == 0 < scores_of(tmp_path / "sound")["coverage"]
    assert "abstains on every text" in scores_of(tmp_path / "spoilt")["verdict"]

    gate = cli("compare", tmp_path / "sound", tmp_path / "spoilt", "--eval", tickets.test)
    assert (gate.code, json.loads(gate.out)["difference"], "It answers 0.0% of the texts" in gate.err) == (1, 0, True)
    cli("export", tmp_path / "spoilt", "--output", tmp_path / "serving").assert_refused("abstains on every text")


def test_a_bound_that_cannot_be_shown_is_refused_before_training(cli, tickets, labelled, tmp_path):
    def refused(*flags):
        return cli(*flags, "--max-error", 0.05, "--output", tmp_path / "run")

    few = write_lines(tmp_path / "dev.jsonl", draw_tickets(60, 5))
    refused(*tickets.command, "--eval", few).assert_refused("60 held-out rows are too few", "about 88")
    refused(*tickets.command).assert_refused("--eval FILES or --hold-out")
    refused(*tickets.command, "--eval", tickets.few).assert_refused("not trained on")
    refused(*labelled["regress"].command).assert_refused("one class each")
    cli(*tickets.command, "--max-error", 5, "--output", tmp_path / "run").assert_refused("for 5%, give 0.05")
    assert not list(tmp_path.glob("run/checkpoints/*"))


@pytest.mark.usefixtures("eagerly")
def test_an_update_abstains_too_unless_it_is_told_not_to(cli, tickets, abstaining, tmp_path):
    update = ["finetune", "classify", "--init-from", abstaining, "--train", tickets.few, *STILL]
    cli(*update, "--output", tmp_path / "blind").assert_refused("--max-error 1")
    assert cli(*update, "--eval", tickets.test, "--output", tmp_path / "june").code == 0
    assert config_of(tmp_path / "june")["tfbert_abstention"]["max_error"] == 0.1
    assert cli(*update, "--max-error", 1, "--output", tmp_path / "all").code == 0
    assert "abstain" not in tfbert.load(tmp_path / "all").predict(["ba be"])[0]
    assert not (tmp_path / "all/model" / novelty.FILE).exists()
    assert tfbert.load(abstaining).compare(tmp_path / "all", tickets.test)["is_worse"]
    assert not tfbert.load(tmp_path / "all").compare(abstaining, tickets.test)["is_worse"]


def test_a_copy_without_its_distances_gives_no_answers(cli, tickets, abstaining, tmp_path):
    copy = shutil.copytree(abstaining / "model", tmp_path / "copy", ignore=shutil.ignore_patterns(novelty.FILE))
    cli("predict", copy, "--input", tickets.few).assert_refused(novelty.FILE)


@pytest.mark.parametrize("step", [0, 2, 4])
def test_a_killed_run_ends_with_the_same_bits(cli, tickets, abstaining, tmp_path, step):
    run = shutil.copytree(abstaining, tmp_path / "run")
    shutil.rmtree(run / "model")
    (run / "eval.json").unlink()
    for checkpoint in sorted((run / "checkpoints").iterdir())[step + 1 :]:
        shutil.rmtree(checkpoint)
    assert cli(*tickets.abstaining_command, "--output", run).code == 0
    for name in ("model/model.safetensors", f"model/{novelty.FILE}", "model/config.json", "eval.json"):
        assert (run / name).read_bytes() == (abstaining / name).read_bytes(), name


@pytest.mark.slow
def test_two_ranks_give_the_same_model_and_pick_the_same_rows(tickets, abstaining, tmp_path):
    run = tmp_path / "run"
    outcome = run_job(two_ranks("gloo", *tickets.abstaining_command, "--accumulate", 2, "--output", run), run, EAGERLY)
    assert outcome.code == 0, outcome.err
    assert_same_weights(read_weights(run), read_weights(abstaining), 1e-3)
    assert_alike(config_of(run)["tfbert_abstention"], config_of(abstaining)["tfbert_abstention"])

    flags = ["--input", tickets.pool, "--count", 9, "--output", tmp_path / "next.jsonl"]
    outcome = run_job(two_ranks("gloo", "select", abstaining, *flags), None, EAGERLY)
    assert outcome.code == 0, outcome.err
    assert read_lines(tmp_path / "next.jsonl") == tfbert.load(abstaining).select(tickets.pool, 9)


@pytest.mark.slow
@pytest.mark.usefixtures("replaying_here")
def test_the_export_abstains_alike_and_its_8_bit_file_keeps_a_bound_of_its_own(cli, tickets, abstaining, tmp_path):
    import onnxruntime

    export = ["export", abstaining, "--quantize", "int8", "--output", tmp_path]
    cli(*export).assert_refused("cut-off of its own")
    assert cli(*export, "--eval", tickets.test).code == 0
    rows = [{"text": row["text"]} for row in [*draw_tickets(300, 7), *STRANGE_ROWS[:20]]]
    served = query(tf.saved_model.load(tmp_path / "1").signatures["serving_default"], rows)
    assert_alike([as_predicted(row) for row in served], tfbert.load(abstaining).predict(rows))

    facts = json.loads((tmp_path / "1/assets.extra/tfbert.json").read_text())
    cut_off = facts["int8"]["abstention"]
    assert facts["abstention"] == config_of(abstaining)["tfbert_abstention"] != cut_off
    session = onnxruntime.InferenceSession(tmp_path / "1/assets.extra/model_int8.onnx")
    tokens = (abstaining / "model/vocab.txt").read_text().split()
    wrong = []
    for row in read_lines(tickets.test):
        ids = np.array([[tokens.index(word) for word in f"[CLS] {row['text']} [SEP]".split()]])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        [logits], [distance] = session.run(["logits", "distance"], inputs)
        if max(tf.nn.softmax(logits)) >= cut_off["least_probability"] and distance <= cut_off["greatest_distance"]:
            wrong.append(facts["labels"][logits.argmax()] != row["label"])
    assert len(wrong) / 8 == pytest.approx(facts["int8"]["int8_scores"]["coverage"], abs=0.2)
    assert 100 * np.mean(wrong) == pytest.approx(facts["int8"]["int8_scores"]["answered_error"], abs=0.2)

    with tfbert.serve(tmp_path, port=0, name="toy") as url:
        answers = predictions(url, [row["text"] for row in read_lines(tickets.test)])
        assert sum(not answer["abstain"] for answer in answers) == len(wrong)
        assert metrics(url)["tfbert_abstain_answers_total"] == len(answers) - len(wrong)


def test_the_report_draws_coverage_against_error(cli, abstaining, tmp_path):
    assert cli("report", abstaining, "--output", tmp_path / "report.html").code == 0
    assert "Texts answered" in (tmp_path / "report.html").read_text()
    curve = scores_of(abstaining)["coverage_curve"]
    assert [point["coverage"] for point in curve] == sorted(point["coverage"] for point in curve)
    assert curve[len(curve) // 2]["answered_error"] < curve[-1]["answered_error"]
