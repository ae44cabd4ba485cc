"""A probed classifier that abstains."""

import json
import shutil
from pathlib import Path

from tests.support import assert_alike


def test_it_answers_as_it_did_and_its_run_resumes_to_the_same(cli, tmp_path, monkeypatch, eagerly):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("abstaining"), tmp_path / "copy"))
    expected = json.loads(Path("expected.json").read_text())
    assert {answer["abstain"] for answer in expected["answers"]} == {False, True}
    outcome = cli(*expected["command"].split())
    assert (outcome.code, "Resuming after step 2" in outcome.err) == (0, True), outcome.err
    for model in ("model", "run"):
        assert_alike(cli("predict", model, "--input", "asked.jsonl").json_lines(), expected["answers"])
