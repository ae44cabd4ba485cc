"""The layout of an export, and the checks that guard it."""

import json
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2, prediction_service_pb2_grpc

from tests.serving import client
from tests.support import CONFIG, ROOT, VOCABULARY, WORDS, assert_alike, python
from tfbert.commands.models import open_served
from tfbert.config import ExportSettings
from tfbert.errors import TfbertError
from tfbert.modeling import BertEncoder, save_model
from tfbert.modeling.sentence_modules import SentenceModules
from tfbert.serving import Served, replay, saved_model
from tfbert.serving.embedding import Embedding
from tfbert.serving.signatures import make_signatures

IDS = {"input_ids": [[2, 7, 8, 3]], "attention_mask": [[1, 1, 1, 1]], "token_type_ids": [[0, 0, 0, 0]]}


def bare(pipeline):
    return Served(BertEncoder(CONFIG), VOCABULARY, pipeline, 32, ExportSettings(tokenizer=False))


def tensors(inputs):
    return {name: tf.constant(values, tf.int32) for name, values in inputs.items()}


def test_warm_up_requests_cover_every_signature(exported):
    records = replay.read_records(exported("qa") / "assets.extra/tf_serving_warmup_requests")
    requests = [prediction_log_pb2.PredictionLog.FromString(record).predict_log.request for record in records]
    assert {(request.model_spec.signature_name, *sorted(request.inputs)) for request in requests} == {
        ("serving_default", "context", "question"),
        ("embed", "text"),
        ("token_ids", *sorted(IDS)),
    }
    described = json.loads((exported("qa") / "assets.extra/tfbert.json").read_text())
    assert (described["format_version"], described["task"], described["max_length"]) == (1, "qa", 32)


def test_saved_model_cli_runs_the_token_id_signature(models, exported, tmp_path):
    outcome = python(
        *(
            Path(sys.executable).with_name("saved_model_cli"),
            "run",
            "--dir",
            exported("classify"),
            "--tag_set",
            "serve",
        ),
        *("--signature_def", "token_ids", "--outdir", tmp_path),
        *("--input_exprs", ";".join(f"{name}={values}" for name, values in IDS.items())),
    )
    assert outcome.code == 0, outcome.err
    served = open_served(str(models("classify")), {}, ExportSettings())
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), served.model(tensors(IDS)), atol=1e-5)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"input_ids": [[2, 7, 800, 3]]}, "input_ids must be 0 to"),
        ({"token_type_ids": [[0, 0, 2, 0]]}, "token_type_ids must be 0 to 1"),
        ({"attention_mask": [[1]]}, "same shape"),
        ({name: [[1] * 49] for name in IDS}, "1 to 48 tokens"),
    ],
)
def test_wrong_token_ids_are_named(loaded, wrong, message):
    model = loaded("fill-mask")
    assert model.signatures["token_ids"](**tensors(IDS))["logits"].shape == (1, 4, len(VOCABULARY))
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        model.signatures["token_ids"](**tensors(IDS | wrong))


def test_without_the_tokenizer_it_is_a_further_version_that_takes_token_ids(
    cli, models, exported, loaded, replaying_here, tmp_path
):
    shutil.copytree(exported("qa"), tmp_path / "9")
    outcome = cli("export", models("qa"), "--output", tmp_path, "--no-tokenizer")
    assert (outcome.code, outcome.out, sorted(os.listdir(tmp_path))) == (0, f"{tmp_path / '10'}\n", ["10", "9"])
    assert "UnicodeDecode" in saved_model.ops_in(tmp_path / "9") - saved_model.ops_in(tmp_path / "10")
    bare, whole = tf.saved_model.load(str(tmp_path / "10")), loaded("qa")
    for name, found in bare.signatures["serving_default"](**tensors(IDS)).items():
        np.testing.assert_array_equal(found, whole.signatures["token_ids"](**tensors(IDS))[name])
    found, expected = bare.signatures["embed"](**tensors(IDS)), whole.signatures["embed"](text=tf.constant(["ba be"]))
    np.testing.assert_allclose(found["embedding"], expected["embedding"], atol=1e-6)


def trimmed(ids):
    import tensorflow_text

    return tensorflow_text.RoundRobinTrimmer(2).trim([tf.RaggedTensor.from_tensor(ids)])[0].to_tensor()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda ids: tf.py_function(lambda x: x, [ids], tf.int32), "needs EagerPyFunc"),
        (trimmed, "needs .*RoundRobinTrim"),
        # The raw op, which no global seed can make repeat itself.
        (lambda ids: tf.raw_ops.RandomUniform(shape=tf.shape(ids), dtype=tf.float32), "another logits than the model"),
        (lambda ids: tf.cast(ids, tf.float32) * np.nan, "not finite"),
    ],
    ids=["python", "unlinked", "different", "nan"],
)
def test_pitfall_21_a_graph_that_would_fail_in_the_server_is_not_published(replaying_here, tmp_path, step, message):
    class Faulty(Embedding):
        def logits(self, model, rows):
            return {"logits": step(rows["input_ids"])}

    with pytest.raises(TfbertError, match=message):
        saved_model.export_model(bare(Faulty(SentenceModules())), tmp_path)
    assert not os.listdir(tmp_path)


