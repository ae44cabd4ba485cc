"""What the release of format version 1 stored of tagging, question answering and `tfbert.train`."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.numpy
import tensorflow as tf

from tests.labelled import write_lines
from tests.stored.answers import assert_answers_as_stored
from tests.support import assert_alike, assert_same_weights, read_lines, read_metrics, read_weights, without_graphs
from tfbert import files
from tfbert.commands.models import open_served
from tfbert.config import ExportSettings
from tfbert.serving.signatures import make_signatures


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent, tmp_path / "copy") / "tasks")
    return json.loads(Path("expected.json").read_text())


def assert_ends_as_it_would_have(name, expected):
    assert_alike([line["loss"] for line in read_metrics(Path(name))], expected["losses"][name])
    assert json.loads(Path(name, "starts.jsonl").read_text().splitlines()[-1])["step"] == 3


@pytest.mark.parametrize("name", ["tag", "qa"])
def test_a_run_resumes_with_the_labels_that_it_began_with(cli, expected, name, eagerly):
    outcome = cli(*expected["runs"][name].split())
    assert outcome.code == 0, outcome.err
    assert_ends_as_it_would_have(name, expected)


def test_a_script_resumes_with_the_optimizer_that_it_began_with(expected):
    exec(expected["script"], {})
    assert_ends_as_it_would_have("script", expected)
    assert_same_weights(read_weights(Path("script")), safetensors.numpy.load_file("script.safetensors"), 1e-6)


def test_models_predict_as_they_did(cli, expected):
    for command, predictions in expected["predictions"].items():
        assert_answers_as_stored(cli(*command.split()).json_lines(), predictions)


def test_signatures_have_the_names_types_and_shapes_that_they_had(expected):
    for model, before in expected["signatures"].items():
        found = make_signatures(open_served(model, {}, ExportSettings()))
        specs = {name: {**one.structured_input_signature[1], "": one.structured_outputs} for name, one in found.items()}
        if model.startswith("tag"):  # Its width, which varied, is now fixed.
            outputs = before["serving_default"][""]
            outputs |= {name: spec.replace("None)", "512)") for name, spec in outputs.items()}
        before["embed"][""]["token_count"] = "int32(None,)"  # An output has been added.
        assert tf.nest.map_structure(lambda spec: f"{spec.dtype.name}{spec.shape}", specs) == before


def test_a_best_score_that_was_measured_otherwise_is_measured_again(cli, expected, eagerly):
    path = Path("tag/checkpoints/step-00000003/checkpoint.json")
    index = json.loads(path.read_text())
    digests, _ = index.pop("sha256"), index.pop("checksum")
    index["standing"]["best_score"] = 100.0
    path.write_text(json.dumps(index | {"sha256": digests, "checksum": files.digest(index)}))
    assert cli(*expected["runs"]["tag"].split()).code == 0
    assert json.loads(Path("tag/checkpoints/step-00000006/checkpoint.json").read_text())["standing"]["best_score"] < 100


def test_a_tagger_that_set_signs_apart_goes_on_as_it_did_and_is_scored_as_served(cli, expected, monkeypatch):
    monkeypatch.chdir("../spaced")
    expected = json.loads(Path("expected.json").read_text())
    [(command, predictions)] = expected["predictions"].items()
    assert_answers_as_stored(cli(*command.split()).json_lines(), predictions)
    own = [
        row | {"label": one["entities"]} for row, one in zip(read_lines(Path("spans.jsonl")), predictions, strict=True)
    ]
    with without_graphs():
        [scores] = cli("evaluate", "run", "--eval", write_lines(Path("own.jsonl"), own)).json_lines()
        assert (scores["f1"], cli(*expected["command"].split()).code) == (100, 0)
    assert_ends_as_it_would_have("run", {"losses": {"run": expected["losses"]}})
