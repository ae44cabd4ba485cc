"""The contract between families and tasks: each pair trains, resumes, scores, predicts and is served alike."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

import tfbert
from tests.families import FAMILIES, write_start
from tests.jobs import EAGERLY, run_job, two_ranks
from tests.serving import client
from tests.support import assert_alike, assert_same_weights, read_lines, read_metrics, read_weights, without_graphs
from tfbert.commands.models import open_served
from tfbert.config import ExportSettings
from tfbert.modeling import ModelFolder
from tfbert.serving.signatures import make_signatures

SHORT = {"max_length": 32, "total_batch_size": 12, "log_every": 1, "learning_rate": 1e-2, "steps": 3}
SHORT |= {"checkpoint_every": 1, "keep_checkpoints": 3, "warmup_ratio": 0, "keep_best": False}


def losses(run):
    return [line["loss"] for line in read_metrics(run)]


def back_to_step(run, step):
    """What a kill after that step leaves."""
    shutil.rmtree(run / "model")
    for checkpoint in sorted((run / "checkpoints").iterdir())[step:]:
        shutil.rmtree(checkpoint)


@pytest.fixture
def start(family, toy, made_once):
    """Pre-trained from scratch."""

    def train(folder):
        new = write_start(family, folder / "new")
        with without_graphs():
            tfbert.pretrain(model=new / "config.json", vocab=new, train=toy.train, **SHORT, output=folder / "run")

    return made_once(f"family-{family}", train) / "run"


# ModernBERT has every task, and each other family one. tests/modeling checks the gradients of every family and head.
SECOND = {"pretrain": "distilbert", "classify": "xlm-roberta", "tag": "roberta", "qa": "mpnet"}
PAIRS = [(task, "modernbert") for task in SECOND]
PAIRS += [pytest.param(task, family, marks=pytest.mark.slow) for task, family in SECOND.items()]


@pytest.mark.parametrize(("task", "family"), PAIRS)
def test_a_task(family, start, task, toy, labelled, tmp_path):
    data = toy.held_out if task == "pretrain" else labelled[task].held_out
    shutil.copytree(start / "model", origin := tmp_path / "origin")

    def train(name, **flags):
        flags |= {
            "init_from": origin,
            "train": toy.train if task == "pretrain" else data,
            **SHORT,
            "output": tmp_path / name,
        }
        with without_graphs():
            return tfbert.pretrain(**flags) if task == "pretrain" else tfbert.finetune(task, **flags)

    model = train("padded", batching="pad", eval=data)
    train("packed", batching="pack", accumulate=2, recompute=True)
    assert losses(tmp_path / "packed") == pytest.approx(losses(tmp_path / "padded"), rel=1e-4)
    assert ModelFolder(tmp_path / "padded/model").content["model_type"] == family

    finished = read_weights(tmp_path / "padded")
    back_to_step(tmp_path / "padded", 2)
    shutil.rmtree(origin)
    train("padded", batching="pad", eval=data)
    assert_same_weights(read_weights(tmp_path / "padded"), finished, 0)
    with without_graphs():
        assert model.evaluate(data)["loss"] == pytest.approx(model.scores["loss"], rel=1e-5)

    signature = make_signatures(open_served(model.name, {}, ExportSettings()))["serving_default"]
    names = signature.structured_input_signature[1]
    rows = [{"text": "ba [MASK] bi"}, {"text": ""}] if task == "pretrain" else read_lines(data)
    records = [{name: row[name] for name in names} for row in rows]
    predicted = model.predict(records)
    assert_alike([*map(client.as_predicted, client.query(signature, records))], predicted)
    quoted = [found["answer"] for found in predicted] if task == "qa" else []
    quoted += [entity["text"] for found in predicted for entity in found.get("entities", ())]
    assert quoted == [text.strip() for text in quoted]
    if task == "pretrain":
        assert [len(found["tokens"]) for found in predicted] == [5, 0]


@pytest.mark.peer
@pytest.mark.parametrize("family", ["modernbert"])
def test_an_embedding_model_resumes_and_loads_in_sentence_transformers(family, start, labelled, tmp_path):
    from sentence_transformers import SentenceTransformer

    shutil.copytree(start / "model", origin := tmp_path / "origin")
    flags = SHORT | {"init_from": origin, "train": labelled["embed"].held_out, "accumulate": 2, "steps": 2}
    flags |= {"query_prompt": "ba ", "document_prompt": "be ", "output": tmp_path / "run"}
    with without_graphs():
        model = tfbert.finetune("embed", **flags)
        finished = read_weights(tmp_path / "run")
        back_to_step(tmp_path / "run", 1)
        shutil.rmtree(origin)
        tfbert.finetune("embed", **flags)
    assert_same_weights(read_weights(tmp_path / "run"), finished, 0)
    texts, theirs = ["bi bo", "da de " * 30], SentenceTransformer(str(tmp_path / "run/model"))
    np.testing.assert_allclose(model.embed(texts, prompt_name="query"), theirs.encode_query(texts), atol=1e-5)


@pytest.mark.peer
@pytest.mark.parametrize("family", FAMILIES)
def test_a_reranker_resumes_and_loads_in_cross_encoder(family, start, labelled, tmp_path, eagerly):
    from sentence_transformers import CrossEncoder

    flags = SHORT | {"init_from": start, "train": labelled["rerank"].held_out, "steps": 2, "output": tmp_path}
    model = tfbert.finetune("rerank", **flags)
    finished = read_weights(tmp_path)
    back_to_step(tmp_path, 1)
    tfbert.finetune("rerank", **flags)
    assert_same_weights(read_weights(tmp_path), finished, 0)
    texts = ["bi bo", "da de " * 30]
    expected = CrossEncoder(str(tmp_path / "model")).rank("ba bi", texts)
    assert_alike(model.rank("ba bi", texts), [{"index": x["corpus_id"], "score": float(x["score"])} for x in expected])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "precision"), [*((name, "bfloat16") for name in FAMILIES), ("modernbert", "float16")]
)
def test_mixed_precision_follows_float32(family, start, precision, labelled, tmp_path, eagerly):
    flags = {"init_from": start, "train": labelled["classify"].held_out, **SHORT, "steps": 2, "learning_rate": 1e-4}
    for name in ("float32", precision):
        tfbert.finetune("classify", **flags, precision=name, output=tmp_path / name)
    assert losses(tmp_path / precision) == pytest.approx(losses(tmp_path / "float32"), rel=0.03)
    assert losses(tmp_path / precision) != losses(tmp_path / "float32")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["modernbert", "mpnet"])  # The others have the layers of BERT.
def test_compiled_steps_are_the_eager_ones(family, start, toy, tmp_path):
    new = start.parent / "new"
    flags = {"model": new / "config.json", "vocab": new, "train": toy.train, **SHORT, "num_buckets": 1}
    tfbert.pretrain(**flags, xla=True, accumulate=2, output=tmp_path / "compiled")
    with without_graphs():
        tfbert.pretrain(**flags, output=tmp_path / "eager")
    assert losses(tmp_path / "compiled") == pytest.approx(losses(tmp_path / "eager"), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["xlm-roberta"])
def test_an_export_answers_when_it_is_loaded_again(family, start, tmp_path):
    model, texts = tfbert.load(start), ["ba [MASK]  bé", "漢 😀"]
    signatures = tf.saved_model.load(model.export(tmp_path)).signatures
    records = [{"text": text} for text in texts]
    assert_alike(
        [*map(client.as_predicted, client.query(signatures["serving_default"], records))], model.predict(texts)
    )
    np.testing.assert_allclose(signatures["embed"](text=tf.constant(texts))["embedding"], model.embed(texts), atol=1e-5)


@pytest.mark.cluster
def test_two_ranks_resume_what_one_began_without_its_starting_model(toy, tmp_path, eagerly):
    new = write_start("modernbert", tmp_path / "new")
    flags = {"train": toy.train, **SHORT}
    tfbert.pretrain(model=new / "config.json", vocab=new, **flags | {"steps": 1}, output=tmp_path / "first")
    (words := tmp_path / "words.txt").write_text("baxy\n")
    flags |= {"init_from": tmp_path / "first", "add_tokens": words}
    tfbert.pretrain(**flags, output=(run := tmp_path / "run"))
    expected = losses(run)
    back_to_step(run, 1)
    shutil.rmtree(tmp_path / "first")
    (config := tmp_path / "flags.json").write_text(json.dumps(flags, default=str))
    outcome = run_job(two_ranks("gloo", "pretrain", "--config", config), run, EAGERLY)
    assert (outcome.code, "Resuming after step 1" in outcome.err) == (0, True), outcome.err
    assert losses(run) == pytest.approx(expected, rel=1e-5)
