import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from tests.support import CONFIG, VOCABULARY
from tfbert.errors import UserError
from tfbert.modeling import BertEncoder, ModelFolder, save_model
from tfbert.tasks.pretraining.model import PretrainingModel


@pytest.fixture
def saved(tmp_path):
    model = PretrainingModel(CONFIG, seed=1)
    save_model(tmp_path, model, CONFIG, VOCABULARY)
    return model


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(path)), path)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_what_is_saved_comes_back(saved, tmp_path):
    folder, model = ModelFolder.find(tmp_path), PretrainingModel(CONFIG, seed=2)
    assert folder.load_into(model) == ([], [])
    assert (folder.config, folder.vocabulary().digest) == (CONFIG, VOCABULARY.digest)
    for ours, theirs in zip(model.get_weights(), saved.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_loads_old_names_without_a_prefix_in_bfloat16_and_says_what_is_new(saved, tmp_path):
    def older(weights):
        return {
            name.removeprefix("bert.").replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
            for name, value in ((name, value.astype(ml_dtypes.bfloat16)) for name, value in weights.items())
            if name.startswith("bert.")
        }

    edit_weights(tmp_path, older)
    model = PretrainingModel(CONFIG, nsp=False)
    report = ModelFolder.find(tmp_path).load_into(model)
    assert sorted(report.unused) == ["bert.pooler.dense.bias", "bert.pooler.dense.weight"]
    assert sorted(report.new) == sorted(weight.name for weight in model.masked_lm.weights)
    for ours, theirs in zip(model.encoder.get_weights(), saved.encoder.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs.astype(ml_dtypes.bfloat16).astype(np.float32))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, r"lacks bert\.encoder"),
        ({"intermediate_size": 64}, "has shape"),
        ({"model_type": "deberta-v2"}, "'deberta-v2' model"),
        ({"tfbert_format_version": 2}, "newer checkout"),
        ({"tie_word_embeddings": False}, "untied"),
    ],
)
def test_refuses_a_config_that_does_not_fit(saved, tmp_path, changes, message):
    edit_config(tmp_path, **changes)
    with pytest.raises(UserError, match=message):
        (folder := ModelFolder.find(tmp_path)).load_into(PretrainingModel(folder.config))


def test_names_damaged_and_missing_files(saved, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match="damaged"):
        ModelFolder.find(tmp_path).load_into(BertEncoder(CONFIG))
    path.unlink()
    with pytest.raises(UserError, match=r"no model\.safetensors"):
        ModelFolder.find(tmp_path).load_into(BertEncoder(CONFIG))
    with pytest.raises(UserError, match="no model folder"):
        ModelFolder.find(tmp_path / "absent")
