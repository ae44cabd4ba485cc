import collections

import numpy as np
import pytest

from tests.support import VOCABULARY, WORDS, toy_text
from tfbert import files
from tfbert.config import PretrainSettings
from tfbert.errors import UserError
from tfbert.tasks import Pretraining
from tfbert.tasks.pretraining import cutting
from tfbert.tasks.pretraining.examples import Masker, blind_loss
from tfbert.text import Tokenizer

CLS, SEP, MASK, PAD = VOCABULARY.cls_id, VOCABULARY.sep_id, VOCABULARY.mask_id, VOCABULARY.pad_id
STOP, WORD, PIECE = (VOCABULARY.ids[token] for token in (".", "ba", "##x"))
TOKENIZER = Tokenizer(VOCABULARY)


@pytest.fixture
def prepare(tmp_path):
    def prepare(text, max_length=32, seed=0, **settings):
        (tmp_path / "corpus.txt").write_text(text)
        return Pretraining(PretrainSettings(**settings)).examples(tmp_path / "corpus.txt", VOCABULARY, max_length, seed)

    return prepare


def unmasked(features):
    tokens = features["input_ids"].copy()
    row, slot = np.nonzero(features["masked_lm_weights"])
    tokens[row, features["masked_lm_positions"][row, slot]] = features["masked_lm_ids"][row, slot]
    return tokens


def epoch_of(examples, epoch=0):
    """The features, and each example's segments as they were before masking."""
    features = examples.load(np.arange(len(examples.store)), len(examples.histogram) + 1, epoch)
    segments = []
    for tokens, mask, types in zip(
        unmasked(features), features["attention_mask"], features["token_type_ids"], strict=True
    ):
        first, second = tokens[(mask == 1) & (types == 0)].tolist(), tokens[types == 1].tolist()
        assert (first[0], first[-1], second[-1:] or [SEP]) == (CLS, SEP, [SEP])
        assert (tokens[len(first) + len(second) :] == PAD).all()
        segments.append((first[1:-1], second[:-1]))
    return features, segments


def spelt(ids):
    return "".join(chr(256 + index) for index in ids)


@pytest.mark.parametrize("settings", [{}, {"short_seq_prob": 0.5}, {"max_length": 6}])
def test_without_pairs_every_token_is_seen_once_and_no_sequence_spans_documents(prepare, monkeypatch, settings):
    monkeypatch.setattr(cutting, "SHARD_TOKENS", 1000)
    monkeypatch.setattr(cutting, "CHARACTERS_AT_ONCE", 300)
    monkeypatch.setattr("tfbert.readers.parts.PART_BYTES", 2000)
    monkeypatch.setattr("tfbert.readers.parts._SMALL_BYTES", 0)
    text = toy_text(100, words=(2, 30))
    examples = prepare(text, nsp=False, **settings)
    documents = TOKENIZER(text.split("\n\n")).ids.to_list()
    sequences = [first for first, _ in epoch_of(examples)[1]]
    assert collections.Counter(np.concatenate(sequences)) == collections.Counter(np.concatenate(documents))
    assert all(spelt(sequence) in "|".join(map(spelt, documents)) for sequence in sequences)
    assert max(map(len, sequences)) == settings.get("max_length", 32) - 2
    assert examples.store.totals["documents"] == 100


def test_cuts_fall_between_sentences_with_or_without_one_sentence_a_line(prepare):
    text = toy_text(60, words=(2, 6)).upper()
    by_line = epoch_of(prepare(text, nsp=False))[1]
    assert all(first[-1] == STOP for first, _ in by_line)
    as_paragraphs = "\n\n".join(document.replace("\n", " ") for document in text.split("\n\n"))
    assert epoch_of(prepare(as_paragraphs, nsp=False))[1] == by_line


def test_short_seq_prob_shortens_sequences(prepare):
    text = toy_text(20, sentences=(50, 60))
    assert len(prepare(text, short_seq_prob=0.5).store) > 1.25 * len(prepare(text).store)


def test_labels_are_right_balanced_drawn_anew_and_not_given_away_by_length(prepare):
    """Each document repeats a word of its own, so a segment tells where it came from."""
    draw = np.random.default_rng(0)
    documents = ["\n".join(f"{word} " * draw.integers(2, 9) + "." for _ in range(300)) for word in WORDS]
    examples = prepare("\n\n".join(documents))
    labels = []
    for epoch in range(2):
        features, segments = epoch_of(examples, epoch)
        paired = features["next_sentence_weights"] == 1
        random = features["next_sentence_labels"][paired]
        assert paired.tolist() == [bool(second) for _, second in segments]
        pairs = [(first, second) for first, second in segments if second]
        assert all(
            (first[0] != second[0]) == label
            for (first, second), label in zip(pairs, random, strict=True)
            if second != [STOP]
        )
        assert random.mean() == pytest.approx(0.5, abs=0.04)
        assert abs(np.corrcoef(random, [len(second) for _, second in pairs])[0, 1]) < 0.06
        assert all(second[-1] == STOP for _, second in pairs)
        assert (features["attention_mask"].sum(1) == examples.lengths(np.arange(len(segments)))).all()
        seen = np.concatenate([first + second for first, second in segments])
        assert np.bincount(seen, minlength=len(VOCABULARY)).tolist() == examples.store.totals["token_counts"]
        labels.append(random)
    assert np.mean(labels[0] == labels[1]) == pytest.approx(0.5, abs=0.04)


