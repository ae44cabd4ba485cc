"""`index` and `search`, and pairs that are made of documents."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import tfbert
from tests.labelled import embed, write_lines
from tests.support import WORDS, assert_alike, python
from tfbert.commands.search import building
from tfbert.config import EmbedSettings
from tfbert.items.pairs import read_pairs
from tfbert.readers.reading import Reading
from tfbert.tasks.embed.retriever import Retriever


def sentences(seed, count):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=5)).capitalize() + "." for _ in range(count)]


@pytest.fixture(scope="module")
def model(trained):
    return tfbert.load(trained("embed"))


@pytest.fixture
def corpus(tmp_path):
    draw = random.Random(0)
    rows = [{"_id": f"d{n}", "title": WORDS[n % 9] * (n % 2), "text": embed(draw)["positive"]} for n in range(40)]
    return write_lines(tmp_path / "corpus.jsonl", rows), rows


def test_a_search_gives_the_nearest_and_a_reranker_orders_those(model, trained, corpus, tmp_path):
    path, rows = corpus
    index = tmp_path / "index"
    assert model.index(path, index) == {"documents": 40, "passages": 40}
    texts = [f"{row['title']} {row['text']}".strip() for row in rows]
    cosines = model.embed(texts) @ model.embed(["ba de"])[0]
    nearest = np.argsort(-cosines)[:8]
    found = tfbert.search(index, "ba de", retriever="vectors", top_k=8)
    assert [one["id"] for one in found] == [f"d{number}" for number in nearest]
    np.testing.assert_allclose([one["score"] for one in found], cosines[nearest], atol=1e-5)

    by_words = {one["id"]: one["score"] for one in tfbert.search(index, "ba de", retriever="bm25", top_k=40)}
    scaled = (cosines - min(cosines.min(), 0)) / (cosines.max() - min(cosines.min(), 0))
    joined = (scaled + [by_words.get(row["_id"], 0) / max(by_words.values()) for row in rows]) / 2
    np.testing.assert_allclose(
        [one["score"] for one in tfbert.search(index, "ba de")], -np.sort(-joined)[:10], atol=1e-5
    )

    ranked = tfbert.load(trained("rerank")).rank("ba de", [texts[number] for number in nearest])[:3]
    found = tfbert.search(index, "ba de", retriever="vectors", reranker=trained("rerank"), candidates=8, top_k=3)
    assert_alike(
        [[one["id"], one["score"]] for one in found], [[f"d{nearest[x['index']]}", x["score"]] for x in ranked]
    )


def test_the_end_of_a_long_file_is_found_and_words_need_no_tensorflow(cli, model, tmp_path):
    (docs := tmp_path / "docs").mkdir()
    text = f"---\ndate: today\n---\n# Ba be\n\n{' '.join(sentences(0, 30))} Bu zebra."
    (docs / "a.md").write_text(text)
    (docs / "b.txt").write_text("Da, de.\n" * 9)
    (docs / "c.pdf").write_bytes(b"%PDF")
    command = ["index", model.name, "--corpus", docs, "--output", tmp_path / "index"]
    cli(*command).assert_refused("c.pdf", "Convert it")
    [counts] = cli(*command, "--skip-bad-records").json_lines()
    assert (counts["documents"], counts["passages"] > 7) == (2, True)
    script = "import sys, json, tfbert; print(json.dumps(tfbert.search(sys.argv[1], 'Zebras', retriever='bm25')))"
    [[found]] = python("-c", f"{script}; assert 'tensorflow' not in sys.modules", tmp_path / "index").json_lines()
    assert (found["id"], found["title"], found["text"]) == (str(docs / "a.md"), "Ba be", text[found["start"] :])
    assert not model.predict([f"Ba be {found['text']}"])[0]["truncated"]
    assert len(cli("search", tmp_path / "index", "ba").json_lines()) == 2  # Documents, not passages.


def test_building_resumes_and_the_old_content_answers_meanwhile(cli, model, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "PART", 10)
    path, rows = corpus
    embedded, real = [], Retriever.__call__

    def counted(self, texts, role):
        embedded.extend(texts * (role == "document"))
        if role == "document" and len(embedded) in (30, 80):
            raise KeyboardInterrupt
        return real(self, texts, role)

    monkeypatch.setattr(Retriever, "__call__", counted)
    command = ["index", model.name, "--corpus", path, "--output", index := tmp_path / "index"]
    assert cli(*command).code == 130
    cli("search", index, "ba").assert_refused("unfinished")
    assert cli(*command).json_lines() == cli(*command).json_lines() == [{"documents": 40, "passages": 40}]
    assert len(embedded) == 50
    before = tfbert.search(index, "ba de", top_k=40)
    write_lines(path, rows[:-1])
    assert cli(*command).code == 130
    assert tfbert.search(index, "ba de", top_k=40) == before
    assert cli(*command).code == 0
    assert len(tfbert.search(index, "ba de", top_k=40)) == 39
    assert len([*index.glob("[!.]*")]) == 2


def test_an_index_refuses_another_models_vectors(cli, model, labelled, corpus, tmp_path):
    other = labelled["embed"].held_out.with_name("start")
    own = shutil.copytree(Path(model.name, "model"), tmp_path / "own")
    flags = ["--corpus", corpus[0], "--output", index := tmp_path / "index"]
    cli("index", other, *flags).assert_refused("not trained to embed")
    cli("index", own, *flags[:3], own).assert_refused("is no index")
    assert cli("index", own, *flags).code == 0
    cli("index", other, "--embed", *flags).assert_refused("another model")
    own.rename(tmp_path / "moved")
    cli("search", index, "ba").assert_refused("--model")
    cli("search", index, "ba", "--model", other).assert_refused("other vectors")
    assert len(cli("search", index, "ba", "--model", tmp_path / "moved").json_lines()) == 10
    cli("search", index, "ba", "--retriever", "bm25", "--reranker", other).assert_refused("no reranker")
    cli("search", index, " ", "--retriever", "bm25").assert_refused("empty")
    (index / "index.json").write_text(json.dumps({"format_version": 2}))
    cli("search", index, "ba").assert_refused("format version 2")


def test_documents_give_pairs_of_their_titles_and_their_sentences(tmp_path):
    rows = [{"id": n, "title": f"T {n}", "text": " ".join(sentences(n, 4))} for n in range(60)]
    path = write_lines(tmp_path / "a.jsonl", [*rows, {"id": 60, "text": "Too short."}])
    pairs = list(read_pairs([path], EmbedSettings(), reading := Reading(), makes_pairs=True))
    assert [pair.texts for pair in pairs[::2]] == [[row["title"], row["text"]] for row in rows]
    kept = 0
    for number, pair in enumerate(pairs[1::2]):
        own = sentences(number, 4)
        without = [sentence for sentence in own if sentence != pair.anchor]
        assert len(without) == 3
        assert pair.positive in (" ".join([f"T {number}", *one]) for one in (own, without))
        assert pair.document == pairs[2 * number].document
        kept += pair.anchor in pair.positive
    assert (0 < kept < 15, reading.left_out.total()) == (True, 1)


def test_a_table_with_other_columns_is_not_taken_for_documents(tmp_path):
    rows = [{"text": " ".join(sentences(n, 4)), "summary": "ba be"} for n in range(3)]
    with pytest.raises(tfbert.UserError, match="--format documents"):
        tfbert.inspect("embed", train=rows)
    assert tfbert.inspect("embed", train=rows, format="documents")["pairs"] == 3
