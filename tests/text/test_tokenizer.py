import unicodedata

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tfbert.text import Normalization, Tokenizer, Vocabulary, as_tensor
from tfbert.text.vocabulary import SPECIAL_TOKENS

LETTERS = "abeAÉéßﬁя"
TOKENS = [*SPECIAL_TOKENS, "un", "##able", "cafe", "Café", *",[]…中文", *LETTERS, *(f"##{c}" for c in LETTERS)]
UNCASED, CASED = (Tokenizer(Vocabulary(TOKENS, Normalization.for_casing(cased))) for cased in (False, True))


def pieces(tokenizer, text):
    ids, starts, ends = (part.to_list()[0] for part in tokenizer([text]))
    return [(TOKENS[index], text[start:end]) for index, start, end in zip(ids, starts, ends, strict=True)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("UNable, CAFÉ", [("un", "UN"), ("##able", "able"), (",", ","), ("cafe", "CAFÉ")]),
        ("ß ﬁ…", [("ß", "ß"), ("ﬁ", "ﬁ"), ("…", "…")]),  # Lower-cased, not folded to ss, fi and three stops.
        ("u\u200bn\x07able", [("un", "u\u200bn"), ("##able", "able")]),  # Control characters do not split words.
        ("a中文b", [("a", "a"), ("中", "中"), ("文", "文"), ("b", "b")]),
        ("😀 a\u00a0b", [("[UNK]", "😀"), ("a", "a"), ("b", "b")]),
        (
            "a[MASK]b [mask]",
            [*zip(["a", "[MASK]", "b", "[", "[UNK]", "]"], ["a", "[MASK]", "b", "[", "mask", "]"], strict=True)],
        ),
        ("a\ud800 b", [("a", "a"), ("b", "b")]),
        (" \t\n", []),
        ("", []),
    ],
)
def test_uncased(text, expected):
    assert pieces(UNCASED, text) == expected


def test_cased_keeps_case_and_accents():
    assert pieces(CASED, "Café AÉ") == [("Café", "Café"), ("A", "A"), ("##É", "É")]


def test_the_limit_on_a_word_counts_characters_not_bytes():
    assert len(pieces(UNCASED, "я" * 100)) == 100
    assert pieces(UNCASED, "я" * 101) == [("[UNK]", "я" * 101)]


def test_nothing_runs_from_one_text_into_the_next():
    assert UNCASED(["un", "able"]).ids.to_list()[0] == [TOKENS.index("un")]
    assert TOKENS.index("[MASK]") not in UNCASED(["[MA", "SK]"]).ids.values.numpy()
    assert UNCASED([]).ids.to_list() == []


def test_invalid_utf8_is_dropped():
    assert UNCASED.tokenize(tf.constant([b"un\xffable"])).to_list() == UNCASED(["unable"]).ids.to_list()


def test_a_repeated_token_has_its_last_id_and_an_empty_line_keeps_its_place():
    tokenizer = Tokenizer(Vocabulary([*SPECIAL_TOKENS, "a", "", "a", "b"], Normalization()))
    assert tokenizer(["a b"]).ids.to_list() == [[7, 8]]


def test_runs_in_a_dataset_and_from_a_saved_model(tmp_path):
    texts = ["Unable, 中文", "", "café"]
    expected = UNCASED(texts).ids.to_list()
    assert next(iter(tf.data.Dataset.from_tensors(texts).map(UNCASED.tokenize))).to_list() == expected
    tf.saved_model.save(UNCASED, str(tmp_path))
    assert tf.saved_model.load(str(tmp_path)).tokenize(tf.constant(texts)).to_list() == expected


@given(st.lists(st.text(LETTERS + " ,中\u0301\u200b\n", max_size=30), max_size=4))
def test_offsets_lead_back_to_the_characters_of_each_token(texts):
    for text, ids, starts, ends in zip(texts, *(part.to_list() for part in UNCASED(texts)), strict=True):
        assert all(end <= start for end, start in zip(ends, starts[1:], strict=False))
        for index, start, end in zip(ids, starts, ends, strict=True):
            bare = unicodedata.normalize("NFD", text[start:end].lower()).replace("\u0301", "").replace("\u200b", "")
            assert TOKENS[index].removeprefix("##") == bare


PARTS = (
    st.sampled_from(["un", "AÉ", "able", " ", "  ", "\t", ",", "[MASK]", "[", "\u0301", "\u200b", "中"])
    | st.characters()
)


@given(st.lists(st.lists(PARTS, max_size=20).map("".join), max_size=8))
def test_in_bulk_gives_the_same_ids(texts):
    assert UNCASED.in_bulk()(as_tensor(texts)).to_list() == UNCASED.ids(texts)


def test_tokenizers_of_equal_vocabularies_share_a_graph():
    first, second = (Tokenizer(Vocabulary(TOKENS, Normalization())) for _ in range(2))
    assert first.tokenize is second.tokenize


def test_a_token_too_long_for_tensorflow_text_is_found():
    tokenizer = Tokenizer(Vocabulary([*SPECIAL_TOKENS, "ก" * 90], Normalization()))
    assert tokenizer.ids(["ก" * 90]) == [[5]]
