"""What tfbert works out by itself, as `tokenizers` 1.x does not, against the version that transformers uses."""

import json
import random

import pytest
import tensorflow as tf
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from tests.families import byte_pairs
from tests.support import toy_text
from tests.text.test_json_tokenizers import made_up_text
from tfbert.errors import UserError
from tfbert.text import Vocabulary, learn_byte_pairs, read_vocabulary
from tfbert.text.steps.flat import Stream
from tfbert.text.steps.normalizers import normalizer as step_for
from tfbert.text.tokenizer_json import completed, score_as_read
from tfbert.text.vocabulary import SPECIAL_TOKENS


def rewritten(content):
    return json.loads(tokenizers.Tokenizer.from_str(json.dumps(content)).to_str())


@pytest.mark.parametrize("cased", [True, False])
def test_the_merges_are_those_of_the_librarys_trainer(cased):
    texts = [*made_up_text(), toy_text(50).replace("\n", " "), *["a" * 200, "ab" * 70] * 9]
    library = tokenizers.Tokenizer(models.BPE())
    library.normalizer = normalizers.Sequence([normalizers.NFC(), *[normalizers.Lowercase()] * (not cased)])
    library.pre_tokenizer, alphabet = pre_tokenizers.ByteLevel(False), pre_tokenizers.ByteLevel.alphabet()
    settings = {"special_tokens": [*SPECIAL_TOKENS], "initial_alphabet": alphabet, "max_token_length": 64}
    library.train_from_iterator(
        [text.replace("\n", " ") for text in texts], trainers.BpeTrainer(vocab_size=1500, **settings)
    )
    learnt = learn_byte_pairs(texts, 1500, cased)
    assert len(learnt) == 1500
    assert learnt.json.content["model"] == json.loads(library.to_str())["model"]
    assert learnt.json.content == rewritten(learnt.json.content)


@pytest.mark.parametrize(
    "normalizer",
    [
        *(getattr(normalizers, name)() for name in ("NFC", "NFD", "NFKC", "Lowercase", "StripAccents", "Nmt")),
        normalizers.BertNormalizer(),
        normalizers.BertNormalizer(lowercase=False),
        normalizers.BertNormalizer(False, False, True, False),
        normalizers.BertNormalizer(True, True, False, True),
    ],
    ids=str,
)
def test_every_character_is_normalised_as_by_the_library(normalizer):
    step = step_for(**json.loads(normalizer.__getstate__()))
    points = [*range(0xD800), *range(0xE000, 0x2FA20), *range(0xE0000, 0xE0200)]
    text = "\u0378".join(map(chr, points))  # It is unassigned, so nothing changes it or joins with it.
    found = step(Stream.decode(tf.constant([text]))).points.numpy()[1:]
    assert found.tolist() == [*map(ord, normalizer.normalize_str(text))]


def test_scores_are_rounded_as_the_library_reads_them():
    draw = random.Random(0)
    scores = [0, -1e-7, -1e12, -3.4e38, *(-draw.random() * 10 ** draw.randint(-6, 2) for _ in range(5000))]
    model = {"type": "Unigram", "unk_id": 0, "vocab": [[str(index), score] for index, score in enumerate(scores)]}
    assert (
        scores != [score for _, score in rewritten({"model": model})["model"]["vocab"]] == [*map(score_as_read, scores)]
    )


@pytest.mark.parametrize(
    "content",
    [
        {
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True},
            "model": {"vocab": {"a": 0, "b": 1, "ab": 2, "ba": 3}, "merges": ["a b", "b a", "a b"]},
        },
        {
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}]},
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "str_rep": "▁", "add_prefix_space": True},
            "model": {"unk_id": 0, "vocab": [["a", -1.0]]},
        },
    ],
)
def test_an_old_file_is_completed_as_by_the_library(content):
    assert completed(content) == rewritten(content)


def test_a_vocab_with_its_merges_is_the_tokenizer_that_they_were_saved_from(tmp_path):
    library = tokenizers.Tokenizer.from_str(byte_pairs("<s>", "<pad>", "</s>", "<unk>", "<mask>"))
    library.model.save(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "roberta"}')
    assert read_vocabulary(tmp_path).json.content["model"] == json.loads(library.to_str())["model"]
    (tmp_path / "merges.txt").write_text("no such halves\n")
    with pytest.raises(UserError, match="damaged"):
        read_vocabulary(tmp_path)


def test_the_format_that_transformers_cannot_read_is_refused():
    with pytest.raises(UserError, match=r"has format 2\.0"):
        Vocabulary.from_json(json.loads(byte_pairs(*SPECIAL_TOKENS)) | {"version": "2.0"}, {})
