"""`finetune rerank`, and the commands that take a reranker."""

import json
import random
import shutil

import numpy as np
import pytest
import pytrec_eval
import scipy.special
import tensorflow as tf

import tfbert
from tests.labelled import rerank, write_beir, write_lines
from tests.retrieval.test_parts import bm25_scores
from tests.support import assert_alike, published, read_lines, read_metrics
from tests.tasks.embed.test_search import distinct_pairs
from tfbert.items.pairs import Pair
from tfbert.readers.lines import Line
from tfbert.tasks import Rerank
from tfbert.tasks.rerank.lists import judged_lists, with_negatives
from tfbert.training import Trainer

PAIRS = [["ba be", "bi ba da be"], ["ba be", "do du"], ["", "da de di do du " * 20]]


@pytest.fixture(scope="module")
def model(trained):
    return tfbert.load(trained("rerank"))


@pytest.fixture
def short(labelled, tmp_path, eagerly):
    def train(rows, name="run", **flags):
        usual = {"init_from": labelled["rerank"].held_out.with_name("start"), "max_length": 32, "steps": 1}
        return tfbert.finetune("rerank", train=rows, **usual | {"output": tmp_path / name, "log_every": 1} | flags)

    return train


def scores_of(model, pairs):
    return np.array([one["score"] for one in model.predict([{"text": a, "text_pair": b} for a, b in pairs])])


@pytest.mark.parametrize("by_vectors", [False, True])
def test_scores_are_those_of_pytrec_eval_over_the_retrievers_candidates(model, trained, tmp_path, by_vectors):
    pairs = distinct_pairs(25)
    queries, documents = ([row[name] for row in pairs] for name in ("anchor", "positive"))
    by_words = np.array([bm25_scores(query, documents) for query in queries]).round(4)
    retriever = tfbert.load(trained("embed"))
    first = retriever.embed(queries) @ retriever.embed(documents).T if by_vectors else by_words

    def ndcg(rankings):
        run = {str(q): {str(d): -float(rank) for rank, d in enumerate(own)} for q, own in enumerate(rankings)}
        found = pytrec_eval.RelevanceEvaluator({q: {q: 1} for q in run}, {"ndcg_cut.10"}).evaluate(run)
        return 100 * np.mean([own["ndcg_cut_10"] for own in found.values()])

    def ranked(table):
        return [[d for d in np.argsort(-row, kind="stable") if row[d]] for row in table]

    reranked = []
    for query, own in zip(queries, ranked(first), strict=True):
        reranked.append([own[one["index"]] for one in model.rank(query, [documents[d] for d in own[:4]])] + own[4:])
    flags = {"retriever": retriever.name} if by_vectors else {}
    found = model.evaluate(write_beir(tmp_path / "beir", pairs), candidates=4, **flags)
    expected = {"": reranked, "retriever_": ranked(first), "bm25_": ranked(by_words)}
    assert {name: found[f"{name}ndcg_at_10"] for name in expected} == pytest.approx(
        {name: ndcg(rankings) for name, rankings in expected.items()}
    )
    assert found["ndcg_at_10"] != found["retriever_ndcg_at_10"]
    if by_vectors:
        alone = retriever.evaluate(tmp_path / "beir")
        assert (alone["ndcg_at_10"], alone["bm25_ndcg_at_10"]) == (
            found["retriever_ndcg_at_10"],
            found["bm25_ndcg_at_10"],
        )


def test_the_order_of_a_files_own_lists_gives_nothing_away(short):
    words = [f"{a} {b}" for a in ("da", "de", "di", "do", "du") for b in ("fa", "fe", "fi", "fo", "fu", "ga")]
    rows = [{"query": f"ba x{n}", "positive": f"{text} 1", "negative": [f"{text} 2"]} for n, text in enumerate(words)]
    scores = short(distinct_pairs(9), eval=rows).scores
    assert (scores["sequences"], 70 < scores["retriever_ndcg_at_10"] < 95) == (60, True)


def test_mined_negatives_are_no_answers_and_given_ones_stay():
    def pair(*texts, **more):
        return Pair(Line("a", 1, ""), *texts, **more)

    pairs = [pair("q", "A"), pair("r", "c", ("d",)), pair("Q ", "b"), pair("q", "e", source=1)]
    pool = ["q", "a", "b", "e", "v", "w", "x", "y"]
    first, second, _ = with_negatives(judged_lists(pairs), lambda: pool, lambda own: [range(8)] * len(own.queries), 2)
    assert (first[1:3], second[1:3]) == ((["A", "b", "v", "x"], [1, 1, 0, 0]), (["c", "d"], [1, 0]))
    for grades, labels in {(3, 1, 2): [1, 0, 0.5], (0.9, 0.2): [0.9, 0.2], (-4, 4): [0, 1], (2, 2): [1, 1]}.items():
        assert judged_lists(pair("q", str(n), score=x) for n, x in enumerate(grades))[0].labels == labels


