import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from tests.labelled import write_lines
from tests.support import BERT_TINY, CONFIG, VOCABULARY, published
from tfbert.config import QASettings, TagSettings
from tfbert.errors import UserError
from tfbert.formats.conll import TaggedSentence
from tfbert.items.labels import count_labels, in_order
from tfbert.items.questions import Answer, Question
from tfbert.readers.lines import Line
from tfbert.tasks import QuestionAnswering, Tag
from tfbert.tasks.qa.model import SpanHead
from tfbert.tasks.rows import Counts, to_features, to_shard
from tfbert.text import Tokenizer
from tfbert.text.framing import Runs, Windows, clip_pair

TOKENIZER, LINE = Tokenizer(VOCABULARY), Line("file", 1, "")


@given(st.integers(0, 200), st.integers(1, 40), st.integers(0, 100))
def test_pitfall_19_every_token_is_in_a_window_and_in_one_share(length, room, overlap):
    windows = Windows.over(tf.constant([length]), room, overlap)
    found = np.stack([windows.start, windows.start + windows.length, windows.share_start, windows.share_end], 1)
    assert [token for *_, share_start, share_end in found for token in range(share_start, share_end)] == list(
        range(length)
    )
    assert all(start <= share_start <= share_end <= end <= start + room for start, end, share_start, share_end in found)
    assert all(one[1] - other[0] == min(overlap, room // 2) for one, other in itertools.pairwise(found))


def encode(context, answer, start, max_length=16):
    counts = Counts()
    question = Question("id", "bi", context, [Answer(answer, start)] if answer else [], LINE.error)
    [rows] = QuestionAnswering().encode([question], TOKENIZER, max_length, counts)
    spans = [(row["token_starts"][row["answer_first"]], row["token_ends"][row["answer_last"]]) for row in rows]
    return rows, {span for span in spans if span != (0, 0)}, counts


def test_pitfalls_18_20_spans_are_exact_after_spaces_and_non_ascii_text_and_mends_are_counted():
    context = "   😀 İ\u200b 中文 " + "da " * 20 + "Báx be, da Báx be"
    first, second = context.index("Báx"), context.rindex("Báx")
    rows, spans, counts = encode(context, "Báx be", first)
    assert (spans, len(rows) > 2, counts["read in several windows"]) == ({(first, first + 6)}, True, 1)
    assert not any("answer_start" in name for name in counts)
    _, spans, counts = encode(context, "Báx be", second - 3)  # As if the context had been stripped.
    assert (spans, counts["answers found at another place than their answer_start"]) == ({(second, second + 6)}, 1)
    rows, spans, counts = encode(context, "da " * 19 + "da", context.index("da"))
    assert (spans, any(row["has_span"] for row in rows)) == (set(), False)
    assert counts["answers that fit no window and are left out of the span loss"] == 1


@pytest.mark.parametrize("language", ["en", "de", "zh", "th"])
def test_gold_spans_decode_to_the_gold_answers_or_are_counted(real_data, language):
    tokenizer = Tokenizer(published("google-bert/bert-base-multilingual-cased", with_weights=False).vocabulary())
    task, counts = QuestionAnswering(QASettings(max_answer_length=100)), Counts()
    questions = list(task.read([real_data / f"xquad/xquad.{language}.json"]))
    encoded = task.encode(questions, tokenizer, 384, counts)
    arrays, condensed = to_shard([row for rows in encoded for row in rows], {}).arrays, []
    for indices in np.array_split(np.arange(len(arrays["lengths"])), 40):
        batch = to_features(arrays, indices, 384)
        gold = np.stack([batch["answer_first"], batch["answer_last"]], 1)
        condensed += task.reduce(batch, 20.0 * (np.arange(384)[:, None] == gold[:, None]))
    in_order = iter(condensed)
    results = zip(questions, ([next(in_order) for _ in rows] for rows in encoded), strict=True)
    answers = task.measure(task.results(results), tune=False).predictions
    missed = sum(answers[question.id] != question.answers[0].text.strip() for question in questions)
    print(language, missed, "missed;", dict(+counts))
    assert (len(questions), missed) == (1190, counts["answers that do not fall on token boundaries"])
    assert missed < 0.05 * len(questions)
    assert counts["read in several windows"] > 0


def test_the_qa_losses_and_the_best_spans_follow_their_formulas():
    rows = encode("da " * 14 + "ba be", "ba be", 42)[0] + encode("da de", None, 0)[0]
    batch = to_features(to_shard(rows, {}).arrays, np.arange(len(rows)), 20)
    task = QuestionAnswering(QASettings(n_best=4, max_answer_length=3)).with_head(SpanHead(no_answer_threshold=0.0))
    model = task.model(CONFIG)
    sums, _, logits = model.sum_losses(batch, training=False)
    span = answerable = 0
    for row, scores in zip(rows, logits.numpy().astype(float), strict=True):
        context = np.flatnonzero(row["token_ends"])
        logs = scores - special.logsumexp(scores[[0, *context]], axis=0)
        span -= row["has_span"] * (logs[row["answer_first"], 0] + logs[row["answer_last"], 1]) / 2
        some, none = np.exp(logs[context]).sum(0).prod(), np.exp(logs[0]).prod()
        answerable -= np.log((some if row["answer_first"] else none) / (some + none))
        pairs = [(i, j) for i in context for j in context if 0 <= j - i < 3]
        expected = sorted(
            ((logs[i, 0] + logs[j, 1], row["token_starts"][i], row["token_ends"][j]) for i, j in pairs), reverse=True
        )
        [best] = task.reduce(
            {name: np.asarray(x)[None] for name, x in row.items()}, scores[None, : len(row["input_ids"])]
        )
        found = np.stack([best["span"], best["start"], best["end"]], 1)
        np.testing.assert_allclose(found[: len(expected)], expected[:4])
    assert (float(sums["span"]), float(sums["answerable"])) == pytest.approx((span, answerable), rel=1e-5)
    assert {term: int(count) for term, count in model.count_labels(batch).items()} == {"span": 2, "answerable": 3}


@pytest.mark.parametrize(
    ("word_parts", "expected"),
    [
        (False, [("ba", "B-x"), ("be", "B-y"), ("[UNK]", "O")]),
        (True, [("ba", "B-x"), ("be", "B-y"), ("[UNK]", "I-y"), ("bi", "I-y"), ("[UNK]", "O")]),
    ],
)
def test_each_word_of_a_long_sentence_is_labelled_once_at_its_first_piece(word_parts, expected):
    words, tags = ["baxy", "\u200b", "be~bi", "😀"] * 10, ["B-x", "O", "B-y", "O"] * 10
    head = Tag.head_type(labels=("B-x", "B-y", "I-y", "O"), label_word_parts=word_parts)
    task = Tag(TagSettings(overlap=4)).with_head(head)
    [rows] = task.encode([TaggedSentence([LINE] * 40, words, tags)], TOKENIZER, 12, counts := Counts())
    read = [
        (VOCABULARY.tokens[token], head.labels[tag])
        for row in rows
        for token, tag in zip(row["input_ids"][row["is_read"]], row["tags"][row["is_read"]], strict=True)
    ]
    assert (read, max(len(row["input_ids"]) for row in rows)) == (expected * 10, 12)
    assert counts["words with nothing to tokenize"] == 10


def test_labels_are_ordered_and_near_duplicates_refused():
    assert list(in_order(count_labels([(LINE, label) for label in ("10", "2", "-1")]))) == ["-1", "2", "10"]
    with pytest.raises(UserError, match="'Good' differs only in case or spaces from 'good'"):
        in_order(count_labels([(LINE, "good"), (LINE, "Good")]))
    with pytest.raises(UserError, match="nothing to learn"):
        in_order(count_labels([(LINE, "good")]))


@pytest.mark.peer
def test_pairs_are_clipped_as_in_transformers():
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(BERT_TINY)
    for first, second, room in itertools.product(range(1, 12), range(1, 12), (6, 7)):
        types = theirs("a " * first, "b " * second, truncation=True, max_length=room + 3)["token_type_ids"]
        kept = clip_pair(*(Runs.of(tf.ragged.constant([[7] * length])) for length in (first, second)), room)
        assert [int(runs.lengths[0]) for runs in kept] == [types.count(0) - 2, types.count(1) - 1]


@pytest.mark.peer
def test_a_published_tagger_predicts_as_in_transformers(cli, tmp_path):
    from transformers import pipeline

    name = published("dslim/bert-base-NER").name
    texts = ["Wolfgang Schäuble flew from São Paulo to the European Central Bank.", "Nothing here.", ""]
    ours = cli(
        "predict", name, "--input", write_lines(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    ).json_lines()
    expected = pipeline("token-classification", name, aggregation_strategy="first")(texts[0])
    assert len(expected) == 3
    for found, theirs in zip(ours[0]["entities"], expected, strict=True):
        assert (found["label"], found["start"], found["end"]) == (
            theirs["entity_group"],
            theirs["start"],
            theirs["end"],
        )
        assert found["score"] == pytest.approx(float(theirs["score"]), abs=1e-4)
    assert ours[1:] == [{"entities": [], "truncated": False}] * 2


@pytest.mark.peer
def test_a_published_cross_encoder_predicts_as_in_transformers(cli, tmp_path):
    from transformers import pipeline

    name = published("cross-encoder/ms-marco-MiniLM-L6-v2").name
    pairs = [{"text": "How tall is Everest?", "text_pair": text} for text in ("Everest rises 8,849 m.", "Cats purr.")]
    ours = cli("predict", name, "--input", write_lines(tmp_path / "in.jsonl", pairs)).json_lines()
    expected = pipeline("text-classification", name, function_to_apply="none")(pairs)
    assert [found["score"] for found in ours] == pytest.approx([found["score"] for found in expected], abs=1e-4)
