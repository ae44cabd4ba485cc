"""The ONNX files against the float32 model, and the translation of graphs against TensorFlow."""

import importlib.util
import json

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

import tfbert
from tests.families import write_start
from tests.support import CONFIG, VOCABULARY, read_lines
from tfbert.backends import Inference
from tfbert.backends.onnx_graph import translate
from tfbert.commands.evaluate import open_held_out
from tfbert.commands.export import add_onnx_files
from tfbert.commands.models import open_served, open_trained
from tfbert.config import ExportSettings, ExportTarget
from tfbert.errors import UserError
from tfbert.modeling import BertEncoder, save_model
from tfbert.modeling.families import family_named_in
from tfbert.modeling.layers import pool
from tfbert.modeling.sentence_modules import SentenceModules
from tfbert.serving import Served
from tfbert.serving.embedding import Embedding
from tfbert.serving.onnx_file import differences, outputs_of, write_onnx
from tfbert.serving.onnx_model import OnnxModel
from tfbert.tasks.classify.head import ClassifyHead
from tfbert.tasks.classify.model import ClassifyModel
from tfbert.tasks.classify.pipeline import ClassifyPipeline
from tfbert.tasks.pretraining.model import PretrainingModel
from tfbert.tasks.pretraining.pipeline import FillMaskPipeline
from tfbert.text import read_vocabulary


def rows_of(lengths, width):
    mask = (np.arange(width) < np.array(lengths)[:, None]).astype(np.int32)
    ids = np.random.default_rng(0).integers(5, 20, mask.shape, np.int32)
    return {"input_ids": tf.constant(ids), "attention_mask": tf.constant(mask), "token_type_ids": tf.constant(0 * mask)}


def random_model(family, head, folder):
    content = json.loads((write_start(family, folder) / "config.json").read_text())
    kind, vocabulary = family_named_in(content, family), read_vocabulary(folder, None)
    config = kind.config.from_dict(content, family)
    if head == "embed":
        model, pipeline = kind.encoder(config), Embedding(SentenceModules(("cls", "max", "mean")))
    elif head == "classify":
        model = ClassifyModel(config, 0, "float32", ClassifyHead(labels=tuple("abc")))
        pipeline = ClassifyPipeline("abc", False)
    else:
        model, pipeline = PretrainingModel(config, nsp=False), FillMaskPipeline(vocabulary, 5)
    draw = np.random.default_rng(0)
    for variable in model.weights:  # So that no bias is 0, and no scale 1.
        variable.assign_add(0.1 * draw.standard_normal(variable.shape, np.float32))
    return Served(model, vocabulary, pipeline, 32, ExportSettings())


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("distilbert", "classify"),
        ("modernbert", "classify"),
        ("modernbert", "fill-mask"),
        ("mpnet", "embed"),
        ("roberta", "classify"),
        ("roberta", "fill-mask"),
    ],
)
def test_each_way_to_infer_follows_the_layers_as_they_train(family, head, tmp_path, capfd, monkeypatch):
    served, rows = random_model(family, head, tmp_path), rows_of([40, 3, 17, *[32] * 7], 40)
    [expected] = outputs_of(served, rows).values()
    real = rows["attention_mask"].numpy() > 0 if expected.shape.rank == 3 else ...
    expected = expected.numpy()[real]

    @tf.function(input_signature=[{name: tf.TensorSpec([None, None], tf.int32) for name in rows}], autograph=False)
    def fast(rows):
        with Inference().attached_to(served.model):
            return outputs_of(served, rows)

    [found] = fast(rows).values()
    np.testing.assert_allclose(found.numpy()[real], expected, atol=1e-5)

    write_onnx(served, tmp_path / "float32.onnx", quantizes=False)
    monkeypatch.setattr("tfbert.serving.onnx_model._CHUNK_POSITIONS", 100)
    [found] = OnnxModel(tmp_path / "float32.onnx").in_chunks(tf.nest.map_structure(np.asarray, rows)).values()
    np.testing.assert_allclose(found[real], expected, atol=2e-5)

    write_onnx(served, tmp_path / "model.onnx", quantizes=True)
    onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert "onnxruntime" not in capfd.readouterr().err  # It has no warning for the user.
    model = OnnxModel(tmp_path / "model.onnx")
    [found] = model(rows).values()
    assert 0 < np.linalg.norm(found[real] - expected) < 0.03 * np.linalg.norm(expected)
    [alone] = model({name: values[:1] for name, values in rows.items()}).values()
    np.testing.assert_allclose(alone, found[:1], atol=1e-5)


