import json

import pytest

from tests.jobs import run_job
from tests.support import horovodrun, read_metrics, run_command, toy_text
from tfbert.commands import demo


@pytest.mark.slow
def test_the_demo_beats_word_frequency_on_two_ranks_without_a_download(tmp_path):
    horovodrun()
    command = ["-m", "tfbert", "demo", "--steps", 700]  # Under half of its usual steps are enough for that.
    outcome = run_job(command, tmp_path, {"HF_HUB_OFFLINE": "1", "XLA_FLAGS": "", "HOROVOD_CYCLE_TIME": "3"})
    assert outcome.code == 0, outcome.err
    scores = json.loads((tmp_path / "run/eval.json").read_text())
    assert scores["mlm_loss"] < scores["word_frequency_loss"] - 1
    assert f"{scores['mlm_loss']:.2f}" in outcome.out
    assert outcome.out.count("[MASK]") == len(demo.PROMPTS)
    assert f"SavedModel in {tmp_path / 'export/1'}" in outcome.out
    assert "2 horovod worker" in outcome.err


def test_without_horovod_a_demo_that_began_with_bert_goes_on_in_one_process(cli, tmp_path, monkeypatch, eagerly):
    def in_this_process(command):
        assert command[1:3] == ["-m", "tfbert"]
        run_command(*command[3:])

    monkeypatch.setattr(demo, "probe_horovod", lambda: {"error": "not installed"})
    monkeypatch.setattr(demo, "python_prose", lambda: toy_text(60).split("\n\n"))
    monkeypatch.setattr(demo, "_run", in_this_process)
    monkeypatch.setattr(demo, "_report", lambda *_: "")
    with monkeypatch.context() as released:
        released.setattr(demo, "FLAGS", demo._BERT_FLAGS)
        assert cli("demo", "--output", tmp_path, "--steps", 2).code == 0
    assert cli("demo", "--output", tmp_path, "--steps", 3).code == 0
    assert json.loads((tmp_path / "run/model/config.json").read_text())["model_type"] == "bert"
    assert read_metrics(tmp_path / "run")[-1]["step"] == 3


def test_the_demo_leaves_other_files_alone(cli, tmp_path):
    (tmp_path / "train.txt").write_text("mine")
    cli("demo", "--output", tmp_path).assert_refused("overwrite")
    assert (tmp_path / "train.txt").read_text() == "mine"
