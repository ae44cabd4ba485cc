"""Labelled texts as data sets publish them."""

import json
import logging

import pytest

from tests.readers.forms import read
from tests.support import surveyed
from tfbert.config import ClassifySettings
from tfbert.console import recording
from tfbert.errors import UserError
from tfbert.items.labelled import count_classes, read_labelled
from tfbert.migrations import rules_of
from tfbert.readers.reading import Reading
from tfbert.storage.paths import find_files
from tfbert.tasks import Classify

ROWS = [("The tea was cold", None, "drink"), ("Our bus, at last", None, "trip"), ("Fine coffee", None, "drink")]


def lines(header, line):
    return header + "".join(line.format(text, label) + "\n" for text, _, label in ROWS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", lines("text\tlabel\n", '"{}"\t{}')),
        ("a.tsv", lines("text\tlabel\n", '"{}"\t"{}"')),
        ("a.txt", lines("", "__label__{1} {0}")),
        ("a.txt", lines("", "__label__{1} , {0}")),
        ("a", lines("\n", "{0}\t__label__{1}")),
    ],
)
def test_every_layout_gives_the_same_texts(tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    assert read("classify", path) == (ROWS, 0)


def test_quotes_that_stay_are_told_of(tmp_path):
    (path := tmp_path / "a.tsv").write_text('text\tlabel\n"Go"\tx\nHe said "no"\ty\n"Stay"\tx\n')
    with recording() as messages:
        assert [text for text, *_ in read("classify", path)[0]] == ['"Go"', 'He said "no"', '"Stay"']
    assert any("--quoted-tsv" in text for _, text in messages)


def write_folders(root, *more):
    for name, text in [*((f"{label}/{len(text)}.txt", text) for text, _, label in ROWS), *more]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return find_files(root)


def test_a_folder_for_each_class(tmp_path):
    paths = write_folders(tmp_path / "train", ("urls.txt", "no text"), ("unsup/1.txt", "Who knows"))
    with recording() as messages:
        assert sorted(item[1:4] for item in read_labelled(paths, ClassifySettings())) == sorted(ROWS)
    assert [text for level, text in messages if level == logging.WARNING and "1.txt and 1 more" in text]
    with pytest.raises(UserError, match="several folders below"):
        list(read_labelled(paths + write_folders(tmp_path / "test"), ClassifySettings()))


def test_tables_in_folders_stay_tables(tmp_path):
    for year in ("2020", "2021"):
        (tmp_path / year).mkdir()
        (tmp_path / year / "a.txt").write_text(lines("text\tlabel\n", "{}\t{}"))
    assert [item[1:4] for item in read_labelled(find_files(tmp_path), ClassifySettings())] == ROWS * 2
    (tmp_path / "2020/a.txt").write_text(lines("body\tstars\n", "text\t{1}"))
    with pytest.raises(UserError, match="--text-column"):
        list(read_labelled(find_files(tmp_path), ClassifySettings()))


@pytest.mark.parametrize("second", ["text_b", "Text 2", "text_pair"])
def test_a_second_text_is_found(tmp_path, second):
    (path := tmp_path / "a.csv").write_text(f"text,{second},label\nwho,,1\nwho,you,0\n")
    assert read("classify", path) == ([("who", "", "1"), ("who", "you", "0")], 0)


@pytest.mark.parametrize("prose", ["It leaves at noon.", "小船在星期三早上离开"])
def test_unused_columns_are_named_and_prose_gets_a_warning(tmp_path, prose):
    (path := tmp_path / "a.csv").write_text(f"id,text,reply,when,label\n7,a,{prose},2020-01-01 10:00,x\n")
    with recording() as messages:
        read("classify", path)
    [_, (_, columns), (level, warning)] = messages
    assert columns == "Columns: text 'text', label 'label'. Not used: 'id', 'reply', 'when'."
    assert (level, warning.startswith("The text in 'reply' is not used.")) == (logging.WARNING, True)


def survey(path, labels, **settings):
    path.write_text("".join(json.dumps({"text": "ba", "label": label}) + "\n" for label in labels))
    return list(surveyed(Classify(ClassifySettings(**settings)), path)[0].head.labels)


LISTS = [[1, 0], ["a"], "[1, 0, 0]", "[1 0 0]", "[1. 0.]", "['a', 'b']", "['a' 'b']", "(1, 0)", "{'a', 'b'}", "4,27,1"]


@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.parametrize("label", LISTS, ids=str)
def test_a_list_is_neither_a_class_nor_a_score(tmp_path, label, regression):
    with pytest.raises(UserError, match=r"line 2: .*several labels") as raised:
        survey(tmp_path / "a.jsonl", ["1", label], regression=regression, skip_bad_records=True)
    assert "--skip" not in str(raised.value)


@pytest.mark.parametrize("label", ["a,b", "a, b", "b|a", "a;b", "a#b", "4 27", "4,27"])
def test_labels_that_are_joined_are_no_class(tmp_path, label):
    with pytest.raises(UserError, match=r"line 2: .*several labels"):
        survey(tmp_path / "a.jsonl", ["a", label, "b"])


def test_several_of_fasttext_s_labels_are_refused(tmp_path):
    (path := tmp_path / "a.txt").write_text("__label__a x\n__label__a __label__b y\n")
    with pytest.raises(UserError, match=r"line 2: .*several labels"):
        read("classify", path)


def test_names_that_only_look_like_lists_are_classes(tmp_path):
    labels = ["(0, 10]", "1,000,000", "C#", "Health, Beauty", "North", "North East", "[other]"]
    assert survey(tmp_path / "a.jsonl", labels) == labels


@pytest.mark.parametrize(
    ("content", "remedy", "settings"),
    [
        ("text,review,label\na,It leaves at noon.,x\nb,It is late.,y", "--text-column", {"text_column": "review"}),
        ('text,label\na,food\nb,"food,other"', "line 3: .*--no-multi-label", {"multi_label": False}),
        ("text,body,label\n,a,x\n,b,y", "all empty. --text-column", {"text_column": "body"}),
        ("text,label\na,yes\nb,no\nc,-", "line 4: .*--no-check-data", {"check_data": False}),
        ("text,label\na,0\nb,1\nc,2\nd,-1", "line 5: .*--no-check-data", {"check_data": False}),
    ],
)
def test_a_doubt_stops_a_new_run_until_a_flag_settles_it(tmp_path, content, remedy, settings):
    def classes(rules=None, **settings):
        reading = Reading(ClassifySettings(**settings), rules=rules)
        return count_classes(read_labelled([path], reading.settings, reading), reading)

    (path := tmp_path / "a.csv").write_text(content)
    with pytest.raises(UserError, match=remedy):
        classes()
    assert classes(**settings) == classes(rules_of({"rules": 3}))


@pytest.mark.parametrize("labels", [["-1", "0", "1"], ["-2", "-1", "0", "1", "2"], ["+", "-", "0"], ["-1", "1"]])
def test_the_low_end_of_a_scale_is_a_class(tmp_path, labels):
    assert survey(tmp_path / "a.jsonl", labels) == labels
