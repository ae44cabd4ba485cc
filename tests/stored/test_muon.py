"""Muon's state, and a run that is being made longer."""

import json
import shutil
from pathlib import Path

from tests.support import assert_alike, read_metrics
from tfbert.run_folder import RunFolder


def test_it_resumes_to_the_same_losses(cli, tmp_path, monkeypatch, eagerly):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("muon"), tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    assert not RunFolder("run").finished
    outcome = cli(*expected["command"].split())
    assert (outcome.code, "Resuming after step 4" in outcome.err) == (0, True), outcome.err
    assert_alike([line["loss"] for line in read_metrics(Path("run"))], expected["losses"])
    assert RunFolder("run").finished
