"""A label that an annotator has turned down is never trained as true."""

import logging

import pytest

import tfbert
from tests.labelled import write_lines
from tests.readers.forms import read
from tfbert.config import ClassifySettings
from tfbert.items.labelled import read_labelled


def export(path, *rows):
    return write_lines(path, [dict(zip(("text", "label", "answer"), row.split(), strict=True)) for row in rows])


def test_among_several_labels_only_the_accepted_count(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tfbert")
    path = export(tmp_path / "a.jsonl", "a X reject", "b X accept", "c Y accept", "d Y ignore")
    assert read("classify", path)[0] == [("b", None, "X"), ("c", None, "Y")]
    assert "2 record(s) are left out: 1 rejected, 1 ignored" in caplog.text
    assert [label for *_, label in read("classify", path, label_column="answer")[0]][:2] == ["reject", "accept"]


def test_one_label_in_all_files_makes_two_classes(tmp_path):
    path = export(tmp_path / "a.jsonl", "a X reject", "b X accept", "c X ignore")
    assert read("classify", path)[0] == [("a", None, "not X"), ("b", None, "X")]
    other = export(tmp_path / "b.jsonl", "d Y accept", "e Y reject")
    assert [item.label for item in read_labelled([path, other], ClassifySettings())] == ["X", "Y"]


def test_the_last_answer_to_a_task_counts(tmp_path):
    tasks = [("a", "X", "accept"), ("b", "Y", "accept"), ("a", "X", "reject"), ("a", "Z", "accept"), ("c", "Y", None)]
    rows = [{"text": text, "label": label, "answer": answer, "_task_hash": 1} for text, label, answer in tasks]
    found = tfbert.inspect("classify", train=write_lines(tmp_path / "a.jsonl", rows))
    assert found["labels"] == {"Y": 1, "Z": 1}
    assert found["left_out_as"] == {"annotated again": 1, "rejected": 1, "not annotated": 1}
    with pytest.raises(tfbert.UserError, match="row 1: 'answer' must be accept, reject or ignore"):
        tfbert.inspect("classify", train=[rows[0] | {"answer": "maybe"}])


def test_the_questions_about_one_text_make_its_labels(tmp_path):
    tasks = [("a", "X", "accept"), ("b", "X", "reject"), ("a", "Y", "accept"), ("b", "Y", "accept")]
    rows = [{"text": text, "label": label, "answer": answer, "_input_hash": 1} for text, label, answer in tasks]
    found = read_labelled([write_lines(tmp_path / "a.jsonl", rows)], ClassifySettings(multi_label=True))
    assert [(item.text, item.labels) for item in found] == [("a", ("X", "Y")), ("b", ("Y",))]


def test_a_span_has_its_own_answer_and_a_question_about_one_span_is_no_whole_text():
    spans = [{"start": 0, "end": 1, "label": "X"}, {"start": 2, "end": 3, "label": "Y", "answer": "reject"}]
    task = {"text": "a b", "spans": spans, "answer": "accept"}
    assert tfbert.inspect("tag", train=[task])["labels"] == {"X": 1}
    with pytest.raises(tfbert.UserError, match="asks about one span"):
        tfbert.inspect("tag", train=[task | {"_view_id": "ner"}])


def inspected(task, tmp_path, rows, **flags):
    return tfbert.inspect(task, train=write_lines(tmp_path / "a.jsonl", rows), **flags)


def test_passes_over_one_text_make_its_spans_and_ignoring_undoes_nobody_elses_answer(tmp_path):
    task = {"text": "Ada in Paris", "_input_hash": 1, "answer": "accept", "_session_id": "first"}
    person = task | {"_task_hash": 1, "spans": [{"start": 0, "end": 3, "label": "PER"}]}
    place = task | {"_task_hash": 2, "spans": [{"start": 7, "end": 12, "label": "LOC"}]}
    found = inspected("tag", tmp_path, [person, place, person | {"answer": "ignore", "_session_id": "second"}])
    assert (found["examples"], found["left_out_as"]) == (["[Ada](PER) in [Paris](LOC)"], {"ignored": 1})


def test_two_accepted_labels_make_several_and_a_text_rejected_for_all_has_none(tmp_path):
    answers = {"a": ("accept", "accept"), "b": ("accept", "reject"), "c": ("reject", "reject"), "d": ("reject",)}
    rows = [
        {"text": text, "label": label, "answer": answer, "_input_hash": 1}
        for text, own in answers.items()
        for label, answer in zip("XY", own, strict=False)
    ]
    found = inspected("classify", tmp_path, rows)
    assert (found["multi_label"], found["records"], found["labels"]) == (True, 3, {"X": 2, "Y": 1})


def test_a_form_of_several_choices_keeps_texts_with_none_and_numbered_options_have_names(tmp_path):
    options = [{"id": 0, "text": "food"}, {"id": 1, "text": "travel"}]
    task = {"options": options, "config": {"choice_style": "multiple"}, "answer": "accept"}
    rows = [task | {"text": text, "accept": ticked} for text, ticked in (("a", [0]), ("b", [1]), ("c", []))]
    found = inspected("classify", tmp_path, rows)
    assert (found["multi_label"], found["records"], found["labels"]) == (True, 3, {"food": 1, "travel": 1})


def test_annotators_vote_with_their_last_answers_unless_there_is_a_review(tmp_path):
    def answers(text, *votes):
        task = {"text": text, "options": [], "answer": "accept", "_input_hash": 1, "_task_hash": 1}
        return [task | {"_session_id": session, "accept": [label]} for session, label in votes]

    review = answers("reviewed", "rC")[0] | {"_task_hash": 2, "versions": []}
    rows = [
        *answers("majority", "aA", "bA", "cX"),
        *answers("mended", "aX", "aX", "bB", "aB"),
        *answers("tie", "aX", "bY"),
        review,
        *answers("reviewed", "aX", "bX"),
    ]
    found = inspected("classify", tmp_path, rows)
    assert found["labels"] == {"A": 1, "B": 1, "C": 1}
    assert found["left_out_as"] == {"annotated again": 7, "disputed without a majority": 2}
    files = [write_lines(tmp_path / f"{number}.jsonl", [row]) for number, row in enumerate(rows)]
    assert tfbert.inspect("classify", train=files[:3] + files[-3:])["labels"] == {"A": 1, "C": 1}
