"""The graph of a tokenizer.json against transformers, and against the `tokenizers` library that prepares corpora."""

import functools
import json
import random

import pytest
import tensorflow as tf
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors, trainers

from tests.families import byte_pairs
from tests.support import published
from tests.text.test_against_transformers import load_theirs, mismatches, wikipedia_paragraphs, xquad_texts
from tfbert.errors import UserError
from tfbert.serving.saved_model import check_ops
from tfbert.text import Tokenizer, Vocabulary, as_tensor, read_vocabulary
from tfbert.text.tokenizer import traced_for_texts
from tfbert.text.vocabulary import SPECIAL_TOKENS

PUBLISHED = [
    "distilbert/distilroberta-base",
    "answerdotai/ModernBERT-base",
    "FacebookAI/xlm-roberta-base",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
LETTERS = " \n\t\r'stdelrv  abé.1一한ª™ﬁ½İΣ😀▁Ġ｜"
LETTERS += "\u0301\u0323\u0307\u0334\u200b\u200d\u0600\xa0\u1100\u1161\u11a8\u0e33\u0958\u2126"
PARTS = [
    *LETTERS,
    "<mask>",
    "[MASK]",
    "<s>",
    "</s>",
    "[unused1]",
    "   ",
    "'re",
    "000",
    "aaaa",
    "e\u0301",
    "ab",
    "Zorb",
    "[E1]",
]
TEXTS = st.lists(st.lists(st.sampled_from(PARTS), max_size=12).map("".join), max_size=20)


def made_up_text(seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices(PARTS[:24], k=40)) for _ in range(200)]


def trained(model, trainer, normalizer, splitter, processor=None):
    library = tokenizers.Tokenizer(model)
    library.normalizer, library.pre_tokenizer = normalizer, splitter
    library.train_from_iterator(made_up_text(), trainer)
    library.post_processor = processor or processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    library.add_tokens([AddedToken("Zorb", single_word=True, lstrip=True), AddedToken("ab", rstrip=True), "一 한"])
    library.add_special_tokens([AddedToken("[E1]", lstrip=True, rstrip=True)])
    return library


@functools.cache
def made_up(kind):
    common = {"vocab_size": 500, "special_tokens": list(SPECIAL_TOKENS), "show_progress": False}
    pairs = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **common)
    scored = trainers.UnigramTrainer(unk_token="[UNK]", **common | {"vocab_size": 120})
    bare = normalizers.Sequence([normalizers.NFD(), normalizers.Lowercase(), normalizers.StripAccents()])
    trimming = processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2), True, True)
    steps = {
        "bpe": (models.BPE(), pairs, normalizers.NFC(), pre_tokenizers.ByteLevel(False)),
        "bpe with a prefix": (models.BPE(), pairs, None, pre_tokenizers.ByteLevel(True), trimming),
        "unigram": (models.Unigram(), scored, normalizers.NFKC(), pre_tokenizers.Metaspace()),
        "wordpiece": (models.WordPiece(), trainers.WordPieceTrainer(**common), bare, pre_tokenizers.Whitespace()),
    }
    library = trained(*steps[kind])
    return Tokenizer(Vocabulary.from_json(json.loads(library.to_str()), {})), tokenizers.Tokenizer.from_str(
        library.to_str()
    )


@functools.cache
def with_usual_tokens(kind):
    """Without the added tokens that reach over spaces, but with those of ModernBERT's kinds."""
    content = json.loads(made_up(kind)[1].to_str())
    content["added_tokens"] = [entry for entry in content["added_tokens"] if entry["content"] in SPECIAL_TOKENS]
    library = tokenizers.Tokenizer.from_str(json.dumps(content))
    library.add_special_tokens([AddedToken("[E1]", lstrip=True)])
    if kind == "wordpiece":
        library.normalizer, library.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    else:
        library.add_tokens(["  ", "   "])
    return Tokenizer(Vocabulary.from_json(json.loads(library.to_str()), {})), library


@pytest.mark.parametrize("kind", ["bpe", "bpe with a prefix", "wordpiece"])
@given(st.lists(st.lists(st.sampled_from([*PARTS, *[" ab", " [E1]", " a'", " 's", " 1."] * 5])).map("".join)))
def test_each_stretch_once_gives_the_ids_of_whole_texts(kind, texts):
    ours, library = with_usual_tokens(kind)
    assert ours.vocabulary.json.parts_words_at_spaces
    assert not made_up(kind)[0].vocabulary.json.parts_words_at_spaces
    assert ours.in_bulk()(as_tensor(texts)).to_list() == [one.ids for one in library.encode_batch(texts, False, False)]


@pytest.mark.parametrize("kind", ["bpe", "bpe with a prefix", "unigram", "wordpiece"])
@given(TEXTS)
def test_the_graph_gives_the_librarys_ids_and_offsets(kind, texts):
    ours, library = made_up(kind)
    expected, (ids, starts, ends) = library.encode_batch(texts, False, False), (x.to_list() for x in ours(texts))
    assert ids == [found.ids for found in expected] == ours.in_bulk()(as_tensor(texts)).to_list()
    assert [list(zip(*row, strict=True)) for row in zip(starts, ends, strict=True)] == [x.offsets for x in expected]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_long_word_is_split_as_the_library_splits_it(kind):
    ours, library = made_up(kind)
    words = ["".join(random.Random(0).choices("stdelrv", k=20_000)), "s" * 3001, "e" + "\u0301\u0323" * 2000]
    assert ours.ids(words) == [found.ids for found in library.encode_batch(words, False, False)]


