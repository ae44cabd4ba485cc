"""Scoring a search, and mining negatives."""

import random
import shutil

import numpy as np
import pytest
import pytrec_eval
import scipy.special
import scipy.stats
import sklearn.metrics

import tfbert
from tests.labelled import embed, write_beir, write_lines
from tests.support import WORDS, read_lines
from tfbert.commands.search import mine as mining
from tfbert.modeling.sentence_modules import SentenceModules, write_modules
from tfbert.retrieval import exact as searching


@pytest.fixture(scope="module")
def model(labelled):
    """It has a masked LM's head, and no sentence-transformers modules."""
    return tfbert.load(labelled["embed"].held_out.with_name("start"))


def distinct_pairs(count):
    draw = random.Random(0)
    return list({row["anchor"]: row for row in (embed(draw) for _ in range(2 * count))}.values())[:count]


def cosines(model, queries, documents):
    return model.embed(queries, normalize=True) @ model.embed(documents, normalize=True).T


def test_beir_scores_are_those_of_scikit_learn_however_the_work_is_cut(cli, model, tmp_path, monkeypatch):
    pairs, draw = distinct_pairs(130), np.random.default_rng(0)
    folder = write_beir(tmp_path / "beir", pairs)
    documents = [row | {"title": WORDS[n % 9] * (n % 2)} for n, row in enumerate(read_lines(folder / "corpus.jsonl"))]
    write_lines(folder / "corpus.jsonl", documents)
    grades = draw.integers(1, 4, (20, 130)) * (draw.random((20, 130)) < 0.1)
    lines = [f"q{query}\td{document}\t{grade}\n" for (query, document), grade in np.ndenumerate(grades)]
    (folder / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))

    found = cosines(
        model, [row["anchor"] for row in pairs[:20]], [f"{row['title']} {row['text']}" for row in documents]
    )
    is_hit = np.take_along_axis(grades, np.argsort(-found, 1), 1) > 0
    expected = {
        "ndcg_at_10": 100 * sklearn.metrics.ndcg_score(grades, found, k=10),
        "mrr_at_10": 100 * (is_hit[:, :10] / np.arange(1, 11)).max(1).mean(),
        "recall_at_100": 100 * (is_hit[:, :100].sum(1) / is_hit.sum(1)).mean(),
        "loss": -np.log((scipy.special.softmax(20 * found, 1) * (grades > 0)).sum(1)).mean(),
    }
    monkeypatch.setattr(searching, "DOCUMENTS_AT_ONCE", 17)
    monkeypatch.setattr(searching, "QUERIES_AT_ONCE", 7)
    [scores] = cli("evaluate", model.name, "--eval", folder, "--batch-size", 5).json_lines()
    assert {name: x for name, x in scores.items() if "bm25" not in name} == pytest.approx(expected, rel=1e-4)


def test_predicted_vectors_give_the_score_of_evaluate(cli, model, tmp_path, eagerly):
    """Only a document's title says what it answers."""
    pairs, prompts = distinct_pairs(20), {"query_prompt": "bo bu ", "document_prompt": "du "}
    folder, run = write_beir(tmp_path / "beir", pairs), tmp_path / "run"
    documents = [{"_id": f"d{n}", "title": row["anchor"], "text": WORDS[30 + n]} for n, row in enumerate(pairs)]
    write_lines(folder / "corpus.jsonl", documents)
    trained = tfbert.finetune("embed", init_from=model, train=pairs, steps=1, max_length=32, output=run, **prompts)
    for name in ("queries", "corpus"):
        assert cli("predict", run, "--input", folder / f"{name}.jsonl", "--output", tmp_path / f"{name}.npy").code == 0
    queries, corpus = np.load(tmp_path / "queries.npy"), np.load(tmp_path / "corpus.npy")
    scores, found = trained.evaluate(folder), queries @ corpus.T
    assert scores["ndcg_at_10"] == pytest.approx(100 * sklearn.metrics.ndcg_score(np.eye(20), found, k=10))
    assert scores["loss"] == pytest.approx(-scipy.special.log_softmax(20 * found, 1).diagonal().mean(), rel=1e-4)

    by_hand = trained.embed([f"du {row['title']} {row['text']}" for row in documents], prompt="")
    for vectors in (corpus, trained.embed(documents)):
        np.testing.assert_allclose(vectors, by_hand, atol=1e-6)
    untitled = trained.embed([f"du {row['text']}" for row in documents], prompt="")
    np.testing.assert_allclose(trained.embed(folder / "corpus.jsonl", text_column="text"), untitled, atol=1e-6)
    with pytest.raises(tfbert.UserError, match="Give --prompt-name"):
        trained.embed(["ba"])
    assert trained.embed([]).shape == (0, 16)


