"""`finetune embed` from end to end."""

import json
import random
import re
import shutil

import numpy as np
import pytest
import tensorflow as tf

import tfbert
from tests.labelled import embed, write_beir, write_lines
from tests.serving.test_sentence_models import write_theirs
from tests.support import VOCABULARY, WORDS, assert_alike, read_lines, read_metrics
from tfbert import resources
from tfbert.commands.models import open_served
from tfbert.config import BatchSettings, ExportSettings, ModelSettings
from tfbert.data import Buckets, Plan, make_dataset
from tfbert.distributed import messages
from tfbert.modeling import ModelFolder
from tfbert.modeling.starting_point import Outline, StartingPoint
from tfbert.serving.signatures import make_signatures
from tfbert.tasks import Embed

TEXTS = ["ba be", "da de di do du " * 9]
PAIRS = [{"anchor": "ba", "positive": "be"}, {"anchor": "bi", "positive": "bo"}]


@pytest.fixture
def short(labelled, tmp_path, eagerly):
    def train(rows, **flags):
        usual = {"init_from": labelled["embed"].held_out.with_name("start"), "max_length": 32, "steps": 1}
        return tfbert.finetune("embed", train=rows, **usual | {"output": tmp_path / "run"} | flags)

    return train


def test_it_learns_and_every_command_takes_the_model(cli, labelled, trained, tmp_path):
    run, held_out = trained("embed"), labelled["embed"].held_out
    expected = json.loads((run / "eval.json").read_text())
    assert expected["ndcg_at_10"] > expected["starting_ndcg_at_10"] + 15
    [scores] = cli("evaluate", run / "model", "--eval", held_out, "--batch-size", 5).json_lines()
    unseen = {name.removeprefix("unseen_"): scores[name] for name in scores if name.startswith("unseen_")}
    assert_alike(unseen, {name: expected[name] for name in unseen})
    assert unseen.keys() > {"ndcg_at_10", "bm25_ndcg_at_10", "loss"}
    assert cli("predict", run, "--input", held_out, "--text-column", "anchor", "--output", tmp_path / "a.npy").code == 0
    np.testing.assert_allclose(np.linalg.norm(np.load(tmp_path / "a.npy"), axis=1), np.ones(41), rtol=1e-5)
    assert cli("report", run, "--output", tmp_path / "report.html").code == 0
    assert "ndcg_at_10" in (tmp_path / "report.html").read_text()


@pytest.mark.peer
def test_a_starting_models_modules_length_and_prompts_stay(short, labelled, tmp_path):
    pooling, prompts = {"pooling_mode": ["mean", "cls"], "include_prompt": False}, {"query": "bo ", "passage": "bu bu "}
    before, folder = write_theirs(tmp_path, "distilbert", pooling, dense=["Tanh"], prompts=prompts)
    (general := folder / "config_sentence_transformers.json").write_text(
        json.dumps(json.loads(general.read_text()) | {"prompts": prompts})
    )
    model = short(labelled["embed"].held_out, init_from=folder, max_length=None, learning_rate=0, matryoshka=[4])
    after = type(before)(str(tmp_path / "run/model"))
    signatures = make_signatures(open_served(model.name, {}, ExportSettings(dimensions=4)))
    for role, name in (("query", "query"), ("document", "passage")):
        expected = before.encode(TEXTS, prompt_name=name, normalize_embeddings=True)
        np.testing.assert_allclose(after.encode(TEXTS, prompt_name=role), expected, atol=1e-5)
        cut = after.encode(TEXTS, prompt_name=role, truncate_dim=4, normalize_embeddings=True)
        np.testing.assert_allclose(signatures[f"embed_{role}"](text=tf.constant(TEXTS))["embedding"], cut, atol=1e-5)
    with pytest.raises(tfbert.UserError, match="Give --prompt-name"):
        model.embed(TEXTS)


def test_a_model_that_embeds_already_learns_gently_from_documents_alone(short, trained, tmp_path):
    documents = write_lines(
        tmp_path / "a.jsonl", [{"title": pair["anchor"], "text": TEXTS[1] + pair["positive"]} for pair in PAIRS]
    )
    pairs = write_lines(tmp_path / "b.jsonl", PAIRS)

    def rate_and_steps(name, train):
        short(train, init_from=trained("embed") / "model", steps=None, output=tmp_path / name, log_every=1)
        settings = json.loads((tmp_path / name / "run.json").read_text())["settings"]
        return settings["learning_rate"], len(read_metrics(tmp_path / name))

    assert rate_and_steps("alone", documents) == (1e-4, 1)
    assert rate_and_steps("both", [documents, pairs]) == (4e-4, 3)


def test_a_verdict_says_if_its_queries_were_made_of_documents(short, trained, tmp_path):
    documents = [{"title": word, "text": f"{word} {word}"} for word in WORDS[:20]]
    flags = {"init_from": trained("embed") / "model", "learning_rate": 0}
    assert "give real ones as --eval" in short(documents, hold_out=0.3, **flags).scores["verdict"]
    assert "real ones" not in short(documents, eval=PAIRS, output=tmp_path / "real", **flags).scores["verdict"]


