"""A run on a corpus that was read in parts, and one that began before that."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import VOCABULARY, assert_alike, read_metrics, toy_text
from tfbert import files
from tfbert.data import streamed_store
from tfbert.data.hold_out import HoldOut
from tfbert.migrations import rules_of
from tfbert.readers import parts
from tfbert.tasks import Pretraining
from tfbert.tasks.base import DataFiles
from tfbert.tasks.pretraining import cutting
from tfbert.tasks.stores import Preparation


@pytest.mark.parametrize("has_store", [True, False])
def test_it_resumes_to_the_same_losses(cli, tmp_path, monkeypatch, eagerly, small_parts, has_store):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("corpus"), tmp_path / "copy"))
    if not has_store:
        shutil.rmtree("cache")
    expected = json.loads(Path("expected.json").read_text())
    outcome = cli(*expected["command"].split())
    assert (outcome.code, "Resuming after step 3" in outcome.err) == (0, True), outcome.err
    assert ("Preparing" in outcome.err) != has_store
    assert_alike([line["loss"] for line in read_metrics(Path("run"))], expected["losses"])


def test_the_sizes_that_decide_the_order_stay():
    """The sample has smaller ones. To change any, give new runs new `Rules`."""
    assert (parts.PART_BYTES, parts.LONGEST_DOCUMENT, parts._SMALL_BYTES) == (2**23, 2**21, 2**18)
    assert (cutting.SHARD_TOKENS, streamed_store.WINDOW_SHARDS) == (2**22, 16)


def test_an_earlier_run_gets_the_stores_of_version_1_again(tmp_path, monkeypatch):
    """They have several shards, and keep their duplicates. The checksums are from the code that made such stores."""
    monkeypatch.setattr(cutting, "SHARD_TOKENS", 1500)
    monkeypatch.setattr(cutting, "_BATCH_CHARACTERS", 1000)
    (path := tmp_path / "a.txt").write_text(toy_text(400) + "\n" + toy_text(20))
    task = Pretraining()
    task.reading.rules = rules_of({"rules": 3})
    _, *sides = task.prepare(DataFiles([path], (), HoldOut(0.3, 1)), None, Preparation(VOCABULARY, 32, str(tmp_path)))
    found = [files.read_json(examples.store.folder / "store.json")["checksum"][:16] for examples in sides]
    assert found == ["a2f65eddb3460199", "314ebf82b28d4802"]
