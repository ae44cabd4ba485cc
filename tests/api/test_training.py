"""`tfbert.pretrain`, `tfbert.finetune` and `tfbert.train` against the commands."""

import json
import logging
import re

import pandas
import pytest

import tfbert
from tests.jobs import run_job
from tests.support import assert_same_weights, python, read_lines, read_weights, run_command, without_graphs
from tfbert.config import TrainSettings
from tfbert.run.request import Request
from tfbert.run.resolve import with_defaults
from tfbert.tasks import Classify, QuestionAnswering

SHORT = {"steps": 3, "max_length": 32, "num_buckets": 1}
FLAGS = ["--steps", 3, "--max-length", 32, "--num-buckets", 1]


@pytest.fixture(scope="module", autouse=True)
def _eagerly():
    with without_graphs():
        yield


@pytest.fixture(scope="module")
def start(labelled):
    return labelled["qa"].held_out.with_name("start")


@pytest.fixture(scope="module")
def rows(labelled):
    return read_lines(labelled["classify"].held_out)


@pytest.fixture(scope="module")
def by_command(start, rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("command")
    pandas.DataFrame(rows).to_csv(folder / "a.csv", index=False)
    run_command(
        "finetune", "classify", "--init-from", start, "--train", folder / "a.csv", *FLAGS, "--output", folder / "run"
    )
    return folder / "run"


def as_dataset(rows):
    import datasets

    return datasets.Dataset.from_list(rows).cast_column("label", datasets.ClassLabel(names=["good", "bad"]))


def as_frame(rows):
    frame = pandas.DataFrame(rows, index=range(100, 100 + len(rows))).astype({"label": "category"})
    return frame.assign(seen=pandas.Timestamp("2020-01-01"), note=pandas.NA)


@pytest.mark.parametrize("form", [list, as_frame, pytest.param(as_dataset, marks=pytest.mark.peer)])
def test_a_table_in_memory_gives_the_weights_of_the_command(start, rows, by_command, tmp_path, form):
    model = tfbert.finetune("classify", init_from=start, train=form(rows), output=tmp_path, **SHORT)
    assert_same_weights(read_weights(tmp_path), read_weights(by_command), 0)
    assert json.loads((tmp_path / "model/config.json").read_text())["id2label"] == {"0": "bad", "1": "good"}
    assert model.scores is None
    written = (tmp_path / "model/model.safetensors").stat().st_mtime_ns
    tfbert.finetune("classify", init_from=start, train=form(rows), output=tmp_path, **SHORT)  # It has finished.
    assert (tmp_path / "model/model.safetensors").stat().st_mtime_ns == written
    with pytest.raises(tfbert.UserError, match="the training data changed"):
        tfbert.finetune("classify", init_from=start, train=form(rows[1:]), output=tmp_path, **SHORT)


def test_a_task_brings_its_defaults_to_train(start, by_command, tmp_path):
    settings = TrainSettings.of(init_from=start, train=by_command.with_name("a.csv"), output=tmp_path, **SHORT)
    tfbert.train(Classify(), settings)
    assert_same_weights(read_weights(tmp_path), read_weights(by_command), 0)
    with pytest.raises(tfbert.UserError, match="--max-length is 384"):
        tfbert.train(QuestionAnswering(), TrainSettings.of(init_from=start, train="a", output=tmp_path / "qa"))


def test_a_setting_that_is_given_beats_the_default_of_the_task():
    def optimizer(**given):
        return with_defaults(Classify(), Request({"output": "run", **given}), Classify.defaults)[1].optimizer

    assert (optimizer().optimizer, optimizer().learning_rate) == ("adamw", 5e-5)
    assert (optimizer(optimizer="lamb").optimizer, optimizer(optimizer="lamb").learning_rate) == ("lamb", 1e-3)
    assert (optimizer(learning_rate=1e-3).optimizer, optimizer(learning_rate=1e-3).learning_rate) == ("adamw", 1e-3)


def test_pretrain_takes_a_config_and_gives_the_weights_of_the_command(toy, tmp_path):
    (config := tmp_path / "a.yaml").write_text("epochs: 9\nlearning-rate: 2e-3\nno-nsp: true\n")
    run_command("pretrain", *toy.flags(), *FLAGS, "--config", config, "--output", tmp_path / "command")
    documents = [{"text": text} for text in toy.train.read_text().split("\n\n")]
    own = {"model": toy.config, "vocab": toy.vocab, "config": config, "eval": [toy.held_out], **SHORT}
    model = tfbert.pretrain(train=documents, output=tmp_path / "python", **own)
    assert_same_weights(read_weights(tmp_path / "python"), read_weights(tmp_path / "command"), 0)
    assert model.scores["step"] == 3


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"task": "clasify"}, "Did you mean 'classify'"),
        ({"learning_rat": 1}, "Did you mean 'learning_rate'"),
        ({"overlap": 3}, "no keyword 'overlap'"),
        ({"steps": "many"}, "'many' is not a valid integer"),
        ({"steps": 2.5}, "'2.5' is not a valid integer"),
        ({"steps": [1]}, "steps must be a string, a path or a number"),
        ({"epochs": 1}, "not both"),
        ({"regression": "no"}, "must be True or False"),
        ({"output": None}, "Give --output"),
        ({"train": None}, "Give --train"),
        ({"train": []}, "train has no rows"),
        ({"train": 3}, "must be a path, a list of dicts"),
        ({"train": "absent.csv"}, "No file matches"),
        ({"train": {"train": [], "test": []}}, "Give one split"),
        ({"train": [("a", "b")]}, "train, row 1: a row must be a dict"),
        ({"train": pandas.DataFrame([["a", "b"]], columns=["text", "text"])}, "two columns named 'text'"),
        ({"train": pandas.DataFrame({"text": ["a", "b"], "label": ["x", None]})}, "train, row 2: "),
        ({"train": [{"text": "a", "label": pandas.NA}]}, "train, row 1: 'label' must hold one label"),
        ({"train": iter(["absent.csv"])}, "No file matches"),
        ({"train": pandas.DataFrame([[1, "a", "x"]]), "text_column": 2, "label_column": 3}, "no column '3'"),
        ({"eval": [{"text": "a", "label": "god"}]}, "eval, row 1: the label 'god' was not seen"),
    ],
)
def test_a_mistake_raises_a_user_error(start, rows, tmp_path, keywords, message):
    usual = {"task": "classify", "init_from": start, "train": rows, "output": tmp_path, **SHORT}
    with pytest.raises(tfbert.UserError, match=re.escape(message)):
        tfbert.finetune(**usual | keywords)


