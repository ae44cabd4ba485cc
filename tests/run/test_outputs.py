"""No command writes over what it reads, or over a part of a run or of a model."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import tfbert
from tests.labelled import write_beir, write_lines
from tfbert.modeling import sentence_modules
from tfbert.run.overwriting import Inputs
from tfbert.text import tokenizer_files

PAIRS = [{"anchor": "ba", "positive": "be", "text": "bi", "label": "good"}]
TRAIN = "finetune classify --train data/a.jsonl --init-from"


@pytest.fixture
def place(trained, tmp_path, monkeypatch):
    """A working folder, in which nothing may change."""

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained("classify"), "run")
    shutil.copytree("run/model", "model")
    write_beir(tmp_path / "beir", PAIRS)
    os.mkdir("data")
    write_lines(Path("data/a.jsonl"), PAIRS).with_name("b.jsonl").symlink_to("../outside.jsonl")
    write_lines(Path("outside.jsonl"), PAIRS)
    os.symlink("data/a.jsonl", "soft.jsonl"), os.link("data/a.jsonl", "hard.jsonl"), os.symlink("run", "linked")
    before = contents()
    yield
    assert contents() == before


REFUSED = {
    "mine model --train beir/qrels/test.tsv --output beir/corpus.jsonl": "would replace the input",
    "mine model --train beir/qrels/*.tsv --output beir/queries.jsonl": "would replace the input",
    "mine model --train data --corpus beir --output beir/corpus.jsonl": "would replace the input",
    "mine model --train data --output outside.jsonl": "would replace the input",
    "mine model --train data --output data/new.jsonl": "would be read as data",
    "mine model --train data/*.jsonl --output soft.jsonl": "would replace the input",
    "predict model --input soft.jsonl --output hard.jsonl": "would replace the input",
    "predict model --input soft.jsonl --output beir/../data/a.jsonl": "would replace the input",
    "predict model --input soft.jsonl --output model/config.json": "a part of the model",
    "predict model --input soft.jsonl --output linked/metrics.jsonl": "a part of the run",
    "evaluate run --eval data --mistakes run/run.json": "a part of the run",
    "evaluate model --eval data --mistakes run/mistakes.csv": "a part of the run",
    "evaluate run --eval data --predictions run/checkpoints/new.json": "a part of the run",
    "export run --output run/model": "a part of the run",
    "export run --quantize int8 --eval data --output data/serving": "would be read as data",
    "report run --output run/model/report.html": "a part of the run",
    "vocab --train data --size 90 --output model/vocab.txt": "a part of the model",
    f"{TRAIN} model --output model/": "would replace the model of --init-from",
    f"{TRAIN} linked --output run": "would replace the model of --init-from",
    f"{TRAIN} run --teacher model --output model": "holds a model",
    f"{TRAIN} run/model --output run": "its own input",
    f"{TRAIN} model --eval run/mistakes.csv --output run": "its own input",
    f"{TRAIN} model --output run/checkpoints/new": "a part of the run",
    f"{TRAIN} model --train data/* --output data/runs/new": "would be read as data",
    f"{TRAIN} model --train data/**/*.jsonl --output data/new": "would be read as data",
}


def test_commands_refuse(cli, place):
    for command, words in REFUSED.items():
        outcome = cli(*command.split())
        assert (outcome.code, words in outcome.err) == (2, True), (command, outcome.err)


def test_standard_streams_count(cli, place, monkeypatch):
    with open("data/a.jsonl") as source:
        monkeypatch.setattr(sys, "stdin", source)
        cli("predict", "model", "--output", "soft.jsonl").assert_refused("would replace the input")
    with open("data/a.jsonl", "a") as target, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", target)
        for command in ("predict", "tokenize"):
            cli(command, "model", "--input", "hard.jsonl").assert_refused("Standard output")


def test_python_calls_refuse(place):
    model = tfbert.load("run")
    for call in (
        lambda: model.mine("beir/qrels/test.tsv", "beir/corpus.jsonl"),
        lambda: model.evaluate("data", mistakes="run/run.json"),
        lambda: model.export("run/model"),
        lambda: tfbert.finetune("classify", init_from="model", train="data", output="model"),
    ):
        with pytest.raises(tfbert.UserError, match="would replace"):
            call()


def test_every_file_that_a_model_is_read_from_is_kept(place):
    for name in (*tokenizer_files.NAMES, *sentence_modules.FILES, "1_Pooling/config.json", "model.safetensors"):
        with pytest.raises(tfbert.UserError, match="a part of the model"):
            Inputs().check_output("--output", f"model/{name}")


def test_other_names_beside_them_are_free(place):
    inputs = Inputs(["data/*.jsonl", "beir/qrels/test.tsv"])
    for name in ("run/answers.csv", "run/export", "model/answers.json", "beir/mined.jsonl", "vocab.txt", os.devnull):
        inputs.check_output("--output", name)
    for name in ("run", "data/new", "model/tuned", "beir"):
        inputs.check_run_folder(name, "model", ["model/vocab.txt"])
    Inputs(["data/*"]).check_run_folder("data/.runs/new", "run", [])
