"""The WordPiece of exports against tensorflow-text's, which training uses."""

import functools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import published
from tfbert.text import Normalization, Tokenizer, Vocabulary
from tfbert.text.vocabulary import SPECIAL_TOKENS

PIECES = ["a", "ab", "abc", "b", "é", "漢", "😀", "#", "", "a", "##a", "##b", "##bc", "##abab", "##é", "##😀", "##"]


@functools.cache
def both():
    vocabulary = Vocabulary([*SPECIAL_TOKENS, *PIECES], Normalization.for_casing(True))
    return Tokenizer(vocabulary), Tokenizer(vocabulary, portable=True)


def assert_same(tokenizers, texts):
    fast, portable = ([part.to_list() for part in tokenizer(texts)] for tokenizer in tokenizers)
    assert portable == fast


@given(st.lists(st.lists(st.sampled_from([*"abcéè漢😀#  ", "ab", "[MASK]", "a" * 50]), max_size=30).map("".join)))
def test_made_up_words(texts):
    assert_same(both(), texts)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "google-bert/bert-base-multilingual-cased"])
def test_real_text(real_data, name):
    vocabulary = published(name, with_weights=False).vocabulary()
    tokenizers = Tokenizer(vocabulary), Tokenizer(vocabulary, portable=True)
    for path in sorted(real_data.glob("xquad/*.json")):
        articles = json.loads(path.read_text())["data"]
        assert_same(tokenizers, [paragraph["context"] for article in articles for paragraph in article["paragraphs"]])
    lines = (real_data / "wikipedia/wiki_00.jsonl").read_text().splitlines()
    assert_same(tokenizers, [json.loads(line)["text"] for line in lines])