def test_a_rank_that_cannot_see_a_checkpoint_gets_its_modules(short, tmp_path):
    short(PAIRS, pooling="cls", query_prompt="bo ")
    sent = messages.encode(Outline.of(tmp_path / "run/model"))
    shutil.rmtree(tmp_path / "run")
    start = StartingPoint.resumed(messages.decode(sent).as_folder(), ModelSettings(), "digest", None)
    modules = Embed().for_model(start.folder).modules
    assert (modules.poolings, modules.prompts["query"]) == (("cls",), "bo ")


def test_scored_pairs_embed_with_their_prompt_unasked(short, tmp_path):
    draw = random.Random(0)
    model = short([embed(draw) | {"score": n} for n in range(20)], query_prompt="bo ", hold_out=0.25)
    assert model.scores.keys() >= {"spearman", "starting_spearman"}
    np.testing.assert_array_equal(model.embed(TEXTS), model.embed(TEXTS, prompt="bo "))


def test_a_beir_folder_is_trained_on_by_its_training_split(short, labelled, tmp_path, caplog):
    folder = write_beir(tmp_path / "beir", read_lines(labelled["embed"].held_out))
    header, *lines = (folder / "qrels/test.tsv").read_text().splitlines(keepends=True)
    (folder / "qrels/train.tsv").write_text("".join([header, *lines[:9]]))
    short(folder, eval=folder)
    assert (read_metrics(tmp_path / "run")[0]["sequences"], "is in both" in caplog.text) == (18, False)


def test_batches_mix_lengths_and_a_short_one_has_fewer_micro_batches(labelled):
    data = labelled["embed"].held_out
    examples = Embed().for_model(ModelFolder(data.with_name("start"))).examples(data, VOCABULARY, 32)
    buckets = Buckets.for_lengths(examples.histogram, BatchSettings(total_batch_size=32, batching="pack"), 32)
    whole, rest = make_dataset(examples, Plan(examples.lengths, buckets, 0), accumulate=4)
    assert [len(share["slot"]) for share in (whole, rest)] == [4, 2]
    assert sorted(slot for slot in whole["slot"].numpy().ravel() if slot >= 0) == list(range(64))
    documents = whole["attention_mask"].numpy().sum(-1)[whole["slot"].numpy() % 2 == 1]
    assert np.ptp(documents[documents > 0]) > 10


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (PAIRS, {"batching": "bucket"}, "Leave out --batching"),
        (PAIRS, {"total_batch_size": 1}, "Raise --total-batch-size"),
        (PAIRS, {"matryoshka": "17"}, "have 16 dimensions"),
        (PAIRS, {"matryoshka": "8;4"}, "sizes such as"),
        (PAIRS, {"temperature": 3}, "give --teacher"),
        (PAIRS[:1], {}, "there is only one"),
        ([row | {"label": 1} for row in PAIRS], {}, "have one score"),
        ([{"words": "ba"}], {}, "anchor and positive"),
    ],
)
def test_what_could_teach_nothing_is_refused(short, rows, flags, message):
    with pytest.raises(tfbert.UserError, match=message):
        short(rows, **flags)


def test_pairs_with_and_without_scores_do_not_mix(short, tmp_path):
    scored = write_lines(tmp_path / "b.jsonl", [row | {"score": 1} for row in PAIRS])
    with pytest.raises(tfbert.UserError, match=r"b\.jsonl, line 1: only one of"):
        short([write_lines(tmp_path / "a.jsonl", PAIRS), scored])


def test_a_batch_stays_whole_if_memory_allows_and_resumes_as_it_began(cli, labelled, tmp_path, monkeypatch, eagerly):
    rows = [
        {"anchor": f"ba {word}", "positive": f"{other} {word} " * 15} for word in WORDS[:16] for other in WORDS[:10]
    ]
    flags = ["--init-from", labelled["embed"].held_out.with_name("start"), "--max-length", 32, "--checkpoint-every", 1]
    flags += ["--train", write_lines(tmp_path / "a.jsonl", rows), "--total-batch-size", 160, "--log-every", 1]

    def micro_batches(name, steps, *more, free=2**40, usable=2**40):
        monkeypatch.setattr(resources, "free_memory", lambda: free)
        monkeypatch.setattr(resources, "usable_memory", lambda: usable)
        result = cli(
            "finetune", "embed", *flags, "--schedule", "wsd", "--steps", steps, *more, "--output", tmp_path / name
        )
        assert result.code == 0
        return int(re.search(r"x (\d+) micro-batch", result.err)[1])

    assert (micro_batches("roomy", 2), micro_batches("tight", 2, free=2**20)) == (1, 2)
    assert_alike(*([line["grad_norm"] for line in read_metrics(tmp_path / name)] for name in ("roomy", "tight")))
    assert (micro_batches("roomy", 3, free=2**20), micro_batches("tight", 3)) == (1, 2)
    assert micro_batches("roomy", 4, usable=2**20) == micro_batches("told", 1, "--micro-batch-tokens", 4096) == 2
    assert micro_batches("with a short last batch", 1, "--total-batch-size", 150) == 2