def test_pitfall_13_blank_lines_between_sentences_stop_the_run(prepare):
    text = toy_text(100, sentences=(1, 1), words=(6, 9))
    with pytest.raises(UserError, match=r"100 documents.* 0 of them pairs.*single sentence.*--no-nsp"):
        prepare(text)
    assert len(prepare(text, nsp=False).store) == 100


def test_pitfall_14_one_document_has_no_random_pairs_and_says_so(prepare):
    text = toy_text(1, sentences=(200, 200))
    with pytest.raises(UserError, match=r"one document.*--no-nsp"):
        prepare(text)
    assert not epoch_of(prepare(text, seed=None))[0]["next_sentence_labels"].any()  # Held-out data gets a warning.


def test_the_same_revision_gives_the_same_examples(toy):
    """Stores and resumed runs rely on this. If it must change, raise the revision."""
    features = (examples := toy.examples()).load(np.arange(len(examples.store)), 32, epoch=1)
    found = files.digest({name: values.tolist() for name, values in features.items()})
    assert (cutting.REVISION, found[:16]) == (1, "3a6a84da7a73c660")


def test_a_corpus_without_text_is_refused(prepare):
    with pytest.raises(UserError, match="no text"):
        prepare("\n \n\u200b\n")


def mask(tokens, epoch=0, seed=0, **settings):
    return Masker(VOCABULARY, PretrainSettings(**settings), seed)(np.int32(tokens), np.arange(len(tokens)), epoch)


def test_masks_are_80_10_10_uniform_and_new_in_every_epoch():
    tokens = np.tile([CLS, *[WORD] * 20, SEP, *[WORD] * 20, SEP, PAD], (4000, 1))
    features = mask(tokens)
    np.testing.assert_array_equal(unmasked(features), tokens)
    assert (features["masked_lm_weights"].sum(1) == 6).all()
    positions = features["masked_lm_positions"][:, :6]
    frequency = np.bincount(positions.ravel(), minlength=44) / 4000
    np.testing.assert_allclose(frequency, 0.15 * (tokens[0] == WORD), atol=0.025)
    shown = np.take_along_axis(features["input_ids"], positions, 1)
    assert [np.mean(shown == MASK), np.mean(shown == WORD)] == pytest.approx([0.8, 0.1], abs=0.01)
    assert set(shown[shown != MASK]) == set(range(5, len(VOCABULARY)))
    for other in (mask(tokens, epoch=1), mask(tokens, seed=1)):
        assert (other["masked_lm_positions"] != features["masked_lm_positions"]).any(1).all()
    assert mask(tokens, max_predictions=4)["masked_lm_weights"].tolist() == [[1] * 4] * 4000


def test_the_share_of_masks_falls_with_the_decay_in_as_many_slots():
    tokens = np.int32([[CLS, *[WORD] * 40, SEP]])
    masker = Masker(VOCABULARY, PretrainSettings(mask_prob=0.5, final_mask_prob=0.1), 0)
    weights = [masker.decayed(progress)(tokens, np.arange(1), 0)["masked_lm_weights"] for progress in (0, 0.5, 1)]
    assert [(found.sum(), found.size) for found in weights] == [(20, 20), (12, 20), (4, 20)]


def test_held_out_text_may_have_its_own_share_of_masks(prepare):
    def masks(seed, **settings):
        examples = prepare("ba " * 30, seed=seed, nsp=False, **settings)
        return examples.load(np.arange(1), 32, 0)["masked_lm_weights"].sum()

    assert [masks(seed, mask_prob=0.5, eval_mask_prob=0.1) for seed in (0, None)] == [15, 3]
    assert masks(None, mask_prob=0.5) == 15


def test_the_blind_loss_is_that_of_counting_which_token_each_shown_one_stands_for():
    shares = 1 / np.arange(1, len(VOCABULARY) - 4)
    tokens = np.random.default_rng(0).choice(np.arange(5, len(VOCABULARY)), (40_000, 30), p=shares / shares.sum())
    features = mask(np.pad(tokens, [(0, 0), (1, 1)], constant_values=CLS), mask_prob=1)
    pairs = np.zeros((len(VOCABULARY),) * 2)
    np.add.at(pairs, (features["input_ids"][:, 1:-1], tokens), 1)
    counted = -np.log(pairs[features["input_ids"][:, 1:-1], tokens] / pairs.sum(1)[features["input_ids"][:, 1:-1]])
    assert blind_loss(np.bincount(tokens.ravel())) == pytest.approx(counted.mean(), abs=0.01)


@pytest.mark.parametrize("whole_word_mask", [False, True])
def test_pitfall_2_one_token_is_masked_wherever_one_can_be(whole_word_mask):
    tokens = [[CLS, WORD, SEP, PAD, PAD], [CLS, WORD, PIECE, PIECE, SEP], [CLS, VOCABULARY.unk_id, SEP, PAD, PAD]]
    assert mask(tokens, whole_word_mask=whole_word_mask)["masked_lm_weights"].sum(1).tolist() == [1, 1, 0]


def test_whole_word_masks_cover_whole_words_and_use_their_budget():
    words = [[WORD], [WORD, PIECE], [WORD], [WORD, PIECE, PIECE], [WORD]] * 5
    tokens = np.tile([CLS, *np.concatenate(words), SEP], (500, 1))
    word_at = np.repeat(np.arange(-1, len(words) + 1), [1, *map(len, words), 1])
    features = mask(tokens, whole_word_mask=True)
    assert features["masked_lm_weights"].tolist() == [[1] * 6] * 500
    chosen = [collections.Counter(word_at[positions]) for positions in features["masked_lm_positions"]]
    assert all(count == len(words[word]) for row in chosen for word, count in row.items())
    assert {word for row in chosen for word in row} == set(range(len(words)))
