"""BM25, nearest vectors and passages, each against NumPy or its own definition."""

import collections
import math
import random
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import WORDS
from tfbert.readers.documents import cut
from tfbert.retrieval import vectors
from tfbert.retrieval.bm25 import Bm25
from tfbert.retrieval.index import fused


def bm25_scores(query, documents):
    """Lucene's formula."""
    counts = [collections.Counter(text.split()) for text in documents]
    mean = np.mean([own.total() for own in counts])
    scores = np.zeros(len(documents))
    for word in query.split():
        having = sum(word in own for own in counts)
        rarity = math.log(1 + (len(documents) - having + 0.5) / (having + 0.5))
        scores += [rarity * 2.2 * own[word] / (own[word] + 1.2 * (0.25 + 0.75 * own.total() / mean)) for own in counts]
    return scores


def test_bm25_is_lucenes_and_a_tie_goes_to_the_earlier():
    draw = random.Random(0)
    documents = [" ".join(draw.choices(WORDS[:20], k=draw.randint(1, 30))) for _ in range(150)] * 2
    with Bm25.of(documents) as words:
        for query in (" ".join(draw.choices(WORDS[:25], k=3)) for _ in range(20)):
            expected = bm25_scores(query, documents)
            numbers, scores = zip(*words.search(query, 7), strict=True)
            np.testing.assert_allclose(scores, np.sort(expected)[::-1][:7], atol=2e-4)
            np.testing.assert_allclose(scores, expected[list(numbers)], atol=2e-4)
            assert all(number - 150 in numbers for number in numbers if number >= 150)


@pytest.mark.parametrize(
    ("query", "found"),
    [("RUNNING", [0]), ("東京", [1]), ('text:* AND (-"', [2]), ("?!", []), ("\ud83d cafe\u0301", [3]), ("", [])],
)
def test_a_query_is_only_ever_words(query, found):
    with Bm25.of(["He runs.", "私は東京に住む", "and so", "café \udc00"]) as words:
        assert [number for number, _ in words.search(query, 5)] == found


@pytest.mark.parametrize("exact_up_to", [100, 10_000])
def test_vectors_are_found_in_all_shards(tmp_path, monkeypatch, exact_up_to):
    monkeypatch.setattr(vectors, "EXACT_UP_TO", exact_up_to)
    monkeypatch.setattr(vectors, "SHARD", 1000)
    draw = np.random.default_rng(0)
    points = (draw.normal(size=(30, 16))[draw.integers(30, size=3303)] + draw.normal(size=(3303, 16)) / 2).astype("f4")
    trials, queries, documents = np.split(points, [200, 300])
    parts = [tmp_path / f"{number}.npy" for number in range(7)]
    for path, part in zip(parts, np.split(documents, range(500, 3001, 500)), strict=True):
        np.save(path, part)
    probes = vectors.write_vectors(tmp_path / "vectors", parts, trials)
    index = vectors.Vectors(tmp_path / "vectors", probes)
    nearest = np.argsort(-queries @ documents.T)[:, :10].tolist()
    assert [[number for number, _ in index.search(query, 10, exact=True)] for query in queries] == nearest
    found = [{number for number, _ in index.search(query, 10)} for query in queries]
    recall = np.mean([len(own.intersection(wanted)) for own, wanted in zip(found, nearest, strict=True)]) / 10
    assert (recall == 1 == probes) if exact_up_to > 3003 else (recall > 0.95 and 1 < probes < 50)


def test_fusing_keeps_a_clear_lead():
    assert fused([[(5, 8), (7, 2)], [(7, 0.5), (9, 0.5), (5, 0.25)], []]) == [
        (5, 0.5),
        (7, pytest.approx(1.25 / 3)),
        (9, 1 / 3),
    ]


@given(st.lists(st.sampled_from(["Ab", "cd", ". ", " ", "\n", "\n\n", "。", "語"]), max_size=80), st.integers(1, 12))
def test_passages_lose_nothing_and_fit(pieces, room):
    text = "".join(pieces)
    starts = [token.start() for token in re.finditer(r"\S", text)]
    passages = ["".join(text[part].split()) for part in cut(text, starts, room)]
    assert "".join(passages) == "".join(text.split())
    assert max(map(len, passages)) <= room


def test_passages_end_with_sentences_and_none_is_tiny():
    text = "One two three\nfour. Five six. Seven eight nine. Ten"
    starts = [word.start() for word in re.finditer(r"\S+", text)]
    assert [text[part] for part in cut(text, starts, 9)] == ["One two three\nfour. ", "Five six. Seven eight nine. Ten"]
    text = "Heading\n\nOne two three.\n\nFour five.\n\nEnd"
    starts = [word.start() for word in re.finditer(r"\S+", text)]
    assert [text[part].split()[0] for part in cut(text, starts, 12)] == ["Heading", "Four"]
