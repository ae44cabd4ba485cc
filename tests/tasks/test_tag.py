"""A tagger learns, and is scored on, the text as it is served and the spans as they were marked."""

import numpy as np
import pytest

import tfbert
from tests.labelled import write_lines
from tests.support import VOCABULARY, WORDS, read_lines, surveyed
from tfbert.config import TagSettings
from tfbert.data.hold_out import HoldOut
from tfbert.tasks import Tag
from tfbert.tasks.rows import Counts, to_features, to_shard
from tfbert.tasks.stores import split_items
from tfbert.tasks.tag.texts import joined, joined_either_way
from tfbert.text import Normalization, Tokenizer, Vocabulary, learn_byte_pairs
from tfbert.text.vocabulary import SPECIAL_TOKENS

UNSPACED = {
    "あしたヨコハマへいく": "ヨコハマ",
    "เขาไปภูเก็ตมา": "ภูเก็ต",
    "서울에서 왔어요": "서울",
    "去 北京 大学(東)": "北京 大学",
}
MARKED = [
    {"text": text, "label": [[text.index(name), text.index(name) + len(name), "LOC"]]}
    for text, name in UNSPACED.items()
]


def by_characters():
    letters = sorted({*"".join(UNSPACED)} - {" "})
    return Vocabulary([*SPECIAL_TOKENS, *letters, *(f"##{letter}" for letter in letters)], Normalization(False, False))


def by_bytes():
    """Some of its tokens hold the end of one character and the start of the next."""
    return learn_byte_pairs(UNSPACED, 275)


def perfect(records, vocabulary, tmp_path, **settings):
    """The scores and the answers of a model that gives every token the tag that it is trained on."""
    path = write_lines(tmp_path / "a.jsonl", records)
    task, _ = surveyed(Tag(TagSettings(**settings)), path, vocabulary, 12)
    items, results = list(task.read([path])), []
    for item, rows in zip(items, task.encode(items, Tokenizer(vocabulary), 12, Counts()), strict=True):
        batch = to_features(to_shard(rows, {}).arrays, np.arange(len(rows)), 12)
        results.append((item, task.reduce(batch, np.eye(len(task.head.labels))[batch["tags"]])))
    results = list(task.results(results))
    spans = [zip(answer["start"], answer["end"][: answer["count"]], strict=False) for _, answer, _ in results]
    answers = [
        [task.texts_of(item)[0][start:end] for start, end in own] for item, own in zip(items, spans, strict=True)
    ]
    return task.measure(results, tune=False).scores, answers


@pytest.mark.parametrize("vocabulary", [by_characters, by_bytes])
def test_spans_in_scripts_without_spaces_are_learnt_as_marked(tmp_path, vocabulary):
    scores, answers = perfect(MARKED, vocabulary(), tmp_path)
    assert (answers, scores["f1"]) == ([[name] for name in UNSPACED.values()], 100)


def test_a_span_that_no_tagger_could_give_is_counted_as_missed(tmp_path):
    spans = [[0, 1, "X"], [3, 8, "X"], [6, 8, "Y"], [9, 11, "X"]]  # Half a token; two that overlap; part of a word.
    scores, answers = perfect([{"text": "ba be bi box", "label": spans}], VOCABULARY, tmp_path, check_data=False)
    assert answers == [["ba", "be bi", "bo"]]
    assert (scores["precision"], scores["recall"]) == pytest.approx((200 / 3, 50))


def test_words_are_read_in_the_text_that_their_record_has(tmp_path):
    record = {"tokens": ["(", "ba", "-", "be", ")"], "tags": ["O", "B-X", "I-X", "I-X", "O"]}
    texts = [record, record | {"text": " (ba-be)"}, record | {"text": "something else"}]
    assert perfect(texts, by_bytes(), tmp_path)[1] == [["ba - be"], ["ba-be"], ["ba - be"]]


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("New|York|,|東京|too", "New York , 東京 too"),
        ("我|在|New|York|住|。", "我在New York住。"),
        ("2|0|年|，", "20年，"),
        ("새||길|로", "새 길로"),
        ("새|길로", "새 길로"),
    ],
)
def test_words_are_joined_as_their_script_is_written(words, text):
    assert joined(words.split("|")) == text


def test_training_sees_punctuation_both_apart_and_attached():
    texts = {joined_either_way(f'{n} " Paris " ( France ) ,'.split())[2:] for n in range(9)}
    assert texts == {'" Paris " ( France ) ,', '"Paris" (France),'}


def test_each_kind_of_entity_keeps_a_text_to_train_on(tmp_path):
    records = [{"text": f"{word} ba", "label": [[0, 2, word]]} for word in WORDS[:6]]
    records += [{"text": f"{word} be", "label": [[0, 2, "X"]]} for word in WORDS[:6]]
    _, held_out = split_items(*surveyed(Tag(), write_lines(tmp_path / "a.jsonl", records)), HoldOut(0.5, 0))
    assert {item.spans[0].label for item in held_out} == {"X"}


def test_an_entity_of_an_unseen_kind_is_counted_as_missed(cli, labelled, trained, tmp_path, eagerly):
    records = read_lines(labelled["tag"].held_out)[:4]
    known = tfbert.load(trained("tag")).evaluate(records)
    assert known["f1"] == 100
    records[0]["tags"] = [tag.replace("NAME", "PLACE") for tag in records[0]["tags"]]
    for chosen, expected in ((records, 75), ([{"tokens": ["ba"], "tags": ["B-PLACE"]}], 0)):
        outcome = cli("evaluate", trained("tag"), "--eval", write_lines(tmp_path / "a.jsonl", chosen))
        assert (outcome.json_lines()[0]["f1"], "line 1: 'PLACE' was not seen" in outcome.err) == (expected, True)
