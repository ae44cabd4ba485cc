"""The rate and the length of a run that names neither."""

import json

import pytest

from tests.tasks.test_every_family import back_to_step
from tfbert.config.defaults import default_epochs, size_defaults
from tfbert.tasks import Classify

ADAMW = "adamw"


def test_they_are_those_of_the_docs():
    widths = (128, 256, 384, 512, 768)
    assert [size_defaults(width, ADAMW)["learning_rate"] for width in widths] == [3e-4, 1.5e-4, 1e-4, 7.5e-5, 5e-5]
    assert [size_defaults(width, ADAMW, is_student=True)["learning_rate"] for width in (128, 768)] == [1e-3, 5e-5]
    assert "learning_rate" not in size_defaults(128, "lamb")
    tiny, base = size_defaults(128, ADAMW), size_defaults(768, ADAMW)
    cases = [(tiny, 77, 282), (tiny, 2, 2105), (tiny, 3, 5), (base, 77, 282), ({}, 77, 5)]
    assert [default_epochs(3, *case, has_floor=False) for case in cases] == [14, 2, 20, 6, 3]
    assert [default_epochs(3, *case, has_floor=True) for case in cases] == [14, 2, 58, 6, 3]


@pytest.mark.parametrize("began_without", [False, True])
def test_a_run_keeps_those_that_it_began_with(cli, labelled, tmp_path, monkeypatch, eagerly, began_without):
    command = [*labelled["classify"].command[:6], "--max-length", 32, "--total-batch-size", 256, "--num-buckets", 1]
    command += ["--checkpoint-every", 1, "--keep-checkpoints", 9, "--output", tmp_path]
    with monkeypatch.context() as patch:
        patch.setattr("tfbert.config.defaults._TINY_STEPS_A_BIT", 4)
        if began_without:
            patch.setattr(Classify, "defaults_from", lambda *_: {})
        assert cli(*command).code == 0
    expected, weights = (5e-5, 3) if began_without else (1e-3, 4), (tmp_path / "model/model.safetensors").read_bytes()
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["settings"]["learning_rate"], record["total_steps"]) == expected
    back_to_step(tmp_path, 2)
    assert cli(*command).code == 0
    assert (tmp_path / "model/model.safetensors").read_bytes() == weights
