"""What could be misread stops the command, and the flag that its message names settles it."""

import json

import pytest

import tfbert
from tests.formats.exports import studio_result, studio_task
from tests.labelled import write_lines

CLASSES = [{"text": "cold tea", "label": "drink"}, {"text": "late bus", "label": "trip"}]
SPANS = [{"text": "to Oslo", "spans": [[3, 7, "LOC"]]}] * 2
WORDS = [{"tokens": ["Oslo"], "tags": ["B-LOC"]}] * 2
PAIRS = [{"query": "cold tea", "passage": "warm it"}] * 2
QUESTIONS = [{"question": "Where?", "context": "to Oslo", "answer": "Oslo"}] * 2


@pytest.mark.parametrize(
    ("task", "rows", "field", "flags"),
    [
        ("classify", CLASSES, {"status": "Rejected"}, {}),
        ("classify", CLASSES, {"is_correct": False}, {}),
        ("classify", CLASSES, {"corrected_label": "food"}, {"label_column": "label"}),
        ("classify", [{"text": "so", "class": name} for name in "ab"], {"target": "x"}, {"label_column": "class"}),
        ("tag", SPANS, {"skipped": True}, {}),
        ("tag", SPANS, {"mentions": [{"start": 0, "end": 2, "type": "X"}]}, {"tag_column": "spans"}),
        ("tag", WORDS, {"verdict": "wrong"}, {}),
        ("classify", CLASSES, {"qa_status": "Rejected (wrong label)"}, {}),
        ("embed", PAIRS, {"relevance": 0}, {"ignore_scores": True}),
        ("embed", PAIRS, {"approved": "no"}, {}),
        ("qa", QUESTIONS, {"deleted": 1}, {}),
    ],
)
def test_a_field_that_nothing_accounts_for(task, rows, field, flags):
    [name] = field
    rows = [*rows * 600, rows[0] | field]  # It comes long after the records that show the format.
    with pytest.raises(tfbert.UserError, match=f"row 1201: .*{name}"):
        tfbert.inspect(task, train=rows, skip_bad_records=True)
    for settling in filter(None, [flags, {"ignore_columns": name}]):
        assert tfbert.inspect(task, train=rows, **settling)["records"] == 1201


@pytest.mark.parametrize(
    "fields", [{"label_text": "x", "category": "y", "score": 0.3}, {"status": "open", "approved": True, "is_valid": 0}]
)
def test_fields_that_only_describe_a_text_pass(fields):
    assert tfbert.inspect("classify", train=[row | fields for row in CLASSES])["records"] == 2


UPLOAD = studio_task("/data/upload/3/a.txt", studio_result(label=[{"start": 0, "end": 5, "labels": ["X"]}]))


@pytest.mark.parametrize(
    ("task", "rows", "message"),
    [
        ("tag", [UPLOAD], "ids or paths, such as '/data/upload"),
        ("classify", [{"text": f"s3://texts/{label}", "label": label} for label in "ab"], "ids or paths"),
        ("embed", [{"query": "cold tea", "pos": "warm it", "neg": f"D{n}"} for n in range(3)], "ids or paths"),
        ("embed", [{"query": str(n), "pos": f"50{n}"} for n in range(3)], "ids or paths"),
        ("qa", [{"question": "Where?", "context": "notes/a.txt", "answers": []}], "ids or paths"),
        ("classify", [{"text": "so", "label": f"the tea was {word}"} for word in "abc"], "look like sentences"),
        ("classify", [{"text": "so", "label": code} for code in ("1.1", "1.10")], "'1.1' looks like a score"),
        (
            "tag",
            [{"text": "to Oslo now", "spans": [[3, 6, "LOC"]]}] * 2,
            "2 of 2 spans .* within a word, such as 'Osl'",
        ),
    ],
)
def test_a_file_that_is_wrong_as_a_whole(task, rows, message):
    with pytest.raises(tfbert.UserError, match=f"{message}.*--no-check-data"):
        tfbert.inspect(task, train=rows, skip_bad_records=True)
    assert tfbert.inspect(task, train=rows, check_data=False)["records"] == len(rows)


def test_of_two_fields_with_spans_the_user_chooses():
    rows = [row | {"entities": [[0, 2, "X"]]} for row in SPANS]
    with pytest.raises(tfbert.UserError, match=r"both hold spans\. Give --tag-column"):
        tfbert.inspect("tag", train=rows)
    assert tfbert.inspect("tag", train=rows, tag_column="entities")["labels"] == {"X": 2}


def test_the_format_can_be_named():
    rows = [row | {"answer": answer} for row, answer in zip(CLASSES, ["accept", "reject"], strict=True)]
    found = tfbert.inspect("classify", train=rows, format="table", ignore_columns="answer")
    assert (found["format"], found["records"]) == ("table", 2)
    with pytest.raises(tfbert.UserError, match=r"--format is one of .*Did you mean 'prodigy'"):
        tfbert.inspect("classify", train=rows, format="prodgy")


def test_spans_that_do_not_show_how_an_emoji_counts_need_a_flag(tmp_path):
    row = {"id": 1, "text": "😀我在北京见朋友", "label": [[3, 5, "LOC"]], "Comments": []}
    path = write_lines(tmp_path / "a.jsonl", [row])
    with pytest.raises(tfbert.UserError, match=r"--offsets utf-16.*--offsets characters"):
        tfbert.inspect("tag", train=path)
    assert tfbert.inspect("tag", train=path, offsets="characters")["examples"] == ["😀我在[北京](LOC)见朋友"]
    assert tfbert.inspect("tag", train=path, offsets="utf-16")["examples"] == ["😀我[在北](LOC)京见朋友"]


def test_an_array_on_one_line_names_the_record(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps([*CLASSES, {"text": 7, "label": "trip"}]))
    with pytest.raises(tfbert.UserError, match="line 1, record 3: 'text' must be"):
        tfbert.inspect("classify", train=path)


@pytest.mark.parametrize(
    "more", [{"score": 1}, {"label": "imported", "annotator": 1, "annotation_id": 1}], ids=["table", "label-studio"]
)
def test_a_usual_name_does_not_silently_win_over_the_real_class(tmp_path, more):
    rows = [{"text": f"text {name}", "id": name, "intent": name} | more for name in ("pay", "ship")]
    path = write_lines(tmp_path / "a.jsonl", rows)
    with pytest.raises(tfbert.UserError, match=r"'intent'.*--label-column"):
        tfbert.inspect("classify", train=path)
    assert tfbert.inspect("classify", train=path, label_column="intent")["labels"] == {"pay": 1, "ship": 1}
