"""A task and a loss from outside, both as docs/tasks.md has them, get what the built-in ones get."""

import json
import re
import sys
import types

import numpy as np
import pytest
import safetensors.numpy
import scipy.special
import tensorflow as tf

import tfbert
from tests.labelled import write_lines
from tests.support import ROOT, read_metrics
from tfbert import losses
from tfbert.tasks import TASKS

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


# The docs' task, with a setting, a head whose size follows the data, and a function that makes its rows.
RICHER = """
@dataclasses.dataclass(frozen=True, kw_only=True)
class ScaledSettings(tfbert.config.ReadingSettings):
    scale: "float" = tfbert.config.option(1.0, "Multiplies the answers.", commands=["predict"])

@dataclasses.dataclass(frozen=True, kw_only=True)
class SizedHead(tfbert.tasks.Head):
    most: int = 0

class ScaledPipeline(Pipeline):
    def __init__(self, scale):
        self.scale = scale

    def decode(self, logits, items, count):
        return {"count": self.scale * tf.exp(logits)}

EXTRA = {"count": 0}

def label_of(item):
    return float(item["count"] + EXTRA["count"])

class Scaled(Count):
    name = "scaled"
    settings_type = ScaledSettings
    head_type = SizedHead

    def describe_head(self, items, start):
        return SizedHead(most=max(item["count"] for item in items))

    def add_labels(self, item, rows, counts):
        rows[0]["count"] = label_of(item)

    def model(self, config, seed=0, dtype="float32"):
        return CountModel(config, seed, dtype, self.name, self.head.most, self.head)

    def pipeline(self):
        return ScaledPipeline(self.settings.scale)
"""


@pytest.fixture
def train_scaled(labelled, tmp_path, monkeypatch, eagerly):
    """Trains the richer task for a step, after replacing a piece of its code."""

    def train(output, edit=("", ""), most=3, **own):
        module = types.ModuleType("scaling")
        monkeypatch.setitem(sys.modules, "scaling", module)
        source = "import dataclasses\n" + TASK.partition('TASKS["count"]')[0] + RICHER
        exec(source.replace(*edit), vars(module))
        TASKS["scaled"] = module.Scaled
        data = write_lines(tmp_path / f"{most}.jsonl", [{"text": "ba " * n, "count": n} for n in range(1, most + 1)])
        own = {"init_from": labelled["tag"].held_out.with_name("start"), "steps": 1, "batching": "pad"} | own
        return tfbert.finetune("scaled", train=data, max_length=16, output=tmp_path / output, **own)

    yield train
    del TASKS["scaled"]


def test_a_model_folder_remembers_its_tasks_settings_and_predict_can_overrule_them(train_scaled, tmp_path):
    [answer] = train_scaled("run", scale=10).predict("ba")
    alone = tfbert.load(tmp_path / "run/model")
    assert alone.predict("ba") == [answer]
    assert alone.predict("ba", scale=1)[0]["count"] == pytest.approx(answer["count"] / 10)


def test_a_model_gets_a_new_head_for_data_that_calls_for_another_size(train_scaled, tmp_path):
    train_scaled("second", most=2, init_from=train_scaled("first"))
    assert safetensors.numpy.load_file(tmp_path / "second/model/model.safetensors")["scaled.weight"].shape[0] == 2


@pytest.mark.parametrize("edit", [('{"count": 0}', '{"count": 50}'), ("] + EXTRA", "] + 50 + EXTRA")])
def test_edited_code_neither_resumes_a_run_nor_reuses_its_rows(train_scaled, tmp_path, edit):
    train_scaled("run")
    train_scaled("run", ("\nEXTRA", "\n\n# A comment.\nEXTRA"))
    with pytest.raises(tfbert.UserError, match=r"task's code .* changed"):
        train_scaled("run", edit)
    train_scaled("other", edit)
    assert read_metrics(tmp_path / "other")[0]["loss"] != read_metrics(tmp_path / "run")[0]["loss"]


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

    with pytest.raises(tfbert.UserError, match=r"cosent is for pairs with scores.*cross_entropy.*label_smoothing"):
        train("cosent")
    train("label_smoothing")
    expected = -(wanted * scipy.special.log_softmax(logs, 1)).sum(1).mean()
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(tfbert.UserError, match="--loss was label_smoothing and is now not set"):
        train(None)
