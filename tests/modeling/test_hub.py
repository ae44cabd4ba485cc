"""NAME@REVISION, and what a run keeps of it. The stand-in for the hub has two commits."""

import json
import shutil

import huggingface_hub
import pytest

import tfbert
from tests.families import config_of
from tests.support import BERT_TINY, CONFIG, VOCABULARY, assert_same_weights, published, read_weights
from tests.tasks.test_every_family import SHORT, back_to_step
from tfbert.modeling import ModelFolder, save_model
from tfbert.tasks.pretraining.model import PretrainingModel

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def branches(tmp_path, monkeypatch):
    for seed, commit in enumerate((OLD, NEW)):
        save_model(tmp_path / "hub" / commit, PretrainingModel(CONFIG, seed=seed), CONFIG, VOCABULARY)
    branches = {None: OLD, "v2": NEW}

    def download(repository, *, revision, allow_patterns):
        if not (path := tmp_path / "hub" / branches.get(revision, revision)).is_dir():
            raise OSError(f"No revision {revision} of {repository}")
        return str(path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return branches


def test_a_run_keeps_its_commit_when_the_hub_moves_on_or_is_gone(branches, labelled, tmp_path, eagerly):
    assert ModelFolder.find("org/model@v2").commit == NEW
    with pytest.raises(tfbert.UserError, match="No revision v3"):
        ModelFolder.find("org/model@v3")
    flags = {"train": labelled["classify"].held_out, **SHORT, "output": (run := tmp_path / "run")}
    tfbert.finetune("classify", init_from="org/model", **flags)
    assert json.loads((run / "run.json").read_text())["starting_commit"] == OLD
    finished = read_weights(run)
    back_to_step(run, 1)
    with pytest.raises(tfbert.UserError, match="weights to start from changed"):
        tfbert.finetune("classify", init_from="org/model@v2", **flags)
    branches[None] = NEW
    shutil.rmtree(tmp_path / "hub" / OLD)
    tfbert.finetune("classify", init_from="org/model", **flags)
    assert_same_weights(read_weights(run), finished, 0)
    assert f"org/model@{OLD}" in (run / "model/README.md").read_text()


@pytest.mark.slow
def test_a_real_commit():
    folder = published(BERT_TINY)
    assert ModelFolder.find(f"{BERT_TINY}@{folder.commit}").path == folder.path


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("deberta-v2", {}),
        ("roberta", {"position_embedding_type": "relative_key"}),
        ("xlm-roberta", {"is_decoder": True}),
        ("mpnet", {"relative_attention_num_buckets": 64}),
        ("distilbert", {"activation": "mish"}),
        ("modernbert", {"decoder_bias": False}),
        ("modernbert", {"rope_scaling": {"rope_type": "yarn"}}),
        ("modernbert", {"rope_parameters": {"full_attention": {"rope_type": "linear", "factor": 2, "rope_theta": 9}}}),
        ("modernbert", {"layer_types": ["chunked_attention", "full_attention"]}),
        ("modernbert", {"classifier_pooling": "max"}),
    ],
)
def test_other_arithmetic_is_refused_by_name(family, keys, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_of(family, **keys)))
    with pytest.raises(tfbert.UserError, match=next(iter(keys), family)):
        ModelFolder(tmp_path)
