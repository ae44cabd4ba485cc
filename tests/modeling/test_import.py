"""Models in other forms than the one that tfbert writes."""

import json
import re
import shutil

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from tests.labelled import write_lines
from tests.support import BERT_TINY, CONFIG, VOCABULARY, assert_alike, assert_same_weights, published, read_weights
from tfbert.errors import UserError
from tfbert.modeling import ModelFolder, save_model
from tfbert.modeling.weights import named_weights
from tfbert.tasks.pretraining.model import PretrainingModel

GOOGLE_KEYS = ["attention_probs_dropout_prob", "hidden_act", "hidden_dropout_prob", "hidden_size", "initializer_range"]
GOOGLE_KEYS += ["intermediate_size", "max_position_embeddings", "num_attention_heads", "num_hidden_layers"]
GOOGLE_KEYS += ["type_vocab_size", "vocab_size"]


def google_variables(weights):
    """Spelt out from the variable scopes of Google's code, apart from the loader's own rules."""
    found = {}

    def dense(ours, scope):
        found.update({f"{scope}/kernel": weights[f"{ours}.weight"].T, f"{scope}/bias": weights[f"{ours}.bias"]})

    def norm(ours, scope):
        for theirs, name in (("gamma", "weight"), ("beta", "bias")):
            found[f"{scope}/LayerNorm/{theirs}"] = weights[f"{ours}.LayerNorm.{name}"]

    for table in ("word", "position", "token_type"):
        found[f"bert/embeddings/{table}_embeddings"] = weights[f"bert.embeddings.{table}_embeddings.weight"]
    norm("bert.embeddings", "bert/embeddings")
    for layer in range(2):
        ours, scope = f"bert.encoder.layer.{layer}", f"bert/encoder/layer_{layer}"
        for part in ("query", "key", "value"):
            dense(f"{ours}.attention.self.{part}", f"{scope}/attention/self/{part}")
        dense(f"{ours}.attention.output.dense", f"{scope}/attention/output/dense")
        norm(f"{ours}.attention.output", f"{scope}/attention/output")
        dense(f"{ours}.intermediate.dense", f"{scope}/intermediate/dense")
        dense(f"{ours}.output.dense", f"{scope}/output/dense")
        norm(f"{ours}.output", f"{scope}/output")
    if "cls.predictions.bias" in weights:
        dense("cls.predictions.transform.dense", "cls/predictions/transform/dense")
        norm("cls.predictions.transform", "cls/predictions/transform")
        found["cls/predictions/output_bias"] = weights["cls.predictions.bias"]
    if "bert.pooler.dense.weight" in weights:
        dense("bert.pooler.dense", "bert/pooler/dense")
    for ours, scope in (
        ("cls.seq_relationship", "cls/seq_relationship/"),
        ("qa_outputs", "cls/squad/"),
        ("classifier", ""),
    ):
        if f"{ours}.weight" in weights:
            found |= {
                f"{scope}output_weights": weights[f"{ours}.weight"],
                f"{scope}output_bias": weights[f"{ours}.bias"],
            }
    return found


def write_google(source, folder, name="bert_model.ckpt"):
    """The model folder `source` as Google's scripts leave it, with their optimizer's state."""
    folder.mkdir(exist_ok=True)
    values = google_variables(safetensors.numpy.load_file(source / "model.safetensors"))
    values |= {f"{key}/{slot}": 0 * value for key, value in values.items() for slot in ("adam_m", "adam_v")}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        variables = [tf.compat.v1.Variable(value, name=key) for key, value in values.items()]
        variables.append(tf.compat.v1.train.get_or_create_global_step())
        session.run(tf.compat.v1.variables_initializer(variables))
        tf.compat.v1.train.Saver(variables).save(session, str(folder / name), write_meta_graph=False)
    config = json.loads((source / "config.json").read_text())
    (folder / "bert_config.json").write_text(json.dumps({key: config[key] for key in GOOGLE_KEYS}))
    shutil.copy(source / "vocab.txt", folder)
    return folder


def loaded(name):
    folder = ModelFolder.find(name)
    model = PretrainingModel(folder.config, seed=9)
    assert folder.load_into(model) == ([], [])
    return {name: variable.numpy() for name, variable in named_weights(model).items()}


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    save_model(folder, PretrainingModel(CONFIG), CONFIG, VOCABULARY)
    return folder


@pytest.fixture(scope="module")
def google(ours, tmp_path_factory):
    return write_google(ours, tmp_path_factory.mktemp("uncased_L-2"))


def test_bert_tiny_under_googles_names_loads_to_the_same_weights(tmp_path):
    write_google(published(BERT_TINY).path, tmp_path)
    for name in (tmp_path, tmp_path / "bert_model.ckpt", tmp_path / "bert_model.ckpt.index"):
        assert_same_weights(loaded(name), loaded(BERT_TINY), 0)
    assert ModelFolder.find(tmp_path).config.hidden_act == "gelu_new"


def test_casing_must_be_stated_and_is_then_saved_with_the_tanh_gelu(cli, toy, ours, google, tmp_path):
    train = ["pretrain", "--init-from", google, "--train", toy.train, "--max-length", 32, "--output", tmp_path / "run"]
    lines = write_lines(tmp_path / "in.jsonl", [{"text": "BA [MASK]"}])
    others = [["predict", google, "--input", lines], ["tokenize", google / "bert_model.ckpt.index", "--input", lines]]
    others.append(["evaluate", google, "--eval", toy.held_out, "--max-length", 32])
    for command in (train, *others, ["export", google, "--output", tmp_path / "export"]):
        cli(*command).assert_refused("--cased", "--uncased")
    assert [cli(*command, "--uncased").code for command in others] == [0, 0, 0]
    assert cli(*train, "--cased", "--steps", 1, "--learning-rate", 0).code == 0
    assert_same_weights(read_weights(tmp_path / "run"), loaded(ours), 0)
    saved = ModelFolder.find(tmp_path / "run/model")
    assert (saved.config.hidden_act, saved.vocabulary().normalization.lowercase) == ("gelu_new", False)