def test_a_program_that_has_set_up_logging_keeps_it(start, rows, tmp_path, monkeypatch, caplog):
    log = logging.getLogger("tfbert")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    with caplog.at_level(logging.INFO, "tfbert"), pytest.raises(tfbert.UserError):
        tfbert.finetune("classify", init_from=start, train=rows, eval=rows, best_metric="x", output=tmp_path, **SHORT)
    assert (log.handlers, "2 labels" in caplog.text) == ([], True)


def test_a_mistake_does_not_wait_for_tensorflow():
    code = "import sys, tfbert\ntry: tfbert.finetune('tag', stepz=1)\nexcept tfbert.UserError: print(*sys.modules)"
    loaded = python("-c", code).out.split()
    assert ("tfbert.api.training" in loaded, "tensorflow" in loaded) == (True, False)


@pytest.mark.cluster
def test_workers_give_the_weights_of_one_process(start, rows, by_command, tmp_path):
    keywords = {"init_from": str(start), "train": rows, "workers": 2, "output": str(tmp_path), **SHORT}
    (script := tmp_path / "script.py").write_text(
        f"import tfbert, tests.unruly\ntests.unruly.fork_ranks('none')\ntfbert.finetune('classify', **{keywords!r})"
    )
    outcome = run_job([script])
    assert outcome.code == 0, outcome.err
    assert json.loads((tmp_path / "run.json").read_text())["workers"] == 2
    assert_same_weights(read_weights(tmp_path), read_weights(by_command), 1e-5)


@pytest.mark.peer
def test_a_notebook_shows_messages_and_one_bar_for_a_run(start, rows, tmp_path):
    import nbclient
    import nbformat

    keywords = {"init_from": str(start), "train": rows, "output": str(tmp_path), **SHORT}
    cell = nbformat.v4.new_code_cell(f"import tfbert\nmodel = tfbert.finetune('classify', **{keywords!r})")
    [cell] = nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), timeout=600).cells
    [bar] = [output.data for output in cell.outputs if output.output_type == "display_data"]
    assert '<progress value="3" max="3">' in bar["text/html"]
    assert "The model is in" in "".join(output.get("text", "") for output in cell.outputs)
