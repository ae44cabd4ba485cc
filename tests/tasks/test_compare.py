"""`tfbert compare`, for every task."""

import json
import shutil

import numpy as np
import pandas
import pytest
import safetensors.numpy

import tfbert
from tests.labelled import write_beir, write_lines
from tests.support import read_lines

pytestmark = pytest.mark.usefixtures("eagerly")


def damaged(model, folder):
    """A copy that takes each word for another."""
    shutil.copytree(model, folder)
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    [name] = (name for name in weights if "word_embeddings" in name)
    weights[name][5:] = np.random.default_rng(0).normal(0, 0.01, weights[name][5:].shape)
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("task", ["classify", "several", "regress", "tag", "qa", "embed"])
def test_a_worse_model_fails_the_gate_with_the_scores_of_evaluate(cli, trained, labelled, tmp_path, task):
    good = shutil.copytree(trained(task) / "model", tmp_path / "good")
    bad, data = damaged(good, tmp_path / "bad"), labelled[task].held_out
    outcome = cli("compare", good, bad, "--eval", data, "--output", tmp_path / "changes.csv")
    assert outcome.code == 1, outcome.err
    assert "The new model is worse" in outcome.err
    found = json.loads(outcome.out)
    for side, model in (("old", good), ("new", bad)):
        assert found[side] == pytest.approx(tfbert.load(model).evaluate(data)[found["metric"]], abs=1e-3)
    assert found["interval"][0] < found["difference"] < found["interval"][1] < 0
    changes = pandas.read_csv(tmp_path / "changes.csv")
    assert list(changes.change) == ["broken"] * found["broken"] + ["fixed"] * found["fixed"]
    assert found["broken"] > found["fixed"]

    back = tfbert.load(bad).compare(good, data)
    assert (back["is_worse"], back["fixed"], back["broken"]) == (False, found["broken"], found["fixed"])


def test_a_model_is_as_good_as_itself(cli, trained, labelled):
    [found] = cli("compare", *[trained("classify")] * 2, "--eval", labelled["classify"].held_out).json_lines()
    assert [found[name] for name in ("difference", "interval", "fixed", "broken")] == [0, [0, 0], 0, 0]


def test_the_table_has_the_rows_whose_answers_changed_also_where_the_classes_differ(cli, trained, labelled, tmp_path):
    old = trained("classify")
    rows = [*read_lines(labelled["classify"].held_out), *({"text": "bi " * n, "label": "new"} for n in range(1, 9))]
    train = [{"text": "bi " * n + "bo", "label": "new"} for n in range(1, 9)] + [{"text": "ba ba", "label": "good"}]
    new = tfbert.finetune("classify", init_from=old, train=train, steps=20, learning_rate=0.05, output=tmp_path / "new")
    found = tfbert.load(old).compare(new, rows, output=tmp_path / "changes.jsonl")

    before, after = (model.predict([row["text"] for row in rows]) for model in (tfbert.load(old), new))
    expected = {
        ("fixed" if then["label"] == row["label"] else "broken", row["text"], row["label"], was["label"], then["label"])
        for row, was, then in zip(rows, before, after, strict=True)
        if (was["label"] == row["label"]) != (then["label"] == row["label"])
    }
    written = read_lines(tmp_path / "changes.jsonl")
    assert {tuple(row[name] for name in ("change", "text", "label", "old", "new")) for row in written} == expected
    assert found["fixed"] == 8


def test_rows_that_either_model_trained_on_are_left_out(cli, trained, labelled, tmp_path):
    run, (command, held_out) = trained("classify"), labelled["classify"]
    train = command[command.index("--train") + 1]
    copy = shutil.copytree(run / "model", tmp_path / "copy")
    [found] = cli("compare", copy, run, "--eval", train, held_out).json_lines()
    assert (found["seen_rows"], found["rows"]) == (200, 41)
    cli("compare", run, copy, "--eval", train).assert_refused("neither has seen")


def test_masked_language_models_and_searches_are_compared(cli, shallow, shallow_model, trained, labelled, tmp_path):
    bad = damaged(shallow_model, tmp_path / "bad")
    found = tfbert.load(shallow_model).compare(bad, shallow.held_out)
    assert found["old"] == pytest.approx(tfbert.load(shallow_model).evaluate(shallow.held_out)["mlm_accuracy"])

    beir = write_beir(tmp_path / "beir", read_lines(labelled["embed"].held_out))
    [found] = cli("compare", shallow_model, trained("embed"), "--eval", beir).json_lines()
    assert found["new"] == pytest.approx(tfbert.load(trained("embed")).evaluate(beir)[f"unseen_{found['metric']}"])
    assert found["interval"][0] > 0


def test_what_cannot_be_compared_is_refused_with_another_exit_code(cli, trained, labelled, tmp_path):
    run, data = trained("classify"), labelled["classify"].held_out
    cli("compare", run, run).assert_refused("--eval")
    cli("compare", run, tmp_path / "none", "--eval", data).assert_refused("none")
    cli("compare", run, trained("tag"), "--eval", data).assert_refused("`classify`", "`tag`")
    cli("compare", run, run, "--eval", data, "--output", data).assert_refused("--output")
    cli("compare", run, run, "--eval", write_lines(tmp_path / "bare.jsonl", [{"text": "ba"}])).assert_refused("label")
