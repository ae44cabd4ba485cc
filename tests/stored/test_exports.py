"""Exports of `v1/classifier`, which the server must keep opening.

`first` is from commit 01585138a. `released` is from ad400d5ef, with an 8-bit file that takes only token ids.
`staged` has both ONNX files with their stages.
"""

import json
import tarfile
from pathlib import Path

import pytest

import tfbert
from tests.server.clients import ask, predictions
from tests.support import read_lines

STORED = Path(__file__).parent


@pytest.mark.parametrize(("name", "runtime"), [("first", "tensorflow"), ("released", "tensorflow"), ("staged", "int8")])
def test_it_answers_as_its_model_did(tmp_path, name, runtime):
    with tarfile.open(STORED / f"exports/{name}.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    expected = json.loads((STORED / "v1/expected.json").read_text())["predictions"][
        "predict classifier --input b.jsonl"
    ]
    with tfbert.serve(tmp_path / name, port=0) as url:
        assert ask(url, "/info").content["runtime"] == runtime
        found = predictions(url, [row["text"] for row in read_lines(STORED / "v1/b.jsonl")], name)
    tolerance = 0.01 if runtime == "int8" else 1e-5
    assert [row["score"] for row in found] == pytest.approx([row["score"] for row in expected], abs=tolerance)
