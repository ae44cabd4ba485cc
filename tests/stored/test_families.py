"""A run with a tokenizer.json keeps its identity, whatever a later `tokenizers` makes of that file."""

import json
import shutil
from pathlib import Path

from tests.support import assert_alike, read_metrics


def test_it_resumes_to_the_same_losses(cli, tmp_path, monkeypatch, eagerly):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("families"), tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    outcome = cli(*expected["command"].split())
    assert (outcome.code, "Resuming after step 3" in outcome.err) == (0, True), outcome.err
    assert_alike([line["loss"] for line in read_metrics(Path("run"))], expected["losses"])
