"""A task and a loss from outside, both as docs/tasks.md has them, get what the built-in ones get."""

import json
import re
import sys

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import tfbert
from tests.labelled import write_lines
from tests.support import ROOT, read_metrics
from tfbert import losses

LOSS, TASK = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tasks.md").read_text(), re.S)


def test_an_installed_task_is_trained_scored_and_served_by_the_commands(cli, labelled, tmp_path, monkeypatch):
    (tmp_path / "counting.py").write_text(TASK.partition('TASKS["count"]')[0])
    (metadata := tmp_path / "counting-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: counting\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[tfbert.tasks]\ncount = counting:Count\n")
    records = [{"text": f"{'ba ' * count}{word}", "count": count} for count in range(8) for word in ("be", "bi", "bo")]
    data, run = write_lines(tmp_path / "counts.jsonl", records), tmp_path / "run"
    with monkeypatch.context() as installed:
        installed.syspath_prepend(tmp_path)
        flags = ["--init-from", labelled["tag"].held_out.with_name("start"), "--train", data, "--hold-out", 0.25]
        flags += ["--steps", 3, "--batching", "pack", "--num-buckets", 1, "--output", run]
        [scores] = cli("finetune", "count", *flags).json_lines()
        settings = json.loads((run / "run.json").read_text())["settings"]
        assert (scores["sequences"], settings["optimizer"], settings["learning_rate"]) == (6, "adamw", 1e-3)

        predicted = [answer["count"] for answer in cli("predict", run, "--input", data).json_lines()]
        [evaluated] = cli("evaluate", run, "--eval", data).json_lines()
        errors = np.abs(np.subtract(predicted, [record["count"] for record in records]))
        assert evaluated["absolute_loss"] == pytest.approx(errors.mean(), rel=1e-5)
        assert evaluated["unseen_absolute_loss"] == pytest.approx(scores["absolute_loss"], rel=1e-5)

        version = cli("export", run, "--output", tmp_path / "export").out.strip()
        served = tf.saved_model.load(version)
        answers = served.signatures["serving_default"](text=tf.constant([record["text"] for record in records]))
        np.testing.assert_allclose(answers["count"], predicted, rtol=1e-5)
    del sys.modules["counting"]
    cli("predict", run, "--input", data).assert_refused("'count'", "not installed")


def test_a_file_in_the_folder_of_losses_is_all_that_a_loss_needs(labelled, trained, tmp_path, monkeypatch, eagerly):
    (tmp_path / "label_smoothing.py").write_text(LOSS)
    monkeypatch.setattr(losses, "__path__", [*losses.__path__, str(tmp_path)])
    rows = [json.loads(line) for line in labelled["classify"].held_out.read_text().splitlines()][:8]
    model = tfbert.load(trained("classify"))
    logs = np.log([[*answer["probabilities"].values()] for answer in model.predict(rows)])
    wanted = 0.9 * np.eye(2)[[int(row["label"] == "good") for row in rows]] + 0.05

    def train(loss):
        own = {"steps": 1, "dropout": 0, "batching": "pad", "max_length": 32, "loss": loss, "output": tmp_path / "run"}
        tfbert.finetune("classify", init_from=model, train=rows, **own)

    with pytest.raises(tfbert.UserError, match=r"cosent is for pairs with scores.*cross_entropy or label_smoothing"):
        train("cosent")
    train("label_smoothing")
    expected = -(wanted * scipy.special.log_softmax(logs, 1)).sum(1).mean()
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(tfbert.UserError, match="--loss was label_smoothing and is now not set"):
        train(None)