def test_spans_leave_out_spaces_and_words_end_at_signs():
    text = "  dale  (sé-1)\n한 一"
    spans = [part.to_list()[0] for part in made_up("bpe")[0].tokenize_with_spans(as_tensor([text]))]
    words = []
    for _, start, end, begins in zip(*spans, strict=True):
        words += [[start, end]] if begins else []
        assert not any(map(str.isspace, text[start:end]))
        if end:
            words[-1][1] = end
    assert [text[start:end] for start, end in words] == ["dale", "(", "sé", "-", "1", ")", "한", "一"]


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_with_signs_apart_a_text_has_the_tokens_of_its_spaced_words(kind):
    ours, texts = made_up(kind)[0], ["(dale), 一一 Zorb.", "( dale ) , 一 一 Zorb ."]
    ids, starts, ends, begins = (
        part.to_list() for part in ours.tokenize_with_spans(as_tensor(texts), signs_apart=True)
    )
    assert ids[0] == ids[1] == ours.ids(texts)[1] != ours.ids(texts)[0]
    assert [start for start, begun in zip(starts[0], begins[0], strict=True) if begun] == [0, 1, 5, 6, 8, 9, 11, 15]
    assert max(ends[0]) == len(texts[0])


def test_a_plain_class_keeps_its_own_template_through_saving(tmp_path):
    content = made_up("wordpiece")[0].vocabulary.json.content | {
        "normalizer": json.loads(normalizers.BertNormalizer().__getstate__()),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": json.loads(processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2)).__getstate__()),
    }
    (vocabulary := Vocabulary.from_json(content, {})).save(tmp_path, 8)
    assert read_vocabulary(tmp_path).template == vocabulary.template == ((2,), (3, 3), (3,), 0, 0)
    assert Tokenizer(vocabulary).ids(["Zorb"]) == [[vocabulary.ids["Zorb"]]]


@pytest.mark.parametrize(
    ("step", "value", "words"),
    [
        ("normalizer", {"type": "Replace", "pattern": {"String": "a"}, "content": "b"}, "a Replace normalizer"),
        ("pre_tokenizer", {"type": "Digits", "individual_digits": True}, "BPE with Digits"),
        ("pre_tokenizer", {"type": "Shiny"}, "BPE with Shiny"),
        ("added_tokens", [{"content": "a", "id": "one"}], "damaged"),
        ("post_processor", None, "does not frame"),
        ("model", {"dropout": 0.1}, "sets dropout"),
        ("model", {"byte_fallback": True}, "sets byte_fallback"),
        ("model", {"type": "WordLevel", "unk_token": "[UNK]"}, "a WordLevel model"),
    ],
)
def test_what_the_graph_cannot_reproduce_is_refused_by_name(step, value, words, tmp_path):
    content = json.loads(byte_pairs(*SPECIAL_TOKENS))
    content["post_processor"] = {"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]}
    content[step] = content[step] | value if step == "model" else value
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=words) as refusal:
        read_vocabulary(tmp_path)
    assert str(refusal.value).count("The tokenizer of") == 1


@pytest.fixture(scope="module", params=PUBLISHED)
def pair(request):
    return Tokenizer(published(request.param, with_weights=False).vocabulary()), load_theirs(request.param)


@pytest.mark.peer
def test_published_tokenizers_on_real_text_from_a_saved_model(pair, real_data, tmp_path):
    portable = Tokenizer(pair[0].vocabulary, portable=True)
    root = tf.Module()
    root.tokenize = traced_for_texts(lambda texts: list(portable.tokenize_with_offsets(texts)))
    tf.saved_model.save(root, str(tmp_path))
    check_ops(tmp_path)
    loaded = tf.saved_model.load(str(tmp_path))
    texts = xquad_texts(real_data) + wikipedia_paragraphs(real_data)[::10]
    assert mismatches((lambda group: loaded.tokenize(as_tensor(group)), pair[1]), texts) == []


@pytest.mark.peer
@settings(max_examples=100)
@given(TEXTS)
def test_published_tokenizers_on_made_up_text(pair, texts):
    assert mismatches(pair, texts) == []
    assert pair[0].in_bulk()(as_tensor(texts)).to_list() == pair[0].ids(texts)


@pytest.mark.peer
def test_a_saved_tokenizer_is_the_same_to_both(pair, tmp_path):
    (vocabulary := pair[0].vocabulary).save(tmp_path, 512)
    assert read_vocabulary(tmp_path) == vocabulary
    texts = "Hello  wörld 1000 " + pair[1].mask_token, " Second."
    assert load_theirs(tmp_path)(*texts).input_ids == pair[1](*texts).input_ids
    template, (first, second) = vocabulary.template, pair[0].ids(texts)
    assert [*template.before, *first, *template.between, *second, *template.after] == pair[1](*texts).input_ids
