import json

import pytest

from tests.support import toy_text
from tfbert.errors import UserError
from tfbert.text import Normalization, Tokenizer, Vocabulary, learn_byte_pairs, learn_vocabulary, read_vocabulary
from tfbert.text.vocabulary import SPECIAL_TOKENS


def test_ids_survive_a_mark_windows_line_ends_and_odd_tokens(tmp_path):
    tokens = (*SPECIAL_TOKENS, "\u2028", "", "##\x85", "z")
    (tmp_path / "vocab.txt").write_bytes("\r\n".join(tokens).encode("utf-8-sig"))
    assert Vocabulary.from_file(tmp_path / "vocab.txt").tokens == tokens


@pytest.mark.parametrize(
    ("token", "stated", "given", "lowercase"),
    [
        ("the", None, None, True),
        ("<S>", None, None, True),
        ("##The", None, None, False),
        ("##\u094d", None, None, False),
        ("The", True, None, True),
        ("the", False, None, False),
        ("the", True, True, False),
    ],
)
def test_casing_comes_from_the_flag_then_the_settings_then_the_tokens(tmp_path, token, stated, given, lowercase):
    (tmp_path / "vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, token]))
    if stated is not None:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"do_lower_case": stated}))
    assert read_vocabulary(tmp_path, given).normalization == Normalization(lowercase, lowercase)


def test_settings_survive_saving(tmp_path):
    vocabulary = Vocabulary([*SPECIAL_TOKENS, "é"], Normalization(True, False, False))
    vocabulary.save(tmp_path, 512)
    assert read_vocabulary(tmp_path).digest == vocabulary.digest


def test_the_digests_that_runs_have_stored_stay():
    assert Vocabulary([*SPECIAL_TOKENS, "a"], Normalization()).digest[:12] == "f2d4c0ec8fb5"
    assert learn_byte_pairs(["ab ab"], 262).digest[:12] == "f0450d41094e"


def test_missing_special_tokens_are_named():
    with pytest.raises(UserError, match=r"lacks \[SEP\], \[MASK\]"):
        Vocabulary(["[PAD]", "[UNK]", "[CLS]"], Normalization())


@pytest.mark.parametrize("size", [70, 100, 150])
def test_a_learnt_vocabulary_has_the_size_asked_for_and_spells_its_text(size):
    text = toy_text(200)
    vocabulary = learn_vocabulary(text.split("\n"), size)
    assert len(set(vocabulary.tokens)) == len(vocabulary) == size
    ids = Tokenizer(vocabulary)([text]).ids.values.numpy()
    assert "".join(vocabulary.tokens[index].removeprefix("##") for index in ids) == "".join(text.split())
    assert len(ids) < 0.75 * len("".join(text.split()))


def test_learning_follows_the_casing_and_stops_where_the_text_does():
    assert "Élan" in learn_vocabulary(["Élan Élan"], 1000, cased=True).tokens
    assert "elan" in learn_vocabulary(["Élan Élan"], 1000).tokens
    with pytest.raises(UserError, match="no word"):
        learn_vocabulary([" "], 100)
