"""What earlier versions stored keeps opening. `make.py` made the folders beside this file."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.stored.answers import assert_answers_as_stored
from tests.support import assert_alike, read_metrics
from tfbert import run_folder
from tfbert.data import store
from tfbert.modeling import folder
from tfbert.training import checkpoints

VERSIONS = sorted(Path(__file__).parent.glob("v[0-9]*"))
FORMATS = {
    "pretrain/run.json": ("format_version", run_folder.FORMAT_VERSION),
    "pretrain/checkpoints/*/checkpoint.json": ("format_version", checkpoints.FORMAT_VERSION),
    "cache/stores/**/store.json": ("format_version", store.FORMAT_VERSION),
    "model/config.json": ("tfbert_format_version", folder.FORMAT_VERSION),
}


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["pretrain", "classify"])
def test_a_run_resumes_from_its_store_to_the_same_losses(cli, expected, name, eagerly):
    outcome = cli(*expected["runs"][name]["command"].split())
    assert outcome.code == 0, outcome.err
    assert "Resuming after step 3" in outcome.err
    # Held-out items are parsed anew at each start, so their rows must come from today's code too.
    assert re.findall("Preparing (.*)", outcome.err) == {"pretrain": [], "classify": ["b.jsonl"]}[name]
    assert_alike([line["loss"] for line in read_metrics(Path(name))], expected["runs"][name]["losses"])
    assert cli("report", name).code == 0


def test_a_run_resumes_without_its_store(cli, expected, eagerly):
    shutil.rmtree("cache")
    for name, run in expected["runs"].items():
        assert "Resuming after step 3" in cli(*run["command"].split()).err
        assert_alike([line["loss"] for line in read_metrics(Path(name))], run["losses"])


def test_a_model_predicts_as_it_did(cli, expected):
    for command, predictions in expected["predictions"].items():
        assert_answers_as_stored(cli(*command.split()).json_lines(), predictions)


@pytest.mark.parametrize("pattern", FORMATS)
def test_a_newer_format_is_refused_and_left_alone(cli, expected, pattern):
    key, version = FORMATS[pattern]
    for path in Path().glob(pattern):
        path.write_text(json.dumps(json.loads(path.read_text()) | {key: version + 1}))
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    command = expected["runs"]["classify" if pattern.startswith("model") else "pretrain"]["command"]
    cli(*command.split()).assert_refused(f"format version {version + 1}", "newer checkout")
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("pattern", FORMATS)
def test_the_present_format_has_a_fixture(pattern):
    key, version = FORMATS[pattern]
    assert version in {json.loads(path.read_text())[key] for path in Path(__file__).parent.glob(f"*/{pattern}")}
