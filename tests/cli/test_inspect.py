"""`inspect` shows what training reads."""

import random

import pandas
import pytest

import tfbert
from tests.formats.exports import class_label, parquet, save
from tests.labelled import write_lines
from tests.support import python, surveyed
from tfbert.commands import inspect
from tfbert.config import ClassifySettings
from tfbert.console import recording
from tfbert.formats import base
from tfbert.items import checks, labelled
from tfbert.items.labelled import classes_in_blocks
from tfbert.readers.reading import Reading
from tfbert.tasks import Classify


def test_its_figures_are_those_of_pandas_and_of_training(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(inspect, "_HASHES_HELD", 300)
    draw = random.Random(0)
    rows = [{"text": "ba " * draw.randint(1, 400), "label": draw.choice("aaaaab")} for _ in range(1001)]
    frame = pandas.DataFrame(rows)
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    [found] = cli("inspect", "classify", "--train", path, "--json").json_lines()
    lengths = frame.text.str.len()
    assert found == tfbert.inspect("classify", train=frame)
    assert found["labels"] == frame.label.value_counts().to_dict() == surveyed(Classify(), path)[0].head.label_counts
    assert found["repeated"] == frame.duplicated().sum() > 0
    assert found["contradictory"] == (frame.groupby("text").label.nunique() > 1).sum() > 0
    assert [found["characters"][name] for name in ("least", "median", "most")] == list(lengths.quantile([0, 0.5, 1]))


ODD_ROWS = [
    *("", ",", " ,a", "so,", "so, a ", "so,A", "so,1.0", "so,1.5", "so,a;b", 'so,"[1, 2]"', "so", "so,a,b", "so,#N/A"),
    *('"so"me,a', '"so,a', 's"o,a', '"s\r\n""o",a', "s\0o,a", "\ufeffso 1,b", "Text,Label", "Total,40", "'=so,a"),
]


@pytest.mark.parametrize("header", ["text,label", "text\tlabel", "text, label", 'text,"label"', "Title\ntext,label"])
def test_blocks_give_what_records_do(tmp_path, monkeypatch, header):
    def outcome():
        with recording() as messages:
            try:
                return tfbert.inspect("classify", train=path), {text for _, text in messages}
            except tfbert.UserError as error:
                return str(error)

    def refuse(*_):
        raise tfbert.UserError("Irregular.")

    for module in (base, checks, labelled):
        monkeypatch.setattr(module, "SAMPLE", 10)  # The odd row lies beyond what is read both ways.
    for odd in ODD_ROWS:
        rows = "\r\n".join([*(f"so {number % 7},{'ab'[number % 2]}" for number in range(30)), odd])
        rows = rows.replace(",", "\t") if "\t" in header else rows
        (path := tmp_path / "a.csv").write_bytes(f"{header}\n{rows}".encode())
        with monkeypatch.context() as patch:
            patch.setattr(inspect, "classes_in_blocks", refuse)
            expected = outcome()
        assert outcome() == expected, odd


def test_a_regular_table_is_read_in_blocks(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b'label;premise;hypothesis\r1.0;"a;\r\n""b""";c\r\r x;d;e')
    settings = ClassifySettings()
    assert list(classes_in_blocks(path, settings, Reading(settings))) == [(['a;\r\n"b"', "d"], ["c", "e"], ["1", "x"])]
    named = parquet({"text": ["a", "b"], "label": [1, 0]}, label=class_label(["good", "bad"]))
    blocks = classes_in_blocks(save(tmp_path / "a.parquet", named), settings, Reading(settings))
    assert list(blocks) == [(["a", "b"], None, ["bad", "good"])]


@pytest.mark.parametrize(
    ("text", "label", "reason"), [(None, 0, "bad"), ("so", None, "bad"), ("so", -1, "without a label")]
)
def test_a_late_gap_in_parquet_is_counted(tmp_path, text, label, reason):
    content = parquet({"text": ["so"] * 3000 + [text], "label": [0, 1] * 1500 + [label]}, label=class_label("ab"))
    found = tfbert.inspect("classify", train=save(tmp_path / "a.parquet", content), skip_bad_records=True)
    assert (found["labels"], found["left_out_as"]) == ({"a": 1500, "b": 1500}, {reason: 1})


def test_it_marks_spans_and_keeps_a_text_from_steering_the_terminal(cli, tmp_path):
    rows = [{"text": "none here"}, {"text": "\x1b[2J to Oslo", "spans": [[8, 12, "LOC"]]}, {"text": 7}]
    out = cli("inspect", "tag", "--train", write_lines(tmp_path / "a.jsonl", rows), "--skip-bad-records").out
    assert {"Records 2", "Left out 1", "Labels LOC 1", "\\x1b[2J to [Oslo](LOC)"} <= {
        " ".join(line.split()) for line in out.splitlines()
    }


@pytest.mark.parametrize("task", ["classify", "tag", "qa", "embed"])
def test_an_empty_file_is_refused(cli, tmp_path, task):
    (tmp_path / "a.jsonl").touch()
    cli("inspect", task, "--train", tmp_path / "a.jsonl").assert_refused("no examples")


GROWTH = """
import sys, tracemalloc, tfbert
from tfbert.commands import inspect
inspect._HASHES_HELD = 1000
for path in sys.argv[1:]:
    tracemalloc.start()
    tfbert.inspect("classify", train=path)
    print(tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
assert not {"tensorflow", "keras"} & sys.modules.keys()
"""


def test_it_loads_no_tensorflow_and_keeps_nothing_for_each_row(tmp_path):
    paths = [tmp_path / f"{count}.csv" for count in (2, 30_000, 90_000)]
    for path in paths:
        rows = (f"this is the text with the number {number},{number % 2}\n" for number in range(int(path.stem)))
        path.write_text("text,label\n" + "".join(rows))
    outcome = python("-c", GROWTH, *paths)
    assert outcome.code == 0, outcome.err
    _, few, many = map(int, outcome.out.split())
    assert many - few < 4 * 60_000
