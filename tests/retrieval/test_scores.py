"""`search --eval`."""

import random

import numpy as np
import pytest
import pytrec_eval

import tfbert
from tests.labelled import embed, write_beir, write_lines
from tests.support import python, read_lines

DRAW = random.Random(5)
QUERIES = [f"{embed(DRAW)['anchor']} {number}" for number in range(12)]
GRADES = {query: {f"d{n}": DRAW.randrange(3) for n in DRAW.sample(range(30), 8)} for query in QUERIES}
ROWS = [{"query": query, "id": name, "grade": grade} for query in QUERIES for name, grade in GRADES[query].items()]


@pytest.fixture(scope="module")
def index(trained, tmp_path_factory):
    """Its documents have several passages each."""
    folder, draw = tmp_path_factory.mktemp("scores"), random.Random(6)
    rows = [{"id": f"d{n}", "text": "\n\n".join(embed(draw)["positive"] for _ in range(4))} for n in range(30)]
    assert tfbert.load(trained("embed")).index(rows, folder / "index", passage_length=12)["passages"] > 60
    return folder / "index"


def by_pytrec_eval(index, top, prefix="", grades=GRADES, **flags):
    run = {query: {x["id"]: -x["rank"] for x in tfbert.search(index, query, top_k=top, **flags)} for query in grades}
    names = {f"ndcg_cut_{top}": "ndcg", "recip_rank": "mrr", f"recall_{top}": "recall"}
    found = pytrec_eval.RelevanceEvaluator(grades, {f"ndcg_cut.{top}", "recip_rank", f"recall.{top}"}).evaluate(run)
    return {
        f"{prefix}{ours}_at_{top}": 100 * sum(one[theirs] for one in found.values()) / len(grades)
        for theirs, ours in names.items()
    }


def test_scores_are_those_of_pytrec_eval_on_what_a_search_prints(cli, index, trained, tmp_path):
    by_words = by_pytrec_eval(index, 5, "bm25_", retriever="bm25")
    [scores] = cli("search", index, "--eval", write_lines(tmp_path / "a.jsonl", ROWS), "--top-k", 5).json_lines()
    assert scores == pytest.approx(by_pytrec_eval(index, 5) | by_words | {"queries": 12})

    flags = {"retriever": "vectors", "reranker": trained("rerank"), "candidates": 9}
    expected = by_pytrec_eval(index, 5, **flags) | by_pytrec_eval(index, 5, "retriever_", retriever="vectors")
    assert expected["ndcg_at_5"] != expected["retriever_ndcg_at_5"]
    assert tfbert.score_search(index, ROWS, top_k=5, **flags) == pytest.approx(expected | by_words | {"queries": 12})


def test_fewer_candidates_than_answers_are_warned_of(cli, index, trained):
    flags = ["--retriever", "bm25", "--reranker", trained("rerank"), "--candidates", 2]
    assert "--top-k 10 is not reached" in cli("search", index, "ba", *flags).err
    assert "not reached" not in cli("search", index, "ba", *flags, "--top-k", 2).err


@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_queries_that_a_model_was_trained_on_are_counted_and_scored_apart(index, trained, labelled, task):
    [first, *_] = read_lines(labelled[task].held_out.with_name(f"{task}-200.jsonl"))
    seen = {"query": next(iter(first.values())), "id": "d0", "grade": 1}
    flags = {"retriever": "bm25", "reranker": trained("rerank"), "candidates": 3} if task == "rerank" else {}
    scores = tfbert.score_search(index, [*ROWS, seen], **flags)
    assert (scores["queries"], scores["seen_rows"]) == (13, 1)
    assert scores["unseen_ndcg_at_10"] == pytest.approx(tfbert.score_search(index, ROWS, **flags)["ndcg_at_10"])


def test_a_beir_folder_gets_the_scores_of_evaluate_and_words_need_no_tensorflow(trained, tmp_path):
    draw = random.Random(7)
    folder = write_beir(tmp_path / "beir", [embed(draw) for _ in range(30)])
    # Query d1 is document d1, which it must not find.
    asked = [{"_id": "d1", "text": read_lines(folder / "corpus.jsonl")[1]["text"]}]
    write_lines(folder / "queries.jsonl", read_lines(folder / "queries.jsonl") + asked)
    (model := tfbert.load(trained("embed"))).index(folder, index := tmp_path / "index")
    second = tfbert.search(index, asked[0]["text"], retriever="vectors")[1]["id"]
    (folder / "qrels/test.tsv").write_text((folder / "qrels/test.tsv").read_text() + f"d1\t{second}\t1\n")

    for keep in (False, True):
        ours = tfbert.score_search(index, folder, retriever="vectors", keep_same_ids=keep)
        theirs = model.evaluate(folder, keep_same_ids=keep)
        names = ["ndcg_at_10", "mrr_at_10", "bm25_ndcg_at_10"]
        np.testing.assert_allclose([ours[name] for name in names], [theirs[name] for name in names])
    script = "import sys, json, tfbert; print(json.dumps(tfbert.score_search(*sys.argv[1:], retriever='bm25')))"
    [found] = python("-c", f"{script}; assert 'tensorflow' not in sys.modules", index, folder).json_lines()
    assert found["ndcg_at_10"] == pytest.approx(model.evaluate(folder)["bm25_ndcg_at_10"])


def test_a_table_from_a_spreadsheet_scores_as_a_clean_one(index, tmp_path, caplog):
    rows = "".join(f"{row['query']};{row['id']};{row['grade']},0;note\r\n" for row in ROWS)
    (path := tmp_path / "a.csv").write_text(f"Query;ID;Grade;Remark\r\n{rows}", "utf-8-sig", newline="")
    assert tfbert.score_search(index, path, retriever="bm25") == tfbert.score_search(index, ROWS, retriever="bm25")
    found = tfbert.search(index, "ba", retriever="bm25")[0]["id"]
    halves = [{"query": "ba", "id": name} for name in (found, "gone")]
    assert tfbert.score_search(index, halves, retriever="bm25")["recall_at_10"] == 50
    assert "lacks 1 relevant document(s), such as 'gone'" in caplog.text


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        ("query,id,relevant\nba,d1,0\n", [], "'relevant' might say"),
        ("question,answer\nba,be\n", [], "no field 'query'"),
        ("query,id\nba,manuals/d1\n", [], "ids are like 'd9', and those like 'manuals/d1'"),
        ("query,id,grade\nba,d1,0\n", [], "no document relevant"),
        ("query,id,grade\nba,d1,1\nba,d1,0\n", [], "two grades"),
        ("query,id,grade\nba,d1,yes\n", [], "expected a number"),
        ("query,id\nba,d1\n", ["ba"], "Leave out QUERY"),
    ],
)
def test_judgements_that_are_in_doubt_are_refused(cli, index, tmp_path, table, flags, message):
    (path := tmp_path / "a.csv").write_text(table)
    cli("search", index, *flags, "--retriever", "bm25", "--eval", path).assert_refused(message)


def test_other_ways_to_ask_for_scores_point_to_this_one(cli, index):
    cli("evaluate", index, "--eval", __file__).assert_refused("is an index", "tfbert search")
    cli("search", index, "ba", "--sheet", "A").assert_refused("--eval")