@pytest.mark.parametrize("task", ["classify", "qa"])
def test_googles_fine_tuned_heads_come_along(cli, labelled, trained, tmp_path, task):
    source = trained(task) / "model"
    folder = ModelFolder.find(write_google(source, tmp_path, "model.ckpt-100"))
    expected = safetensors.numpy.load_file(source / "model.safetensors")
    assert_same_weights({name: folder.weight_files.read(name) for name in folder.weight_names}, expected, 0)
    found = cli("predict", tmp_path, "--uncased", "--input", labelled[task].held_out).json_lines()
    assert ("answer" if task == "qa" else "label") in found[0]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("bert_model.ckpt.data-00000-of-00001", lambda data: data[:100], "damaged"),
        ("bert_model.ckpt.data-00000-of-00001", lambda data: bytes(len(data)), "damaged"),
        ("bert_model.ckpt.data-00000-of-00001", None, "part of it is missing"),
        ("bert_model.ckpt.index", lambda data: data[:100], "damaged"),
        ("bert_model.ckpt.index", None, "no checkpoint"),
        ("bert_config.json", None, "no bert_config.json"),
        ("bert_config.json", lambda data: data.replace(b'layers": 2', b'layers": 3'), "lacks bert.encoder"),
    ],
)
def test_a_damaged_checkpoint_is_named(google, tmp_path, name, change, message):
    path = shutil.copytree(google, tmp_path / "copy") / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(UserError, match=message):
        loaded(path.parent)


def test_other_files_beside_a_checkpoint_change_no_rule_and_a_config_of_fewer_layers_is_refused(cli, google, tmp_path):
    folder = shutil.copytree(google, tmp_path / "copy")
    config = (folder / "bert_config.json").rename(folder / "config.json")
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 512}')
    assert ModelFolder.find(folder).config.hidden_act == "gelu_new"
    command = ["predict", folder, "--input", write_lines(tmp_path / "in.jsonl", [{"text": "[MASK]"}])]
    cli(*command).assert_refused("--uncased")
    config.write_text(config.read_text().replace('layers": 2', 'layers": 1'))
    cli(*command, "--uncased").assert_refused("no place for bert.encoder")


def test_several_checkpoints_and_object_checkpoints_are_refused(google, tmp_path):
    folder = shutil.copytree(google, tmp_path / "copy")
    tf.train.Checkpoint(model=tf.Variable(1.0)).write(str(folder / "model.ckpt-5"))
    with pytest.raises(UserError, match="2 checkpoints"):
        loaded(folder)
    with pytest.raises(UserError, match="TensorFlow 2 checkpoint"):
        loaded(folder / "model.ckpt-5")


@pytest.fixture
def sharded(ours, tmp_path):
    folder = shutil.copytree(ours, tmp_path / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    weights = loaded(ours)
    places = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(weights)}
    for shard in set(places.values()):
        safetensors.numpy.save_file({name: weights[name] for name in weights if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def test_shards_load_and_each_counts_for_the_identity_of_a_run(ours, sharded, tmp_path):
    assert_same_weights(loaded(sharded), loaded(ours), 0)
    before, last = ModelFolder.find(sharded).weight_files.digest(tmp_path), sharded / "model-2.safetensors"
    last.write_bytes(last.read_bytes()[:-4] + np.float32(7).tobytes())
    assert ModelFolder.find(sharded).weight_files.digest(tmp_path) != before
    last.unlink()
    with pytest.raises(UserError, match=r"model-2\.safetensors is missing"):
        loaded(sharded)
    for index, message in (({"weight_map": {"a": "../model.safetensors"}}, "beside their index"), ({}, "weight_map")):
        (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
        with pytest.raises(UserError, match=message):
            loaded(sharded)


@pytest.mark.peer
def test_shards_and_a_lone_tokenizer_json_as_transformers_writes_them(cli, tmp_path):
    import transformers

    transformers.BertForPreTraining.from_pretrained(BERT_TINY).save_pretrained(tmp_path, max_shard_size="500KB")
    transformers.AutoTokenizer.from_pretrained(BERT_TINY).backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    lines = write_lines(tmp_path / "in.jsonl", [{"text": "The CAFÉ serves [MASK]."}])
    assert_alike(*(cli("predict", model, "--input", lines).json_lines() for model in (tmp_path, BERT_TINY)))


def test_pickled_weights_are_never_opened(cli, toy, ours, tmp_path):
    folder = shutil.copytree(ours, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "pytorch_model.bin").write_bytes(f"cos\nmkdir\n(V{tmp_path / 'opened'}\ntR.".encode())
    outcome = cli(
        "pretrain", "--init-from", folder, "--train", toy.train, "--max-length", 32, "--output", tmp_path / "run"
    )
    outcome.assert_refused("pytorch_model.bin", "BertForPreTraining.from_pretrained", "save_pretrained")
    assert not (tmp_path / "opened").exists()


@pytest.mark.peer
def test_the_advice_on_pickled_weights_works(ours, tmp_path):
    import torch
    import transformers

    folder = shutil.copytree(ours, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(transformers.BertForPreTraining.from_pretrained(ours).state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(UserError) as refusal:
        loaded(folder)
    exec(
        re.search("`(.*)`", str(refusal.value))[1],
        {"BertForPreTraining": transformers.BertForPreTraining, "FOLDER": folder},
    )
    assert_same_weights(loaded(folder), loaded(ours), 0)
