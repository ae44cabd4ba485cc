"""Questions as data sets publish them."""

import json

import pytest

from tests.readers.forms import read

CONTEXT = "Mira sailed to Brill."
QAS = [
    {"id": "a", "question": "Who?", "answers": [{"text": "Mira", "answer_start": 0}]},
    {"id": "b", "question": "Where?", "answers": [{"text": "Brill", "answer_start": 15}]},
]
PARAGRAPH = {"context": CONTEXT, "qas": QAS}
FLAT = [{"id": qa["id"], "question": qa["question"], "context": CONTEXT} for qa in QAS]


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", json.dumps([PARAGRAPH], indent=1)),
        ("a.json", json.dumps([{"title": "T", "paragraphs": [PARAGRAPH]}])),
        ("a.json", json.dumps({"data": [PARAGRAPH]})),
        ("a.json", json.dumps(PARAGRAPH)),
        ("a.jsonl", json_lines([{"header": {"dataset": "D"}}, PARAGRAPH])),
        ("a.jsonl", json_lines(flat | {"answer": qa["answers"][0]} for flat, qa in zip(FLAT, QAS, strict=True))),
        ("a.csv", f"ID,Question,Context,answer,answer_start\na,Who?,{CONTEXT},Mira,0\nb,Where?,{CONTEXT},Brill,15\n"),
    ],
    ids=lambda value: value[:12],
)
def test_every_layout_gives_the_same_questions(tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    assert read("qa", path) == ([("a", "Who?", CONTEXT, [("Mira", 0)]), ("b", "Where?", CONTEXT, [("Brill", 15)])], 0)


def test_answers_may_be_plain_strings(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(json_lines([FLAT[0] | {"answers": ["Mira", "Mira sailed"]}]))
    assert read("qa", path)[0][0][3] == [("Mira", None), ("Mira sailed", None)]
