"""An index."""

import json
import shutil
from pathlib import Path

import tfbert
from tests.stored.make_index import MODEL
from tests.support import assert_alike


def test_it_answers_as_it_did(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("index"), tmp_path / "copy")
    expected = json.loads((folder / "expected.json").read_text())
    for way, answers in expected["answers"].items():
        assert len(answers) == 3
        assert_alike(tfbert.search(folder, expected["query"], retriever=way, top_k=3, model=MODEL), answers)
