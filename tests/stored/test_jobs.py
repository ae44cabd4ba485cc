"""An embedding model's run, one with several labels, and a student's."""

import json
import shutil
from pathlib import Path

import pytest

from tests.stored.answers import assert_answers_as_stored
from tests.support import assert_alike, read_metrics


@pytest.mark.parametrize("name", ["embed", "several", "student"])
def test_it_resumes_to_the_same_losses_and_answers(cli, tmp_path, monkeypatch, eagerly, name):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("jobs"), tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())[name]
    outcome = cli(*expected["command"].split())
    assert (outcome.code, "Resuming after step 2" in outcome.err) == (0, True), outcome.err
    assert_alike([line["loss"] for line in read_metrics(Path(name))], expected["losses"])
    answers = cli("predict", name, "--input", "several.jsonl", "--top-k", 2).json_lines()
    assert_answers_as_stored(answers[:2], expected["answers"])