def test_a_watching_server_sees_nothing_before_the_checks_have_passed(tmp_path, monkeypatch):
    def lose_the_weights(folder):
        assert not [name for name in os.listdir(tmp_path) if not name.startswith(".")]
        shutil.rmtree(folder / "variables")

    monkeypatch.setattr(saved_model, "check_ops", lose_the_weights)
    with pytest.raises(TfbertError, match="does not run in a fresh process"):
        saved_model.export_model(bare(Embedding(SentenceModules())), tmp_path)
    assert not os.listdir(tmp_path)


def test_exports_at_once_get_a_number_each_and_clear_only_old_leftovers(tmp_path):
    def export(index):
        with saved_model.unnumbered(tmp_path) as folder:
            (folder / "saved_model.pb").write_text(str(index))
            return saved_model.publish(folder)

    for name in (".version.0000001d.partial", ".version.0000011e.partial", "notes"):
        (tmp_path / name).mkdir()
    for name in (".version.0000001d.partial", "notes"):
        os.utime(tmp_path / name, (0, 0))
    with ThreadPoolExecutor(8) as pool:
        published = list(pool.map(export, range(24)))
    assert [(folder / "saved_model.pb").read_text() for folder in published] == [*map(str, range(24))]
    assert set(os.listdir(tmp_path)) == {".version.0000011e.partial", "notes", *map(str, range(1, 25))}


@pytest.mark.parametrize("task", ["classify", "regress", "tag", "qa", "fill-mask"])
def test_a_server_may_split_a_batch_and_pad_its_parts_for_any_signature(loaded, task):
    """A server joins the parts' outputs, and pads an input with its first value."""
    model = loaded(task)
    texts = np.array([" ".join(f"{word} bax be" for word in WORDS[:5]), "", "[MASK] bi"], object)
    for name, signature in model.signatures.items():
        if name == "token_ids":
            padded = {key: [row + row[:1] * 3] for key, [row] in IDS.items()}
            found = signature(**tensors(padded))
            for key, expected in signature(**tensors(IDS)).items():
                np.testing.assert_allclose(found[key][:, : expected.shape[1]], expected, atol=1e-5)
            continue
        whole, *parts = (
            signature(**dict.fromkeys(signature.structured_input_signature[1], tf.constant(batch)))
            for batch in (texts, *texts[:, None])
        )
        for key, values in whole.items():
            assert signature.structured_outputs[key].shape[1:].is_fully_defined()
            assert_alike(*(client.plain(x.numpy().tolist()) for x in (tf.concat([p[key] for p in parts], 0), values)))


def test_a_text_with_more_entities_than_the_width_is_truncated(models, loaded):
    texts = tf.constant([" ".join(f"{word} bax be" for word in WORDS[:5]), "", WORDS[0]])
    usual = loaded("tag")
    narrow = make_signatures(open_served(str(models("tag")), {}, ExportSettings(max_entities=2)))
    expected, found = (signatures["serving_default"](text=texts) for signatures in (usual.signatures, narrow))
    assert expected["count"][0] > 2
    assert found["count"].numpy().tolist() == np.minimum(expected["count"], 2).tolist()
    assert found["truncated"].numpy().tolist() == [True, False, False]
    for name in ("label", "start", "end", "text"):
        np.testing.assert_array_equal(found[name], expected[name][:, :2])


def test_mistakes_are_named(cli, models, exported, tmp_path):
    save_model(tmp_path / "bare", BertEncoder(CONFIG), CONFIG, VOCABULARY)
    for model, flags, words in [
        (models("qa"), ["--output", exported("qa")], "itself a SavedModel"),
        (models("qa"), ["--output", "hdfs://bucket/model"], "hdfs://"),
        (models("qa"), ["--max-entities", 4], "taggers"),
        (models("qa"), ["--output", exported("qa") / "saved_model.pb"], "is a file"),
        (models("qa"), ["--output", tmp_path / "a[1]"], "path with ["),
        (models("qa"), ["--pair"], "for classifiers"),
        (models("classify"), ["--pair"], "single texts"),
        (models("classify"), ["--max-answer-length", 3], "does not apply"),
        (tmp_path / "bare", ["--overlap", 3], "does not apply"),
        (tmp_path / "bare", ["--max-length", 49], "48 positions"),
    ]:
        cli("export", model, "--output", tmp_path / "out", *flags).assert_refused(words)
    assert not (tmp_path / "out").exists()


def test_the_grpc_client_of_the_docs_works_against_a_stand_in_server(exported):
    loaded = replay.Server(exported("classify"))

    class StandIn(prediction_service_pb2_grpc.PredictionServiceServicer):
        def Predict(self, request, context):
            return loaded.predict(request)

    server = grpc.server(ThreadPoolExecutor(1))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(StandIn(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    [code] = [
        code for code in re.findall(r"```py\n(.*?)```", (ROOT / "docs/serving.md").read_text(), re.S) if "grpc" in code
    ]
    assert "localhost:8500" in code
    names = {}
    try:
        exec(code.replace("localhost:8500", f"127.0.0.1:{port}"), names)
    finally:
        server.stop(None)
    assert set(names["labels"]) <= {b"good", b"bad"}
    assert len(names["labels"]) == 2