@pytest.mark.parametrize("loss", ["binary_cross_entropy", "listwise"])
def test_a_students_loss_is_its_distance_from_the_teacher(short, model, tmp_path, loss):
    rows = [rerank(random.Random(n)) for n in range(4)]
    flags = {"teacher": model.name, "teacher_weight": 1, "temperature": 1, "learning_rate": 0, "dropout": 0}
    student = short(rows, loss=loss, **flags)
    pairs = [(row["anchor"], row[name]) for row in rows for name in ("positive", "negative")]
    wanted, found = (scores_of(one, pairs) for one in (model, student))
    if loss == "listwise":
        wanted, found = (scipy.special.softmax(scipy.special.logit(x).reshape(4, 2), 1) for x in (wanted, found))
    else:
        wanted, found = (np.stack([x, 1 - x], 1) for x in (wanted, found))
    expected = scipy.special.rel_entr(wanted, found).sum(1).mean()
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(expected, rel=1e-3)


def test_a_reranker_that_training_spoils_is_handed_back_as_it_was(short, model, tmp_path):
    draw = random.Random(1)
    rows = [rerank(draw) for _ in range(80)]
    contrary = [row | {"positive": row["negative"], "negative": row["positive"]} for row in rows[:40]]
    start = shutil.copytree(f"{model.name}/model", tmp_path / "start")
    assert "starting_ndcg_at_10" in short(rows, "unasked", init_from=start).scores
    flags = {"init_from": start, "eval": rows[40:], "learning_rate": 0.05, "steps": 2, "warmup_ratio": 0}
    scores = short(contrary, **flags).scores
    assert read_metrics(tmp_path / "run")[-1]["eval_ndcg_at_10"] < scores["ndcg_at_10"] == scores["starting_ndcg_at_10"]
    assert "The starting model won" in scores["verdict"]
    assert (tmp_path / "run/model/model.safetensors").read_bytes() == (start / "model.safetensors").read_bytes()
    for folder in (tmp_path / "run/model", start):  # As a kill leaves it, on a machine without the start.
        shutil.rmtree(folder)
    assert_alike(short(contrary, **flags).scores, scores)


@pytest.mark.parametrize(("task", "loss"), [("embed", None), ("rerank", None), ("rerank", "listwise")])
def test_each_batch_is_from_one_source_by_the_weights(labelled, tmp_path, eagerly, task, loss):
    """A source is known by the length of its texts."""
    sources = [
        write_lines(
            tmp_path / f"{length}.jsonl",
            [
                {"anchor": "ba " * n + "be " * (6 - n), "positive": "bi " * length, "negative": "bo " * length}
                for n in range(count)
            ],
        )
        for length, count in ((1, 6), (20, 3))
    ]
    start = labelled["embed"].held_out.with_name("start")
    flags = {"init_from": start, "train": sources, "max_length": 32, "total_batch_size": 4, "log_every": 1}
    tfbert.finetune(task, **flags, loss=loss, mix=[1, 2], steps=6, output=tmp_path / "run")
    means = [line["tokens"] / line["sequences"] for line in read_metrics(tmp_path / "run")]
    short, long = (14 / 3, 52 / 3) if task == "embed" else (10, 29)
    assert means == pytest.approx([long, short, long, long, short, long])


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (distinct_pairs(1), {}, "--corpus"),
        (distinct_pairs(3), {"loss": "cosent"}, "binary_cross_entropy or listwise"),
        (distinct_pairs(3), {"loss": "listwise", "batching": "bucket"}, "Leave out --batching"),
        ([row | {"score": 0} for row in distinct_pairs(3)], {}, "--ignore-scores"),
        ([row | {"score": n} for n, row in enumerate(distinct_pairs(3))], {"loss": "listwise"}, "only one"),
    ],
)
def test_what_could_teach_nothing_is_refused(short, rows, flags, message):
    with pytest.raises(tfbert.UserError, match=message):
        short(rows, **flags)