@pytest.mark.parametrize("title", ["", "ba"])
def test_a_query_does_not_find_itself_and_a_missing_document_is_not_found(cli, model, tmp_path, eagerly, title):
    folder = write_beir(tmp_path / "beir", [{"anchor": "ba be", "positive": "ba be bi"}])
    write_lines(
        folder / "corpus.jsonl", [{"_id": "q0", "title": title, "text": "ba be"}, {"_id": "d0", "text": "ko lu"}]
    )
    (folder / "qrels/dev.tsv").write_text("query-id\tcorpus-id\tscore\nq0\td0\t1\nq0\tgone\t1\n")
    outcome = cli("evaluate", model.name, "--eval", folder / "qrels/dev.tsv")
    [scores] = outcome.json_lines()
    assert (scores["mrr_at_10"], scores["recall_at_100"], "lacks 1 relevant" in outcome.err) == (100, 50, True)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("qrels/test.tsv", None, ["has no test.tsv"]),
        ("corpus.jsonl", None, ["must have one corpus.jsonl", "has none"]),
        ("qrels/test.tsv", "query-id\tcorpus-id\tscore\nq9\td0\t1\n", ["lacks 1 queries", "'q9'"]),
        ("qrels/test.tsv", "query-id\tcorpus-id\tscore\nq0\td0\t0\n", ["no document relevant"]),
        ("corpus.jsonl", '{"_id": "d0", "text": "a"}\n' * 2, ["line 2", "the id 'd0' too"]),
        ("corpus.jsonl", '{"_id": "x", "text": "a"}\n', ["has none of the documents"]),
    ],
)
def test_a_broken_beir_folder_is_refused(cli, model, tmp_path, name, content, words):
    path = write_beir(tmp_path / "beir", distinct_pairs(2)) / name
    path.write_text(content) if content else path.unlink()
    cli("evaluate", model.name, "--eval", tmp_path / "beir").assert_refused(*words)


def test_scored_pairs_get_spearman(model, eagerly):
    rows = [row | {"score": number % 7} for number, row in enumerate(distinct_pairs(30))]
    found = cosines(model, *([row[name] for row in rows] for name in ("anchor", "positive"))).diagonal()
    expected = 100 * scipy.stats.spearmanr(found, [row["score"] for row in rows])[0]
    assert model.evaluate(rows, embed=True)["spearman"] == pytest.approx(expected, abs=1e-3)


def test_mining_takes_the_nearest_that_are_clearly_no_answer(model, tmp_path, monkeypatch):
    rows = [row | {"id": number} for number, row in enumerate(distinct_pairs(30))]
    rows[1]["anchor"] = rows[0]["anchor"]
    more = [" ".join(WORDS[start : start + 5]) for start in range(20)] + [rows[2]["anchor"]]
    (tmp_path / "more.txt").write_text("\n".join(more))
    monkeypatch.setattr(mining, "_ROWS_AT_ONCE", 7)
    monkeypatch.setattr(mining, "_FIRST_DEPTH", 2)
    mined = read_lines(model.mine(rows, tmp_path / "out.jsonl", negatives=2, margin=0.01, corpus=tmp_path / "more.txt"))

    documents = [row["positive"] for row in rows] + more
    for number, found in enumerate(cosines(model, [row["anchor"] for row in rows], documents)):
        row, ceiling = rows[number], found[number] - 0.01 * abs(found[number])
        answers = {row["anchor"], *(other["positive"] for other in rows if other["anchor"] == row["anchor"])}
        ranked = [documents[index] for index in np.argsort(-found) if found[index] <= ceiling]
        first, second, *_ = [*(text for text in ranked if text not in answers), None, None]
        assert mined[number] == row | {"negative": first, "negative_2": second}
    assert sum(bool(row["negative_2"]) for row in mined) > 20


