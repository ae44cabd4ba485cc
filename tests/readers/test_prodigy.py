"""A label that an annotator has turned down is never trained as true."""

import logging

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
    assert "2 text(s) are left out: 1 rejected, 1 ignored" in caplog.text
    assert [label for *_, label in read("classify", path, label_column="answer")[0]][:2] == ["reject", "accept"]


def test_one_label_in_all_files_makes_two_classes(tmp_path):
    path = export(tmp_path / "a.jsonl", "a X reject", "b X accept", "c X ignore")
    assert read("classify", path)[0] == [("a", None, "not X"), ("b", None, "X")]
    other = export(tmp_path / "b.jsonl", "d Y accept", "e Y reject")
    assert [item.label for item in read_labelled([path, other], ClassifySettings())] == ["X", "Y"]
