"""Character spans, as annotation tools write them."""

import csv
import json

import pytest

from tests.labelled import write_lines
from tests.support import read_lines
from tfbert.config import TagSettings
from tfbert.errors import UserError
from tfbert.scoring.entities import find_entities
from tfbert.tasks import Tag
from tfbert.tasks.tag.texts import as_text

TEXT = "😀 (New\nYork) loves Levi's"
SPANS = [(3, 11, "Place name"), (19, 23, "BRAND")]
EXPECTED = [
    (
        ["😀", "(", "New", "York", ")", "loves", "Levi", "'s"],
        ["O", "O", "B-Place name", "I-Place name", "O", "O", "B-BRAND", "O"],
    )
]
EXPECTED.append((["none", "here"], ["O", "O"]))


def read(path, **settings):
    """The sentences, and the warnings."""
    (task := Tag(TagSettings(**settings))).reading.tell = lambda _kind, message, _level=0: told.append(message)
    told = []
    texts = [*map(as_text, task.read([path]))]
    return [
        ([text[word.start : word.end] for word in words], [word.tag for word in words]) for text, words, *_ in texts
    ], " ".join(told)


def studio_values():
    """It counts the emoji as two."""
    quoted = (TEXT[start:end].replace("\n", "\\n") for start, end, _ in SPANS)
    return [
        {"start": a + 1, "end": b + 1, "text": text, "labels": [label]}
        for (a, b, label), text in zip(SPANS, quoted, strict=True)
    ]


def studio_task(text, *annotations):
    return {"id": 1, "data": {"text": text}, "annotations": list(annotations), "predictions": []}


EXPORTS = {
    "prodigy": [
        {
            "text": TEXT,
            "tokens": [{"text": "😀"}],
            "spans": [dict(zip(("start", "end", "label"), span, strict=True)) for span in SPANS],
        },
        {"text": "wrong", "spans": [{"start": 0, "end": 5, "label": "X"}], "answer": "reject"},
        {"text": "none here", "answer": "accept"},
        {"text": "unsure", "answer": "ignore"},
    ],
    "doccano": [{"id": 1, "text": TEXT, "label": SPANS[::-1]}, {"id": 2, "text": "none here", "label": []}],
    "doccano, earlier": [{"data": TEXT, "labels": SPANS * 2}, {"data": "none here", "labels": []}],
    "doccano with relations": [
        {
            "text": TEXT,
            "entities": [dict(zip(("start_offset", "end_offset", "label"), span, strict=True)) for span in SPANS],
        },
        {"text": "none here", "entities": []},
    ],
    "label studio": [
        studio_task(
            TEXT,
            {"result": []},
            {"result": [{"value": value} for value in [*studio_values(), {"choices": ["a"]}]] + [{"type": "relation"}]},
            {"result": [], "was_cancelled": True},
        ),
        studio_task("not annotated"),
        studio_task("none here", {"result": []}),
    ],
    "label studio, minimal": [{"text": TEXT, "label": studio_values()}, {"text": "none here"}],
}


@pytest.mark.parametrize("tool", EXPORTS)
def test_every_tool_gives_the_same_sentences(tmp_path, tool):
    (array := tmp_path / "a.json").write_text(json.dumps(EXPORTS[tool], indent=2))
    for path in (array, write_lines(tmp_path / "a.jsonl", EXPORTS[tool])):
        sentences, told = read(path, keep_unmarked=True)
        assert (sentences, "left out" in told) == (EXPECTED, tool in ("prodigy", "label studio"))


def test_label_studios_csv(tmp_path):
    with (path := tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [["id", "label", "text"], [1, json.dumps(studio_values()), TEXT], [2, "", "none here"]]
        )
    assert read(path)[0] == EXPECTED


def test_spans_stay_as_marked_and_those_that_overlap_are_named_and_counted(tmp_path):
    text = "Bank of England and Nikes 北京大学"
    spans = [(8, 15, "PLACE"), (0, 16, "ORG"), (20, 24, "BRAND"), (26, 28, "PLACE"), (19, 20, "X")]
    [(words, tags)], told = read(write_lines(tmp_path / "a.jsonl", [{"text": text, "label": spans}]))
    found = [(label, " ".join(words[first : last + 1])) for label, first, last in find_entities(tags)]
    assert found == [("ORG", "Bank of England"), ("BRAND", "Nike"), ("PLACE", "北京")]
    for part in ("line 1: 'England' ('PLACE')", "1 overlap", "1 are blank"):
        assert part in told


@pytest.mark.parametrize(
    ("text", "start"), [("😀 to Oslo", 5), ("😀 to Oslo", 6), ("a\r\nto Oslo now", 5), ("😀😀\r\nto Oslo now", 8)]
)
def test_offsets_may_count_as_a_browser_does(tmp_path, text, start):
    [(words, tags)], _ = read(write_lines(tmp_path / "a.jsonl", [{"text": text, "label": [[start, start + 4, "X"]]}]))
    assert [word for word, tag in zip(words, tags, strict=True) if tag != "O"] == ["Oslo"]


@pytest.mark.parametrize(
    ("span", "message"),
    [
        ([0, 9, "X"], "not within the text's 3 characters"),
        ([2.0, "1", "X"], "from 2 to 1 is not within"),
        ([0.5, 1, "X"], "must be a whole number"),
        ([0, 1], "needs a start, an end and a label"),
        ({"start": 0, "end": 1}, "must have one label"),
        ({"start": 0, "end": 1, "label": "X", "text": "b"}, "'b' has the offsets of 'a'"),
    ],
)
def test_a_bad_span_is_a_bad_record(tmp_path, span, message):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "a b", "spans": spans} for spans in ([[0, 1, "X"]], [span])])
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        read(path)
    assert read(path, skip_bad_records=True)[0] == [(["a", "b"], ["B-X", "O"])]


def test_prodigys_own_files(real_data):
    path = real_data / "prodigy-ner/fashion_brands_eval.jsonl"
    records = [record for record in read_lines(path) if record["answer"] == "accept"]
    wanted = ["".join(row["text"][span["start"] : span["end"]].split()) for row in records for span in row["spans"]]
    found = [
        "".join(words[first : last + 1]) for words, tags in read(path)[0] for _, first, last in find_entities(tags)
    ]
    assert (found, len(found) > 200) == (wanted, True)