def test_a_request_neither_transposes_nor_joins_a_weight():
    encoder = BertEncoder(CONFIG)
    with Inference(skips_padding=False).attached_to(encoder):
        graph = tf.function(encoder, autograph=False).get_concrete_function(rows_of([5], 5)).graph
    reads = [op.outputs[0] for op in graph.get_operations() if op.type == "ReadVariableOp"]
    users = [user for read in reads if read.shape.rank == 2 for user in read.consumers()]
    assert {user.type for user in users} <= {"MatMul", "GatherV2", "StridedSlice"}
    products = [user for user in users if user.type == "MatMul"]
    assert len(products) > 6
    assert not any(user.get_attr("transpose_a") or user.get_attr("transpose_b") for user in products)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: x[..., 1] + x[:, :, -1] + x[1:][:1, : tf.shape(x)[1], 0],
        lambda x, mask: x[:, None, :, 0][:, 0] * tf.math.erfc(x[..., 2]),
        lambda x, mask: tf.math.l2_normalize(x, 1),
        lambda x, mask: tf.nn.gelu(x) + x * tf.sigmoid(x),
        lambda x, mask: tf.nn.gelu(x, approximate=True),
        *(
            lambda x, mask, mode=mode: pool(x, mask, mode)
            for mode in ("cls", "lasttoken", "weightedmean", "mean_sqrt_len_tokens")
        ),
    ],
)
def test_a_translated_graph_gives_what_tensorflow_does(function):
    table, rows = tf.Variable(np.random.default_rng(0).standard_normal((20, 3), np.float32)), rows_of([4, 2, 0], 4)

    def outputs(input_ids, attention_mask):
        return {"y": function(tf.gather(table, input_ids), attention_mask)}

    del rows["token_type_ids"]
    specs = {name: tf.TensorSpec([None, None], tf.int32) for name in rows}
    traced = tf.function(lambda **rows: outputs(**rows), autograph=False).get_concrete_function(**specs)
    session = onnxruntime.InferenceSession(translate(traced, {}).model.SerializeToString())
    [found] = session.run(None, {name: np.asarray(values, np.int64) for name, values in rows.items()})
    np.testing.assert_allclose(found, outputs(**rows)["y"], atol=1e-5)


def test_an_op_without_a_translation_is_named(tmp_path):
    class Odd(Embedding):
        def forward(self, model, rows):
            return tf.math.cumprod(super().forward(model, rows))

    served = Served(BertEncoder(CONFIG), VOCABULARY, Odd(SentenceModules()), 32, ExportSettings())
    with pytest.raises(UserError, match="uses Cumprod"):
        write_onnx(served, tmp_path / "model.onnx", quantizes=True)


def test_differences_are_those_worked_out_by_hand():
    def of(name, exact, quantized):
        return differences([({name: np.array([exact])}, {name: np.array([quantized])})])

    assert of("embedding", [1.0, 0.0], [3.0, 4.0]) == pytest.approx({"mean_cosine": 0.6, "least_cosine": 0.6})
    assert of("logits", [1.0], [1.25]) == {"mean_difference": 0.25, "largest_difference": 0.25}
    assert of("logits", np.log([[0.6, 0.4], [0.9, 0.1]]), np.log([[0.3, 0.7], [0.8, 0.2]])) == pytest.approx(
        {"same_choice_percent": 50, "mean_probability_difference": 0.2, "largest_probability_difference": 0.3}
    )


def test_an_export_reports_both_scores_and_its_file_runs_by_itself(cli, models, labelled, replaying_here, tmp_path):
    data, model = labelled["classify"].held_out, tfbert.load(models("classify"))
    outcome = cli("export", model.name, "--output", tmp_path, "--quantize", "int8", "--eval", data, "--no-tokenizer")
    assert (outcome.code, outcome.out) == (0, f"{tmp_path / '1'}\n"), outcome.err
    assert all(words in outcome.err for words in ("same_choice_percent", "Held out, float32", "Held out, int8"))
    report = json.loads((tmp_path / "1/assets.extra/tfbert.json").read_text())
    exact, quantized = report["int8"]["float32_scores"], report["int8"]["int8_scores"]
    assert exact["loss"] == pytest.approx(model.evaluate(data)["loss"], rel=1e-4)

    session = onnxruntime.InferenceSession(tmp_path / "1/assets.extra/model_int8.onnx")
    losses, tokens = [], (tmp_path / "1/assets.extra/vocab.txt").read_text().split()
    for line, row in zip(cli("tokenize", model.name, "--input", data).json_lines(), read_lines(data), strict=True):
        ids = np.array([[tokens.index("[CLS]"), *line["ids"][: report["max_length"] - 2], tokens.index("[SEP]")]])
        [logits] = session.run(None, {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids})
        losses.append(-tf.nn.log_softmax(logits)[0, report["labels"].index(row["label"])])
    assert exact["loss"] != quantized["loss"] == pytest.approx(np.mean(losses), rel=1e-3)


@pytest.mark.parametrize("task", ["qa", "fill-mask"])
def test_the_other_heads_are_scored_too(task, models, labelled, toy, tmp_path):
    name, data = str(models(task)), toy.held_out if task == "fill-mask" else labelled[task].held_out
    served, target = open_served(name, {}, ExportSettings(tokenizer=False)), ExportTarget(output="x", quantize="int8")
    (tmp_path / "assets.extra").mkdir()
    report = add_onnx_files(served, target, open_held_out(open_trained(name, {}), [str(data)]), tmp_path)["int8"]
    exact, quantized = report["float32_scores"]["loss"], report["int8_scores"]["loss"]
    assert 5e-6 < abs(quantized - exact) < 0.02, "More than rounding, or the file was not what was scored."
    assert add_onnx_files(served, target, None, tmp_path)["int8"]["mean_probability_difference"] < 0.02


def test_mistakes_are_named(cli, toy, tmp_path, monkeypatch):
    save_model(bare := tmp_path / "bare", BertEncoder(CONFIG), CONFIG, VOCABULARY)
    command = ["export", bare, "--output", tmp_path / "out"]
    for flags, words in [
        (["--quantize", "int4"], "int8"),
        (["--eval", toy.held_out], "add --quantize"),
        (["--quantize", "int8", "--eval", tmp_path / "none.csv"], "No file matches"),
        (["--quantize", "int8", "--label-column", "y"], "files of --eval"),
        (["--quantize", "int8", "--eval", toy.held_out], "gives embeddings"),
    ]:
        cli(*command, *flags).assert_refused(words)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    cli(*command, "--quantize", "int8").assert_refused("pip install onnx onnxruntime")
    assert not (tmp_path / "out").exists()
