import functools
import json

import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import published
from tfbert.streams import in_groups
from tfbert.text import Normalization, Tokenizer, Vocabulary, as_tensor, read_vocabulary
from tfbert.text.steps.flat import Stream
from tfbert.text.tokenizer import steps_to_words
from tfbert.text.vocabulary import SPECIAL_TOKENS

pytestmark = pytest.mark.peer

UNCASED, CASED = "google-bert/bert-base-uncased", "google-bert/bert-base-multilingual-cased"
EVERY_CODE_POINT = [*range(0xD800), *range(0xE000, 0x110000)]


def load_theirs(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@functools.cache
def ours_and_theirs(name):
    return Tokenizer(published(name, with_weights=False).vocabulary()), load_theirs(name)


def mismatches(pair, texts):
    found = []
    for group in in_groups(texts, 2000):
        ours = zip(*(part.to_list() for part in pair[0](group)), strict=True)
        theirs = pair[1](group, add_special_tokens=False, return_attention_mask=False, verbose=False).encodings
        for text, (ids, starts, ends), expected in zip(group, ours, theirs, strict=True):
            if ids != expected.ids or list(zip(starts, ends, strict=True)) != expected.offsets:
                found.append(text)
    return found


@functools.cache
def wikipedia_paragraphs(real_data):
    lines = [line for path in (real_data / "wikipedia").glob("*.jsonl") for line in path.read_bytes().splitlines()]
    paragraphs = [part for line in lines for part in json.loads(line)["text"].split("\n") if part]
    assert len(paragraphs) > 30_000
    return paragraphs


@functools.cache
def xquad_texts(real_data):
    articles = [
        article for path in (real_data / "xquad").glob("*.json") for article in json.loads(path.read_bytes())["data"]
    ]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    texts = [text for found in paragraphs for text in (found["context"], *(qa["question"] for qa in found["qas"]))]
    assert len(texts) > 5000
    return texts


@pytest.mark.parametrize(
    ("name", "texts"), [(UNCASED, wikipedia_paragraphs), (UNCASED, xquad_texts), (CASED, xquad_texts)]
)
def test_real_text(name, texts, real_data):
    assert mismatches(ours_and_theirs(name), texts(real_data)) == []


@pytest.mark.parametrize("name", [UNCASED, CASED])
@settings(max_examples=200)
@given(st.lists(st.text(max_size=8) | st.sampled_from([*SPECIAL_TOKENS, " ", "[", "İ", "ΟΣ", "한국", "e\u0301", "##"])))
def test_arbitrary_text(name, parts):
    assert mismatches(ours_and_theirs(name), ["".join(parts)]) == []


def test_every_code_point_is_normalised_and_split_alike(tmp_path):
    vocabulary = Vocabulary(SPECIAL_TOKENS, Normalization())
    vocabulary.save(tmp_path, 512)
    theirs = load_theirs(tmp_path).backend_tokenizer
    steps = steps_to_words(vocabulary.json)
    for points in in_groups(EVERY_CODE_POINT, 100_000):
        text = "a".join(map(chr, points))
        stream = Stream.decode(as_tensor([text]))
        for step in steps:
            stream = step(stream)
        words = tf.strings.unicode_encode(stream.words()[0], "UTF-8").numpy()
        expected = theirs.pre_tokenizer.pre_tokenize_str(theirs.normalizer.normalize_str(text))
        assert [word.decode() for word in words] == [word for word, _ in expected]


@pytest.mark.parametrize("flags", [(False, False, True), (True, False, False), (False, True, True)])
@pytest.mark.parametrize("with_json", [False, True])
def test_each_saved_setting_means_the_same_to_transformers(flags, with_json, tmp_path):
    vocabulary = Vocabulary([*SPECIAL_TOKENS, *"ÉEée中文", "##文"], Normalization(*flags))
    vocabulary.save(tmp_path, 512, with_json)
    assert read_vocabulary(tmp_path) == vocabulary
    assert mismatches((Tokenizer(vocabulary), load_theirs(tmp_path)), ["É 中文"]) == []
