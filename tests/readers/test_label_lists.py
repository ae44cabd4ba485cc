"""Cells that hold any number of labels."""

import csv

import pytest

from tests.labelled import write_lines
from tfbert.config import ClassifySettings
from tfbert.errors import UserError
from tfbert.items.labelled import read_labelled
from tfbert.items.labels import ListedLabels


def labels_in(path, **settings):
    return [item.labels for item in read_labelled([path], ClassifySettings(multi_label=True, **settings))]


def table(path, header, *rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text", *header], *(["a b", *row] for row in rows)])
    return path


SPELLINGS = {
    ("food", "é 😀"): ['["food", "\\u00e9 \\ud83d\\ude00"]', "['food' 'é 😀']", "{'food', 'é 😀'}", "[food, é 😀]"],
    ("a", "b"): ["a#b"],
    ("C#", "no#1"): ["C#,no#1"],
    ("food", "air travel"): ["food,air travel", " food ; air travel;", "food|air travel|food", "food\nair travel"],
    ("4", "27"): ["4,27", "[4, 27]", "[ 4 27]", "4 27", "(4, 27)", "[4. 27.]", "4.0;27.0"],
    ("it's, so",): ['["it\'s, so"]', "('it\\'s, so',)"],
    (): ["", " ", "[]"],
}


def test_however_a_list_is_spelt(tmp_path):
    path = table(tmp_path / "a.csv", ["labels"], *([cell] for cells in SPELLINGS.values() for cell in cells))
    assert labels_in(path) == [labels for labels, cells in SPELLINGS.items() for _ in cells]


def test_json_and_fasttext(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "a", "labels": cell} for cell in (["a,b", 2], None, 3, [])])
    assert labels_in(path) == [("a,b", "2"), (), ("3",), ()]
    (path := tmp_path / "a.txt").write_text("__label__a x\n__label__a __label__b y\n")
    assert labels_in(path) == [("a",), ("a", "b")]


def test_marks_are_told_from_the_numbers_of_labels(tmp_path):
    assert labels_in(table(tmp_path / "a.csv", ["labels"], ["[1, 0, 0]"], ["[0. 1. 1.]"])) == [("0",), ("1", "2")]
    assert labels_in(table(tmp_path / "a.csv", ["labels"], ["[]"], ["[0, 0, 1]"], [""])) == [(), ("2",), ()]
    assert labels_in(table(tmp_path / "a.csv", ["labels"], ["[0, 1]"], ["[1]"])) == [("0", "1"), ("1",)]
    with pytest.raises(UserError, match=r"line 32: 'labels' must hold 2 times 0 or 1"):
        labels_in(table(tmp_path / "a.csv", ["labels"], *[["[1, 0]"]] * 30, ["[2]"]))


@pytest.mark.parametrize("cell", ['{"food": 1, "travel": 0}', '{"air travel",food}', "[0.1, 0.9]", "[0, 0, 1]"])
def test_what_only_looks_like_a_list_of_labels_is_refused(tmp_path, cell):
    with pytest.raises(UserError, match="line 3: 'labels'"):
        labels_in(table(tmp_path / "a.csv", ["labels"], ["food"], [cell]))


def test_only_a_column_of_lists_asks_for_several_labels(tmp_path):
    def refusal(*cells):
        with pytest.raises(UserError) as raised:
            list(
                read_labelled([table(tmp_path / "a.csv", ["labels"], *([cell] for cell in cells))], ClassifySettings())
            )
        return raised.type

    assert refusal("['a']", "", "['b']") == refusal("[a, b]", "['a']") == ListedLabels
    assert refusal("Arts, Crafts", "[a, b]") == refusal("[A]", "[B]", "") == UserError


def test_a_column_for_each_label(tmp_path):
    path = table(tmp_path / "a.csv", ["Toxic", "spam"], ["1", "0"], ["TRUE", "1.0"], ["", "0"])
    assert labels_in(path, label_column="toxic, spam") == [("Toxic",), ("Toxic", "spam"), ()]
    with pytest.raises(UserError, match=r"line 2: 'spam' must hold 0 or 1"):
        labels_in(table(path, ["toxic", "spam"], ["1", "0.7"]), label_column="toxic,spam")
