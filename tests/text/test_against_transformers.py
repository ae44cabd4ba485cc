import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import published, repeat
from tfbert.streams import in_groups
from tfbert.text import Normalization, Tokenizer, Vocabulary
from tfbert.text.vocabulary import SPECIAL_TOKENS
from tfbert.text.words import as_tensor, split_words

pytestmark = pytest.mark.peer


def load_theirs(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(
    scope="module", params=["google-bert/bert-base-uncased", repeat("google-bert/bert-base-multilingual-cased")]
)
def pair(request):
    return Tokenizer(published(request.param, with_weights=False).vocabulary()), load_theirs(request.param)


def mismatches(pair, texts):
    found = []
    for group in in_groups(texts, 2000):
        ours = zip(*(part.to_list() for part in pair[0](group)), strict=True)
        theirs = pair[1](group, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        for text, (ids, starts, ends), *expected in zip(
            group, ours, theirs.input_ids, theirs.offset_mapping, strict=True
        ):
            if [ids, list(zip(starts, ends, strict=True))] != expected:
                found.append(text)
    return found


def wikipedia_paragraphs(real_data):
    lines = [line for path in (real_data / "wikipedia").glob("*.jsonl") for line in path.read_bytes().splitlines()]
    paragraphs = [part for line in lines for part in json.loads(line)["text"].split("\n") if part]
    assert len(paragraphs) > 30_000
    return paragraphs


def xquad_texts(real_data):
    articles = [
        article for path in (real_data / "xquad").glob("*.json") for article in json.loads(path.read_bytes())["data"]
    ]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    texts = [text for found in paragraphs for text in (found["context"], *(qa["question"] for qa in found["qas"]))]
    assert len(texts) > 5000
    return texts


@pytest.mark.parametrize("texts", [wikipedia_paragraphs, xquad_texts])
def test_real_text(pair, texts, real_data):
    assert mismatches(pair, texts(real_data)) == []


@settings(max_examples=200)
@given(st.lists(st.text(max_size=8) | st.sampled_from([*SPECIAL_TOKENS, " ", "[", "İ", "ΟΣ", "한국", "e\u0301", "##"])))
def test_arbitrary_text(pair, parts):
    assert mismatches(pair, ["".join(parts)]) == []


@pytest.mark.parametrize(
    "normalization",
    [
        Normalization(),
        Normalization(False, False),
        repeat(Normalization(True, False, False)),
        repeat(Normalization(False, True)),
    ],
    ids=str,
)
def test_every_code_point_is_normalised_and_split_alike(normalization, tmp_path):
    Vocabulary(SPECIAL_TOKENS, normalization).save(tmp_path, 512)
    theirs = load_theirs(tmp_path).backend_tokenizer
    for points in in_groups((point for point in range(0x110000) if not 0xD800 <= point < 0xE000), 20_000):
        text = " ".join(f"a{chr(point)}b" for point in points)
        expected = [word for word, _ in theirs.pre_tokenizer.pre_tokenize_str(theirs.normalizer.normalize_str(text))]
        assert [word.decode() for word in split_words(as_tensor([text]), normalization).strings().numpy()] == expected