def test_mining_by_bm25_drops_what_a_reranker_takes_for_an_answer(model, tmp_path):
    rows = [row | {"positive": row["positive"] + " bu" * (n % 4)} for n, row in enumerate(distinct_pairs(25))]
    documents = [row["positive"] for row in rows]
    plain = read_lines(tfbert.mine("bm25", rows, tmp_path / "a.jsonl"))
    judged = read_lines(tfbert.mine("bm25", rows, tmp_path / "b.jsonl", reranker=model.name, margin=0.01))
    for number, row in enumerate(rows):
        scores = bm25_scores(row["anchor"], documents).round(4)
        ranked = [documents[n] for n in np.argsort(-scores, kind="stable") if scores[n] and n != number]
        own, *others = scores_of(model, [(row["anchor"], text) for text in [row["positive"], *ranked]])
        assert plain[number]["negative"] == next(iter(ranked), None)
        assert judged[number]["negative"] == next(
            (x for x, p in zip(ranked, others, strict=True) if p <= 0.99 * own), None
        )
    assert plain != judged
    assert tfbert.inspect("rerank", train=tmp_path / "b.jsonl")["negatives"] > 10


@pytest.mark.peer
def test_cross_encoder_gives_its_scores_and_its_own_folders_open(model, tmp_path):
    from sentence_transformers import CrossEncoder

    theirs = CrossEncoder(f"{model.name}/model")
    np.testing.assert_allclose(scores_of(model, PAIRS[:2]), theirs.predict(PAIRS[:2]), atol=1e-5)
    theirs.save_pretrained(str(tmp_path), create_model_card=False)
    np.testing.assert_allclose(scores_of(tfbert.load(tmp_path), PAIRS), scores_of(model, PAIRS), atol=1e-6)


@pytest.mark.peer
def test_a_published_reranker_keeps_its_head_and_its_logits(short, tmp_path):
    from sentence_transformers import CrossEncoder

    published(name := "cross-encoder/ms-marco-MiniLM-L6-v2")
    query, documents = "Where is Oslo?", ["Bread needs yeast.", "Oslo is the capital of Norway."]
    expected = [
        {"index": one["corpus_id"], "score": float(one["score"])} for one in CrossEncoder(name).rank(query, documents)
    ]
    rows = [{"query": query, "positive": documents[1], "negative": documents[0]}]
    trained = short(rows, init_from=name, learning_rate=0, keep_best=False)
    for ours in (tfbert.load(name), trained):
        assert ours.rank(query, documents) == [pytest.approx(one, abs=1e-4) for one in expected]
    assert scores_of(trained, [(query, documents[1])]) == pytest.approx(expected[0]["score"], abs=1e-4)
    assert Rerank.has_head(tfbert.modeling.ModelFolder.find(name))
    assert CrossEncoder(str(tmp_path / "run/model")).predict([query, documents[1]]) == pytest.approx(
        expected[0]["score"], abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.usefixtures("replaying_here")
def test_the_export_scores_alike_also_in_8_bits(model, labelled, tmp_path):
    version = model.export(tmp_path, quantize="int8", eval=labelled["rerank"].held_out)
    queries, documents = map(tf.constant, zip(*PAIRS, strict=True))
    found = tf.saved_model.load(version).signatures["serving_default"](text=queries, text_pair=documents)
    np.testing.assert_allclose(found["score"], scores_of(model, PAIRS), atol=1e-5)
    assert found["truncated"].numpy().tolist() == [False, False, True]
    int8 = json.loads((version / "assets.extra/tfbert.json").read_text())["int8"]
    assert 0 < int8["mean_difference"] < 0.1
    assert int8["int8_scores"]["ndcg_at_10"] == pytest.approx(int8["float32_scores"]["ndcg_at_10"], abs=5)


@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_the_scores_of_unseen_queries_take_no_second_pass(task, labelled, tmp_path, eagerly, monkeypatch):
    pairs = distinct_pairs(12)
    start = labelled[task].held_out.with_name("start")
    model = tfbert.finetune(task, init_from=start, train=pairs[:4], max_length=32, steps=1, output=tmp_path / "run")
    passes, evaluate = [], Trainer.evaluate
    monkeypatch.setattr(Trainer, "evaluate", lambda *args, **flags: passes.append(1) or evaluate(*args, **flags))
    beir = write_beir(tmp_path / "beir", pairs)
    whole, count = model.evaluate(beir), len(passes)

    judgements = beir / "qrels/test.tsv"
    header, *lines = judgements.read_text().splitlines(keepends=True)
    judgements.write_text("".join([header, *lines[4:]]))
    rest = model.evaluate(beir)
    assert (whole["seen_rows"], "seen_rows" in rest, len(passes)) == (4, False, 2 * count)
    assert whole["unseen_ndcg_at_10"] == pytest.approx(rest["ndcg_at_10"]) != whole["ndcg_at_10"]