def test_mining_makes_its_pairs_of_a_folder_of_documents(cli, tmp_path):
    (folder := tmp_path / "documents").mkdir()
    for word in WORDS[:3]:
        (folder / f"{word}.md").write_text(f"# Cats {word}\n\nCats, so, so, say {word}.")
    assert cli("mine", "bm25", "--train", folder, "--output", tmp_path / "a.jsonl").code == 0
    rows = read_lines(tmp_path / "a.jsonl")
    assert [row["anchor"] for row in rows] == [f"Cats {word}" for word in WORDS[:3]]
    assert all(row["negative"] not in (None, row["positive"]) for row in rows)


def test_mining_replaces_no_input_and_no_column(cli, model, tmp_path, eagerly):
    data = write_lines(tmp_path / "a.jsonl", [row | {"negative": "ba"} for row in distinct_pairs(5)])
    cli("mine", model.name, "--train", data, "--output", data).assert_refused("--output")
    cli("mine", model.name, "--train", data, "--margin", 9, "--output", tmp_path / "b.csv").assert_refused("--margin")
    assert cli("mine", model.name, "--train", data, "--margin", -1, "--output", tmp_path / "b.jsonl").code == 0
    assert all(row["negative"] == "ba" != row["negative_2"] for row in read_lines(tmp_path / "b.jsonl"))


@pytest.mark.parametrize("similarity", ["cosine", "dot"])
def test_scores_are_those_of_pytrec_eval_by_beirs_rules(model, tmp_path, eagerly, similarity):
    """Queries and documents share their ids, some queries have only grades of 0, and the judgements are TREC's."""
    pairs = distinct_pairs(30)
    queries = [row["anchor"] for row in pairs[:12]]
    documents = [" ".join([row["positive"], *WORDS[: 3 * (n % 7)]]) for n, row in enumerate(pairs)]
    draw = np.random.default_rng(0)
    grades = draw.integers(-1, 4, (12, 30)) * (draw.random((12, 30)) < 0.3)
    grades[:2] = 0
    grades[2, 2] = 3
    qrels = {str(query): {str(n): int(grade) for n, grade in enumerate(row)} for query, row in enumerate(grades)}
    (tmp_path / "qrels").mkdir()
    lines = [f"{query} 0 {document} {grade}\n" for (query, document), grade in np.ndenumerate(grades)]
    (tmp_path / "qrels/test.txt").write_text("".join(lines))
    for name, texts in (("queries", queries), ("corpus", documents)):
        write_lines(tmp_path / f"{name}.jsonl", [{"_id": str(n), "text": text} for n, text in enumerate(texts)])
    folder = shutil.copytree(model.name, tmp_path / "model")
    write_modules(folder, SentenceModules(("mean_sqrt_len_tokens",), compares_by_dot=similarity == "dot"), 16)
    embedder = tfbert.load(folder)
    unit = similarity == "cosine"
    found = embedder.embed(queries, normalize=unit) @ embedder.embed(documents, normalize=unit).T

    for keeps in (False, True):
        run = {
            str(query): {str(n): float(value) for n, value in enumerate(row) if keeps or n != query}
            for query, row in enumerate(found)
        }
        each = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.100"}).evaluate(run).values()
        expected = [100 * np.mean([own[name] for own in each]) for name in ("ndcg_cut_10", "recall_100")]
        scores = embedder.evaluate(tmp_path, keep_same_ids=keeps)
        assert [scores["ndcg_at_10"], scores["recall_at_100"]] == pytest.approx(expected)
